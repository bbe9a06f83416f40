"""A short training run of a Llama, as in the chapter's train.py. Nothing here calls the page."""

import math

import torch
import torch.nn.functional as F
from slices import batch, llama

from minitrain.optim import decay_groups

STEPS, FAULTY_STEP = 2, 1
FAULTS = ["inf in a gradient", "nan in a gradient", "inf in the logits", "nan in the logits"]


def partly_frozen_llama(seed, frozen, **shape):
    """The parameters that have `frozen` in their names do not train."""
    model = llama(seed, layers=1, heads=2 * shape["kv_heads"], head_width=2, width=5, **shape)
    for name, weight in model.named_parameters():
        weight.requires_grad_(frozen not in name)
    return model


def micro_batches(config, step, ignored):
    """Return a long and a short one. The first `ignored` targets of a sequence do not count."""
    both = [batch(config, 2 * step), batch(config, 2 * step + 1)[:, :2, :3]]
    for _, targets in both:
        targets[:, :ignored] = -100
    return both


def whole_cross_entropy(logits, targets):
    return F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none")


def finite_or_nan(number):
    """Whether an overflow ends as inf or as NaN depends on the order of operations."""
    return float(number) if math.isfinite(number) else math.nan


def training_run(model, cross_entropy, clip, ignored, fault):
    """Return what happens in each step. The `fault` strikes in `FAULTY_STEP`."""
    # Unlike Adam, SGD shows a wrong factor, and does not magnify the rounding of a tiny gradient.
    optimizer = torch.optim.SGD(decay_groups(model.parameters()), lr=0.1, weight_decay=0.1)
    history = {}
    for step in range(1, STEPS + 1):
        value, _, place = (fault if step == FAULTY_STEP else "none").partition(" in ")
        both = micro_batches(model.config, step, ignored)
        loss, tokens = 0, sum(targets.numel() for _, targets in both)
        for inputs, targets in both:
            logits = model(inputs).clone()
            if place == "the logits":
                logits[0, -1, 0] = float(value)
            share = cross_entropy(logits, targets).sum() / tokens
            share.backward()
            loss += share.item()
        if place == "a gradient":
            model.blocks[0].attention.query.weight.grad[0, 0] = float(value)
        norm = finite_or_nan(clip(model.parameters()))
        if not math.isnan(norm):
            optimizer.step()
        optimizer.zero_grad()
        weights = {name: weight.clone() for name, weight in model.state_dict().items()}
        history[f"step {step}"] = {"loss": finite_or_nan(loss), "weights": weights, "norm": norm}
    with torch.no_grad():
        inputs, targets = batch(model.config)
        history["validation"] = {"losses": cross_entropy(model.eval()(inputs), targets)}
    return history
