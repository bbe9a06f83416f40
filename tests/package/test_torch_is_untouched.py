"""Using minitrain changes nothing in torch, and its global hooks go when their objects do.

The test runs this file in a new Python, which looks at torch before it imports minitrain.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
from functools import partial
from types import FunctionType, ModuleType

import pytest
import torch
from torch import nn

# Private tables that a library might be tempted to add to, by module.
TABLES = {
    "torch.optim.optimizer": "_foreach_supported_types",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch._functorch._aot_autograd.runtime_wrappers": "HANDLED_TYPES",
}
CACHED_BY_PYTHON = {"__annotations__", "__slotnames__", "__warningregistry__"}


def torch_modules():
    modules = [(name, module) for name, module in sys.modules.items() if type(module) is ModuleType]
    return {name: module for name, module in modules if name.split(".")[0] == "torch"}


def code_of(modules):
    """Map a name to each function, class and method, and to the functions in their closures."""
    found = {}

    def note(name, value):
        if callable(value) or hasattr(type(value), "__get__"):
            found[name] = value
        if type(value) is FunctionType:
            found[f"{name}.__code__"] = value.__code__
            for index, cell in enumerate(value.__closure__ or ()):
                if "empty" not in repr(cell) and callable(cell.cell_contents):
                    found[f"{name}.__closure__[{index}]"] = cell.cell_contents

    for module_name, module in modules.items():
        for name, value in list(vars(module).items()):
            note(f"{module_name}.{name}", value)
            if issubclass(type(value), type) and value.__module__ == module_name:
                for attribute in vars(value).keys() - CACHED_BY_PYTHON:
                    note(f"{module_name}.{name}.{attribute}", vars(value)[attribute])
    return found


def tables():
    found = {
        f"{module}.{name}": list(getattr(importlib.import_module(module), name, ()))
        for module, name in TABLES.items()
    }
    kernels = torch.library._impls  # those that Python has registered, as "aten/add.Tensor/CPU"
    found["kernels"] = sorted(k for k in kernels if k.startswith("aten/") and k.endswith("/CPU"))
    return found


def hooks():
    return {
        name: list(table)
        for module in (nn.modules.module, sys.modules["torch.optim.optimizer"])
        for name, table in vars(module).items()
        if name.startswith("_global_") and isinstance(table, dict)
    }


class Snapshot:
    def __init__(self):
        self.tables, self.hooks = tables(), hooks()
        self.modules = torch_modules()
        self.code = code_of(self.modules)

    def replaced(self):
        """List what is no longer as it was, but for the hooks."""
        now = code_of(self.modules)
        names = [name for name in now | self.code if now.get(name) is not self.code.get(name)]
        return names + [name for name, table in tables().items() if table != self.tables[name]]

    def hooked(self):
        return [name for name, table in hooks().items() if table != self.hooks[name]]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))


def train(mt, model, optimizer, look, dtype=torch.float32):
    """Take a step, and `look` at torch in the midst of its backward pass and at its end."""
    scaler, x = mt.LossScaler(1.0), torch.randn(4, 64, dtype=dtype, requires_grad=True)
    x.register_hook(lambda _: look())
    scaler.scale(model(x).float().mean()).backward()
    scaler.unscale_(optimizer)
    mt.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    look()


def precision(mt, look):
    model = layers()
    masters = mt.MasterWeights(model, torch.float16)
    with mt.emulate_tensor_cores():
        train(mt, model, mt.AdamW(masters.parameters()), look, torch.float16)
    masters.copy_to_model()
    model = layers()
    with mt.autocast("cpu", torch.bfloat16):
        train(mt, model, mt.StochasticAdamW(model.parameters()), look)


def recomputation(mt, look):
    model = layers()
    for recompute in (mt.recompute, mt.Recompute(keep="matmul")):
        train(mt, partial(recompute, model), mt.AdamW(model.parameters()), look)


def few_bits_and_few_weights(mt, look):
    model = layers()
    mt.quantize_nf4(model)
    mt.add_lora(model, rank=64)
    train(mt, model, mt.AdamW8bit([p for p in model.parameters() if p.requires_grad]), look)


def little_memory(mt, look):
    module = layers()
    model = mt.Offloaded(module, [module[0], module[2]], "offloaded")
    train(mt, model, model.offload(mt.AdamW(model.parameters())), look)
    head = nn.Linear(64, 9, bias=False)
    loss = mt.chunked_cross_entropy(torch.randn(4, 64), head.weight, torch.arange(4))
    mt.step_in_backward(loss, mt.AdamW(head.parameters()))


def wrappers_and_meters(mt, look):
    for wrap in (mt.DataParallel, mt.Sharded):
        model = wrap(layers())
        with mt.measure_memory(model), mt.measure_traffic(), mt.record_timeline(model):
            train(mt, model, mt.AdamW(model.parameters()), look)


def simulated_ranks(mt, look):
    def rank():
        wrappers_and_meters(mt, look if torch.distributed.get_rank() == 0 else lambda: None)

    mt.simulate(rank, world_size=2)


def a_real_rank(mt, look):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    wrappers_and_meters(mt, look)
    torch.distributed.destroy_process_group()


def one_patch_of_each_kind(mt, look):
    """Not a use of minitrain: it shows that the snapshot would notice."""
    nn.Module.zero_grad = torch.UntypedStorage.resize_ = lambda *_: None
    nn.utils.clip_grad_norm_.__closure__[0].cell_contents = lambda *_: None
    sys.modules["torch.optim.optimizer"]._foreach_supported_types.append(int)
    nn.modules.module.register_module_forward_pre_hook(lambda *_: None)
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("digamma", torch.neg, "CPU")
    look()


USES = [
    precision,
    recomputation,
    few_bits_and_few_weights,
    little_memory,
    simulated_ranks,
    a_real_rank,
]


def main():
    torch.optim.SGD([torch.ones(1)])  # it imports the compiler, and torch then patches itself
    before = Snapshot()
    import minitrain as mt

    mt.AdamW  # noqa: B018 (the first use of a name imports the whole package)
    report = {"import": {"replaced": before.replaced(), "hooks left": before.hooked()}}
    for use in [*USES, one_patch_of_each_kind]:
        replaced = set()
        use(mt, lambda found=replaced: found.update(before.replaced()))
        gc.collect()
        replaced.update(before.replaced())
        report[use.__name__] = {"replaced": sorted(replaced), "hooks left": before.hooked()}
    print(json.dumps(report))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    ended = subprocess.run(
        [sys.executable, os.path.abspath(__file__)],
        cwd=tmp_path_factory.mktemp("untouched"),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


@pytest.mark.parametrize("use", ["import", *(use.__name__ for use in USES)])
def test_nothing_is_replaced_and_no_hook_is_left(report, use):
    assert report[use] == {"replaced": [], "hooks left": []}


def test_the_snapshot_notices_each_kind_of_patch(report):
    found = report["one_patch_of_each_kind"]
    assert "_global_forward_pre_hooks" in found["hooks left"]
    assert set(found["replaced"]) >= {
        "torch.nn.modules.module.Module.zero_grad",
        "torch.storage.UntypedStorage.resize_",
        "torch.nn.utils.clip_grad_norm_.__closure__[0]",
        "torch.optim.optimizer._foreach_supported_types",
        "kernels",
    }


if __name__ == "__main__":
    main()
