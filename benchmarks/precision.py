"""Time and memory of a training step in each precision, on one thread.

Usage: python benchmarks/precision.py [small|medium|deep|gpu] [cpu|cuda]
With ONEDNN_MAX_CPU_ISA=AVX2, an x86 CPU behaves as if it had no half-precision instructions.
"""

import statistics
import sys
from dataclasses import replace
from functools import partial

import torch
from common import WORKLOADS, interleave, ratio

import minitrain as mt
from minitrain.cost.job import DTYPES
from minitrain.data import training_batch
from minitrain.loss import loss_share
from minitrain.precision.native import has_fast_matmul
from minitrain.trainer.config import resolve
from minitrain.trainer.learner import Learner


def stock_step(config, batch, dtype):
    """Return the step of PyTorch's own recipe: autocast, and a scaler for fp16."""
    model = mt.GPT(config.model).to(config.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    scaler = torch.amp.GradScaler(config.device, enabled=dtype == torch.float16)

    def step():
        with torch.autocast(config.device, dtype=dtype):
            loss = loss_share(model, batch, batch.tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def our_step(config, batch, precision):
    learner = Learner(resolve(replace(config, precision=precision)))

    def step():
        figures = learner.step(batch, step=1)
        assert not figures.get("skipped"), "a skipped step would look fast"

    return step


def main(workload="medium", device="cpu"):
    torch.set_num_threads(1)
    config = replace(WORKLOADS[workload], device=device)
    batch = training_batch(torch.randint(256, (10_000,)), config.batch_size, config.context, 0, 0)
    batch = batch.to(device)
    sides = {name: our_step(config, batch, name) for name in DTYPES}
    for name in ("fp16", "bf16"):
        sides[f"stock {name}"] = stock_step(config, batch, DTYPES[name])
        if device == "cpu":
            print(f"{name} instructions: {'yes' if has_fast_matmul(DTYPES[name]) else 'no'}")

    seconds = interleave(sides, rounds=9)
    print(f"{'':11}{'ms':>7}{'against fp32':>22}{'against ours':>22}{'activations':>17}{'peak':>9}")
    activations = {}
    for name, step in sides.items():
        with mt.measure_memory() as memory:
            step()
        activations[name] = memory.most("activations")
        against = partial(ratio, seconds[name])
        print(
            f"{name:11}{1000 * statistics.median(seconds[name]):7.0f}"
            f"{against(seconds['fp32']):>22}{against(seconds[name[-4:]]):>22}"
            f"{activations[name] / 1e6:7.1f} MB ({activations[name] / activations['fp32']:.2f})"
            f"{memory.at_peak.total / 1e6:6.0f} MB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
