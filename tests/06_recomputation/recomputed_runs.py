"""A model that calls its blocks in many ways, and a training run like the chapter's script."""

from typing import NamedTuple

import torch
from capstones import STEPS, sgd
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

import minitrain as mt

LOSS_SCALE = 8.0


class Block(nn.Module):
    """It saves floats, booleans, integers and a view.

    Its dropout draws before anything is saved, and in `eval()` mode too.
    """

    def __init__(self, width, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), dropout
        self.register_buffer("offset", torch.rand(()))
        self.made = {}  # weak references, which tell whether anyone else holds a tensor

    def forward(self, x, order=None, gain=1.0):
        mask = torch.rand(x.shape) >= self.dropout
        hidden = self.linear(x * mask).tanh()
        for name, tensor in {"dropout mask": mask, "activation": hidden}.items():
            self.made[name] = StorageWeakRef(tensor.untyped_storage())
        update = hidden * hidden.view_as(x) + self.offset
        return x + gain * (update if order is None else update[order])


class Result(NamedTuple):
    outputs: list[Tensor]
    notes: dict


def with_nested_arguments(call, block, x, order):
    def fn(name, inputs):
        first, second = inputs[name]
        return block(first, inputs["order"]) + second.sin()

    return call(fn, "pair", {"pair": [x, x], "order": order})


def with_nested_results(call, block, x, _):
    def fn(x):
        y = block(x)
        return Result([y, y.cos()], {"unused": y.exp(), "largest": y.argmax(), "cache": None})

    return sum(call(fn, x).outputs)


CALLS = {
    "one argument": lambda call, block, x, _: call(block, x),
    "several arguments": lambda call, block, x, order: call(block.forward, x, order, 0.5),
    "keywords": lambda call, block, x, order: call(block, x, order=order, gain=0.5),
    "keywords alone": lambda call, block, x, _: call(block, x=x, order=None),
    "no argument": lambda call, block, x, _: call(lambda: block(x)),
    "nested arguments": with_nested_arguments,
    "nested results": with_nested_results,
    "inside another": lambda call, block, x, _: call(lambda y: call(block, y.sin()).cos(), x),
}


class Model(nn.Module):
    """One block for each of `calls`, and then a weight that always trains. It returns a loss."""

    def __init__(self, call, calls, width, dropout, tied, frozen):
        super().__init__()
        self.call, self.calls, self.width = call, calls, width
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in calls)
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        if tied:
            self.blocks[-1].linear.weight = self.blocks[0].linear.weight
        self.blocks[0].requires_grad_(not frozen)

    def forward(self, x):
        x = x.to(self.gain.dtype)
        for block, how in zip(self.blocks, self.calls, strict=True):
            x = CALLS[how](self.call, block, x, torch.randperm(len(x)))
        return (self.gain * x).float().square().mean()

    def still_held(self):
        return [
            f"block {index}'s {name}"
            for index, block in enumerate(self.blocks)
            for name, storage in block.made.items()
            if not storage.expired()
        ]


def training_run(call, training, dtype, micro_batches, overflow, **shape):
    """Return all that the run computes, and what any forward left of the blocks' own tensors.

    In step 2, one number of the input is `overflow`, unless that is None.
    """
    torch.manual_seed(0)
    model, found, held = Model(call, **shape).train(training), {}, set()
    masters = None if dtype == torch.float32 else mt.MasterWeights(model, dtype)
    trained = {name: p for name, p in (masters or model).named_parameters() if p.requires_grad}
    optimizer = sgd(trained.values())
    for step in range(1, STEPS + 1):
        for index in range(1, micro_batches + 1):
            x = torch.randn(step + index, model.width)
            if step == 2 and overflow is not None:
                x[0, 0] = overflow
            loss = model(x)
            held.update(model.still_held())
            (LOSS_SCALE * loss).backward()
            found[f"loss {index} of step {step}"] = loss.detach()

        gradients = {name: p.grad.clone() for name, p in trained.items()}
        found[f"gradients of step {step}"] = gradients
        if all(gradient.isfinite().all() for gradient in gradients.values()):
            nn.utils.clip_grad_norm_(trained.values(), 1.0)
            optimizer.step()
            if masters:
                masters.copy_to_model()
        optimizer.zero_grad()

    with torch.no_grad():
        found["validation loss"] = model.eval()(torch.randn(3, model.width))
    found["weights"], found["next random numbers"] = dict(model.state_dict()), torch.rand(3)
    return found, sorted(held)
