"""What `--init-from` names: a model on the Hugging Face Hub, a folder of that kind, or a run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitrain.errors import UserError
from minitrain.hub import gpt2
from minitrain.hub.extras import optional
from minitrain.hub.tensor_files import TensorFiles
from minitrain.hub.tokenizer import BytePairs, Tokenizer
from minitrain.model import GPT, GPTConfig
from minitrain.trainer.run_folder import RunFolder

SHORT_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}


@dataclass(frozen=True)
class Weights:
    """A model's weights, still on the disk. `fill` reads one, and can be `Sharded`'s `init`."""

    files: TensorFiles
    prefix: str
    is_ours: bool  # or else the names and the matrices are GPT-2's way

    def stored_name(self, name: str) -> str:
        return self.prefix + (name if self.is_ours else gpt2.their_name(name))

    def as_ours(self, name: str, stored: Tensor) -> Tensor:
        return stored if self.is_ours else gpt2.turned(name, stored)

    @torch.no_grad()
    def fill(self, name: str, parameter: Tensor) -> None:
        parameter.copy_(self.as_ours(name, self.files.read(self.stored_name(name))))


class Pretrained:
    """Only the model's `config` is fetched at first, so that one too large is refused early."""

    def __init__(self, source: str) -> None:
        self.source, self._run = source, None
        path = self._require("config.json")
        record = _read_json(path)
        if "format" in record and "train" in record:
            self._run = RunFolder(path.parent)
            self.config: GPTConfig = self._run.model_config()
            return
        try:
            self.config = gpt2.our_config(record)
        except ValueError as error:
            raise UserError(
                f"{source} is not supported, as {error}: use a model with GPT-2's architecture"
            ) from None

    def tokenizer(self) -> Tokenizer:
        if self._run and not self._find("tokenizer.json") and self.config.vocab_size == 256:
            return self._run.tokenizer()
        files = [self._find("tokenizer.json")]
        if not all(files):
            files = [self._find("vocab.json"), self._find("merges.txt")]
        if not all(files):
            raise UserError(f"{self.source} has no tokenizer.json: save its tokenizer there too")
        tokenizer = BytePairs(*filter(None, files))
        if tokenizer.size > self.config.vocab_size:
            raise UserError(
                f"the tokenizer of {self.source} has {tokenizer.size:,} tokens, and the model only "
                f"{self.config.vocab_size:,}: save the model's own tokenizer there"
            )
        return tokenizer

    def weights(self) -> Weights:
        weights = Weights(
            *(self._run.newest_weights() if self._run else self._files()), bool(self._run)
        )
        with torch.device("meta"):
            for name, parameter in GPT(self.config).named_parameters():
                stored, shape = weights.stored_name(name), weights.as_ours(name, parameter).shape
                if weights.files.shapes.get(stored) != shape:
                    raise UserError(
                        f"{self.source} has no {stored} of shape {tuple(shape)}, which its "
                        "config.json calls for: save the model again"
                    )
        return weights

    def _files(self) -> tuple[TensorFiles, str]:
        names = ["model.safetensors"]
        if not self._find(*names) and (index := self._find("model.safetensors.index.json")):
            names = sorted(set(_read_json(index).get("weight_map", {}).values()))
        try:
            files = TensorFiles([self._require(name) for name in names])
        except ValueError as error:
            raise UserError(f"{error}: restore it") from None
        return files, "transformer." if "transformer.wte.weight" in files.shapes else ""

    def _require(self, name: str) -> Path:
        if path := self._find(name):
            return path
        raise UserError(
            f"{self.source} has no {name}: give --init-from a run, or a model that "
            "transformers has saved as safetensors"
        )

    def _find(self, name: str) -> Path | None:
        if Path(self.source).is_dir():
            return path if (path := Path(self.source, name)).is_file() else None
        hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(SHORT_NAMES.get(self.source, self.source), name))
        except errors.LocalEntryNotFoundError:
            raise UserError(
                f"cannot fetch {name} of {self.source}, which is not a folder, from the Hugging "
                "Face Hub: check the name and the network, or give --init-from a folder"
            ) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            raise UserError(
                f"{self.source} is neither a folder nor a model that you can read on the Hugging "
                "Face Hub: check the name"
            ) from None
        except Exception as error:  # each of the client's transports has errors of its own
            raise UserError(
                f"cannot fetch {name} of {self.source} ({error}): check the network, and try again"
            ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    except ValueError:
        pass
    raise UserError(f"{path} is damaged: restore it")
