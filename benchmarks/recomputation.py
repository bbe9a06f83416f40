"""Time and memory of a whole fp32 step under each kind of recomputation, on one thread.

Usage: python benchmarks/recomputation.py [small|medium|deep|gpu] [cpu|cuda]
"""

import statistics
import sys
from dataclasses import replace
from functools import partial

import torch
from common import WORKLOADS, interleave, ratio
from torch.utils.checkpoint import checkpoint

import minitrain as mt
from minitrain.data import training_batch
from minitrain.errors import UserError
from minitrain.measure.formulas import activation_bytes
from minitrain.trainer import allocator
from minitrain.trainer.config import resolve
from minitrain.trainer.learner import Learner

BUDGETS = (0.3, 0.5, 0.7)  # as shares of the plain step's activations


def main(workload="deep", device="cpu"):
    torch.set_num_threads(1)
    # The trainer gives freed memory back as it recomputes. Stock does not, so here no side does.
    allocator.trim = lambda: None
    config = replace(WORKLOADS[workload], device=device)
    batch = training_batch(torch.randint(256, (10_000,)), config.batch_size, config.context, 0, 0)

    learners = {"stock": Learner(resolve(config))}
    for block in learners["stock"].model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    for name in ("none", "full", "selective"):
        learners[name] = Learner(resolve(replace(config, recompute=name)))
    for share in BUDGETS:
        budget = f"{share * activation_bytes(config.model, config.batch_size) / 1e6:.1f}MB"
        try:
            learners[budget] = Learner(resolve(replace(config, activation_budget=budget)))
        except UserError as error:
            print(error)

    sides = {name: partial(learner.step, batch, 1) for name, learner in learners.items()}
    seconds = interleave(sides, rounds=15)
    print(
        f"{'':10}{'ms':>6}{'against none':>18}{'against stock':>18} activations  +temporaries  peak"
    )
    for name, step in sides.items():
        with mt.measure_memory() as memory:
            step()
        both = max(m.by_kind["activations"] + m.by_kind["temporaries"] for m in memory.timeline)
        print(
            f"{name:10}{1000 * statistics.median(seconds[name]):6.0f}"
            f"{ratio(seconds[name], seconds['none']):>18}"
            f"{ratio(seconds[name], seconds['stock']):>18}"
            f"{memory.most('activations') / 1e6:10.1f} MB{both / 1e6:11.1f} MB"
            f"{memory.at_peak.total / 1e6:7.1f} MB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
