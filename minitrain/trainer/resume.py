"""The settings of a resumed run: the saved ones, but for the flags that are given again."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from minitrain.errors import UserError
from minitrain.flags import spelled
from minitrain.hub.architectures import ModelConfig, name_of
from minitrain.inputs.dataset import Corpus
from minitrain.trainer.checkpoint import Checkpoint, checkpoints_in, step_of
from minitrain.trainer.config import AUTO, SHAPE, TrainConfig
from minitrain.trainer.machine import torchrun_ranks
from minitrain.trainer.run_folder import RunFolder


def find_run(out: str | None) -> RunFolder:
    """Return `out`, or else the last of runs/1, runs/2 and so on."""
    if out is not None:
        return RunFolder(Path(out))
    numbered = [path for path in Path("runs").glob("*") if path.name.isdecimal()]
    if not numbered:
        raise UserError("there is nothing in runs/ to resume: name the run with --out")
    return RunFolder(max(numbered, key=lambda path: int(path.name)))


def resumed_request(run: RunFolder, flags: dict[str, Any]) -> TrainConfig:
    saved, used = run.settings("request"), run.settings("train")
    has, remedy = f"{run.path} was trained with", ", or start a new run"
    check_same_shape(flags, saved.model, has, remedy, context=saved.context)
    for name in ("optimizer", "lora", "quantize"):  # they decide what the checkpoint holds
        if flags.get(name) not in (None, was := getattr(saved, name)):
            used_flag = spelled(name, was) if was else f"no --{name}"
            raise UserError(f"{has} {used_flag}: omit {spelled(name, flags[name])}{remedy}")
    source = flags.get("init_from", saved.init_from)
    # LoRA's base may have moved, and is known by its checksum.
    if not saved.lora and saved.init_from not in (source, portable(source)):
        raise UserError(f"{run.path} did not start from {source}: omit --init-from")

    if saved.init_from not in (source, portable(source)):
        saved = replace(saved, base_revision=None)
    if {"recompute", "activation_budget"} & flags.keys():
        saved = replace(saved, recompute=AUTO, activation_budget=None)
    saved = replace(saved, loss_chunk=used.loss_chunk)  # which --max-memory may have chosen
    if torchrun_ranks():
        saved = replace(saved, nproc=AUTO)
    request = replace(saved, **{k: x for k, x in flags.items() if k != "kv_heads"})  # it agrees
    if "micro_batch" not in flags:  # the same bits need the same size, so keep it while it fits
        assert used.micro_batch
        round_size = used.micro_batch * max(1, torchrun_ranks() or request.nproc or 1)
        fits = request.batch_size % round_size == 0
        request = replace(request, micro_batch=used.micro_batch if fits else None)
    return request


def check_same_shape(
    flags: dict[str, Any], model: ModelConfig, has: str, remedy: str = "", **more: int
) -> None:
    """Raise `UserError` if a flag is at odds with a model that exists. `has` says which that is."""
    shape: dict[str, Any] = {name: getattr(model, name) for name in SHAPE}
    shape |= {"architecture": name_of(model), "kv_heads": getattr(model, "kv_heads", model.heads)}
    for name, value in (shape | more).items():
        if flags.get(name) not in (None, value):
            flag = f"--{name.replace('_', '-')}"
            raise UserError(f"{flag} is {flags[name]}, but {has} {value}: omit {flag}{remedy}")


def check_nothing_is_lost(run: RunFolder, steps: int) -> None:
    """Raise `UserError` if going on would replace a finished model with a less trained one."""
    saved = checkpoints_in(run.checkpoint_folder)
    if run.finished_model() and not saved:
        raise UserError(
            f"{run.path} has a trained model, but no checkpoint to go on from: start a new run "
            f"with --init-from {run.path}"
        )
    done = max([run.finished_step(), *map(step_of, saved)])
    if steps < done:
        raise UserError(f"--steps is {steps}, but {run.path} has done {done}: use that or more")


def check_continues(
    run: RunFolder, checkpoint: Checkpoint, config: TrainConfig, corpus: Corpus
) -> None:
    """Raise `UserError` unless this is the model and the text that `checkpoint` came from."""
    if checkpoint.state.get("method", {}) != config.method:
        raise UserError(
            f"{checkpoint.path} was made by another method than {run.config_file} has, or from "
            "another base: restore that file"
        )
    for name, size in checkpoint.state["model"].items():
        if name != "dropout" and getattr(config.model, name, None) != size:
            raise UserError(
                f"the model's {name} is {size} in {checkpoint.path}, and not in {run.config_file}: "
                "restore that file"
            )
    if corpus.checksum != checkpoint.state["corpus"]:
        raise UserError(
            f"the corpus has changed: {corpus.name} is not the text that {run.path} was "
            f"trained on, or its --val-data differs: give the same again, or start a new run with "
            f"--init-from {run.path}"
        )


def changes(before: TrainConfig, after: TrainConfig) -> list[str]:
    """Describe the settings that differ."""
    old, new = asdict(before), asdict(after)
    flags = [setting.name for setting in fields(TrainConfig) if setting.metadata]
    paths = ("out", "data", "val_data", "init_from")
    differing = (name for name in flags if old[name] != new[name] and name not in paths)
    return [f"--{name.replace('_', '-')} {new[name]} (was {old[name]})" for name in differing]


def portable(name: str | None) -> str | None:
    """Spell a path so that it still holds in another working directory."""
    return str(Path(name).absolute()) if name and Path(name).exists() else name
