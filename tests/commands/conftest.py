from dataclasses import dataclass
from functools import cache

import pytest

from minitrain.cli import main, train
from minitrain.course import sandbox
from minitrain.errors import UserError

TEXT = "".join(
    f"{n} bottles of beer on the wall, {n} bottles of beer.\n" for n in range(99, 60, -1)
)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Work in a folder that holds nothing but text.txt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_bytes(TEXT.encode())


@pytest.fixture
def tiny():
    """The flags of a run that takes a moment."""
    return (
        "--data text.txt --steps 4 --layers 2 --heads 2 --width 10 --context 8 --threads 1 "
        "--device cpu"
    )


@cache
def grading_flags():
    """The tests' submissions are our own, so they can be graded where there is no sandbox too."""
    try:
        sandbox.require()
    except UserError:
        return ["--no-sandbox"]
    return []


@pytest.fixture
def minitrain(capfd, monkeypatch):
    """Run a command line in this process. Arguments after the first are not split.

    A run's closing plot and sample take longer than a tiny run, so they have to be asked for.
    """

    def run(line, *arguments, show_results=False):
        if line.startswith("course grade"):
            arguments = [*arguments, *grading_flags()]
        with monkeypatch.context() as patch:
            if not show_results:
                patch.setattr(train, "show_results", lambda *_: None)
            return Outcome(main([*line.split(), *arguments]), *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A folder that transformers has saved, with a tiny Llama and a chat template."""
    from commands.chats import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("chat"))
