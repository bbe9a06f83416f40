"""The rows of a file of records: JSON Lines, JSON, CSV, TSV or parquet."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from minitrain.inputs.records import LONGEST, PAIRS, TOO_LONG, as_row

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json"}
FORMATS |= {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
DELIMITERS = ",\t;|"

OPENING = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")  # how records in JSON begin
BETWEEN = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte-order marks

Rows = Iterator[tuple[int, Any]]  # each with the number of its first line


class BadRow(ValueError):
    def __init__(self, line: int, trouble: object) -> None:
        super().__init__(f"line {line}: {trouble}")


def format_by_name(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def format_by_start(text: str) -> str | None:
    """Tell records by their beginning. A pipe has no suffix, and Excel calls its TSV a .txt."""
    if OPENING.match(text):
        return "json"
    header = text[:1000].lstrip().partition("\n")[0].lower()
    names = {name.strip(' "') for name in re.split(f"[{DELIMITERS}]", header)}
    is_header = all(name.count(" ") < 2 for name in names)  # and not a sentence
    return "csv" if is_header and any(names.issuperset(pair) for pair in PAIRS) else None


def read_rows(path: Path, file_format: str, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place, such as "a.jsonl, line 3". `pieces` is the file's text."""
    if file_format == "parquet":
        yield from ((f"{path}, row {n}", row) for n, row in enumerate(_parquet(path), start=1))
        return
    rows = _json(pieces) if file_format == "json" else _table(pieces, file_format)
    try:
        yield from ((f"{path}, line {line}", row) for line, row in rows)
    except BadRow as error:
        raise ValueError(
            f"{path}, {error}. Mend or remove that record, or use --data-format text"
        ) from None


def _json(pieces: Iterator[str]) -> Rows:
    """Read JSON Lines, or one array, a value at a time. `json.loads` would not give the lines."""
    # A number keeps its spelling: 1.50 is not 1.5. pandas writes NaN for a missing value.
    decoder = json.JSONDecoder(
        object_pairs_hook=as_row, parse_float=str, parse_constant=lambda _: None
    )
    text, position, line, in_array = "", 0, 1, False
    while gap := BETWEEN.match(text, position):
        line, start = line + gap[0].count("\n"), gap.end()
        if text.startswith("]" if in_array else "[", start):
            in_array, position = not in_array, start + 1
            continue
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or len(text) - error.pos < 10
            if may_go_on and len(text) - start > LONGEST:
                raise BadRow(line, TOO_LONG) from None
            if may_go_on and (more := next(pieces, "")):
                text, position = text[start:] + more, 0
                continue
            if start == len(text):
                break
            raise _invalid(error, start, line) from None
        except (ValueError, RecursionError):
            raise BadRow(line, "it is nested too deeply, or has too long a number") from None
        if position - start > LONGEST:
            raise BadRow(line, TOO_LONG)
        yield line, value
        line += text.count("\n", start, position)
    if in_array:
        raise BadRow(line, "the file ends before the ] of its array")


def _invalid(error: json.JSONDecodeError, start: int, line: int) -> BadRow:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    # A record on one line that lacks its end would be blamed on the line after it.
    if error.doc.startswith("{\n", start):
        line += error.doc.count("\n", start, error.pos)
    nearby = error.doc[max(start, error.pos - 20) : error.pos + 20].strip()
    return BadRow(line, f"it is not valid JSON ({reason}, near `{nearby}`)")


def _table(pieces: Iterable[str], file_format: str) -> Rows:
    """Read a CSV or a TSV. Its first line names the columns, and shows what separates them."""
    lines = enumerate(_lines(pieces), start=1)
    skipped, first = next(((n - 1, text) for n, text in lines if text.strip()), (0, ""))
    if re.fullmatch(r"sep=.\n", first):  # a hint for Excel
        skipped, first = skipped + 1, next(lines, (0, ""))[1]
    delimiter = max(("\t" if file_format == "tsv" else ",") + DELIMITERS, key=first.count)
    csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    reader = csv.reader(
        chain([first], (text for _, text in lines)),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in first,
        strict=True,
    )
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            is_blank = not "".join(cells).strip()
            if not header:
                header = [] if is_blank else cells
            # Files that were joined repeat the header, with its byte-order mark.
            elif not is_blank and [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:
                if len(cells) < len(header) or any(cells[len(header) :]):
                    names = f"{len(header)} ({delimiter.join(header)[:60]})"
                    raise BadRow(line, f"it has {len(cells)} cells, and the header has {names}")
                yield line, as_row(zip(header, (cell or None for cell in cells), strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        trouble = TOO_LONG if "limit" in str(error) else f"its quotes do not match ({error})"
        raise BadRow(line, trouble) from None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    unfinished, count = "", 0
    for piece in pieces:
        lines = io.StringIO(unfinished + piece).readlines()
        if len(lines[0]) > LONGEST:
            raise BadRow(count + 1, TOO_LONG)
        unfinished = "" if piece.endswith("\n") else lines.pop()
        count += len(lines)
        yield from lines
    yield unfinished


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # late, since it takes memory that most runs need for other things

    with path.open("rb") as raw, gzip.open(raw) as unzipped:
        is_zipped = raw.peek(2).startswith(b"\x1f\x8b")  # a .parquet.gz often is not
        try:
            table = pyarrow.parquet.ParquetFile(unzipped if is_zipped else raw)
            for batch in table.iter_batches(batch_size=64):
                yield from (as_row(row.items()) for row in batch.to_pylist())
        except (pyarrow.ArrowException, OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole parquet file ({error})") from None
