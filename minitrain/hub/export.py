"""A trained model as a folder that `transformers` loads, or its adapter as one for `peft`."""

import json
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitrain.common.files import atomically
from minitrain.hub.architectures import Model, ModelConfig, architecture_of
from minitrain.hub.repository import GENERATION, MODEL, TOKENIZER, Conventions
from minitrain.hub.tokenizer import END_OF_TEXT
from minitrain.hub.weights import Weights, prefixed, write_model, write_tensors

FALLBACKS = ("bos_token", "eos_token", "unk_token", "bos_token_id", "eos_token_id")


def export_model(
    model: Model,
    tokenizer: str,
    folder: Path,
    conventions: Conventions | None = None,
    weights: Weights | None = None,
) -> None:
    """Write a model, with `tokenizer` as its tokenizer.json. With `weights`, it may be empty."""
    architecture = architecture_of(model.config)
    texts = _other_files(model.config, tokenizer, conventions)

    def as_theirs(name: str, tensor: Tensor) -> dict[str, Tensor]:
        theirs = prefixed(architecture.prefix, architecture.their_name(name))
        return {theirs: architecture.transposed(name, tensor)}

    named = dict(model.named_parameters())
    like = dict(ChainMap(*(as_theirs(name, parameter) for name, parameter in named.items())))
    groups = (as_theirs(name, weights.read(name) if weights else named[name]) for name in named)
    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / "model.safetensors") as draft:
        write_model(draft, like, groups)
    for name, text in texts.items():  # config.json comes last, as nothing loads without it
        (folder / name).write_bytes(text.encode())


def export_adapter(
    adapter: Mapping[str, Tensor],
    config: ModelConfig,
    tokenizer: str,
    folder: Path,
    conventions: Conventions,
    base: str,
    revision: str | None,
) -> None:
    """Write the `lora_A` and `lora_B` matrices in `adapter`, which adapt the model `base`."""
    architecture = architecture_of(config)
    tensors, layers = {}, set()
    for name, tensor in adapter.items():
        ours, _, kind = name.rpartition(".")
        theirs = architecture.prefix + architecture.their_name(f"{ours}.").removesuffix(".")
        tensors[f"base_model.model.{theirs}.{kind}.weight"] = tensor.float()
        layers.add(theirs.rpartition(".")[2])
    first = next(name for name in adapter if name.endswith("lora_A"))
    stored = architecture.transposed(first.replace("lora_A", "weight"), torch.empty(1, 2))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": len(adapter[first]),
        "lora_alpha": len(adapter[first]),
        "target_modules": sorted(layers),
        "fan_in_fan_out": stored.shape == (2, 1),  # peft's word for a base that stores (in, out)
    }
    texts = _other_files(config, tokenizer, conventions)
    del texts[MODEL]  # with a config.json, the folder would pass for a whole model
    texts["adapter_config.json"] = json.dumps(settings, indent=2) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / "adapter_model.safetensors") as draft:
        write_tensors(draft, tensors)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())


def _other_files(
    config: ModelConfig, tokenizer: str, conventions: Conventions | None
) -> dict[str, str]:
    """Return the text of each file that goes beside the weights, by its name."""
    parsed = json.loads(tokenizer)
    added = {token.pop("id"): token for token in parsed["added_tokens"]}
    special = {token["content"]: number for number, token in added.items()}
    described = architecture_of(config).their_config(config, special.get(END_OF_TEXT))
    # Only GPT-2's files mean its end of text when they leave a special token out.
    is_gpt2 = described["model_type"] == "gpt2"
    end = END_OF_TEXT if is_gpt2 and END_OF_TEXT in special else None
    ours: dict[str, dict[str, Any]] = {
        TOKENIZER: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": config.context,
            "model_input_names": ["input_ids", "attention_mask"],
            **dict.fromkeys(["bos_token", "eos_token", "unk_token"], end),
        },
        GENERATION: {},
        MODEL: described,
    }
    if parsed["model"].get("byte_fallback"):
        # llama.cpp reads SentencePiece's tokenizer.model, and looks here for tokens added later.
        ours[TOKENIZER]["added_tokens_decoder"] = added
    texts = {"tokenizer.json": tokenizer}
    for name, defaults in ours.items():
        said = (conventions or {}).get(name, {})
        if not is_gpt2 and any(map(_names_a_token, said)):  # what it left out stays out
            defaults = {key: value for key, value in defaults.items() if key not in FALLBACKS}
        if record := defaults | said:
            texts[name] = json.dumps(record, indent=2) + "\n"
    return texts


def _names_a_token(key: str) -> bool:
    return key.endswith(("_token", "_token_id"))
