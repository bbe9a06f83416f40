"""Telling whether two runs saved the same tensors, without keeping the first run's.

A plain sum of a tensor would be quick, but would miss a permutation. So we *fold* the tensor: lay
its numbers out in rows of a prime length, and add the rows up. An element that moves almost always
lands in another column. The fingerprint is a checksum of the columns' totals.

    a b c d e f g    ->    a b c    ->    checksum(a + d + g, b + e, c + f)
                           d e f
                           g

What we add up is the numbers' bits, as integers. That is exact, and NaN is a value like any other.
Floats on a GPU are the exception. Some kernels there add in any order, so two correct runs can
differ in their last bits, and we compare sums of the floats themselves, with a tolerance.
"""

import math
import zlib
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minitrain.common.pieces import memory_of
from minitrain.common.torch_internals import has_storage, no_dispatch_modes, no_function_modes

COLUMNS = 509  # a prime, so that the rows of the fold do not line up with those of the tensor

# Where sums may round differently, two tensors count as equal if they differ by less than this
# share of their norm, or by less than four roundings of the coarsest float type in the run.
TOLERANCE = 1e-3


class Fingerprint(NamedTuple):
    """A few numbers that stand for a tensor."""

    dtype: torch.dtype
    shape: torch.Size
    requires_grad: bool
    exact: list[Any]  # plain values, which must be equal
    sums: list[Tensor]  # on the tensor's device, and read later: reading waits for a GPU

    def __str__(self) -> str:
        return f"{self.dtype} {tuple(self.shape)}"


def fingerprint(tensor: Tensor, every_byte: bool = False, values: bool = True) -> Fingerprint:
    """Sum the tensor up, in one pass over its memory.

    With `every_byte`, the checksum is of the tensor itself. Without `values`, there is none.
    """
    # This is no part of the model, so modes such as autocast and FLOP counters must not see it.
    with no_function_modes(), no_dispatch_modes():
        result = Fingerprint(tensor.dtype, tensor.shape, tensor.requires_grad, [], [])
        for part in _dense_parts(tensor) if values else []:
            part, order = _in_memory_order(part)
            result.exact.append(order)
            if every_byte or _is_on_cpu(part):
                result.exact.append(_checksum(part.cpu(), fold=not every_byte))
            else:
                result.sums.append(_sums_on_device(part))
    return result


def differing(first: list[Fingerprint], second: list[Fingerprint]) -> set[int]:
    """Return the positions at which two runs, which saved the same shapes, saved other values."""
    floats = {x.dtype for x in first if x.dtype.is_floating_point and x.dtype.itemsize > 1}
    tolerance = max([TOLERANCE, *(4 * torch.finfo(dtype).eps for dtype in floats)])
    values = _read([total for each in first + second for total in each.sums])

    def agree(old: Tensor, new: Tensor) -> bool:
        if not old.is_floating_point():
            return values[id(old)] == values[id(new)]
        (old_sum, old_norm), (new_sum, new_norm) = values[id(old)], values[id(new)]
        if not math.isfinite(old_norm):  # an overflow, or a mask of -inf: there is no scale
            return not math.isfinite(new_norm)
        allowed = tolerance * old_norm
        return abs(new_sum - old_sum) <= allowed and abs(new_norm - old_norm) <= allowed

    return {
        position
        for position, (old, new) in enumerate(zip(first, second, strict=True))
        if old.exact != new.exact or not all(map(agree, old.sums, new.sums))
    }


def is_workspace(saved: Fingerprint, operation: str) -> bool:
    """Tell whether this autograd node may have saved memory that its kernel had not filled.

    Such a tensor can differ between two correct runs. The node's other tensors are still compared.
    """
    if "Rnn" in operation or "BatchNorm" in operation:
        return saved.dtype == torch.uint8  # the scratch space of cuDNN and oneDNN
    if operation.startswith(("Rrelu", "CtcLoss")):  # slopes yet to be drawn; a padded table
        return saved.dtype.is_floating_point and not saved.requires_grad
    # On a GPU, attention saves random seeds even without dropout. Compiled code may contain it.
    if operation.startswith(("ScaledDotProduct", "Compiled")):
        return saved.dtype in (torch.int64, torch.uint64) and saved.shape.numel() <= 2
    return False


def _is_on_cpu(tensor: Tensor) -> bool:
    """A function of its own, so that tests can take the GPU's path without one."""
    return tensor.is_cpu


def _dense_parts(tensor: Any) -> list[Tensor]:
    """Return the ordinary tensors that hold this one's values: as a rule, just itself."""
    if hasattr(tensor, "__tensor_flatten__"):  # it wraps others, as a DTensor does
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for x in inner if isinstance(x, Tensor) for part in _dense_parts(x)]
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    # A meta tensor has no values, and neither has a weight that ZeRO-3 has freed.
    if tensor.is_meta or not has_storage(tensor) or not tensor.untyped_storage().nbytes():
        return []
    return [tensor] if tensor.data_ptr() else []


def _in_memory_order(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Return a contiguous tensor of the elements, and the order of dimensions, if it is unusual.

    A transposed or expanded tensor is not copied. Only a slice with gaps in it is.
    """
    if tensor.is_conj() or tensor.is_neg():  # flags that stand for a change of sign
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor, []
    shape, strides = tensor.shape, tensor.stride()
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    order = sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim])
    view = tensor.detach().as_strided([shape[i] for i in order], [strides[i] for i in order])
    return view.contiguous(), [] if order == dims else order


def _checksum(tensor: Tensor, fold: bool) -> int:
    """Fold the whole rows of 64-bit integers, and take a CRC of their totals and of the rest."""
    data = memory_of(tensor)
    rows = len(data) // (8 * COLUMNS)
    if not fold or rows < 2:
        return zlib.crc32(data)
    integers = torch.frombuffer(data, dtype=torch.int64, count=rows * COLUMNS)
    totals = integers.view(rows, COLUMNS).sum(0)  # they wrap around, which does no harm
    return zlib.crc32(data[8 * rows * COLUMNS :], zlib.crc32(totals.numpy().data))


def _sums_on_device(tensor: Tensor) -> Tensor:
    """Return the weighted fold of the bits, or else that of the floats, and their norm."""
    flat = tensor.detach().as_strided([tensor.numel()], [1])
    is_float = flat.is_floating_point() and flat.itemsize > 1
    if not is_float or torch.are_deterministic_algorithms_enabled():
        bits = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.itemsize, torch.int32))
        return _weighted_fold(bits, bits.dtype)
    wide = torch.promote_types(flat.dtype, torch.float32)
    return torch.stack([_weighted_fold(flat, wide), torch.linalg.vector_norm(flat, dtype=wide)])


def _weighted_fold(flat: Tensor, dtype: torch.dtype) -> Tensor:
    """Fold, and add up the totals, each times a random weight.

    If the floats change by a vector of norm d, the result changes by about d.
    """
    rows, rest = divmod(flat.numel(), COLUMNS)
    totals = flat[: rows * COLUMNS].view(rows, COLUMNS).sum(0, dtype=dtype)  # (COLUMNS,)
    totals[:rest].add_(flat[rows * COLUMNS :])
    return (totals * _weights(flat.device, dtype.is_floating_point)).sum()


@cache
def _weights(device: torch.device, floats: bool) -> Tensor:
    """Draw a weight for each column, and leave the default generator alone."""
    generator = torch.Generator().manual_seed(0)
    if not floats:
        return torch.randint(1, 2**31, [COLUMNS], generator=generator, device="cpu").to(device)
    weights = torch.randn(COLUMNS, generator=generator, device="cpu", dtype=torch.float32)
    # With a mean of zero, a rounding error that all the elements share does not add up.
    return (weights - weights.mean()).to(device)


def _read(sums: list[Tensor]) -> dict[int, Any]:
    """Return the values of these tensors, by id. Those that are alike come over in one copy."""
    groups, values = defaultdict(list), dict[int, Any]()
    with no_function_modes(), no_dispatch_modes():
        for total in sums:
            groups[total.device, total.dtype].append(total)
        for group in groups.values():
            values.update(zip(map(id, group), torch.stack(group).tolist(), strict=True))
    return values
