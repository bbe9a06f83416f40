"""What simulated ranks have said to each other, as a table."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import islice, zip_longest
from textwrap import wrap

from torch import Tensor

from minitrain.ranks.stacks import Line

TINY = 16  # elements: up to so many are shown as values
KEPT, SHOWN = 1000, 40  # rows
WIDEST = 36  # characters of a column in a terminal
INDENT = " " * len("gives ")


@dataclass
class Cell:
    """One rank's part in a call. `gets` and `holds` are from when its wait has ended."""

    gives: str = ""
    gets: str = ""
    holds: str = ""
    bytes_held: int | None = None  # None while the call has not ended on this rank

    def lines(self) -> list[str]:
        parts = {"gives": self.gives, "gets ": self.gets, "holds": self.holds}
        lines = [f"{verb} {what}" for verb, what in parts.items() if what]
        return [*lines, "(not finished)"] if self.bytes_held is None else lines


@dataclass
class Row:
    """A collective, or a message from one rank to another."""

    number: int
    name: str
    line: Line
    cells: dict[int, Cell] = field(default_factory=dict)  # by rank


class Trace:
    """A row for each collective, and a column for each rank. `trace[-5:]` has the last five."""

    def __init__(self, world_size: int, rows: Sequence[Row] = ()) -> None:
        self.world_size, self.rows = world_size, deque(rows, maxlen=KEPT)

    def add(self, name: str, line: Line) -> Row:
        self.rows.append(Row(self.rows[-1].number + 1 if self.rows else 1, name, line))
        return self.rows[-1]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Trace":
        return Trace(self.world_size, list(self.rows)[rows])

    def __repr__(self) -> str:
        table = [[_wrapped(cell) for cell in row] for row in self._table()]
        widths = [
            max(len(x) for cell in column for x in cell) for column in zip(*table, strict=True)
        ]
        rule = "-+-".join("-" * width for width in widths)
        blocks = (
            "\n".join(
                " | ".join(map(str.ljust, line, widths)).rstrip()
                for line in zip_longest(*row, fillvalue="")
            )
            for row in table
        )
        return f"\n{rule}\n".join(blocks) + self._footnote("\n")

    def _repr_html_(self) -> str:
        table = "".join(
            f"<tr>{''.join(_html(cell, index == 0) for cell in row)}</tr>"
            for index, row in enumerate(self._table())
        )
        return f'<div style="overflow-x: auto"><table>{table}</table>{self._footnote("")}</div>'

    def _table(self) -> list[list[list[str]]]:
        """Return the lines of each cell of each row, with the headings."""
        ranks = range(self.world_size)
        table = [[[""], *([f"rank {rank}"] for rank in ranks)]]
        for row in islice(self.rows, SHOWN):
            cells = (row.cells[rank].lines() if rank in row.cells else [] for rank in ranks)
            heading = [f"{row.number}. {row.name}", row.line.place]
            table.append([heading, *(lines or [""] for lines in cells)])
        return table

    def _footnote(self, start: str) -> str:
        more = len(self) - SHOWN
        return f"{start}{more} more rows: see trace[{SHOWN}:]" if more > 0 else ""


def _wrapped(lines: list[str]) -> list[str]:
    """Break a long line between two tensors if that will do, and otherwise between two numbers."""
    wrapped: list[str] = []
    for line in lines:
        first, *tensors = re.split(r" (?=\[)", line)
        wrapped.append(first)
        for tensor in tensors:
            if len(wrapped[-1]) + len(tensor) < WIDEST or len(wrapped[-1]) <= len(INDENT):
                wrapped[-1] += f" {tensor}"
            else:
                wrapped.append(INDENT + tensor)
    return [
        x for line in wrapped for x in wrap(line, WIDEST, subsequent_indent=f"{INDENT} ") or [""]
    ]


def _html(lines: list[str], is_heading: bool) -> str:
    tag = "th" if is_heading else "td"
    style = "text-align: left; vertical-align: top; white-space: pre-wrap; font-family: monospace"
    return f'<{tag} style="{style}">{"<br>".join(map(escape, lines))}</{tag}>'


def described(tensors: Sequence[Tensor]) -> str:
    """Give the values of tiny tensors, and the size of others."""
    if sum(tensor.numel() for tensor in tensors) <= TINY:
        return " ".join(map(values_of, tensors))
    sizes = [size_of(tensor) for tensor in tensors]
    return f"{len(sizes)} of {sizes[0]}" if len(sizes) > len(set(sizes)) == 1 else ", ".join(sizes)


def values_of(tensor: Tensor) -> str:
    return f"[{', '.join(map(_number, tensor.flatten().tolist()))}]"


def _number(x: float) -> str:
    """Four digits are enough to follow, but 15000 should not turn into 1.5e+04."""
    if not isinstance(x, float):
        return str(x)
    return f"{x:.0f}" if 1e4 <= abs(x) < 1e7 else f"{x:.4g}"


def size_of(tensor: Tensor) -> str:
    return f"{tensor.numel():,} x {str(tensor.dtype).removeprefix('torch.')}"
