"""Cross-entropy that never holds all the logits, but only those of one chunk of tokens.

The gradient of a token's loss with respect to its logits is their softmax, minus 1 at the target.
That is known as soon as the loss is. So forward takes each chunk all the way to the gradients of
the hidden states and of the weight, and then writes the next chunk over it. All that is left for
backward is to multiply those gradients by one number.

Wijmans et al., "Cut Your Losses", go further with a kernel: https://arxiv.org/abs/2411.09009
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitrain.data import IGNORE, Batch
from minitrain.parallel.shard import is_shard

REDUCTIONS = ("mean", "sum", "none")

Chunk = tuple[Tensor, Tensor]  # the numbers of some rows of the hidden states, and their targets
Gradients = tuple[Tensor | None, Tensor | None]  # of the hidden states, and of the weight


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk: int = 256,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Return the cross-entropy of the logits `F.linear(hidden, weight)`, `chunk` tokens at a time.

    `hidden` is (..., width), `weight` is (classes, width) and `targets` is (...). The loss is fp32
    or wider. With `reduction="none"`, backward has to compute the logits a second time.
    """
    check_arguments(hidden, weight, targets, chunk, ignore_index, reduction)
    hidden = hidden.reshape(-1, hidden.shape[-1])
    # Ask an empty matmul for its type, which is theirs unless autocast is on.
    dtype = F.linear(hidden[:0].detach(), weight[:0].detach()).dtype
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    if not torch.is_grad_enabled():  # a Function is not told this, and would make gradients in vain
        hidden, weight = hidden.detach(), weight.detach()

    chunks = cut_into_chunks(targets.flatten().long(), chunk, ignore_index)
    if reduction == "none":
        return TokenLosses.apply(hidden, weight, chunks).view(targets.shape)
    total = SummedLoss.apply(hidden, weight, chunks)
    count = sum(len(rows) for rows, _ in chunks) if reduction == "mean" else 1
    # As in torch, the mean of no targets is NaN and has gradients of zero, which 0 / 0 would spoil.
    return total / count if count else total + torch.nan


def cut_into_chunks(targets: Tensor, size: int, ignore_index: int) -> list[Chunk]:
    """Take the rows that have a target, `size` at a time. The others need no logits at all."""
    kept = (targets != ignore_index).nonzero().flatten()
    return [(rows, targets[rows]) for rows in kept.split(size) if len(rows)]


def cross_entropy_in_place(logits: Tensor, targets: Tensor, scales: Tensor | None) -> Tensor:
    """Return each row's loss, and use up the logits.

    Given `scales`, leave the gradient of `(losses * scales).sum()` in the place of the logits.
    """
    rows = torch.arange(len(logits), device=logits.device)
    logits -= logits.amax(dim=1, keepdim=True)  # the softmax is the same, and exp cannot overflow
    of_targets = logits[rows, targets]
    totals = logits.exp_().sum(dim=1)
    if scales is not None:
        logits *= (scales / totals)[:, None]
        logits[rows, targets] -= scales
    return totals.log() - of_targets


def sweep(
    hidden: Tensor,
    weight: Tensor,
    chunks: list[Chunk],
    scale: Tensor | float = 1.0,
    wanted: tuple[bool, ...] = (False, False),
) -> tuple[Tensor, Gradients]:
    """Return each row's loss, and the `wanted` gradients of `(losses * scale).sum()`.

    `hidden` is (rows, width) and `weight` is (classes, width). The losses are (rows,). All three
    results are fp32 or wider, whatever the type of the inputs.
    """
    wide = torch.promote_types(weight.dtype, torch.float32)
    if not has_mixed_matmul(weight):
        hidden, weight = hidden.to(wide), weight.to(wide)
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    scales = torch.ones_like(losses) * scale
    of_hidden = losses.new_zeros(hidden.shape) if wanted[0] else None
    of_weight = losses.new_zeros(weight.shape) if wanted[1] else None
    # One chunk's logits, (chunk, classes). Each chunk writes over the last one's.
    room = losses.new_empty(len(chunks[0][0]) if chunks else 0, len(weight))

    for rows, targets in chunks:
        x, factors = hidden[rows], scales[rows] if any(wanted) else None
        logits = matmul(x, weight.T, out=room[: len(rows)])
        losses[rows] = cross_entropy_in_place(logits, targets, factors)
        errors = logits.to(weight.dtype)  # what is now in their place: the gradient of the logits
        if of_hidden is not None:
            of_hidden[rows] = matmul(errors, weight, out=torch.empty_like(x, dtype=wide))
        if of_weight is not None:
            matmul(errors.T, x, out=of_weight, add=True)
    return losses, (of_hidden, of_weight)


class SummedLoss(torch.autograd.Function):
    """The sum of the losses, with its gradients made in forward: three matmuls, as usual."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chunks: list[Chunk]) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        # A GPU rounds the errors to fp16 before the loss scale is known. They lie between -1 and 1,
        # so this scale can stand in for it, and can never overflow.
        ctx.chunks, ctx.scale = chunks, 2.0**15 if weight.dtype == torch.float16 else 1.0
        losses, ctx.gradients = sweep(hidden, weight, chunks, ctx.scale, ctx.needs_input_grad)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        # Let go of the gradients: autograd adds into a tensor in place only if nobody else has it.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:  # a second backward, after retain_graph=True
            hidden, weight = ctx.saved_tensors
            _, gradients = sweep(hidden, weight, ctx.chunks, ctx.scale, ctx.needs_input_grad)
        # `upstream` brings the loss scale. Only after this does autograd round to the inputs' type.
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(upstream / ctx.scale)
        return *gradients, None


class TokenLosses(torch.autograd.Function):
    """A loss for each row. Only backward learns what each counts for, so it takes four matmuls."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chunks: list[Chunk]) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.chunks = chunks
        losses, _ = sweep(hidden, weight, chunks)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        hidden, weight = ctx.saved_tensors
        _, gradients = sweep(hidden, weight, ctx.chunks, upstream, ctx.needs_input_grad)
        return *gradients, None


def has_mixed_matmul(tensor: Tensor) -> bool:
    """Tell whether torch can multiply half matrices into an fp32 result on this tensor's device."""
    if tensor.is_cuda and tensor.dtype == torch.bfloat16:  # an older card, such as a T4, refuses
        return torch.cuda.get_device_capability(tensor.device) >= (8, 0)
    return tensor.is_cuda


def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write `a @ b` to `out`, or add it, with no temporary. Autocast leaves such a call alone."""
    if a.dtype == out.dtype:
        return torch.addmm(out, a, b, beta=int(add), out=out)
    return torch.addmm(out, a, b, beta=int(add), out=out, out_dtype=out.dtype)


def end_in_the_loss(model: Any, chunk: int) -> None:
    """Make `model(inputs, targets)`, for a GPT or a Llama, return the sum of the targets' losses.

    The loss has to be part of `forward`, because a sharded model has its head only in there.
    """

    def forward(inputs: Tensor, targets: Tensor) -> Tensor:
        hidden = model.hidden_states(inputs)
        head = (getattr(model, "head", None) or model.token_embedding).weight
        return chunked_cross_entropy(hidden, head, targets, chunk, IGNORE, reduction="sum")

    model.forward = forward


def chunked_loss_share(model: nn.Module, micro_batch: Batch, batch_tokens: int) -> Tensor:
    """Return what `loss_share` does, for a model that ends in the loss."""
    if batch_tokens == 0:
        raise ValueError("the batch has no mean loss, because all of its targets are padding")
    return model(micro_batch.inputs, micro_batch.targets) / batch_tokens


# The rest are the checks of `chunked_cross_entropy`.


def check_arguments(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, ignore_index: int, reduction: str
) -> None:
    """Raise an error that names the argument, unless all of them fit together."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, not {reduction!r}")
    if not isinstance(chunk, int) or chunk < 1:
        raise ValueError(f"chunk must be a whole number of tokens, at least 1, not {chunk!r}")
    if is_shard(weight):
        raise ValueError(
            "weight is only this rank's shard: "
            "call chunked_cross_entropy inside the model's forward, where the weight is whole"
        )
    if weight.shape[1:] != hidden.shape[-1:] or targets.shape != hidden.shape[:-1]:
        raise ValueError(
            "hidden must be (..., width), weight (classes, width) and targets (...), "
            f"not {tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(targets.shape)}"
        )
    if targets.is_floating_point():
        raise TypeError(f"targets must be integers, the numbers of classes, not {targets.dtype}")
    targets = targets.long()
    unknown = targets[((targets < 0) | (targets >= len(weight))) & (targets != ignore_index)]
    if len(unknown):
        raise IndexError(
            f"target {int(unknown[0])} is neither a class, from 0 to {len(weight) - 1}, "
            f"nor ignore_index, which is {ignore_index}"
        )


def refuse_create_graph() -> None:
    """Call it in backward, where gradients are on only if the caller asked for their graph."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "chunked_cross_entropy cannot go with create_graph=True, since a second derivative "
            "needs all the logits: use F.cross_entropy(F.linear(hidden, weight), targets)"
        )
