"""A trained model: one on the Hugging Face Hub, a folder of that kind, or a run."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from minitrain.architectures import ARCHITECTURES, architecture_of, from_hub
from minitrain.architectures.interface import ModelConfig
from minitrain.errors import UserError
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.configs import is_run, read_json
from minitrain.hub.conventions import Conventions, conventions_of
from minitrain.hub.repository import SHORT_NAMES, Repository
from minitrain.hub.tokenizer import Tokenizer
from minitrain.hub.weights import THEIR_HEAD, Weights
from minitrain.measure.formulas import FP32
from minitrain.trainer.adapters import MergedWeights
from minitrain.trainer.fit import machine_memory
from minitrain.trainer.loading import build_model, empty_model, head_name
from minitrain.trainer.run_folder import RunFolder


class Pretrained:
    """Only the model's `config` is fetched at first, so that one too large is refused early."""

    def __init__(self, source: str) -> None:
        self.source, self.files = source, Repository(source)
        path = self.files.config_file()
        record = read_json(path)
        self._run = RunFolder(path.parent) if is_run(record) else None
        try:
            self.config = self._run.model_config() if self._run else from_hub(record)
        except ValueError as error:
            known = " or ".join(f"{entry.title}'s" for entry in ARCHITECTURES.values())
            raise UserError(
                f"{source} is not supported, as {error}: use a model with {known} architecture"
            ) from None

    @classmethod
    def named(cls, name: str) -> "Pretrained":
        """Do not ask the Hub about what is surely a mistyped run, such as runs/77."""
        bare = name.partition("@")[0]
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", bare) and not Path(bare).parent.is_dir()
        is_folder = any(
            Path(name, file).is_file() for file in ("config.json", "adapter_config.json")
        )
        if is_folder or bare in SHORT_NAMES or is_hub_name:
            return cls(name)
        raise UserError(
            f"{name} is not a run: give a folder that `minitrain train` or transformers made, or a "
            "model's full name on the Hugging Face Hub"
        )

    def check_will_last(self) -> None:
        """An adapter needs its base for good, and a run keeps only its last two checkpoints."""
        if self._run and self.files.is_local and not self._run.weights_file.exists():
            raise UserError(
                f"{self.source} is not finished, so the weights that --lora would need for good "
                "will change: let it finish, or start from an export of it"
            )

    def tokenizer(self) -> Tokenizer:
        if self._run and not self.files.find("tokenizer.json") and self.config.vocab_size == 256:
            return self._run.tokenizer()
        tokenizer = self.files.tokenizer()
        if tokenizer.size > self.config.vocab_size:
            raise UserError(
                f"the tokenizer of {self.source} has {tokenizer.size:,} tokens, and the model only "
                f"{self.config.vocab_size:,}: save the model's own tokenizer there"
            )
        return tokenizer

    def conventions(self) -> Conventions:
        if not self._run:
            return conventions_of(self.files, self.config.vocab_size)
        self.files.optional(self._run.conventions_file.name)  # a run may be on the Hub too
        return self._run.conventions()

    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer(), self.conventions())

    def load_model(self) -> nn.Module:
        """Return the model, in fp32 on the CPU. A LoRA run's adapter is merged into it."""
        return build_model(self.config, self.weights())

    def model_for_inference(self, device: str = "cpu") -> nn.Module:
        """A model that was trained with `--offload`, or that would not fit, stays in its files."""
        weights = self.weights()
        if isinstance(weights, MergedWeights) and weights.quantize:
            return weights.unmerged_model(self.config, device)
        offloaded = self._run is not None and self._run.settings("train").offload is not None
        too_large = device == "cpu" and FP32 * self.config.parameter_count > machine_memory() / 2
        return build_model(self.config, weights, device, streamed=offloaded or too_large)

    def weights(self) -> Weights:
        if self._run:
            self.files.find(self._run.weights_file.name)  # which fetches that of a run on the Hub
            weights, run = self._run.weights(), self._run.settings("request")
            if not run.lora:
                return weights
            parts: dict[str, Any] = {"rank": run.lora, "quantize": run.quantize}
            return MergedWeights(weights.files, weights.prefix, base=base_of(self._run)[1], **parts)
        weights = self.files.weights(architecture_of(self.config).hub)
        if misfit := weights.first_misfit(empty_model(self.config).named_parameters()):
            raise UserError(
                f"{self.source} has no {misfit}, which its config.json calls for: "
                "save the model again"
            )
        if weights.has_another_head(head_name(self.config)):
            raise UserError(
                f"{self.source} is not supported, as its {THEIR_HEAD} differs from its embedding, "
                "though its config.json ties them: use a model in which they are one"
            )
        return weights


def checksum_of(weights: Weights, config: ModelConfig) -> str:
    return weights.checksum(sorted(name for name, _ in empty_model(config).named_parameters()))


def base_of(run: RunFolder, place: str | None = None) -> tuple[str, Weights]:
    """Find the weights that a LoRA run has adapted, which may have moved to another `place`."""
    request = run.settings("request")
    place, checksum = place or request.init_from or "", request.base_checksum
    remedy = (
        f"put it back, or run `minitrain train --resume --out {run.path} --init-from NEW_PLACE`"
    )
    is_gone = Path(place).is_absolute() and not Path(place).is_dir()
    if is_gone or Path(place).resolve() == run.path.resolve():
        raise UserError(f"{run.path} is only an adapter, and its base {place} is gone: {remedy}")
    if place == request.init_from and request.base_revision and not Path(place).is_dir():
        place = f"{place.partition('@')[0]}@{request.base_revision}"
    # A base that is a run may have been made longer since.
    for candidate in [*map(str, RunFolder(Path(place)).earlier_results()), place]:
        base = Pretrained(candidate)
        is_alike = replace(base.config, dropout=0) == replace(run.model_config(), dropout=0)
        if is_alike and checksum_of(weights := base.weights(), base.config) == checksum:
            return candidate, weights
    raise UserError(
        f"the base model has changed: {place} is not the one that {run.path} adapts: {remedy}"
    )
