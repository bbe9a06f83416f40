"""The flags of the commands that train, use and plan a model."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from minitrain.commands import compare, evaluate, export, plan, sample, train
from minitrain.planner.question import Question
from minitrain.trainer import compare as comparison
from minitrain.trainer import ladder_command
from minitrain.trainer.options import TrainConfig, spelled
from minitrain.trainer.writing import Writer

TOPICS = {  # the order of `train --help`
    "data": "data val_data columns data_format encoding context",
    "model": "init_from architecture layers heads kv_heads width dropout",
    "learning": "steps epochs batch_size lr warmup weight_decay clip seed",
    "saving memory": "micro_batch precision recompute activation_budget zero loss_chunk "
    "step_in_backward offload max_memory",
    "fewer bits, or fewer weights": "optimizer lora quantize",
    "machine": "nproc threads device",
    "records": "out eval_every save_every tensorboard",
}
# A resumed run keeps its flags, so each of these has a form with --no- as well.
SWITCHES = ("loss_chunk", "step_in_backward", "offload", "max_memory", "tensorboard")
SETTINGS = {setting.name: setting for setting in fields(TrainConfig)}
MODEL = "a run, a folder that transformers saved, or a name on the Hugging Face Hub"


def add_training_commands(commands: Any) -> None:
    trainer = commands.add_parser("train", help="train a model on text or on examples")
    trainer.set_defaults(command=train)
    for topic, names in TOPICS.items():
        group = trainer.add_argument_group(topic)
        for name in names.split():
            trainer.add_flag(name, SETTINGS[name].default, group, **SETTINGS[name].metadata)
    group.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, or the last in runs/"
    )
    for name in SWITCHES:
        off = {"action": "store_const", "const": SETTINGS[name].default, "dest": name}
        trainer.add_flag(f"no_{name}", None, group, help="with --resume, go on without it", **off)

    evaluator = commands.add_parser("eval", help="measure a model's loss on the whole of a file")
    evaluator.set_defaults(command=evaluate)
    evaluator.add_argument("model", metavar="MODEL", help=MODEL)
    evaluator.add_argument(
        "--data", required=True, metavar="PATH", help="text, or records in JSON, CSV or parquet"
    )
    for name in ("columns", "data_format", "encoding", "device"):
        evaluator.add_flag(name, SETTINGS[name].default, **SETTINGS[name].metadata)
    window = "tokens in a sequence (default: the model's, up to 1024 of text or 8192 of an example)"
    evaluator.add_flag("context", None, type=int, help=window)
    evaluator.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    sampler = commands.add_parser("sample", help="write text or a reply with a trained model")
    sampler.set_defaults(command=sample)
    sampler.add_argument("model", metavar="MODEL", help=MODEL)
    for setting in fields(Writer):
        sampler.add_flag(setting.name, setting.default, **setting.metadata)

    exporter = commands.add_parser("export", help="write a trained model for transformers")
    exporter.set_defaults(command=export)
    exporter.add_argument("run", type=Path, metavar="RUN", help="the folder of a run")
    exporter.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    exporter.add_argument(
        "--adapter", action="store_true", help="of a --lora run, write only the adapter, for peft"
    )

    comparer = commands.add_parser("compare", help="measure each technique on one model")
    comparer.set_defaults(command=compare)
    changed: dict[str, dict[str, Any]] = {
        "out": {"help": "a new folder for the figures (default: runs/compare-1, ...)"},
        "precision": {"help": "the half type to try", "choices": ["fp16", "bf16"]},
        "steps": {"help": "optimizer steps"},
        "context": {"help": "the most tokens in a sequence"},
        "lr": {"help": "the peak learning rate"},
        "nproc": {"help": "ranks: the world size of every side"},
    }
    for name in " ".join(TOPICS.values()).split():
        if name in comparison.FLAGS:
            options = {**SETTINGS[name].metadata, **changed.get(name, {})}
            comparer.add_flag(name, getattr(comparison.DEFAULTS, name), **options)
    _add_ladder(comparer)

    planner = commands.add_parser("plan", help="estimate the memory, time and cost of a large run")
    planner.set_defaults(command=plan)
    for setting in fields(Question):
        planner.add_flag(setting.name, setting.default, **setting.metadata)
    planner.add_argument("--all", action="store_true", dest="every_mix", help="also list every mix")
    planner.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    planner.add_argument("--plot", type=Path, metavar="FILE", help="also save a picture")


def _add_ladder(comparer: Any) -> None:
    usual = ladder_command.DEFAULTS
    own = (
        spelled(name, getattr(usual, name)) for name in ("steps", "width", "lr", "nproc", "clip")
    )
    group = comparer.add_argument_group("the ladder", f"Its own defaults are {' '.join(own)}.")
    group.add_argument(
        "--ladder", action="store_true", help="add one saving after another, down to QLoRA"
    )
    meanings = {
        "init_from": "the model to fine-tune (default: a small one that is trained first)",
        "val_data": SETTINGS["val_data"].metadata["help"],
        "lora": "the rank of LoRA's rungs",
        "loss_chunk": "the chunk of the rungs that have one",
        "offload": "the folder of the offloaded rung (default: this one)",
    }
    for name, meaning in meanings.items():
        options = {**SETTINGS[name].metadata, "help": meaning}
        comparer.add_flag(name, getattr(usual, name), group, **options)
    seeds = "how many times to train the first rung, to show the spread of the loss"
    comparer.add_flag("seeds", ladder_command.SEEDS, group, type=int, help=seeds)
