"""Where the text comes from: a file, a folder of files, or Python's own source."""

import codecs
import gzip
import io
import json
import os
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from minitrain.common.terminal import warn

PIECE = 1 << 20  # characters read at once
CLUTTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}  # and all that starts with a dot
# Many of these mean a binary file. Tabs, line ends and a terminal's colours are not among them.
CONTROL_CODES = re.compile("[\x01-\x07\x0e-\x1a\x1c-\x1f]")

# Python's own error cannot say in which line a bad byte is. As a NUL, we can find it in the text.
codecs.register_error("as_nul", lambda error: ("\0", getattr(error, "end", 0)))


def standard_library() -> str:
    """Return the top-level modules of Python's standard library: text that every machine has."""
    folder = Path(sysconfig.get_path("stdlib"))
    modules = sorted(folder.glob("*.py"), key=lambda path: path.name)
    return "".join(path.read_text(encoding="utf-8", errors="replace") for path in modules)


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Read a file or a folder, so that no line ends or byte-order marks reach the model.

    Without an `encoding`, a file must be UTF-8, 16 or 32. What does not fit is a `ValueError`.
    """
    return "".join(read_pieces(path, encoding))


def read_pieces(
    path: str | Path,
    encoding: str | None = None,
    leave_out: Callable[[Path], bool] = lambda _: False,
) -> Iterator[str]:
    """Yield the same text a piece at a time. Each of a folder's files starts on a new line.

    `leave_out` is asked about each file and folder inside a folder.
    """
    last = "\n"
    for file in files_in(Path(path), leave_out):
        joint = "" if last.endswith("\n") else "\n"
        for last in _decode(file, encoding):
            yield joint + last
            joint = ""


def files_in(
    path: Path, leave_out: Callable[[Path], bool], ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield a file itself, or all the files under a folder, in order of name."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in ancestors:  # a link may lead back up
        for name in sorted(os.listdir(path)):
            if not name.startswith(".") and name not in CLUTTER and not leave_out(path / name):
                yield from files_in(path / name, leave_out, (*ancestors, path.resolve()))


def _decode(path: Path, given: str | None) -> Iterator[str]:
    if path.is_fifo() or path.is_char_device():
        warn(f"Waiting for text from {path}, which is a pipe or a terminal, until that closes")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            encoding = given or json.detect_encoding(file.peek(4)[:4])
            decoded = io.TextIOWrapper(file, encoding, errors="as_nul")
            text, line = decoded.read(PIECE).removeprefix("\ufeff"), 1
            # With no mark, the bytes could be in either order. Only the right one gives spaces.
            if not given and encoding.endswith(("-le", "-be")) and not re.search("[ \n]", text):
                raise _refusal(path, line, "could be read in more than one way")
            while text:
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise _refusal(
                        path, line, f"is not {encoding.removesuffix('-sig').upper()} text"
                    )
                if len(CONTROL_CODES.findall(text)) > max(10, len(text) / 10):
                    raise _refusal(path, line, "holds control codes")
                yield text
                text, line = decoded.read(PIECE), line + text.count("\n")
    except UnicodeError as error:
        raise _refusal(path, 1, f"is not {str(given).upper()} text ({error})") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}): fetch it again") from None


def _refusal(path: Path, line: int, trouble: str) -> ValueError:
    return ValueError(
        f"{path}, line {line}: it {trouble}. Unless it is a binary file, save it as UTF-8, or name "
        "its encoding with --encoding, such as cp1252 for a western European Windows"
    )
