"""Saving memory does not change what is learned: not by one bit."""

import pytest
import torch
from commands.saved_runs import PROMISE, result
from pythons import run_python
from support import assert_same_bits

from minitrain.data import training_batch
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner


@pytest.mark.parametrize(
    ("precision", "saving"),
    [
        ("fp32", "--activation-budget 30kB --zero 3"),
        ("fp16", "--recompute full --nproc 2"),
        ("bf16", "--recompute selective --nproc 3"),
        ("fp16", "--zero 2 --nproc 3"),
    ],
)
def test_recomputation_and_sharding_change_no_bit(minitrain, tiny, precision, saving):
    common = f"train {tiny} {PROMISE} --precision {precision}"
    minitrain(f"{common} --out plain")
    minitrain(f"{common} --out saving {saving}")
    assert_same_bits(result("saving"), result("plain"))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "zero"), [("fp16", 0), ("bf16", 1)])
def test_nor_do_stages_0_and_1_with_one_micro_batch_a_rank(minitrain, tiny, precision, zero):
    common = f"train {tiny} {PROMISE} --precision {precision} --batch-size 6"
    minitrain(f"{common} --out plain")
    minitrain(f"{common} --out ranks --zero {zero} --nproc 3")
    assert_same_bits(result("ranks"), result("plain"))


@pytest.mark.slow
def test_torchrun_runs_the_same_loop(minitrain, tiny):
    minitrain(f"train {tiny} {PROMISE} --out plain")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{torchrun} -m minitrain train {tiny} {PROMISE} --out ranks"
    assert run_python(*command.split()).stdout.count("Validation loss") == 1
    assert_same_bits(result("ranks"), result("plain"))


@pytest.mark.parametrize(
    "flag", ["--seed 1", "--lr 0.01", "--clip 0.01", "--dropout 0.2", "--precision bf16"]
)
def test_other_flags_do_change_the_result(minitrain, tiny, flag):
    minitrain(f"train {tiny} --out plain")
    minitrain(f"train {tiny} --out other {flag}")
    assert result("other")[1][-1]["val_loss"] != result("plain")[1][-1]["val_loss"]


def test_the_savings_are_really_on(on_ranks):
    def observe():
        config = TrainConfig(layers=1, precision="fp16", recompute="full", nproc=2, device="cpu")
        learner, calls = Learner(resolve(config)), []
        layer = learner.model.module.blocks[0].mlp.up
        layer.register_forward_hook(lambda _, __, output: calls.append(output.dtype))
        learner.step(training_batch(torch.arange(256), 12, 64, seed=0, step=1), step=1)
        return calls, sum(p.numel() for p in learner.parameters) / config.model.parameter_count

    assert on_ranks(2, observe) == [([torch.float16] * 2, 0.5)] * 2


def test_clipping_sees_unscaled_gradients():
    def norm(precision):
        learner = Learner(resolve(TrainConfig(layers=1, precision=precision, device="cpu")))
        return learner.step(training_batch(torch.arange(256), 12, 64, 0, 1), 1)["grad_norm"]

    # fp16 keeps three digits; a scaled norm would be 65,536 times as large.
    assert norm("fp16") == pytest.approx(norm("fp32"), rel=0.01)
