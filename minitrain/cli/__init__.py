"""The `minitrain` command: flags in, words out.

Each file of this folder is one subcommand. Its `add_command` declares the flags, and names the
function that is called with those that were given.
"""

import io
import sys
from contextlib import suppress
from importlib.metadata import version

from minitrain.common.flags import Parser
from minitrain.common.terminal import CLOSED_PIPE, say, warn
from minitrain.course.commands import add_course_commands
from minitrain.errors import RankError, Stopped, UserError, is_out_of_memory


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can show every character
    try:
        argv = sys.argv[1:] if argv is None else argv
        arguments = vars(build_parser(course_only=argv[:1] == ["course"]).parse_args(argv))
        return arguments.pop("command")(**arguments) or 0
    except UserError as error:
        return _fail(str(error).replace("\n", "\\n"), status=2)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wanted
        return 128 + CLOSED_PIPE
    except (RankError, OSError) as error:
        return _fail(str(error), status=1)
    except Stopped as stopped:
        return _fail(str(stopped), stopped.status)
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return _fail("memory ran out: close other programs, or use a larger machine", status=2)


def build_parser(course_only: bool = False) -> Parser:
    parser = Parser(prog="minitrain", description="Train a language model, and use it.")
    parser.add_argument("--version", action="version", version=version("minitrain"))
    commands = parser.add_subparsers(required=True)

    if not course_only:
        # Imported late, since these load torch, which is slow.
        from minitrain.cli import compare, evaluate, export, plan, sample, train

        for module in (train, evaluate, sample, export, compare, plan):
            module.add_command(commands)
    course = commands.add_parser("course", help="set, solve and grade the book's exercises")
    add_course_commands(course.add_subparsers(required=True))
    return parser


def _fail(message: str, status: int) -> int:
    with suppress(OSError):
        say(end="")  # if the terminal has closed, this drops what a progress bar left unwritten
    warn(f"minitrain: {message}")
    return status
