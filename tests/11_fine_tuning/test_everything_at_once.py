"""All the techniques together equal the stock pieces together, and never hold the whole model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from references import stock_checkpoint, stock_fully_shard, whole_weights
from support import Awkward, assert_same_bits, quirks
from torch import nn
from wrapping import given_on_ranks, trained, wrap

import minitrain as mt
from minitrain.trainer.checkpoint import Checkpoint, save_checkpoint
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner


def test_fp16_scaling_recomputation_and_sharding_are_bit_equal_to_stock(on_ranks):
    def train(library):
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        torch.manual_seed(0)
        gpt = mt.GPT(mt.GPTConfig(layers=2, width=16, context=8, dropout=0.1))
        for block in gpt.blocks:
            recompute = mt.recompute if library == "ours" else stock_checkpoint
            block.forward = partial(recompute, block.forward)
        if library == "ours":
            model = mt.Sharded(gpt, gpt.blocks, compute_dtype=torch.float16)
            optimizer, scaler = mt.AdamW(model.parameters()), mt.LossScaler(2.0**21)
        else:
            model = stock_fully_shard(gpt, torch.float16, gpt.blocks)
            optimizer = torch.optim.AdamW(model.parameters())
            scaler = ShardedGradScaler("cpu", 2.0**21)
        torch.manual_seed(dist.get_rank())
        for _ in range(10):
            tokens = torch.randint(256, (2, 8))
            with mt.emulate_tensor_cores():
                logits = model(tokens).float().flatten(0, 1)
                scaler.scale(nn.functional.cross_entropy(logits, tokens.flatten())).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        weights = model.full_state_dict() if library == "ours" else whole_weights(model)
        return weights, scaler.get_scale()

    ours, stock = (on_ranks(2, train, library)[0] for library in ("ours", "stock"))
    assert_same_bits(ours, stock)
    assert 2**11 < ours[1] < 2**21  # some steps were skipped, and some taken


@given_on_ranks(quirks, st.integers(1, 3))
def test_a_model_on_the_meta_device_trains_like_a_real_one(on_ranks, quirks, stage):
    def make():
        model = Awkward(quirks)
        model.register_buffer("count", torch.tensor(7))
        return model

    def job():
        state = make().state_dict()
        with torch.device("meta"):
            empty = make()
        model = wrap(empty, stage, init=lambda name, tensor: tensor.copy_(state[name]))
        return trained(model), trained(wrap(make(), stage))

    for filled, real in on_ranks(2, job):
        assert_same_bits(filled, real)


def test_no_rank_holds_the_whole_model_to_create_save_or_resume_it(on_ranks, tmp_path):
    config = TrainConfig(layers=24, width=32, nproc=2, zero=3, device="cpu")

    def extra_memory(action):
        """Return the result, and how far the peak was above both the start and the end."""
        with mt.measure_memory() as memory:
            result = action()
        level = max(memory.timeline[0].total, memory.timeline[-1].total)
        return result, (memory.at_peak.total - level) / (4 * config.model.parameter_count)

    def job(folder):
        learner, created = extra_memory(lambda: Learner(resolve(config)))
        for parameter in learner.parameters:
            parameter.grad = torch.ones_like(parameter)
        learner.optimizer.step()
        own = folder / str(dist.get_rank())
        _, saved = extra_memory(
            lambda: save_checkpoint(own, 1, learner.state_tensors(), learner.state_numbers())
        )
        checkpoint = Checkpoint(Path(own, "step-000001"))
        again, loaded = extra_memory(
            lambda: Learner(resolve(replace(config, seed=1)), checkpoint.weights.fill)
        )
        _, restored = extra_memory(lambda: again.restore(checkpoint))
        assert_same_bits(again.named, learner.named)
        assert_same_bits(*(x.optimizer.state_dict()["state"] for x in (again, learner)))
        held = sum(p.untyped_storage().nbytes() for p in again.parameters)
        return max(created, saved, loaded, restored), held / (4 * config.model.parameter_count)

    for extra, held in on_ranks(2, job, tmp_path):
        assert extra < 0.15 and held == pytest.approx(0.5, abs=0.01)
