"""Chapter 12: plan a run on this machine, do it, and compare."""

import time

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.cost.search import estimate
from minitrain.data import encode, split_tokens, training_batch, validation_batch
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner

CONFIG = resolve(TrainConfig(steps=250, recompute="full", device="cpu"))
TRIAL = 20  # steps, from which we find this machine's speed

plan = estimate(CONFIG.job)
print(f"planned: {plan.peak / 1e6:.1f} MB at the peak, and {plan.flops:.2g} FLOPs")

training, validation = split_tokens(encode(standard_library()))
learner = Learner(CONFIG)


def batch_of(step):
    return training_batch(training, CONFIG.batch_size, CONFIG.context, CONFIG.seed, step)


def train(steps):
    """Return the seconds that they took."""
    started = time.perf_counter()
    for step in steps:
        learner.step(batch_of(step), step)
    return time.perf_counter() - started


train([1])
batch = batch_of(2)  # outside the meter, which would count the whole text that it is cut from
with mt.measure_memory(learner.optimizer) as memory:
    learner.step(batch, 2)
print(f"measured: {memory.at_peak.total / 1e6:.1f} MB at the peak")

flops_per_step, rest = plan.flops / CONFIG.steps, range(3 + TRIAL, CONFIG.steps + 1)
speed = TRIAL * flops_per_step / train(range(3, 3 + TRIAL))
seconds = len(rest) * flops_per_step / speed
print(f"at {speed / 1e9:.0f} GFLOP/s, the rest should take {seconds:.0f} s")
print(f"it took {train(rest):.0f} s")

held_out = validation_batch(validation, CONFIG.context, limit=16_384)
print(f"validation loss {learner.evaluate(held_out):.3f}")
