"""The folder that a run leaves behind. docs/run-folder.md describes its files."""

import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor, nn

from minitrain.architectures import ARCHITECTURES, DEFAULT, architecture_of
from minitrain.architectures.interface import ModelConfig
from minitrain.errors import UserError
from minitrain.files import atomically, flush, is_vacant, write_text
from minitrain.hub.tensor_files import TensorFiles, write_tensors
from minitrain.hub.tokenizer import BytePairs, Bytes, Tokenizer
from minitrain.hub.weights import Weights
from minitrain.trainer.checkpoint import Checkpoint, checkpoints_in, save_checkpoint, step_of
from minitrain.trainer.config import Settings, TrainConfig

FORMAT = 1
OPTIONAL = ("architecture", "model_options", "encoding")  # left out of config.json unless set


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.metrics_file = path / "metrics.jsonl"
        self.weights_file = path / "model.safetensors"
        self.tokenizer_file = path / "tokenizer.json"
        self.plot_file = path / "loss.png"
        self.checkpoint_folder = path / "checkpoints"

    @classmethod
    def create(cls, request: TrainConfig, config: TrainConfig, prefix: str = "") -> "RunFolder":
        """Claim `config.out`, or else the first free one of runs/1, runs/2 and so on."""
        numbered = (Path("runs", f"{prefix}{number}") for number in itertools.count(1))
        for path in numbered if config.out is None else [Path(config.out)]:
            try:
                if cls(path)._claim(_settings_text(request, config)):
                    return cls(path)
            except OSError as error:
                raise UserError(
                    f"cannot write to {path} ({error.strerror}): choose another --out"
                ) from None
        resume = "add --resume to go on with it, or " if cls(path).config_file.exists() else ""
        raise UserError(f"{path} is not an empty folder: {resume}choose another --out")

    def _claim(self, settings: str) -> bool:
        if not is_vacant(self.path):
            return False
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with self.config_file.open("xb") as file:  # of two racers, one wins
                file.write(settings.encode())
        except FileExistsError:
            return False
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system lets go of the lock however this process ends."""
        self._record()
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another run is writing to {self.path}: stop that one first") from None
        try:
            yield
        finally:
            lock.release()

    def save_settings(self, request: TrainConfig, config: TrainConfig) -> None:
        write_text(self.config_file, _settings_text(request, config))

    def settings(self, key: str) -> TrainConfig:
        """Return the flags as given ("request"), or with all defaults filled in ("train")."""
        with self._reading_config():
            return (Settings if key == "train" else TrainConfig)(**self._record()[key])

    def model_config(self) -> ModelConfig:
        with self._reading_config():
            return model_config_in(self._record())

    def _record(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise UserError(f"{self.path} is not a run: give a folder that `minitrain train` made")
        with self._reading_config():
            record = json.loads(self.config_file.read_bytes())
            if record["format"] > FORMAT:
                raise UserError(f"{self.path} is in a newer format: upgrade minitrain")
        return record

    @contextmanager
    def _reading_config(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{self.config_file} is damaged, or is not minitrain's: restore it, or train again"
            ) from None

    def save_tokenizer(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Bytes):
            write_text(self.tokenizer_file, tokenizer.to_json())

    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_file.exists() or self.model_config().vocab_size != 256:
            return BytePairs(self.tokenizer_file)
        return Bytes()

    def log(self, figures: dict[str, Any]) -> None:
        with self.metrics_file.open("ab") as file:
            file.write(_line(figures).encode())

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics_file.read_bytes().splitlines()]

    def rewind(self, step: int, **figures: float) -> None:
        """Drop what was logged after `step`, and add `figures` to that step's line."""
        lines = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        kept = []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a crash can leave half a line
                record = json.loads(line)
                if record["step"] <= step:
                    kept.append(record)
        if figures:
            last = kept.pop() if kept and kept[-1]["step"] == step else {"step": step}
            kept.append(last | figures)
        write_text(self.metrics_file, "".join(map(_line, kept)))

    def save_checkpoint(
        self, step: int, groups: Iterable[dict[str, Tensor]], state: dict[str, Any]
    ) -> None:
        flush(self.metrics_file)  # the log must never be behind a checkpoint
        save_checkpoint(self.checkpoint_folder, step, groups, state)

    def save_weights(self, step: int, weights: dict[str, Tensor]) -> None:
        with atomically(self.weights_file) as draft:
            write_tensors(draft, weights, step=str(step))

    def newest_weights(self) -> Weights:
        """Return the final weights, or those of a checkpoint that is newer."""
        saved, final = checkpoints_in(self.checkpoint_folder), None
        if self.weights_file.is_file():
            try:
                final = TensorFiles([self.weights_file])
            except ValueError as error:
                raise UserError(f"{error}: --resume writes it again") from None
        # A finished run may have been made longer, and stopped on the way.
        if saved and (not final or int(final.notes.get("step", sys.maxsize)) < step_of(saved[-1])):
            print(f"{self.path} is not finished: using {saved[-1].name}", file=sys.stderr)
            return Checkpoint(saved[-1]).weights
        if not final:
            raise UserError(f"{self.weights_file} is missing: let the run finish, or --resume it")
        return Weights(final, "")

    def load_model(self) -> nn.Module:
        """Return the trained model, on the CPU."""
        config, weights = self.model_config(), self.newest_weights()
        model = architecture_of(config).build(config)
        if weights.first_misfit(model):
            raise UserError(f"{self.weights_file} is another model's: --resume writes it again")
        for name, parameter in model.named_parameters():
            weights.fill(name, parameter)
        return model


def is_run(record: dict[str, Any]) -> bool:
    """Tell a run's config.json from a model's on the Hub."""
    return "format" in record and "train" in record


def model_config_in(record: dict[str, Any]) -> ModelConfig:
    name = {"architecture": DEFAULT, **record["train"]}["architecture"]
    return ARCHITECTURES[name].config(**record["model"])


def _settings_text(request: TrainConfig, config: TrainConfig) -> str:
    usual = asdict(TrainConfig())
    parts = {
        key: {k: v for k, v in asdict(settings).items() if k not in OPTIONAL or v != usual[k]}
        for key, settings in {"train": config, "request": request}.items()
    }
    return json.dumps({"format": FORMAT, "model": asdict(config.model), **parts}, indent=2) + "\n"


def _line(figures: dict[str, Any]) -> str:
    """JSON has no NaN."""
    valid = {name: x if x is not None and math.isfinite(x) else None for name, x in figures.items()}
    return json.dumps(valid) + "\n"
