"""`minitrain compare`."""

import json
from dataclasses import asdict, replace
from typing import Any

from minitrain.errors import UserError
from minitrain.files import emptied_on_failure, write_text
from minitrain.flags import spelled
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.configs import read_json
from minitrain.hub.tokenizer import Bytes
from minitrain.terminal import say
from minitrain.trainer import compare as comparison
from minitrain.trainer import ladder_command
from minitrain.trainer.fit import explaining_memory
from minitrain.trainer.ladder_command import ONLY_FOR_LADDER, run_ladder
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.start import with_data


def add_command(commands: Any) -> None:
    parser = commands.add_parser("compare", help="measure each technique on one model")
    parser.set_defaults(command=compare)
    parser.add_flags(
        comparison.DEFAULTS,
        comparison.FLAGS,
        out={"help": "a new folder for the figures (default: runs/compare-1, ...)"},
        precision={"help": "the half type to try", "choices": ["fp16", "bf16"]},
        steps={"help": "optimizer steps"},
        context={"help": "the most tokens in a sequence"},
        lr={"help": "the peak learning rate"},
        nproc={"help": "ranks: the world size of every side"},
    )
    usual = ladder_command.DEFAULTS
    own = (
        spelled(name, getattr(usual, name)) for name in ("steps", "width", "lr", "nproc", "clip")
    )
    group = parser.add_argument_group("the ladder", f"Its own defaults are {' '.join(own)}.")
    group.add_argument(
        "--ladder", action="store_true", help="add one saving after another, down to QLoRA"
    )
    parser.add_flags(
        usual,
        ONLY_FOR_LADDER,
        group,
        init_from={"help": "the model to fine-tune (default: a small one that is trained first)"},
        lora={"help": "the rank of LoRA's rungs"},
        loss_chunk={"help": "the chunk of the rungs that have one"},
        offload={"help": "the folder of the offloaded rung (default: this one)"},
    )
    seeds = "how many times to train the first rung, to show the spread of the loss"
    parser.add_flag("seeds", ladder_command.SEEDS, group, type=int, help=seeds)


def compare(ladder: bool = False, **flags: Any) -> None:
    if ladder:
        return compare_rungs(**flags)
    if name := next((name for name in ONLY_FOR_LADDER if name in flags), None):
        raise UserError(f"{spelled(name, flags[name])} is for the ladder: add --ladder")
    request = replace(comparison.DEFAULTS, **flags)
    ranks = comparison.make_sides(request)["plain"].ranks_in_words  # which checks the flags
    request, corpus = with_data(request, ChatFormat(Bytes(), {}), flags)
    corpus.held_out()
    title = f"{request.model.parameter_count:,} parameters, {request.steps} steps, {ranks}"
    sides = comparison.make_sides(request)
    folder = RunFolder.create(request, sides["all together"], prefix="compare-").path
    with emptied_on_failure(folder), explaining_memory(sides["plain"]):
        say("\n".join([f"Training {len(sides)} ways: {title}", *corpus.notes]))
        outcomes = comparison.run_sides(sides, corpus)
    from minitrain.cli.pictures import save_comparison

    figures = {name: asdict(outcome) for name, outcome in outcomes.items()}
    write_text(folder / "compare.json", json.dumps(figures, indent=2) + "\n")
    save_comparison(figures, title, folder / "compare.png")
    say(f"{comparison.table(outcomes)}\n\ncompare.json and compare.png are in {folder}")


def compare_rungs(**flags: Any) -> None:
    folder = run_ladder(**flags)
    from minitrain.cli.pictures import save_ladder

    save_ladder(read_json(folder / "ladder.json"), folder / "ladder.png")
    say(f"ladder.json and ladder.png are in {folder}")
