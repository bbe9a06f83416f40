"""What a text says of files. The book's text names some that a workspace does not have."""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

ELSEWHERE = "in the book, not here"
BOOKS_FILES = (
    "*.md",
    "benchmarks/*",
    "book/*",
    "chapters/*/*",
    "docs/*",
    "notebooks/*",
    "tests/**/*.py",
)

PATH = r"(?<![\w./-])[\w-]+(?:\.\w+|/[\w/-]*(?:\.\w+)?)"  # with a suffix or a slash, unlike a word
FENCED = re.compile(r"(^ *```.*?^ *```)", re.S | re.M)
PICTURE = re.compile(r"!\[[^][]*\]\((\.\./[^)]*)\)")
MENTION = re.compile(
    rf"`(?P<code>[^`]+)`|\[(?P<label>[^][]*)\]\((?P<link>[^)#\s]*)[^)\s]*\)|(?P<path>{PATH})"
)


class Mentions:
    """Marks each file that a text names, if the book has it and the workspace does not."""

    def __init__(self, clone: Path, handed_out: Iterable[str]) -> None:
        in_book = (path for pattern in BOOKS_FILES for path in clone.glob(pattern))
        self.here = _names_for(handed_out)
        self.absent = _names_for(path.relative_to(clone).as_posix() for path in in_book) - self.here

    def mark(self, text: str, page: str) -> str:
        """Rewrite the Markdown of the file `page`."""

        def visit(mention: re.Match[str]) -> str:
            if mention["link"] is not None:
                return self._link(mention, page)
            return self._marked(mention)

        parts = FENCED.split(text)
        parts[::2] = (MENTION.sub(visit, prose) for prose in parts[::2])
        parts[1::2] = (re.sub(PATH, self._marked, listing) for listing in parts[1::2])
        return "".join(parts)

    def _marked(self, mention: re.Match[str]) -> str:
        needs_makefile = mention[0].startswith("`make ")
        is_absent = any(path.rstrip("/") in self.absent for path in re.findall(PATH, mention[0]))
        return f"{mention[0]} ({ELSEWHERE})" if needs_makefile or is_absent else mention[0]

    def _link(self, link: re.Match[str], page: str) -> str:
        target = _target(link["link"], page)
        if not link["link"] or ":" in link["link"] or target in self.here:
            return link[0]
        if target.endswith(("/README.md", ".ipynb")):
            return link["label"]  # such as "chapter 6" or "notebook 6", which names no file
        return f"{link['label']} ({target}, {ELSEWHERE})"


def pictures_in(text: str, page: str) -> list[str]:
    """Return the pictures that `page` shows from outside its folder."""
    return [_target(link, page) for link in PICTURE.findall(text)]


def _target(link: str, page: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _names_for(paths: Iterable[str]) -> set[str]:
    """A text may leave out the start of a path, or name a folder: a/b/c.py gives b/c.py and a/b."""
    return {
        "/".join(parts[start:end])
        for parts in (path.split("/") for path in paths)
        for end in range(1, len(parts) + 1)
        for start in range(end)
    }
