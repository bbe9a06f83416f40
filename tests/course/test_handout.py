"""A workspace's text names no file that the workspace lacks, and gives none of its tasks away."""

import ast
import io
import json
import posixpath
import re
import tokenize

import pytest
from support import ROOT

from minitrain.course.catalogue import load_tasks
from minitrain.course.handout import Mentions, reading_for
from minitrain.course.tree import cut, read_files, reference_tree
from minitrain.course.workspace import create

TASKS = load_tasks(ROOT)
FOLDERS = sorted({task.folder for task in TASKS})
SELECTIONS = {
    "all": TASKS,
    "the first of each chapter": [task for task in TASKS if task.position == 1],
    "the last of each chapter": list({task.folder: task for task in TASKS}.values()),
}

MARK = r"in the book, not here\)"
MARKED = re.compile(rf"(`[^`\n]*`|\S+) \({MARK}|\(\S+, {MARK}")
FILE = re.compile(r"(?<![\w./-])(?:\.\./)*([\w/-]+\.(?:py|ipynb|md|toml|png|svg))\b")
FOLDER = re.compile(r"(?<![\w./-])((?:benchmarks|chapters|docs|notebooks|tests)/[\w/]*)")
MAKE = re.compile(r"(?:`|\$ )(make \w+)")
# Other projects' files, addresses, pictures inside a notebook, and a file of the reader's own.
NOT_OURS = re.compile(r"^## Sources$(?s:.*)|(https?|attachment):[^)\s]+|FILE\.py", re.M)


def text_of(path, content):
    """Return all of a notebook or a README, and the comments and docstrings of Python."""
    source = content.decode()
    if path.endswith(".ipynb"):
        return "\n".join("".join(cell["source"]) for cell in json.loads(source)["cells"])
    if not path.endswith(".py"):
        return source
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = [token.string for token in tokens if token.type == tokenize.COMMENT]
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    return "\n".join(comments + [ast.get_docstring(node) or "" for node in nodes])


def dead_mentions(tree):
    """Return each link, path and command in the reading and the pages that leads nowhere."""
    everything, dead = "".join(f"/{path}\n" for path in tree), []
    for path, content in tree.items():
        if re.fullmatch(
            r"README\.md|(chapters|notebooks|minitrain/simple)/.*\.(md|ipynb|py)", path
        ):
            text = MARKED.sub("", NOT_OURS.sub("", text_of(path, content)))
            links = re.findall(r"\]\(([\w-]*[./][\w./-]*)[#)]", text)
            links = [posixpath.normpath(f"/{path}/../{link}") for link in links]
            dead += [(path, link) for link in links if f"\n{link}" not in f"\n{everything}"]
            dead += [(path, x) for x in FILE.findall(text) if f"/{x}\n" not in everything]
            dead += [(path, x) for x in FOLDER.findall(text) if f"/{x}" not in everything]
            dead += [(path, command) for command in MAKE.findall(text)]
    return dead


def files_of_a_workspace(tmp_path, tasks, bug=None):
    folder = tmp_path / "workspace"
    create(folder, ROOT, tasks, bug, seed=0)
    return read_files(folder, (path for path in folder.rglob("*") if path.is_file()))


@pytest.mark.parametrize("chapter", FOLDERS)
def test_a_chapter_alone_names_no_missing_file(chapter):
    tasks = [task for task in TASKS if task.folder == chapter][-1:]  # which has the fewest tests
    code = reference_tree(ROOT, tasks) | {"README.md": b""}
    del code["tests/trials.py"]  # only a bug hunt has it
    assert dead_mentions(code | reading_for(ROOT, tasks, code)) == []


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_workspace_names_no_missing_file(selection, tmp_path):
    assert dead_mentions(files_of_a_workspace(tmp_path, SELECTIONS[selection])) == []


@pytest.mark.slow
def test_a_bug_hunt_names_no_missing_file(tmp_path):
    tasks = [task for task in TASKS if task.chapter == 1]
    assert dead_mentions(files_of_a_workspace(tmp_path, tasks, "no_bias_correction")) == []


PAGE = "chapters/04_loss_scaling/README.md"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See [it](../../docs/tasks.md#stages).", "See it (docs/tasks.md, @)."),
        ("As in [chapter 6](../06_recomputation/README.md).", "As in chapter 6."),
        ("Run `python benchmarks/ladder.py -h`.", "Run `python benchmarks/ladder.py -h` (@)."),
        ("`make test` checks it.", "`make test` (@) checks it."),
        ("It is in test_stage_3.py.", "It is in test_stage_3.py (@)."),
        ("Look in `tests/09_zero_3/`.", "Look in `tests/09_zero_3/` (@)."),
        (
            "```\n--- chapters/02_memory/train.py\n```",
            "```\n--- chapters/02_memory/train.py (@)\n```",
        ),
    ],
)
def test_a_mention_of_a_missing_file_says_where_it_is(text, expected):
    marked = Mentions(ROOT, [PAGE]).mark(text, PAGE)
    assert marked == expected.replace("@", "in the book, not here")


@pytest.mark.parametrize(
    "text",
    [
        "[The script](train.py), `train.py`, [the engine](../../minitrain/parallel/).",
        "[A section](#stages), and [a site](https://example.org/docs/tasks.md).",
        "PyTorch's `torch/utils/checkpoint.py`, your `my.txt`, and the book's docs.",
        "`hooks[0](gradient)`, or\n```python\nhooks[0](gradient)\n```",
    ],
)
def test_other_text_stays_as_it_is(text):
    here = [PAGE, "chapters/04_loss_scaling/train.py", "minitrain/parallel/ring.py"]
    assert Mentions(ROOT, here).mark(text, PAGE) == text


def test_each_chapter_comes_with_its_training_script_and_its_pictures():
    reading = reading_for(ROOT, TASKS, {})
    assert {f"chapters/{folder}/train.py" for folder in FOLDERS} <= set(reading)
    assert b"](../../docs/ladder.png)" in reading["chapters/17_lora/README.md"]
    assert "docs/ladder.png" in reading


def lines_of_code(text):
    """Leave out short lines and headings, which say nothing of a solution."""
    lines = (line.partition("  # ")[0].strip("+- ") for line in text.splitlines())
    headings = ("import ", "from ", "def ", "class ", '"""', "#")
    return {line for line in lines if len(line) >= 25 and not line.startswith(headings)}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_no_chapter_quotes_the_answer_to_a_task_that_is_set(selection):
    tasks = SELECTIONS[selection]
    shown = {
        path: lines_of_code(text_of(path, content) if path.endswith("nb") else content.decode())
        for path, content in reading_for(ROOT, tasks, {}).items()
        if path.endswith((".md", ".ipynb", ".py"))
    }
    for task in tasks:
        source = (ROOT / task.file).read_text(encoding="utf-8")
        answer = lines_of_code(source) - lines_of_code(cut(source, [task]))
        for path, lines in shown.items():
            # Two common lines, such as the start of a loop over parameters, meet by chance.
            assert len(answer & lines) <= 2, f"{path} quotes {task.label}"
            assert not answer or not answer <= lines, f"{path} has all of {task.label}"
