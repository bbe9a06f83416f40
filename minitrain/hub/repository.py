"""The files of a model: in a folder, or fetched from the Hugging Face Hub as they are needed."""

import json
from pathlib import Path
from typing import Any

from minitrain.errors import UserError
from minitrain.hub.extras import optional
from minitrain.hub.tensor_files import TensorFiles
from minitrain.hub.tokenizer import BytePairs
from minitrain.hub.weights import Spelling, Weights

SHORT_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}


class Repository:
    def __init__(self, source: str) -> None:
        self.source = source

    def tokenizer(self) -> BytePairs:
        files = [self.find("tokenizer.json")]
        if not all(files):
            files = [self.find("vocab.json"), self.find("merges.txt")]
        if not all(files):
            raise UserError(f"{self.source} has no tokenizer.json: save its tokenizer there too")
        return BytePairs(*filter(None, files))

    def weights(self, spelling: Spelling) -> Weights:
        names = ["model.safetensors"]
        if not self.find(*names) and (index := self.find("model.safetensors.index.json")):
            names = sorted(set(read_json(index).get("weight_map", {}).values()))
        try:
            files = TensorFiles([self.require(name) for name in names])
        except ValueError as error:
            raise UserError(f"{error}: restore it") from None
        has_prefix = any(name.startswith(spelling.PREFIX) for name in files.shapes)
        return Weights(files, spelling.PREFIX if has_prefix else "", spelling)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise UserError(
            f"{self.source} has no {name}: give --init-from a run, or a model that "
            "transformers has saved as safetensors"
        )

    def find(self, name: str) -> Path | None:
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    except ValueError:
        pass
    raise UserError(f"{path} is damaged: restore it")
