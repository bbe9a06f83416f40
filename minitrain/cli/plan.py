"""`minitrain plan`: the memory, time and cost of a large run."""

from pathlib import Path
from typing import Any

from minitrain.planner import report
from minitrain.planner.architecture import trainable_source
from minitrain.planner.estimate import estimate_all
from minitrain.planner.question import Question
from minitrain.terminal import say


def add_command(commands: Any) -> None:
    parser = commands.add_parser("plan", help="estimate the memory, time and cost of a large run")
    parser.set_defaults(command=plan)
    parser.add_flags(Question)
    parser.add_argument("--all", action="store_true", dest="every_mix", help="also list every mix")
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also save a picture")


def plan(
    as_json: bool = False, plot: Path | None = None, every_mix: bool = False, **flags: Any
) -> None:
    question = Question(**flags)
    job = question.job()
    source = trainable_source(question.model, job.model.config.context)
    estimates = estimate_all(job)
    if plot is not None:
        from minitrain.planner.picture import save_estimates

        save_estimates(job, estimates, plot)
    if as_json:
        say(report.as_json(job, estimates, source))
    else:
        say(report.as_text(job, estimates, source, every_mix))
