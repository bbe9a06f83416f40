"""The GPU's path, with one kernel for many tensors. On a CPU it loops, and gives the plain bits."""

import math
from copy import deepcopy

import pytest
import torch
from fused_sums import needs_stock_rounding
from support import Spy, assert_same_bits
from torch import nn

import minitrain as mt
from minitrain.common import pieces

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(pieces, "FOREACH_DEVICE", "cpu")


def layers(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(5, 5) for _ in range(count)))


def update(model, optimizer, scaler):
    scaler.unscale_(optimizer)
    norm = mt.clip_grad_norm_(model.parameters(), 0.1)
    stepped = scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm, stepped


def train(model, overflowing_step):
    optimizer, scaler, log = mt.AdamW(model.parameters()), mt.LossScaler(), []
    for step in range(4):
        scaler.scale(model(torch.ones(2, 5)).square().sum()).backward()
        if step == overflowing_step:
            next(model.parameters()).grad.fill_(math.inf)
        log.append(update(model, optimizer, scaler))
    return [stepped for _, stepped in log], log, list(model.parameters())


@pytest.mark.parametrize("limit", [pieces.GPU_BATCH, 40])
def test_a_run_has_the_bits_and_the_skipped_steps_of_a_plain_one(monkeypatch, limit):
    plain = train(layers(3), overflowing_step=1)
    monkeypatch.setattr(pieces, "FOREACH_DEVICE", "cpu")
    monkeypatch.setattr(pieces, "GPU_BATCH", limit)
    assert_same_bits(train(layers(3), overflowing_step=1), plain, equal_nan=True)
    assert plain[0] == [True, False, True, True]


def test_shards_are_clipped_and_skipped_together(simulated, monkeypatch):
    def run():
        on_rank_0 = torch.distributed.get_rank() == 0
        return train(mt.Sharded(layers(3)), overflowing_step=1 if on_rank_0 else None)

    plain = list(simulated(2, run))
    monkeypatch.setattr(pieces, "FOREACH_DEVICE", "cpu")
    assert_same_bits(list(simulated(2, run)), plain, equal_nan=True)
    assert [result[0] for result in plain] == [[True, False, True, True]] * 2


@needs_stock_rounding
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_a_gpu)])
def test_a_weight_that_missed_a_step_keeps_its_own_count(monkeypatch, device):
    monkeypatch.setattr(pieces, "FOREACH_DEVICE", device)
    ours = [torch.randn(size, device=device, requires_grad=True) for size in (5, 0, 300)]
    stock = deepcopy(ours)
    optimizers = mt.AdamW(ours), torch.optim.AdamW(stock, foreach=True)
    for step in range(4):
        for index, (mine, theirs) in enumerate(zip(ours, stock, strict=True)):
            mine.grad = theirs.grad = None if index == step else torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_bits(ours, stock)


@needs_stock_rounding
def test_the_number_of_operations_does_not_grow_with_the_number_of_tensors(as_on_a_gpu):
    def operations(model):
        optimizer, scaler = mt.AdamW(model.parameters()), mt.LossScaler()
        for _ in range(2):  # the first step makes the moments
            model(torch.ones(5)).sum().backward()
            with Spy() as spy:
                update(model, optimizer, scaler)
        return len(spy.calls)

    assert operations(layers(1)) == operations(layers(8))


def test_a_batch_is_as_large_as_the_limit_allows_and_has_one_type(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(pieces, "GPU_BATCH", 10)
    tensors = [*map(torch.empty, (20, 4, 6, 1, 30, 2)), torch.empty(3, dtype=torch.bfloat16)]
    sizes = [list(map(len, batch)) for batch in pieces.batches(tensors)]
    assert sizes == [[20], [4, 6], [1], [30], [2], [3]]


def test_offloaded_and_sparse_gradients_are_taken_one_at_a_time(as_on_a_gpu, tmp_path):
    plain, offloaded = layers(2), mt.Offloaded(layers(2), [], tmp_path)
    for model in (plain, offloaded):
        model(torch.ones(5)).sum().backward()
    assert_same_bits(*(mt.clip_grad_norm_(m.parameters(), 0.1) for m in (plain, offloaded)))

    embedding = nn.Embedding(3, 1, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    mt.LossScaler(init_scale=4).unscale_(torch.optim.SGD(embedding.parameters()))
    assert embedding.weight.grad.to_dense().flatten().tolist() == [0, 0.25, 0]
