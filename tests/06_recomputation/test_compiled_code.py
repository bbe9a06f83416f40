"""Recomputation around compiled code, and inside it."""

import pytest
import torch
from second_runs import assert_plain, leaf
from support import gradients
from torch import nn

import minitrain as mt
from minitrain.model import Block

pytestmark = pytest.mark.filterwarnings("ignore:Using `torch.compile")


@pytest.mark.parametrize("keep", [(), "matmul", "convolution"])
@pytest.mark.parametrize("what", ["module", "in place", "function"])
def test_compiled_code_gives_its_plain_gradients_and_compiles_once(what, keep):
    from torch._dynamo.testing import CompileCounterWithBackend  # late, since it takes seconds

    def run(call):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        backend, compiled = CompileCounterWithBackend("aot_eager"), []
        if what == "in place":
            model.compile(backend=backend)
            fn = model
        else:
            fn = torch.compile(model if what == "module" else lambda x: model(x), backend=backend)
        for _ in range(2):
            call(fn, leaf(3, 4)).square().sum().backward()
            compiled.append(backend.frame_count)
        assert compiled[0] == compiled[1], "the second step compiled something again"
        return gradients(model), model.state_dict()

    assert_plain(run, mt.Recompute(keep))


def test_a_compiled_block_works_and_a_change_to_its_weights_is_an_error():
    def run(call):
        block = Block(mt.GPTConfig(width=8))
        compiled = torch.compile(block, backend="aot_eager")
        call(compiled, leaf(2, 3, 8)).sum().backward()
        y = call(compiled, leaf(2, 3, 8))
        torch.optim.SGD(block.parameters(), lr=1).step()
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()
        return gradients(block)

    assert_plain(run)


def test_buffers_that_only_compiled_code_reaches_advance_once():
    class Counting(nn.Linear):
        def forward(self, x):
            self.count += 1
            return super().forward(x)

    torch.compiler.reset()
    layers = [Counting(2, 2)]
    layers[0].register_buffer("count", torch.zeros(()))
    compiled = torch.compile(lambda x: layers[0](x).sin(), backend="aot_eager")
    for step in (1, 2, 3):
        with torch.compiler.set_stance("default" if step == 1 else "fail_on_recompile"):
            mt.recompute(lambda x: compiled(x), leaf(2)).sum().backward()
        assert layers[0].count == step


def test_a_compiled_function_may_call_recompute():
    def run(call):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        step = torch.compile(lambda x: call(model, x).sin().sum(), backend="aot_eager")
        step(leaf(2, 4)).backward()
        return gradients(model)

    assert_plain(run)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize(("how", "examples"), [("script", []), ("trace", [torch.ones(2)])])
def test_torchscript_is_refused(how, examples):
    y = mt.recompute(getattr(torch.jit, how)(nn.Linear(2, 2), *examples), leaf(2))
    with pytest.raises(RuntimeError, match="TorchScript module: pass it the original"):
        y.sum().backward()
