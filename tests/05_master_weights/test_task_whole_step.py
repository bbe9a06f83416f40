"""The trainer's update puts the scaler, clipping and the masters in the right order."""

import pytest
import torch
from from_scratch import assert_from_scratch
from support import assert_same_bits

import minitrain as mt
from minitrain.data import training_batch
from minitrain.optim import learning_rate
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner

BATCH = training_batch(torch.arange(50), size=2, context=4, seed=0, step=1)
every_precision = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])


def tiny_learner(precision, clip=0.0):
    shape = {"layers": 1, "heads": 1, "width": 8, "context": 4, "batch_size": 2}
    learner = Learner(resolve(TrainConfig(**shape, precision=precision, clip=clip, device="cpu")))
    learner.scaler = learner.scaler and mt.LossScaler(init_scale=64)
    return learner


def step_and_watch(learner, step=1):
    """Return the figures, and the gradient's norm and the rates at each step of the optimizer."""
    seen = []

    def look(optimizer, *_):
        norm = torch.cat([p.grad.flatten() for p in learner.parameters]).double().norm().item()
        seen.append((norm, {group["lr"] for group in optimizer.param_groups}))

    with learner.optimizer.register_step_pre_hook(look):
        return learner.step(BATCH, step), seen


@every_precision
def test_the_optimizer_steps_once_at_the_schedules_rate_and_no_gradient_is_left(precision):
    learner = tiny_learner(precision)
    figures, seen = step_and_watch(learner, step=7)
    rate = learning_rate(7, learner.config.steps, learner.config.lr)
    assert ([rates for _, rates in seen], figures["lr"]) == ([{rate}], rate)
    assert sum(p.grad is not None and bool(p.grad.any()) for p in learner.parameters) == 0


@every_precision
def test_clipping_sees_and_shrinks_the_true_gradient(precision):
    unclipped, [(true_norm, _)] = step_and_watch(tiny_learner(precision))
    figures, [(clipped_norm, _)] = step_and_watch(tiny_learner(precision, clip=0.01))
    # The same fp32 gradients: only the 1e-6 in clipping's divisor and a few roundings differ.
    assert (figures["grad_norm"], clipped_norm) == pytest.approx((true_norm, 0.01), rel=1e-5)
    assert isinstance(figures["grad_norm"], float), "grad_norm is not a float"
    assert (true_norm > 0.1, "grad_norm" in unclipped) == (True, False), "with clip=0"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_model_has_the_new_weights_when_the_step_returns(precision):
    learner = tiny_learner(precision)
    learner.step(BATCH, step=100)
    rounded = {name: master.to(learner.half) for name, master in learner.named.items()}
    assert_same_bits(dict(learner.model.named_parameters()), rounded)


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    learner = tiny_learner("fp16", clip=1.0)
    learner.scaler = mt.LossScaler(init_scale=2.0**40, backoff_factor=2.0**-34)
    steps = [step_and_watch(learner) for _ in range(2)]
    outcomes = [(figures["loss_scale"], figures["skipped"], len(seen)) for figures, seen in steps]
    assert outcomes == [(2**40, True, 0), (64, False, 1)]


def test_the_scale_grows_after_healthy_steps():
    learner = tiny_learner("fp16")
    learner.scaler = mt.LossScaler(init_scale=4, growth_interval=1)
    assert [learner.step(BATCH, step)["loss_scale"] for step in (1, 2)] == [4, 8]


def test_it_is_built_from_scratch():
    assert_from_scratch(lambda: tiny_learner("fp16", clip=1.0).step(BATCH, 1))
