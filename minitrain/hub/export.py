"""A trained model as a folder that `transformers` loads."""

import json
from collections import ChainMap
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from minitrain.files import atomically
from minitrain.hub.conventions import GENERATION, MODEL, TOKENIZER, Conventions
from minitrain.hub.tensor_files import write_model
from minitrain.hub.tokenizer import END_OF_TEXT
from minitrain.hub.weights import Spelling, Weights, prefixed

FALLBACKS = ("bos_token", "eos_token", "unk_token", "bos_token_id", "eos_token_id")


def export_model(
    model: nn.Module,
    spelling: Spelling,
    tokenizer: str,
    folder: Path,
    conventions: Conventions | None = None,
    weights: Weights | None = None,
) -> None:
    """`tokenizer` is the text of a tokenizer.json. With `weights`, the model needs only shapes."""
    texts = other_files(model.config, spelling, tokenizer, conventions)

    def as_theirs(name: str, tensor: Tensor) -> dict[str, Tensor]:
        return {prefixed(spelling.PREFIX, spelling.their_name(name)): spelling.turned(name, tensor)}

    named = dict(model.named_parameters())
    like = dict(ChainMap(*(as_theirs(name, parameter) for name, parameter in named.items())))
    groups = (as_theirs(name, weights.read(name) if weights else named[name]) for name in named)
    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / "model.safetensors") as draft:
        write_model(draft, like, groups)
    for name, text in texts.items():  # config.json comes last, as nothing loads without it
        (folder / name).write_bytes(text.encode())


def other_files(
    config: Any, spelling: Spelling, tokenizer: str, conventions: Conventions | None
) -> dict[str, str]:
    """Return the text of each file that goes beside the weights, by its name."""
    parsed = json.loads(tokenizer)
    added = {token.pop("id"): token for token in parsed["added_tokens"]}
    special = {token["content"]: number for number, token in added.items()}
    described = spelling.their_config(config, special.get(END_OF_TEXT))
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
