"""The kinds of model that we can train, load and export.

Each is a module that keeps its `config`, has `blocks`, `hidden_states` and a `token_embedding`, and
has a `head` if that is not tied to the embedding. It has no buffers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minitrain.hub import gpt2, llama
from minitrain.llama import Llama, LlamaConfig
from minitrain.llama import initialise as initialise_llama
from minitrain.model import GPT, GPTConfig
from minitrain.model import initialise as initialise_gpt

Model = GPT | Llama
ModelConfig = GPTConfig | LlamaConfig


@dataclass(frozen=True)
class Architecture:
    """One kind of model, and how `transformers` stores it. Each `Any` is this kind's config."""

    config: type[Any]
    build: Callable[[Any], Model]
    initialise: Callable[[str, Tensor, Any], None]  # draws the parameter of that name

    our_config: Callable[[dict[str, Any]], ModelConfig]  # from a config.json
    their_config: Callable[[Any, int | None], dict[str, Any]]  # given the end of text's token
    prefix: str  # it precedes their names, unless the model was saved without its head
    their_name: Callable[[str], str]
    transposed: Callable[[str, Tensor], Tensor]  # a view of our parameter as they store it, or back
    may_ignore: Callable[[str], bool]  # a stored tensor for which we have no place


DEFAULT = "gpt2"
ARCHITECTURES = {  # by the `model_type` in a config.json
    "gpt2": Architecture(
        config=GPTConfig,
        build=GPT,
        initialise=initialise_gpt,
        our_config=gpt2.our_config,
        their_config=gpt2.their_config,
        prefix="transformer.",
        their_name=gpt2.their_name,
        transposed=gpt2.transposed,
        # Its files often hold causal masks, or heads for other tasks. Neither changes a logit.
        may_ignore=lambda stored: True,
    ),
    "llama": Architecture(
        config=LlamaConfig,
        build=Llama,
        initialise=initialise_llama,
        our_config=llama.our_config,
        their_config=llama.their_config,
        prefix="model.",
        their_name=llama.their_name,
        transposed=lambda name, tensor: tensor,
        # Older files hold the rotary frequencies, which follow from the config.
        may_ignore=lambda stored: stored.endswith("rotary_emb.inv_freq"),
    ),
}


def name_of(config: ModelConfig) -> str:
    return next(name for name, entry in ARCHITECTURES.items() if isinstance(config, entry.config))


def architecture_of(config: ModelConfig) -> Architecture:
    return ARCHITECTURES[name_of(config)]


def from_hub(record: dict[str, Any]) -> ModelConfig:
    """Read a config.json of transformers', or raise `ValueError` saying why we cannot be it."""
    if (name := record.get("model_type")) not in list(ARCHITECTURES):
        raise ValueError(f"its model_type is {name!r}, not {' or '.join(map(repr, ARCHITECTURES))}")
    return ARCHITECTURES[name].our_config(record)


def head_name(config: ModelConfig) -> str:
    """Return the name of the output layer's weight, which may be the embedding."""
    is_tied = isinstance(config, GPTConfig) or config.tied
    return "token_embedding.weight" if is_tied else "head.weight"
