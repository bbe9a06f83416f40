"""Writing text with a trained model, one token at a time, with a key-value cache."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from minitrain.llama import Llama
from minitrain.loss import evaluating
from minitrain.model import GPT

TEMPERATURE = 0.8


def generate(
    model: nn.Module, prompt: Tensor, length: int, temperature: float = TEMPERATURE, seed: int = 0
) -> Tensor:
    """Return the tokens of `prompt` followed by `length` new ones.

    A lower `temperature` favours likely tokens more; at 0 the likeliest is always taken.
    """
    with evaluating(model):
        return torch.tensor([*prompt.tolist(), *draw(model, prompt, length, temperature, seed)])


def draw(
    model: nn.Module,
    prompt: Tensor,
    length: int,
    temperature: float,
    seed: int,
    forbidden: Tensor | None = None,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Iterator[int]:
    """Yield each new token as soon as it is drawn. It is never one of the ids in `forbidden`."""
    if len(prompt) == 0:
        raise ValueError("the prompt needs at least one token")
    if not temperature >= 0:
        raise ValueError(f"temperature must be 0 or more, not {temperature}")
    if top_k is not None and not (isinstance(top_k, int) and top_k >= 1):
        raise ValueError(f"top_k must be a whole number, 1 or more, not {top_k}")
    if not 0 <= top_p <= 1:
        raise ValueError(f"top_p must be from 0 to 1, not {top_p}")
    config: Any = model.config
    generator = torch.Generator().manual_seed(seed)
    cache, modules = KVCache(model), list(model.modules())
    tokens = prompt.tolist()
    for _ in range(length):
        # Between two tokens the model is the caller's. Switching all its modules takes time.
        with evaluating(model) if any(m.training for m in modules) else torch.no_grad():
            logits = cache.next_logits(tokens[-config.context :]).cpu().double()
        if forbidden is not None:
            logits[forbidden] = -torch.inf
        if not logits.max().isfinite():
            raise FloatingPointError("the model's logits are not finite")
        if temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            logits = likeliest((logits - logits.max()) / temperature, top_k, top_p)
            probabilities = logits.softmax(dim=-1)
            tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
        yield tokens[-1]


def likeliest(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest whose chances add up to `top_p`.

    The others get a logit of minus infinity. A token that ties with the k-th stays.
    """
    if top_k is not None and top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        rising, tokens = logits.sort()
        is_in_tail = rising.softmax(dim=-1).cumsum(dim=-1) <= 1 - top_p
        is_in_tail[-1] = False  # there must be something to draw
        logits = logits.index_fill(0, tokens[is_in_tail], -torch.inf)
    return logits


class KVCache:
    """The logits for the next token, without computing the whole text again.

    Attention is causal, so a new token changes nothing at the positions before it. And all that it
    needs from them is their keys and values. So we call the model's own `forward`, with two
    changes: its blocks get only the newest position, and attention gets the kept keys and values.

    Use it with dropout and gradients off. A model that is no GPT or Llama reads the whole text.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.kept: deque[tuple[Tensor, Tensor]] = deque()  # keys and values, for each block in turn
        self.is_right: bool | None = None  # for this model, once `_agrees` has found out
        self._embedded = torch.empty(0)  # the text that they came from: (1, length, width)
        self._goes_on = False  # the text that is being read is that one, plus one token

    def next_logits(self, tokens: list[int]) -> Tensor:
        """Return the logits after `tokens`. It is quick if they are the last call's plus one."""
        model = self.model
        inputs = torch.tensor([tokens], device=next(model.parameters()).device)
        if not (isinstance(model, GPT | Llama) and hasattr(model, "final_norm")):
            return model(inputs)[0, -1]
        # Only the last position needs logits.
        with model.final_norm.register_forward_hook(lambda _, __, x: _last_position(x)):
            # Once the context is full, the window slides. Every token then gets a new position,
            # and has less before it, so no key or value would be right for the next call.
            if self.is_right is False or len(tokens) in (1, model.config.context):
                return model(inputs)[0, -1]
            logits = self._read(inputs)
            if self.is_right is None:
                self.is_right = self._agrees(inputs, logits)
            return logits

    def _read(self, inputs: Tensor) -> Tensor:
        """Run the model. It embeds all the tokens, which is cheap, and gets the positions right."""
        with ExitStack() as hooks, _ReplacedAttention(self._attend):
            for block in self.model.blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._before_block))
            return self.model(inputs)[0, -1]

    def _before_block(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if block is next(iter(self.model.blocks)):
            x, before = inputs[0], self._embedded
            self._goes_on = len(before) > 0 and torch.equal(x[:, :-1], before)
            self._embedded = x
            if not self._goes_on:
                self.kept.clear()
        return _last_position(inputs) if self._goes_on else inputs

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """The three are (1, their heads, positions, head width)."""
        keys, values = self._without_copies(key), self._without_copies(value)
        if self._goes_on:
            old_keys, old_values = self.kept.popleft()
            keys = key = torch.cat([old_keys, keys], dim=2)
            values = value = torch.cat([old_values, values], dim=2)
            # The newest token may see all the others. `is_causal` would take it for position 0.
            options |= {"is_causal": False, "enable_gqa": True}
        self.kept.append((keys, values))
        return F.scaled_dot_product_attention(query, key, value, **options)

    def _without_copies(self, heads: Tensor) -> Tensor:
        """On some GPUs a Llama repeats its shared heads (see `for_a_fused_kernel`). Keep one."""
        count = heads.shape[1]
        copies = count // getattr(self.model.config, "kv_heads", count)
        return heads[:, ::copies].clone() if copies > 1 else heads

    def _agrees(self, inputs: Tensor, logits: Tensor) -> bool:
        """Read the last token once more, through the cache, and compare with the `logits`.

        They differ if a hook or a changed layer looks at other positions than its own, outside
        attention. Such a model has to read the whole text for each token.
        """
        if len(self.kept) != len(self.model.blocks):  # its attention is not fused, or not causal
            return False
        self._embedded = self._embedded[:, :-1]
        self.kept = deque((keys[:, :, :-1], values[:, :, :-1]) for keys, values in self.kept)
        with suppress(IndexError, RuntimeError, TypeError):  # it may insist on those positions
            error = (self._read(inputs) - logits).abs().max()
            # Rounding changes the last digits. Half of them must agree.
            return bool(error <= torch.finfo(logits.dtype).eps ** 0.5 * logits.abs().max())
        return False


class _ReplacedAttention(TorchFunctionMode):
    """Inside this, a call of torch's fused causal attention goes to `attend`."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and kwargs.get("is_causal") and len(args) == 3:
            func = self.attend
        return func(*args, **kwargs)


def _last_position(value: Any) -> Any:
    """Cut a tensor (..., length, width) to length 1, or each in a tuple, such as a rotation."""
    return tuple(map(_last_position, value)) if isinstance(value, tuple) else value[..., -1:, :]
