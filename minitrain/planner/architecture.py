"""The sizes of the model that a question names: a published one, a config.json, or a count."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from minitrain.cost.architectures import Sizes, sizes_of
from minitrain.hub.architectures import ARCHITECTURES, ModelConfig, from_hub
from minitrain.hub.configs import is_run
from minitrain.hub.llama import SIZES, our_shape
from minitrain.hub.repository import SHORT_NAMES, Repository
from minitrain.llama import LlamaConfig
from minitrain.model import GPTConfig
from minitrain.trainer.run_folder import model_config_in
from minitrain.trainer.sizes import parse_count

LARGEST = 10**15  # parameters


def gpt(config: ModelConfig) -> Sizes:
    """Return the sizes of a model that the trainer can train."""
    return sizes_of(config)


def llama_2(layers: int, heads: int, kv_heads: int, mlp_width: int) -> Sizes:
    shape = LlamaConfig(32000, 4096, layers, heads, 128 * heads, kv_heads=kv_heads, tied=False)
    return gpt(replace(shape, mlp_width=mlp_width))


def llama_3(layers: int, heads: int, mlp_width: int) -> Sizes:
    shape = LlamaConfig(128256, 8192, layers, heads, 128 * heads, kv_heads=8, tied=False)
    return gpt(replace(shape, mlp_width=mlp_width))


def of_size(parameters: int) -> Sizes:
    """Guess a GPT's shape from its size alone: about one block for every 128 of width."""
    if not 10**6 <= parameters <= LARGEST:
        raise ValueError(f"{parameters:,} parameters are out of range: use 1M to 1000T")
    heads = max(2, round((parameters * 128 / 12) ** (1 / 3) / 64))
    width = 64 * heads
    vocabulary = min(32_000, parameters // (4 * width))
    root = vocabulary * width
    layers = max(1, round((parameters - root) / (12 * width**2)))
    config = GPTConfig(vocabulary, 2048, layers, heads, width)
    return Sizes(config, parameters, root, (parameters - root) // layers, 4 * width)


PRESETS = {
    "gpt2": gpt(GPTConfig(50257, 1024, layers=12, heads=12, width=768)),
    "gpt2-medium": gpt(GPTConfig(50257, 1024, layers=24, heads=16, width=1024)),
    "gpt2-large": gpt(GPTConfig(50257, 1024, layers=36, heads=20, width=1280)),
    "gpt2-xl": gpt(GPTConfig(50257, 1024, layers=48, heads=25, width=1600)),
    "llama-2-7b": llama_2(layers=32, heads=32, kv_heads=32, mlp_width=11008),
    "llama-2-13b": llama_2(layers=40, heads=40, kv_heads=40, mlp_width=13824),
    # Its weights were never released. This is the shape of Code Llama 34B.
    "llama-2-34b": llama_2(layers=48, heads=64, kv_heads=8, mlp_width=22016),
    "llama-2-70b": llama_2(layers=80, heads=64, kv_heads=8, mlp_width=28672),
    "llama-3-8b": llama_3(layers=32, heads=32, mlp_width=14336),
    "llama-3-70b": llama_3(layers=80, heads=64, mlp_width=28672),
    "llama-3-405b": llama_3(layers=126, heads=128, mlp_width=53248),
}
ON_THE_HUB = {name: f"openai-community/{name}" for name in PRESETS if name.startswith("gpt2")}
ON_THE_HUB |= {f"llama-2-{n}b": f"meta-llama/Llama-2-{n}b-hf" for n in (7, 13, 70)}
ON_THE_HUB |= {f"llama-3-{n}b": f"meta-llama/Llama-3.1-{n}B" for n in (8, 70, 405)}
LLAMA_3_POSITIONS = 131_072  # its presets have the shorter context of most of its training


def find_architecture(name: str) -> Sizes:
    """Read a preset, a config.json or where one is, or a count. Raise `ValueError` for the rest."""
    if preset := _preset(name):
        return PRESETS[preset]
    if path := _config_file(name):
        try:
            if (model := _from_config(json.loads(path.read_bytes()))).parameters > LARGEST:
                raise ValueError("it has more than 1000T parameters")
            return model
        except KeyError as error:
            raise ValueError(f"{path} has no {error}: use a model's config.json") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"cannot use {path} ({error}): mend it, or give a count such as 7B"
            ) from None
    try:
        count = parse_count(name)
    except ValueError:
        raise ValueError(
            f"{name!r} is unknown: use a count such as 7B, a config.json, a name on the Hub, or "
            + ", ".join(PRESETS)
        ) from None
    return of_size(count)


def trainable_source(name: str, context: int) -> str | None:
    """Return what `minitrain train --init-from` takes for this model, if it allows this context."""
    if preset := _preset(name):
        longest = LLAMA_3_POSITIONS if "llama-3" in preset else PRESETS[preset].config.context
        return ON_THE_HUB.get(preset) if context <= longest else None
    if not (path := _config_file(name)) or path.name != "config.json":
        return None
    try:
        if not is_run(record := json.loads(path.read_bytes())):
            from_hub(record)
    except (ValueError, KeyError):
        return None
    if context > _from_config(record).config.context:
        return None
    return str(path.parent) if Path(name).is_file() else name


def _preset(name: str) -> str | None:
    """Meta's models are behind a licence on the Hub, so their names there lead here too."""
    spellings = {
        _plain(x): preset for preset in PRESETS for x in (preset, ON_THE_HUB.get(preset, preset))
    }
    return spellings.get(_plain(name))


def _config_file(name: str) -> Path | None:
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if path.is_file():
        return path
    # A mistyped path is not worth a request to the Hub.
    is_path = name.endswith(".json") or Path(name.partition("/")[0]).exists()
    if name in SHORT_NAMES or (re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not is_path):
        return Repository(name).find("config.json")
    return None


def _from_config(record: dict[str, Any]) -> Sizes:
    if is_run(record):
        return gpt(replace(model_config_in(record), dropout=0.0))
    kind = record["model_type"]
    if kind in ("llama", "mistral", "qwen2"):  # how they rotate, and the like, changes no cost
        keys = [*(key for key, _ in SIZES.values()), "num_key_value_heads"]
        if missing := [key for key in keys if kind != "llama" and key not in record]:
            raise KeyError(missing[0])  # a Llama's default would be wrong for it
        model = gpt(shape := our_shape(record))
        biases = (shape.heads + 2 * shape.kv_heads) * shape.head_width if kind == "qwen2" else 0
        return replace(model, parameters=model.parameters + shape.layers * biases)
    if kind not in ARCHITECTURES:
        raise ValueError(f"its model_type is {kind!r}, not gpt2, llama, mistral or qwen2")
    return gpt(replace(from_hub(record), dropout=0.0))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
