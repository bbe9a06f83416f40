"""`MasterWeights` trains like `fully_shard` with a mixed-precision policy on one rank."""

import copy
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import stock_fully_shard, train, whole_weights
from support import Awkward, assert_same_bits, half_dtypes, ones_layer, quirks, random_batch
from torch import nn

import minitrain as mt
from minitrain.loss import accumulate_gradients
from minitrain.measure.formulas import state_bytes

OPTIMIZERS = [
    partial(torch.optim.SGD, momentum=0.9),
    partial(torch.optim.AdamW, fused=True),
    partial(torch.optim.Adam, foreach=True, amsgrad=True),
    torch.optim.RMSprop,
    torch.optim.Adagrad,
    torch.optim.Adafactor,
]
SCHEDULERS = [
    partial(torch.optim.lr_scheduler.StepLR, step_size=1),
    partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=4),
]


@given(quirks, half_dtypes, st.integers(1, 3))
def test_masters_are_bit_equal_to_fully_shard(on_ranks, quirks, dtype, micro_batches):
    def both():
        ours = Awkward(quirks)
        masters = mt.MasterWeights(ours, dtype)
        optimizer = mt.AdamW(masters.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: masters.copy_to_model())
        train(ours, optimizer, micro_batches)

        stock = stock_fully_shard(Awkward(quirks), dtype, units=[])
        train(stock, torch.optim.AdamW(stock.parameters(), lr=0.01), micro_batches)
        return masters.state_dict(), whole_weights(stock)

    [(ours, stock)] = on_ranks(1, both)
    trainable = [name for name, p in Awkward(quirks).named_parameters() if p.requires_grad]
    assert_same_bits(ours, {name: stock[name] for name in trainable})


def test_adam_copes_with_zero_and_small_gradients():
    model = ones_layer(3)
    masters = mt.MasterWeights(model, torch.float16)
    model(torch.tensor([0, 1e-3, 1]).half()).backward()
    mt.AdamW(masters.parameters(), lr=1e-3, weight_decay=0).step()
    assert masters.state_dict()["weight"][0].tolist() == pytest.approx([1, 0.999, 0.999])


@pytest.mark.parametrize("masters_first", [True, False])
def test_saved_masters_load_exactly_in_either_order(masters_first):
    saved, model = ones_layer(), nn.Linear(1, 1, bias=False)
    nn.init.constant_(saved.weight, 1 + 2**-12)
    saved_masters, masters = (mt.MasterWeights(m, torch.float16) for m in (saved, model))
    loads = [(masters, saved_masters), (model, saved)]
    for target, source in loads if masters_first else reversed(loads):
        target.load_state_dict(source.state_dict())
    assert (masters.state_dict()["weight"].item(), model.weight.item()) == (1 + 2**-12, 1)


def test_loading_into_a_copy_of_the_model_leaves_the_masters_alone():
    model = ones_layer()
    masters = mt.MasterWeights(model, torch.float16)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        clone.load_state_dict({"weight": torch.zeros(1, 1)})
    assert masters.state_dict()["weight"].item() == 1


def test_buffers_and_batch_norms_stay_fp32():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    masters = mt.MasterWeights(model, torch.float16)
    model(torch.randn(4, 2).half()).sum().backward()
    assert {model[1].weight.dtype, model[1].running_mean.dtype} == {torch.float32}
    assert dict(masters.named_parameters())["1.bias"].grad.tolist() == [4, 4]


def test_a_weight_unfrozen_too_late_is_named():
    model = ones_layer().requires_grad_(False)
    masters = mt.MasterWeights(model, torch.float16)
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="weight has no master"):
        masters.copy_to_model()


@given(quirks, half_dtypes, st.sampled_from(OPTIMIZERS), st.sampled_from(SCHEDULERS))
def test_any_optimizer_and_scheduler_act_as_on_an_fp32_model_cast_for_each_step(
    quirks, dtype, make_optimizer, make_scheduler
):
    ours, stock = Awkward(quirks), Awkward(quirks)
    masters = mt.MasterWeights(ours, dtype)
    trainable = {name: p for name, p in stock.named_parameters() if p.requires_grad}
    optimizers = [make_optimizer(p, lr=0.01) for p in (masters.parameters(), trainable.values())]
    schedulers = [make_scheduler(optimizer) for optimizer in optimizers]
    for step in range(3):
        cast = {name: p.to(dtype) for name, p in stock.named_parameters()}
        ours(ours.batch(step)).backward()
        torch.func.functional_call(stock, cast, stock.batch(step)).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        masters.copy_to_model()
    assert_same_bits(dict(masters.named_parameters()), trainable)
    assert_same_bits(list(ours.parameters()), [p.to(dtype) for p in stock.parameters()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_state_is_18_bytes_a_parameter_and_activations_are_about_half(dtype):
    config = mt.GPTConfig()

    def measure(half):
        model = mt.GPT(config)
        masters = mt.MasterWeights(model, dtype) if half else model
        with mt.measure_memory() as memory, mt.emulate_tensor_cores():
            accumulate_gradients(model, random_batch(config, 2), 1)
            mt.AdamW(masters.parameters()).step()
        return memory

    half, wide, expected = measure(True), measure(False), state_bytes(config, dtype)
    assert {kind: half.most(kind) for kind in expected} == expected
    assert sum(expected.values()) == 18 * config.parameter_count
    assert half.most("activations") <= 0.55 * wide.most("activations")


def test_a_state_that_does_not_fit_changes_nothing():
    masters = mt.MasterWeights(nn.Linear(1, 1), torch.float16)
    before = copy.deepcopy(masters.state_dict())
    with pytest.raises(ValueError, match="bias"):
        masters.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(2)})
    assert_same_bits(masters.state_dict(), before)


def test_a_second_set_of_masters_is_refused():
    model = ones_layer()
    mt.MasterWeights(model, torch.float16)
    with pytest.raises(ValueError, match="masters already"):
        mt.MasterWeights(model, torch.float16)


def test_a_load_that_would_replace_the_weights_is_refused():
    model = ones_layer()
    mt.MasterWeights(model, torch.float16)
    with pytest.raises(ValueError, match="assign=True"):
        model.load_state_dict(ones_layer().state_dict(), assign=True)
