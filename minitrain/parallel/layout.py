"""Who owns which elements.

A unit's parameters are laid end to end in one flat buffer, which is cut into equal chunks, one
per rank. With parameters a and b on three ranks:

    a a a a a a a . b b b .        (. is padding, which nothing reads)
    rank 0  rank 1  rank 2

A rank's *shard* of a parameter is the part that falls in its chunk. That may be nothing.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A matmul's last bit can depend on the address of its operands, so each parameter starts on a
# multiple of this many elements, as it would in a tensor of its own.
ALIGNMENT = 16


class Layout:
    """Where `parameters` lie in a flat buffer, and which of their elements `rank` owns."""

    def __init__(self, parameters: Sequence[Tensor], rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.shapes = [parameter.shape for parameter in parameters]
        # Kernels are chosen by a weight's strides, so a `channels_last` convolution must stay so.
        # `empty_like` keeps the order of the dimensions, and closes any gaps between elements.
        self.strides = [torch.empty_like(p, device="meta").stride() for p in parameters]
        self.spans: list[tuple[int, int]] = []  # where each parameter starts and ends
        end = 0
        for shape in self.shapes:
            start = ALIGNMENT * math.ceil(end / ALIGNMENT)
            end = start + shape.numel()
            self.spans.append((start, end))
        self.shard_size = max(1, math.ceil(end / world_size))

    def new_flat(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate the buffer, shaped so that `flat[r]` is the chunk of rank r."""
        return torch.empty(self.world_size, self.shard_size, dtype=dtype, device=device)

    @torch.no_grad()
    def fill(self, flat: Tensor, tensors: Sequence[Tensor | None]) -> Tensor:
        """Copy a value for each whole parameter into `flat`. None counts as zeros."""
        for slot, tensor in zip(self.unflatten(flat), tensors, strict=True):
            if tensor is None:
                slot.zero_()
            else:
                slot.copy_(tensor.to_dense())  # an embedding's gradient may be sparse
        return flat

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """View the buffer as whole parameters."""
        elements = flat.view(-1)
        pieces = (elements[a:b] for a, b in self.spans)
        return list(map(Tensor.as_strided, pieces, self.shapes, self.strides))

    def shards(self, chunk: Tensor) -> list[Tensor]:
        """View this rank's chunk as shards."""
        offset = self.rank * self.shard_size
        pieces = (chunk[max(a - offset, 0) : max(b - offset, 0)] for a, b in self.spans)
        return list(map(_with_ndim_of, self.shapes, pieces))

    def own_shards(self, flat: Tensor) -> list[Tensor]:
        """View this rank's shards in the whole buffer."""
        return self.shards(flat[self.rank])

    def start_of_shard(self, index: int) -> int:
        """Count the elements of parameter `index` that earlier ranks own."""
        return max(self.rank * self.shard_size - self.spans[index][0], 0)

    def flatten(self, index: int, whole: Tensor) -> Tensor:
        """Flatten a tensor with the shape of parameter `index`, in the order of the buffer."""
        stride = self.strides[index]
        return whole.permute(sorted(range(whole.dim()), key=lambda dim: -stride[dim])).flatten()


def _with_ndim_of(shape: torch.Size, piece: Tensor) -> Tensor:
    """Give a shard its parameter's `dim()`, which is how people choose what gets weight decay."""
    if not shape and len(piece) == 1:
        return piece.view(())
    return piece.view(*[1] * (len(shape) - 1), len(piece))
