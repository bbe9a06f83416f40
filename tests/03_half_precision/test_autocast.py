"""`mt.autocast` against `torch.autocast`: the same bits on the CPU, and the same types on CUDA."""

import itertools
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operations import CALLS
from support import assert_same_bits, gpt_configs, gradients, half_dtypes, random_batch, seeds
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_rule
from torch._subclasses import FakeTensorMode

import minitrain as mt
from minitrain.loss import loss_share
from minitrain.precision.autocast import TABLE


def call(name, dtypes, device="cpu"):
    """Run an operation on inputs whose types cycle through `dtypes`."""
    inputs, dtypes = [], itertools.cycle(dtypes)

    def x(*shape):
        dtype = next(dtypes)
        if device == "cpu":
            inputs.append((0.1 + 0.8 * torch.rand(shape)).to(dtype).requires_grad_())
            return inputs[-1]
        return torch.empty(shape, dtype=dtype, device=device)

    return CALLS[name](x, torch.arange(3, device=device)), inputs


@contextmanager
def stock_cuda_autocast(_device, dtype):
    """`torch.autocast` turns itself off without a GPU, but its switches still work."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("name", TABLE["cpu"])
@settings(max_examples=12)
@given(half_dtypes, st.lists(st.booleans(), min_size=1, max_size=3), seeds)
def test_each_operation_has_stocks_bits_on_the_cpu(name, half, wide, seed):
    def run(autocast):
        torch.manual_seed(seed)
        with mt.emulate_tensor_cores():
            with autocast("cpu", dtype=half):
                result, inputs = call(name, [torch.float32 if w else half for w in wide])
            return result, torch.autograd.grad(result, inputs, torch.randn_like(result))

    assert_same_bits(run(mt.autocast), run(torch.autocast))


@pytest.mark.parametrize("name", TABLE["cuda"])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_each_operation_has_stocks_type_on_cuda(name, half):
    if name == "multi_head_attention_forward" and not torch.backends.cuda.is_built():
        pytest.skip("even on fake tensors, this function needs a build of torch with CUDA")
    if name == "rms_norm" and not has_rule("aten::rms_norm", "AutocastCUDA"):
        pytest.skip("torch 2.11 has no rule for it")

    def types(autocast):
        mixes = [[half], [torch.float32], [half, torch.float32], [torch.float32, half]]
        with FakeTensorMode(), autocast("cuda", dtype=half):
            return [call(name, mix, "cuda")[0].dtype for mix in mixes]

    assert types(mt.autocast) == types(stock_cuda_autocast)


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_on_cuda_both_of_a_transformers_norms_run_in_fp32(norm):
    layer = norm(3, elementwise_affine=False)
    with FakeTensorMode(), mt.autocast("cuda"):
        assert layer(torch.empty(2, 3, dtype=torch.float16, device="cuda")).dtype == torch.float32


@given(gpt_configs(dropout=(0.0, 0.2)), half_dtypes, seeds)
def test_the_whole_gpt_has_stocks_bits_on_the_cpu(config, half, seed):
    def run(autocast):
        torch.manual_seed(seed)
        model, batch, outputs = mt.GPT(config), random_batch(config, 2), []
        for module in model.modules():
            module.register_forward_hook(lambda _, __, output: outputs.append(output))
        with mt.emulate_tensor_cores():
            with autocast("cpu", dtype=half):
                loss = loss_share(model, batch, batch.tokens)
            loss.backward()
        assert outputs[-1].dtype == half
        return outputs, loss, gradients(model)

    assert_same_bits(run(mt.autocast), run(torch.autocast))


@pytest.mark.parametrize("fused", [True, False])
def test_the_whole_gpt_has_stocks_types_on_cuda(fused):
    def types(autocast):
        model, seen = mt.GPT(mt.GPTConfig(layers=1, fused_attention=fused)), []
        for module in model.modules():
            module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        with FakeTensorMode(), autocast("cuda", dtype=torch.float16):
            weights = {n: torch.empty(p.shape, device="cuda") for n, p in model.named_parameters()}
            tokens = torch.zeros(2, 4, dtype=torch.long, device="cuda")
            torch.func.functional_call(model, weights, tokens)
        assert set(seen) == {torch.float16, torch.float32}
        return seen

    assert types(mt.autocast) == types(stock_cuda_autocast)


@pytest.mark.parametrize(("arguments", "cause"), [(["tpu"], "tpu"), (["cpu", torch.int8], "int8")])
def test_mistakes_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        mt.autocast(*arguments)
