"""Tensor parallelism: all ranks work on the same tokens, each with a slice of every matrix.

    split_llama(model, group)  # in place. Give all ranks of the group the same seed and batches.
    split_cross_entropy(model(inputs), targets, vocab_size, group).mean().backward()

Left out: sequence parallelism, overlap, master weights, and joining the slices again to save them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

Group = dist.ProcessGroup | None  # None stands for all the ranks


class CopyToRanks(torch.autograd.Function):
    """The way into a split region. Every rank uses `x`, so each finds a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return SumOverRanks.apply(gradient, ctx.group), None


class SumOverRanks(torch.autograd.Function):
    """The way out. Each term of a sum has the sum's gradient, which every rank has already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)  # others may still need `x`
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def own_range(count: int, group: Group) -> range:
    """Return this rank's share of `count` things. The first ranks get any that are left over."""
    rank, (each, extra) = dist.get_rank(group), divmod(count, dist.get_world_size(group))
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def keep_slice(weight: Any, dim: int, group: Group, parts: int = 1) -> None:
    """Shrink a parameter to this rank's share of `dim`, or of each of its equal `parts`."""
    own = own_range(weight.shape[dim] // parts, group)
    slices = [part.narrow(dim, own.start, len(own)) for part in weight.data.chunk(parts, dim)]
    weight.data, weight.is_split = torch.cat(slices, dim), True  # a copy, so the rest is freed


def split_layers(
    module: Any, columns: Sequence[Any], row: Any, group: Group = None, parts: int = 1
) -> None:
    """Split the region of a module that starts at the linear `columns`, and ends at `row`."""
    copies: dict[Tensor, Tensor] = {}  # columns with the same input then share one all-reduce

    def start(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if input not in copies:  # a copy of a copy would have its gradient summed twice
            copies[input] = input if is_copy(input.grad_fn) else CopyToRanks.apply(input, group)
        return forward(copies[input])

    def finish(input: Tensor) -> Tensor:
        copies.clear()
        check_region(input, module)
        total = SumOverRanks.apply(F.linear(input, row.weight), group)
        return total if row.bias is None else total + row.bias  # after the sum, to count once

    for layer in columns:  # each rank makes some of the outputs. `parts` is 3 for a fused qkv.
        for parameter in layer.parameters():
            keep_slice(parameter, 0, group, parts)
        layer.forward = partial(start, layer.forward)
    keep_slice(row.weight, 1, group)  # those outputs are just the inputs that this slice needs
    row.forward = finish
    module.register_forward_pre_hook(lambda *_: copies.clear())  # a call may stop before `row`


def is_copy(node: Any) -> bool:
    """Say whether a node of autograd's graph is the backward of `CopyToRanks`."""
    return node is not None and node.name() == "CopyToRanksBackward"


def check_region(end: Tensor, module: nn.Module) -> None:
    """Follow autograd's graph back from `end`. Each path must reach a slice or a `CopyToRanks`."""
    nodes: list[Any] = [end.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or is_copy(node):
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)  # the tensor whose `.grad` this node writes, if any
        is_whole = leaf is not None and not hasattr(leaf, "is_split")
        if is_whole or node.name() == "SumOverRanksBackward":
            names = (name for name, weight in module.named_parameters() if weight is leaf)
            raise RuntimeError(
                f"{next(names, 'a tensor from outside')} is used between the columns and the row, "
                "where a rank finds only a part of its gradient: wrap that use in CopyToRanks.apply"
            )
        nodes += [earlier for earlier, _ in node.next_functions]


def find_tokens(tokens: Tensor, vocab_size: int, group: Group) -> tuple[Tensor, Tensor]:
    """Return each token's row in this rank's slice of the vocabulary, and whether it has one."""
    if ((tokens < 0) | (tokens >= vocab_size)).any():  # no rank would own it, and none would object
        raise IndexError(f"a token is outside the vocabulary of {vocab_size}")
    own = own_range(vocab_size, group)
    is_ours = (own.start <= tokens) & (tokens < own.stop)
    return (tokens - own.start) * is_ours, is_ours


def split_embedding(embedding: Any, group: Group = None) -> None:
    """Each rank looks up the tokens that it has, and adds zeros to the sum for the others."""
    if embedding.max_norm is not None or embedding.scale_grad_by_freq:
        raise ValueError("a split embedding has no max_norm or scale_grad_by_freq: turn them off")
    own = own_range(embedding.num_embeddings, group)
    padding = own.index(embedding.padding_idx) if embedding.padding_idx in own else None
    keep_slice(embedding.weight, 0, group)

    def look_up(input: Tensor) -> Tensor:
        rows, is_ours = find_tokens(input, embedding.num_embeddings, group)
        vectors = F.embedding(rows, embedding.weight, padding)
        return SumOverRanks.apply(vectors.where(is_ours[..., None], 0), group)

    embedding.forward = look_up


def split_cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, group: Group = None
) -> Tensor:
    """Return each target's loss, from this rank's slice of the logits. A target of -100 has 0."""
    counts = targets != -100
    rows, is_ours = find_tokens(targets * counts, vocab_size, group)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = logits.detach().amax(dim=-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    shifted = logits - largest  # so that `exp` cannot overflow. The loss stays the same.
    of_target = shifted.gather(-1, rows[..., None])[..., 0].where(is_ours, 0)
    total, of_target = SumOverRanks.apply(torch.stack([shifted.exp().sum(-1), of_target]), group)
    return (total.log() - of_target).where(counts, 0)


def with_own_seed(forward: Any, weight: Tensor, group: Group, *args: Any, **kwargs: Any) -> Tensor:
    """Call `forward` with other random numbers on each rank, and leave the ranks in step."""
    seed = int(torch.randint(2**31, ()))  # the same on all ranks, and again in a recomputation
    with torch.random.fork_rng(devices=[weight.device] if weight.is_cuda else []):
        torch.manual_seed(seed + dist.get_rank(group))
        return forward(*args, **kwargs)


def split_llama(model: Any, group: Group = None) -> None:
    """Split the Llama of the group's first rank. It then returns a slice of the logits."""
    kv_heads, world_size = model.config.kv_heads, dist.get_world_size(group)
    if kv_heads % world_size:
        counts = [count for count in range(1, kv_heads + 1) if kv_heads % count == 0]
        raise ValueError(f"{kv_heads} key-value heads split over {counts} ranks, not {world_size}")
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), group=group, group_src=0)

    split_embedding(model.token_embedding, group)
    for block in model.blocks:
        heads, mlp = block.attention, block.mlp
        split_layers(heads, [heads.query, heads.key, heads.value], heads.out, group)
        split_layers(mlp, [mlp.gate, mlp.up], mlp.down, group)
        if model.config.dropout:  # each rank has other heads, which need other masks
            heads.forward = partial(with_own_seed, heads.forward, heads.out.weight, group)
    model.final_norm.register_forward_hook(lambda _, __, x: CopyToRanks.apply(x, group))
    if model.head is not None:  # a tied head is the embedding, which is split already
        keep_slice(model.head.weight, 0, group)


def squared_norm(parameters: Iterable[Tensor], group: Group = None) -> Tensor:
    """Return the whole gradient's squared length. A weight that all ranks have counts once."""
    parameters = list(parameters)
    device = parameters[0].device if parameters else None
    total = torch.zeros((), dtype=torch.float64, device=device)
    for weight in parameters:
        if weight.grad is not None and (hasattr(weight, "is_split") or dist.get_rank(group) == 0):
            total += weight.grad.double().square().sum()
    return SumOverRanks.apply(total, group)


def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float, group: Group = None) -> Tensor:
    """Shrink the whole model's gradient to `max_norm`. Return the length that it had."""
    parameters = list(parameters)
    norm = squared_norm(parameters, group).sqrt()
    for gradient in (weight.grad for weight in parameters if weight.grad is not None):
        gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
