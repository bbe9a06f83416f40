"""A short training run in stages, as in the chapter's train.py. Nothing here calls the page."""

import math
from collections import OrderedDict
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from stages import ROWS
from support import AwkwardBlock, new_group
from torch import nn

from minitrain.optim import decay_groups

STEPS, FAULTY_STEP = 3, 2
FAULTS = ["inf in a gradient", "nan in a gradient", "inf in an output", "nan in an output"]
VOCABULARY, LENGTH, WIDTH = 7, 3, 5


def language_model(blocks, tied, frozen):
    """Its activations have a row per token. Layers whose names start with `frozen` do not train."""
    torch.manual_seed(0)
    embedding, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    if tied:
        head.weight = embedding.weight
    layers = {
        "embedding": nn.Sequential(embedding, nn.Flatten(0, 1)),
        **{f"block_{index}": AwkwardBlock(WIDTH) for index in range(blocks)},
        "norm": nn.LayerNorm(WIDTH),
        "head": head,
    }
    for name, layer in layers.items():
        if name.startswith(frozen):
            layer.requires_grad_(False)
    return nn.Sequential(OrderedDict(layers)).double()


def cut(model, stages):
    """Share out the blocks as `LlamaStage` does. A stage that gets no layer returns its input."""
    blocks = len(model) - 3
    edges = [0, *(1 + blocks * index // stages for index in range(1, stages)), len(model)]
    return [model[start:stop] for start, stop in pairwise(edges)]


def boundary():
    return torch.empty(ROWS * LENGTH, WIDTH, dtype=torch.float64)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets.flatten())


def squared_norm(weights):
    squares = (weight.grad.square().sum() for weight in weights if weight.grad is not None)
    return sum(squares, torch.zeros((), dtype=torch.float64))


@contextmanager
def mesh(stages, replicas):
    """Yield two groups: this rank's pipeline, and the ranks that have the same stage."""
    if replicas == 1:
        yield None, None
        return
    grid, own = torch.arange(stages * replicas).view(stages, replicas), []
    for ranks in grid.T.tolist() + grid.tolist():
        group = new_group(ranks)
        own += [group] if dist.get_rank() in ranks else []
    yield own
    dist.barrier()
    for group in own:
        dist.destroy_process_group(group)


def average(tensors, group):
    for tensor in tensors:
        if tensor is not None:
            dist.all_reduce(tensor, group=group)
            tensor /= dist.get_world_size(group)


@contextmanager
def striking(fault, stages):
    """Spoil these stages' outputs while the block runs, or their gradients at its end."""
    value, _, place = fault.partition(" in ")
    hooks = [
        stage.register_forward_hook(lambda _module, _inputs, y: y * float(value))
        for stage in stages
        if place == "an output"
    ]
    yield
    for hook in hooks:
        hook.remove()
    for stage in stages if place == "a gradient" else []:
        for gradient in [w.grad for w in stage.parameters() if w.grad is not None][:1]:
            gradient.fill_(float(value))


def finite_or_nan(number):
    """Whether an overflow ends as inf or as NaN depends on the order of operations."""
    return float(number) if math.isfinite(number) else math.nan


def training_run(model, find_gradients, micro_batches, fault):
    """Return what happens in each step.

    `find_gradients(inputs, targets, fault)` also clips them, and returns the loss and the norm.
    """
    # Unlike Adam, SGD shows a wrong factor. `decay_groups` also suits a stage without weights.
    optimizer = torch.optim.SGD(decay_groups(model.parameters()), lr=0.1, weight_decay=0.1)
    history = {}
    for step in range(1, STEPS + 1):
        shape, generator = (2, micro_batches * ROWS, LENGTH), torch.Generator().manual_seed(step)
        inputs, targets = torch.randint(VOCABULARY, shape, generator=generator)
        found = find_gradients(inputs, targets, fault if step == FAULTY_STEP else "none")
        loss, norm = map(finite_or_nan, found)
        if not math.isnan(norm):
            optimizer.step()
        optimizer.zero_grad()
        weights = {name: weight.clone() for name, weight in model.state_dict().items()}
        history[f"step {step}"] = {"loss": loss, "norm": norm, "weights": weights}
    return history


def in_one_process(model, stages, micro_batches, max_norm, fault, faulty_stages):
    """Return what each stage should find. Plain PyTorch takes each step's batch in one piece."""
    parts = cut(model, stages)

    def find_gradients(inputs, targets, fault):
        with striking(fault, [parts[index] for index in faulty_stages]):
            loss = cross_entropy(nn.Sequential(*parts)(inputs), targets)
            loss.backward()
        return loss.item(), nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    history = training_run(model, find_gradients, micro_batches, fault)
    return [
        {
            step: found | {"weights": {name: found["weights"][name] for name in part.state_dict()}}
            for step, found in history.items()
        }
        for part in parts
    ]
