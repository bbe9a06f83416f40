"""The files of a model: in a folder, or fetched from the Hugging Face Hub as they are needed."""

from pathlib import Path
from typing import Any

from minitrain.errors import UserError
from minitrain.extras import optional
from minitrain.hub.configs import read_json
from minitrain.hub.tensor_files import TensorFiles
from minitrain.hub.tokenizer import BytePairs
from minitrain.hub.weights import THEIR_HEAD, Spelling, Weights
from minitrain.terminal import warn

SHORT_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}
INDEX = "model.safetensors.index.json"


class Repository:
    """`source` is a folder, or a name on the Hub. That may end in `@` and a branch or a commit."""

    def __init__(self, source: str) -> None:
        name, _, revision = source.partition("@")
        self.source, self.revision = source, revision or None
        self.hub_name, self.is_local = SHORT_NAMES.get(name, name), Path(source).is_dir()

    def tokenizer(self) -> BytePairs:
        if whole := self.find("tokenizer.json"):
            tokenizer = BytePairs(whole)
            if tokenizer.is_sentencepiece:
                self._follow_transformers(tokenizer)
            return tokenizer
        files = [self.find("vocab.json"), self.find("merges.txt")]
        if not all(files):
            raise UserError(f"{self.source} has no tokenizer.json: save its tokenizer there too")
        added = self.optional_json("added_tokens.json")  # such as a pad token, with its id
        return BytePairs(*filter(None, files), added=added)

    def _follow_transformers(self, tokenizer: BytePairs) -> None:
        """Its `LlamaTokenizer` marks spaces by these settings, whatever tokenizer.json says."""
        tokenizer.sentencepiece = self.optional("tokenizer.model")
        settings = self.optional_json("tokenizer_config.json")
        if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
            scheme = "always" if settings.get("legacy") else "first"
            tokenizer.mark_spaces("never" if settings.get("add_prefix_space") is False else scheme)

    def weights(self, spelling: Spelling) -> Weights:
        names = ["model.safetensors"]
        # Offline, nothing says that the single file does not exist. The shards' index does.
        has_shards = self._cached(INDEX) and not self._cached(*names)
        if (has_shards or not self.find(*names)) and (index := self.find(INDEX)):
            places = read_json(index).get("weight_map", {})
            names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
            if not names or not all(map(str.isprintable, names)):
                raise UserError(f"the weight_map of {index} is damaged: restore it")
        try:
            files = TensorFiles([self.require(name) for name in names])
        except ValueError as error:
            raise UserError(f"{error}: restore it") from None
        theirs = read_json(self.require("config.json"))
        if unused := spelling.unused(files.shapes, theirs):
            raise UserError(
                f"{self.source} is not supported, as it has a tensor that its config.json does "
                f"not call for, {min(unused)}: use a model whose files agree"
            )
        # Of a matrix with two names, safetensors keeps only one, and that may be the head's.
        embedding = spelling.PREFIX + spelling.their_name("token_embedding.weight")
        is_tied = getattr(spelling.our_config(theirs), "tied", True)
        if (
            is_tied
            and THEIR_HEAD in files.shapes
            and not any(map(embedding.endswith, files.shapes))
        ):
            files.add_name(embedding, THEIR_HEAD)
        has_prefix = any(name.startswith(spelling.PREFIX) for name in files.shapes)
        return Weights(files, spelling.PREFIX if has_prefix else "", spelling)

    def config_file(self) -> Path:
        """Find config.json. All later files are then of the same commit, whatever the Hub gets."""
        if not (path := self.find("config.json")) and self.find("adapter_config.json"):
            base = self.optional_json("adapter_config.json").get("base_model_name_or_path")
            raise UserError(
                f"{self.source} is only an adapter for {base}: give the run that it came from, or "
                "the model with the adapter merged in, as peft's merge_and_unload makes it"
            )
        path = path or self.require("config.json")
        if not self.is_local:
            self.revision = path.parent.name  # the Hub's client names the folder after the commit
        return path

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise UserError(
            f"{self.source} has no {name}: give --init-from a run, or a model that "
            "transformers has saved as safetensors"
        )

    def optional(self, name: str) -> Path | None:
        """Find a file that training can do without, even if the Hub is out of reach."""
        try:
            return self.find(name)
        except UserError:
            if self._in_cache(name) is None:  # or else the cache knows that there is no such file
                warn(f"minitrain: warning: cannot fetch {name}, if {self.source} has one")
            return None

    def _in_cache(self, name: str) -> Any:
        """Return the file's path, or a mark that there is no such file, or None if that is open."""
        hub = optional("huggingface_hub")
        return hub.try_to_load_from_cache(self.hub_name, name, revision=self.revision)

    def _cached(self, name: str) -> bool:
        return not self.is_local and isinstance(self._in_cache(name), str)

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self.optional(name)) else {}

    def find(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.source, name)).is_file() else None
        hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.hub_name, name, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            # A mirror of the Hub says that a file is not there with a bare 404.
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == 404 and name != "config.json":
                return None
            raise UserError(
                f"cannot fetch {name} of {self.source}, which is not a folder, from the Hugging "
                "Face Hub: check the name and the network, or give a folder"
            ) from None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise UserError(
                f"{self.source} is only for those who accept its licence: do so on its page of the "
                "Hugging Face Hub, and then run `hf auth login`"
            ) from None
        except errors.RevisionNotFoundError:
            raise UserError(f"{self.hub_name} has no revision {self.revision}: check it") from None
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            raise UserError(
                f"{self.source} is neither a folder nor a model that you can read on the Hugging "
                "Face Hub: check the name"
            ) from None
        except Exception as error:  # each of the client's transports has errors of its own
            raise UserError(
                f"cannot fetch {name} of {self.source} ({error}): check the network, and try again"
            ) from None
