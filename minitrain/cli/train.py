"""`minitrain train`."""

from typing import Any

from minitrain.cli.sample import SampleConfig, print_continuation, print_sample
from minitrain.terminal import say
from minitrain.trainer.allocator import trim
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.job import Finished, run_job
from minitrain.trainer.pretrained import Pretrained

# A resumed run keeps its flags, so each of these has a form with --no- as well.
SWITCHES = ("loss_chunk", "step_in_backward", "offload", "max_memory", "tensorboard")
SLOW_SAMPLE = 20  # tokens, if for each all the weights are read from the disk, or decoded


def add_command(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a model on text or on examples")
    parser.set_defaults(command=train)
    parser.add_flags(TrainConfig)
    group = parser.add_argument_group("resuming")
    group.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, or the last in runs/"
    )
    for name in SWITCHES:
        off = {"action": "store_const", "const": getattr(TrainConfig, name), "dest": name}
        parser.add_flag(f"no_{name}", None, group, help="with --resume, go on without it", **off)


def train(resume: bool = False, **flags: Any) -> None:
    if finished := run_job(flags, resume):
        show_results(finished)


def show_results(finished: Finished) -> None:
    from minitrain.trainer.pictures import save_losses  # late, since matplotlib is slow to load

    run, question = finished
    metrics = run.metrics()
    save_losses(metrics, run.plot_file)
    before, after = metrics[0].get("val_loss_before"), metrics[-1].get("val_loss")
    if after is None:
        say("\nThere was nothing to validate on. A sample:\n")
    else:
        change = "" if before is None else f" (before → after: {before:.4f} → {after:.4f})"
        say(f"\nValidation loss {after:.4f}{change}. A sample:\n")
    trim()  # what training has freed, before the model is read again
    source, settings = Pretrained(str(run.path)), run.settings("train")
    length = SLOW_SAMPLE if settings.offload or settings.quantize else None
    if question:
        greedy, stops = SampleConfig(length=length, temperature=0), source.chat_format().stop_tokens
        print_continuation(source, greedy, question, shown=question, stops=stops)
    else:
        prompt = "def " if settings.data is None else ""  # the default data is Python
        print_sample(source, SampleConfig(prompt=prompt, length=length))
    say(f"\nThe weights, the metrics and {run.plot_file.name} are in {run.path}")
