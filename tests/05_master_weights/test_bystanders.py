"""`MasterWeights` and `LossScaler` leave torch, and all other models, as they were."""

import gc

import torch
from support import ones_layer
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.overrides import TorchFunctionMode

import minitrain as mt
from minitrain.sampling import generate


def test_masters_do_not_make_other_code_compile_again():
    _masters, graphs = mt.MasterWeights(ones_layer(), torch.float16), []
    layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def unrelated(x):
        return layers[:2](x)  # slicing builds a module, which a global hook could notice

    for _ in range(3):
        unrelated(torch.ones(2))
    assert len(graphs) == 1


def test_the_hook_on_optimizers_goes_with_the_last_masters():
    gc.collect()  # the masters of earlier tests
    before = set(_global_optimizer_pre_hooks)
    both = [mt.MasterWeights(ones_layer(), torch.float16) for _ in range(2)]
    during = set(_global_optimizer_pre_hooks)
    assert len(during - before) <= 1
    both.pop()
    assert set(_global_optimizer_pre_hooks) == during
    both.pop()
    assert set(_global_optimizer_pre_hooks) == before


def test_generate_keeps_its_cache_while_a_scaler_lives():
    gpt = mt.GPT(mt.GPTConfig(layers=1, heads=1, width=8, context=32))

    class CountRows(TorchFunctionMode):
        """Counts what the linear layers are given. A hook on them would turn the cache off."""

        rows = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                self.rows += args[0].shape[:-1].numel()
            return func(*args, **(kwargs or {}))

    with CountRows() as alone:
        generate(gpt, torch.arange(4), 20)
    _scaler = mt.LossScaler()
    with CountRows() as beside_a_scaler:
        generate(gpt, torch.arange(4), 20)
    assert beside_a_scaler.rows == alone.rows > 0
