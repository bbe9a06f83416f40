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

import ctypes
import hashlib
import math
import zlib
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitrain.common.torch_internals import has_storage, no_dispatch_modes, no_function_modes

COLUMNS = 1021  # a prime, so that the rows of the fold do not line up with those of the tensor
INTEGERS = {1: torch.uint8, 2: torch.int16}  # by an element's bytes. Wider ones are read as int32.
SMALL = 2**21  # bytes. Up to here NumPy is quicker, and beyond it torch, which has threads.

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


def fingerprint(tensor: Tensor, every_byte: bool = False) -> Fingerprint:
    """Sum the tensor up, in one pass over its memory. With `every_byte`, hash it instead."""
    # This is no part of the model, so modes such as autocast and FLOP counters must not see it.
    with no_function_modes(), no_dispatch_modes():
        result = Fingerprint(tensor.dtype, tensor.shape, tensor.requires_grad, [], [])
        for part in _dense_parts(tensor):
            part, order = _in_memory_order(part)
            result.exact.append(order)
            if every_byte:
                part = part.cpu()
                result.exact.append(hashlib.sha256(_bytes_of(part)).digest())
            elif _may_round_differently(part):
                result.sums.append(_sum_of_floats(part))
            elif part.is_cpu and part.nbytes <= SMALL:
                result.exact.append(_checksum(_bytes_of(part)))
            else:
                result.sums.append(_sum_of_bits(part))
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


def _may_round_differently(tensor: Tensor) -> bool:
    if tensor.is_cpu or torch.are_deterministic_algorithms_enabled():
        return False
    return tensor.is_floating_point() and tensor.itemsize > 1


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


def _bytes_of(tensor: Tensor) -> memoryview:
    """View a contiguous CPU tensor's memory. `numpy()` would forbid ZeRO-3 ever to free it."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _checksum(data: memoryview) -> int:
    """Fold the whole rows of 32-bit integers, and take a CRC of their totals and of the rest."""
    end = len(data) - len(data) % (4 * COLUMNS)
    if end == 0:
        return zlib.crc32(data)
    totals = np.frombuffer(data[:end], np.int32).reshape(-1, COLUMNS).sum(0, dtype=np.int32)
    return zlib.crc32(data[end:], zlib.crc32(totals.data))


def _sum_of_bits(tensor: Tensor) -> Tensor:
    bits = _flat(tensor).view(INTEGERS.get(tensor.itemsize, torch.int32))
    return _weighted_fold(bits, bits.dtype)  # the totals wrap around, which does no harm


def _sum_of_floats(tensor: Tensor) -> Tensor:
    """Return the weighted fold and the norm. A change of norm d moves the first by about d."""
    flat, wide = _flat(tensor), torch.promote_types(tensor.dtype, torch.float32)
    return torch.stack([_weighted_fold(flat, wide), torch.linalg.vector_norm(flat, dtype=wide)])


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided([tensor.numel()], [1])


def _weighted_fold(flat: Tensor, dtype: torch.dtype) -> Tensor:
    """Add up rows of COLUMNS elements, and then those totals, each times a random weight."""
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
