"""The same model under two sets of names: ours, and those of GPT-2 in `transformers`."""

from typing import Any

from torch import Tensor

from minitrain.hub.configs import check_choices, size_in
from minitrain.model import GPTConfig

NAMES = {
    "token_embedding.": "wte.",
    "position_embedding.": "wpe.",
    "final_norm.": "ln_f.",
    "blocks.": "h.",
    "attention_norm.": "ln_1.",
    "attention.qkv.": "attn.c_attn.",
    "attention.out.": "attn.c_proj.",
    "mlp_norm.": "ln_2.",
    "mlp.up.": "mlp.c_fc.",
    "mlp.down.": "mlp.c_proj.",
}
SIZES = {  # ours, and theirs with its default
    "vocab_size": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
}
ALIASES = {  # transformers takes these too, and prefers them
    "n_positions": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
}
FIXED: dict[str, tuple[Any, ...]] = {  # the values that mean our architecture, the default first
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}


def their_name(name: str) -> str:
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    return name


def transposed(name: str, tensor: Tensor) -> Tensor:
    """Convert our parameter `name` either way. GPT-2 stores a linear layer's matrix transposed."""
    return tensor.T if name.startswith("blocks.") and tensor.dim() == 2 else tensor


def our_config(theirs: dict[str, Any]) -> GPTConfig:
    """Read a config.json, or raise `ValueError` saying why our GPT cannot be that model."""
    sizes: dict[str, Any] = {}
    for ours, (key, default) in SIZES.items():
        alias = ALIASES.get(key, key)
        sizes[ours] = size_in(theirs, alias if alias in theirs else key, default)
    config = GPTConfig(**sizes)
    check_choices(theirs, FIXED | {"n_inner": (4 * config.width, None)})
    return config


def their_config(config: GPTConfig, end_of_text: int | None) -> dict[str, Any]:
    """Return the config.json with which transformers builds this model."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{key: getattr(config, ours) for ours, (key, _) in SIZES.items()},
        "n_ctx": config.context,  # transformers has dropped it, but llama.cpp's converter asks
        **{key: allowed[0] for key, allowed in FIXED.items()},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], config.dropout),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text),
    }
