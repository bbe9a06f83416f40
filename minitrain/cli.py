"""The `minitrain` command."""

import argparse
import io
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from minitrain.commands import compare, export, plan, sample, train
from minitrain.course.flags import add_course_commands
from minitrain.errors import RankError, Stopped, UserError
from minitrain.planner.question import Question
from minitrain.sampling import TEMPERATURE
from minitrain.terminal import printable
from minitrain.trainer import compare as comparison
from minitrain.trainer.config import TrainConfig


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can show every character
    try:
        arguments = vars(build_parser().parse_args(argv))
        return arguments.pop("command")(**arguments) or 0
    except UserError as error:
        return _fail(printable(str(error)).replace("\n", "\\n"), status=2)
    except (RankError, OSError) as error:
        return _fail(str(error), status=1)
    except Stopped as stopped:
        return _fail(str(stopped), stopped.status)
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break as soon as a similar flag was added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}: see `{self.prog} --help`")

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse unknown flags in the subcommand, so that the remedy names its help."""
        known, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            self.error(f"unrecognised arguments: {' '.join(unknown)}")
        return known, unknown

    def add_flag(self, name: str, default: Any, **options: Any) -> None:
        """`default` is only shown. A command is handed just the flags that were given."""
        if default not in (None, ""):
            options["help"] += f" (default: {default})"
        if "choices" not in options:
            options.setdefault("metavar", {int: "N", float: "X"}.get(options["type"]))
        self.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **options)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="minitrain", description="Train a small GPT, and write text with it.")
    parser.add_argument("--version", action="version", version=version("minitrain"))
    commands = parser.add_subparsers(required=True)

    trainer = commands.add_parser("train", help="train a model on text")
    trainer.set_defaults(command=train)
    for setting in fields(TrainConfig):
        if setting.metadata:
            trainer.add_flag(setting.name, setting.default, **setting.metadata)
    trainer.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, or the last in runs/"
    )

    comparer = commands.add_parser("compare", help="measure each technique on one model")
    comparer.set_defaults(command=compare)
    changed: dict[str, dict[str, Any]] = {
        "out": {"help": "a new folder for the figures (default: runs/compare-1, ...)"},
        "precision": {"help": "the half type to try", "choices": ["fp16", "bf16"]},
        "lr": {"help": "the peak learning rate"},
        "nproc": {"help": "ranks, on every side"},
    }
    for setting in fields(TrainConfig):
        if setting.name in comparison.FLAGS:
            options = {**setting.metadata, **changed.get(setting.name, {})}
            comparer.add_flag(setting.name, getattr(comparison.DEFAULTS, setting.name), **options)

    sampler = commands.add_parser("sample", help="write text with a trained model")
    sampler.set_defaults(command=sample)
    sampler.add_argument("run", type=Path, metavar="RUN", help="the folder of a run")
    sampler.add_flag("prompt", "", type=str, help="the text to continue (default: a new line)")
    sampler.add_flag(
        "length", None, type=int, help="tokens to write (default: 500 bytes, or 60 of GPT-2's)"
    )
    sampler.add_flag("temperature", TEMPERATURE, type=float, help="0 takes the likeliest byte")
    sampler.add_flag("seed", 0, type=int, help="another seed gives another sample")

    exporter = commands.add_parser("export", help="write a trained model for transformers")
    exporter.set_defaults(command=export)
    exporter.add_argument("run", type=Path, metavar="RUN", help="the folder of a run")
    exporter.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")

    planner = commands.add_parser("plan", help="estimate the memory, time and cost of a large run")
    planner.set_defaults(command=plan)
    for setting in fields(Question):
        planner.add_flag(setting.name, setting.default, **setting.metadata)
    planner.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    planner.add_argument("--plot", type=Path, metavar="FILE", help="also save a picture")

    course = commands.add_parser("course", help="set, solve and grade the book's exercises")
    add_course_commands(course.add_subparsers(required=True))
    return parser


def _fail(message: str, status: int) -> int:
    print(f"minitrain: {message}", file=sys.stderr)
    return status
