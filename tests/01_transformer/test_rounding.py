"""Our optimizers give an element the same bits wherever it lies in a tensor."""

import platform
import sys

import pytest
import torch
from support import assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import minitrain as mt
from minitrain.common import rounding

aten = torch.ops.aten


def fused_in_rows_of_16(total, a, b):
    """Return total + a * b, rounded once in the vector loop and twice in what is left over."""
    a = torch.as_tensor(a, dtype=torch.float32)
    once = (total.double() + a.double() * b.double()).float()
    in_vector_loop = torch.arange(len(total)) < len(total) // 16 * 16 * total.is_contiguous()
    return torch.where(in_vector_loop, once, total + a * b)


class FaultyKernels(TorchDispatchMode):
    """Imitates `lerp` and `add` on Windows, and `addcmul` on macOS."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.lerp.Scalar:
            return fused_in_rows_of_16(args[0], args[2], args[1] - args[0])
        if op is aten.lerp_.Scalar:
            return args[0].copy_(fused_in_rows_of_16(args[0], args[2], args[1] - args[0]))
        if op is aten.add_.Tensor and "alpha" in kwargs:
            return args[0].copy_(fused_in_rows_of_16(args[0], kwargs["alpha"], args[1]))
        if op is aten.addcmul_.default:
            return args[0].copy_(fused_in_rows_of_16(args[0], kwargs["value"] * args[1], args[2]))
        if op is aten._foreach_lerp_.Scalar:
            for start, end in zip(*args[:2], strict=True):
                start.copy_(fused_in_rows_of_16(start, args[2], end - start))
            return None
        if op is aten._foreach_addcmul_.Scalar:
            for total, a, b in zip(*args[:3], strict=True):
                total.copy_(fused_in_rows_of_16(total, args[3] * a, b))
            return None
        return op(*args, **kwargs)


@pytest.fixture
def faulty_kernels():
    rounding.unfused_operations.cache_clear()
    with FaultyKernels():
        rounding.unfused_operations()
        yield
    rounding.unfused_operations.cache_clear()
    rounding.unfused_operations()


class LearnersAdamW(mt.AdamW):
    def _update(self, weights, group):
        for weight in weights:
            weight.lerp_(weight.grad, 0.1).add_(weight.grad, alpha=0.1)
            weight.addcmul_(weight.grad, weight.grad, value=0.1)


def whole_and_in_odd_parts(make_optimizer):
    torch.manual_seed(0)
    whole = torch.randn(256)
    parts = [part.clone() for part in whole.split(7)]
    optimizer = make_optimizer([whole, *parts], lr=0.5)
    for _ in range(3):
        whole.grad = torch.randn(256)
        for part, gradient in zip(parts, whole.grad.split(7), strict=True):
            part.grad = gradient
        optimizer.step()
    return whole, torch.cat(parts)


on_linux_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it is about Linux on x86"
)
ours = pytest.mark.parametrize("optimizer", [mt.AdamW, mt.StochasticAdamW, LearnersAdamW])


@on_linux_x86
def test_on_linux_x86_every_operation_is_torchs_own():
    assert rounding.unfused_operations() == {}


@ours
def test_a_tensor_in_odd_parts_gets_the_bits_of_the_whole(optimizer):
    assert_same_bits(*whole_and_in_odd_parts(optimizer))


@ours
def test_so_it_does_where_the_kernels_round_by_position(optimizer, request):
    sound, _ = whole_and_in_odd_parts(optimizer)
    request.getfixturevalue("faulty_kernels")
    whole, in_parts = whole_and_in_odd_parts(optimizer)
    assert_same_bits(whole, in_parts)
    torch.testing.assert_close(whole, sound)


@on_linux_x86
def test_torchs_own_adamw_is_left_with_the_fault(faulty_kernels):
    assert not torch.equal(*whole_and_in_odd_parts(torch.optim.AdamW))


def test_the_unfused_lerp_is_exact_at_both_ends(faulty_kernels):
    a, b = torch.randn(2, 100)
    with rounding.same_rounding_everywhere():
        assert_same_bits([a.lerp(b, 0.0), a.lerp(b, 1.0)], [a, b])


def test_half_types_keep_their_intermediate_results_in_fp32(faulty_kernels):
    a, b = torch.randn(2, 100).bfloat16()
    with rounding.same_rounding_everywhere():
        inside = a.clone().lerp_(b, 0.1)
    assert_same_bits(inside, a.lerp_(b, 0.1))
