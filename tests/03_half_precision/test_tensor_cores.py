"""Under the emulation, a half operation is the fp32 operation, rounded once."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Spy, half_dtypes, random_tokens, seeds

import minitrain as mt
from minitrain.precision import native

sizes = st.integers(1, 24)


@given(sizes, sizes, sizes, half_dtypes, seeds)
def test_a_product_is_within_rounding_of_the_stock_half_kernel(a, b, c, dtype, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(a, b).to(dtype), torch.randn(b, c).to(dtype)
    with mt.emulate_tensor_cores():
        ours = x @ y
    # Two fp32 sums of b terms differ by at most b * eps of the terms' total size, and rounding
    # them to half can part them by one more step.
    half, terms = torch.finfo(dtype), x.double().abs() @ y.double().abs()
    step = half.eps * ours.double().abs().clamp(min=half.smallest_normal)
    assert ((ours.double() - (x @ y).double()).abs() <= b * 2**-23 * terms + step).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_gpt_saves_half_tensors_and_multiplies_fp32_ones(dtype):
    config = mt.GPTConfig(layers=1)
    model, saved = mt.GPT(config).to(dtype), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with Spy() as spy, mt.emulate_tensor_cores(), hooks:
        model(random_tokens(config)).sum().backward()

    assert spy.types_in("mm") == spy.types_in("attention") == {torch.float32}
    assert {x.dtype for x in saved if x.shape[-1] >= config.width} == {dtype}


@pytest.mark.parametrize("fast", [True, False])
def test_a_cpu_with_half_instructions_keeps_its_own_matmuls_only(monkeypatch, fast):
    monkeypatch.setattr(native, "has_fast_matmul", lambda dtype: fast)
    config = mt.GPTConfig(layers=1, width=8)
    with Spy() as spy, native.fastest_half_arithmetic(torch.bfloat16):
        mt.GPT(config).bfloat16()(random_tokens(config)).sum().backward()
    assert spy.types_in("mm") == {torch.bfloat16 if fast else torch.float32}
    assert spy.types_in("attention") == spy.types_in("norm_backward") == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_whichever_matmul_is_chosen_sums_in_fp32(dtype):
    x = torch.ones(64, 8192, dtype=dtype)
    with native.fastest_half_arithmetic(dtype):
        assert (x @ x.T == 8192).all()


def test_mixed_types_are_an_error_as_on_real_hardware():
    with mt.emulate_tensor_cores(), pytest.raises(RuntimeError, match="dtype"):
        torch.nn.Linear(2, 2).half()(torch.ones(1, 2))
