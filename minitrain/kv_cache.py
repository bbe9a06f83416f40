"""A key-value cache: the logits for the next token, without reading the whole text again.

Attention is causal, so a new token changes nothing at the positions before it. And all that it
needs from them is their keys and values. If each block keeps those, only the new token has to go
through the model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.llama import Llama, rotary_frequencies, rotation_at
from minitrain.loss import evaluating
from minitrain.model import GPT
from minitrain.torch_internals import has_forward_hooks


class KVCache:
    """The keys and values of one text. Use it with dropout and gradients off."""

    def __init__(self, model: GPT | Llama) -> None:
        self.model = model
        self.tokens: list[int] = []  # the text that has been read
        self.kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # by block

    def next_logits(self, tokens: list[int]) -> Tensor:
        """Return the logits after `tokens`. It is quick if they are the last call's plus one."""
        if tokens[:-1] != self.tokens:
            # This also happens when a window slides along a long text. Every token then has a new
            # position, and less before it, so none of the keys and values is right any more.
            self.tokens, self.kept = [], {}
        model, start = self.model, len(self.tokens)
        device = model.token_embedding.weight.device
        x = model.token_embedding(torch.tensor([tokens[start:]], device=device))
        positions = torch.arange(start, len(tokens), device=device)
        self.tokens = list(tokens)

        if isinstance(model, GPT):
            x, head = self._through_gpt(model, x, positions), model.token_embedding.weight
        else:
            x = self._through_llama(model, x, positions)
            head = (model.head or model.token_embedding).weight
        return F.linear(model.final_norm(x[0, -1]), head)  # only the last position predicts

    def _through_gpt(self, model: GPT, x: Tensor, positions: Tensor) -> Tensor:
        x = x + model.position_embedding(positions)
        block: Any
        for block in model.blocks:
            qkv = block.attention.qkv(block.attention_norm(x))
            by_head = qkv.unflatten(-1, (3 * model.config.heads, -1)).transpose(1, 2)
            x = x + self._attend(block, *by_head.chunk(3, dim=1))
            x = x + block.mlp(block.mlp_norm(x))
        return x

    def _through_llama(self, model: Llama, x: Tensor, positions: Tensor) -> Tensor:
        rotation = rotation_at(positions, rotary_frequencies(model.config), x.dtype)
        block: Any
        for block in model.blocks:
            x = x + self._attend(block, *block.attention.project(block.attention_norm(x), rotation))
            x = x + block.mlp(block.mlp_norm(x))
        return x

    def _attend(self, block: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The arguments are the new tokens', each as (1, its heads, new tokens, head width)."""
        is_first = block not in self.kept
        if not is_first:
            keys, values = self.kept[block]
            key, value = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
        self.kept[block] = key, value
        if is_first and key.is_cuda:
            # Not every GPU can fuse attention with shared heads, and a long prompt needs it fused.
            group = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        # The newest token may see all the others. `is_causal` would take it for position 0.
        y = F.scaled_dot_product_attention(query, key, value, is_causal=is_first, enable_gqa=True)
        return block.attention.out(y.transpose(1, 2).flatten(2))


def cache_for(model: nn.Module) -> KVCache | None:
    """Return a cache, if one can stand in for the model's `forward`, which it never calls."""
    if not isinstance(model, GPT | Llama) or any(map(has_forward_hooks, model.modules())):
        return None
    if "forward" in vars(model):  # it has been replaced, as by the ZeRO-3 page, which gathers there
        return None
    # Readers rewire these models, and the cache would not follow. So we try both on a few tokens.
    probe = [token % model.config.vocab_size for token in (3, 1, 4)][: model.config.context]
    with evaluating(model):
        expected = model(torch.tensor([probe], device=next(model.parameters()).device))[0, -1]
        try:
            error = (KVCache(model).next_logits(probe) - expected).abs().max()
        except (AttributeError, IndexError, TypeError, RuntimeError):  # a layer is gone or reshaped
            return None
    # Rounding changes the last digits. Half of them must agree.
    agrees = error <= torch.finfo(expected.dtype).eps ** 0.5 * expected.abs().max()
    return KVCache(model) if agrees else None
