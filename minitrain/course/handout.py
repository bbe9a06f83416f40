"""The chapters and notebooks of a workspace, without the parts that give answers away."""

import posixpath
import re
import tomllib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from minitrain.course.catalogue import Task
from minitrain.course.handout_notebooks import notebook_for, script_for
from minitrain.course.tree import Tree, read_files, source_of

PASTED = re.compile(r'<!-- \[\[\[cog (\w+)\("(.*?)"(.*?)-->\n(.*?)<!-- \[\[\[end\]\]\] -->', re.S)
ANSWER = re.compile(r'\n*<details class="solution">.*?</details>', re.S)
QUOTED = re.compile(r'"(.*?)"')

HANDED_OUT = (".md", ".svg", ".png", ".py")

NOTICE = (
    "> This is the book's text, with outlines in place of listings that would give a task away.\n"
    "> Where it speaks of a chapter, code or a test that is not here, it describes the book's.\n"
    "> The book's code often does more than [your tasks](../../README.md) ask."
)
WITHHELD_ANSWER = "\n\n*The answer would give a task away, and is withheld.*"

# The book's text names files that a workspace does not have. These patterns find them.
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


def reading_for(clone: Path, tasks: Sequence[Task], code: Tree) -> Tree:
    """Return the tasks' chapters and notebooks. `code` is the rest of the workspace."""
    tree: Tree = {}
    folders = sorted({task.folder for task in tasks})
    for folder in folders:
        files = [p for p in (clone / "chapters" / folder).iterdir() if p.suffix in HANDED_OUT]
        files = [file for file in files if file.name != "questions.py"]  # it has the answers
        tree |= read_files(clone, [*files, clone / "notebooks" / f"{folder}.ipynb"])
    for page in [path for path in tree if path.endswith((".md", ".ipynb"))]:
        pictures = pictures_in(source_of(tree, page), page)
        tree |= read_files(clone, (clone / picture for picture in pictures))

    mentions = Mentions(clone, ["README.md", *tree, *code])
    for folder in folders:
        page, notebook = f"chapters/{folder}/README.md", f"notebooks/{folder}.ipynb"
        text = source_of(tree, page)
        outlines = load_outlines(clone / "chapters" / folder)
        text = PASTED.sub(partial(_listing, tasks=tasks, outlines=outlines), ANSWER.sub("", text))
        text = text.replace("\n\n", f"\n\n{NOTICE}\n\n", 1)  # under the title
        text = text.replace(f"notebooks/{folder}.py", notebook)  # the book keeps it in both forms
        tree[page] = mentions.mark(text, page).encode()
        prose = partial(_notebook_prose, notebook=notebook, mentions=mentions)
        tree[notebook] = notebook_for(tree[notebook], tasks, prose)
    return tree | {path: script_for(tree[path]) for path in tree if path.endswith(".py")}


def load_outlines(chapter: Path) -> dict[str, str]:
    """Return the pseudocode that stands in for a chapter's listings, by their `outline_key`."""
    file = chapter / "outlines.toml"
    return tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}


def outline_key(pasted: re.Match[str]) -> str:
    """Name a listing by its file and what it shows of it, as in "zero3.py: Unit, Zero3"."""
    _, path, more, _ = pasted.groups()
    return f"{posixpath.basename(path)}: {', '.join(QUOTED.findall(more)) or 'all'}"


def gives_away(pasted: re.Match[str], tasks: Sequence[Task]) -> bool:
    kind, path, more, _ = pasted.groups()
    own = [task for task in tasks if task.file == path]
    answers = [name for task in own for name in task.blanks + task.helpers]
    shown = QUOTED.findall(more)  # nothing stands for the whole file
    all_is_answer = any(not shown or task.is_capstone for task in own)
    overlaps = any(_overlap(a, b) for a in answers for b in shown)
    return kind == "solution" or all_is_answer or overlaps


def _listing(pasted: re.Match[str], tasks: Sequence[Task], outlines: dict[str, str]) -> str:
    kind, path, _, listing = pasted.groups()
    if kind == "tasks":
        return "The tasks to hand in are in [the workspace's own README](../../README.md)."
    if not gives_away(pasted, tasks):
        return listing.rstrip()
    note = "> The book's listing would give a task away."
    if any(task.file == path for task in tasks):
        note = f"> You write this code yourself, in [{path}](../../{path})."
    if outline := outlines.get(outline_key(pasted)):
        return f"{note} Here is its outline.\n\n```text\n{outline.rstrip()}\n```"
    return note


def _overlap(first: str, second: str) -> bool:
    """A class overlaps its methods."""
    return all(a == b for a, b in zip(first.split("."), second.split("."), strict=False))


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


def _notebook_prose(text: str, notebook: str, mentions: Mentions) -> str:
    return mentions.mark(ANSWER.sub(WITHHELD_ANSWER, text), notebook)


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
