"""A shard is not taken for a whole weight, and a write reaches the copy that counts."""

import warnings

import pytest
import torch
from torch import nn
from wrapping import Weights, assert_as_plain, every_sharding, every_wrapper, weights_of


@every_sharding
def test_state_dict_warns_once_and_full_state_dict_does_not(on_ranks, shard):
    def job():
        module = Weights(a=[1.0, 2.0])
        module.blocks = nn.ModuleList([nn.Linear(2, 2)])
        model = shard(module)
        for part in (model, module, module.blocks[0]):
            with pytest.warns(UserWarning, match="full_state_dict") as caught:
                part.state_dict()
            assert len(caught) == 1
        with warnings.catch_warnings(action="error"):
            model.load_full_state_dict(model.full_state_dict())

    on_ranks(2, job)


def load(module):
    module.load_state_dict({"a": torch.tensor([5.0, 6.0])})


WRITES = {
    "in place": lambda m: m.a.detach().clamp_(max=1.5),
    "through .data": lambda m: m.a.data.clamp_(max=1.5),
    "to .data": lambda m: setattr(m.a, "data", m.a.data.clamp(max=1.5)),
    "a cast there and back": lambda m: m.bfloat16().float(),
    "load_state_dict": load,
    "a cast that changes nothing": lambda m: m.float(),
}


@every_sharding
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_two_evaluations_is_seen(on_ranks, shard, write):
    @torch.no_grad()
    def habit(wrapper):
        module = Weights(a=[1.001, 2.001])
        model = wrapper(module)
        model(lambda m: 1 * m.a)
        WRITES[write](module)
        return model(lambda m: 1 * m.a)

    assert_as_plain(on_ranks, shard, habit)


@every_sharding
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("write", ["in place", "through .data", "to .data"])
def test_a_write_inside_forward_lasts_and_rounds_nothing_else(on_ranks, shard, write, dtype):
    def job():
        model = shard(Weights(a=[1 + 2**-20, 2.0]), compute_dtype=dtype)
        model(lambda m: [WRITES[write](m), m.a @ m.a][1]).backward()
        return weights_of(model)["a"].tolist(), round(model.module.a.grad.item())

    assert on_ranks(2, job) == [([1 + 2**-20, 1.5], 2), ([1 + 2**-20, 1.5], 3)]


@every_wrapper
def test_an_embedding_that_renormalises_its_rows_is_refused(on_ranks, any_wrapper):
    def job():
        with pytest.raises(ValueError, match="max_norm"):
            any_wrapper(nn.Embedding(2, 2, max_norm=1))

    on_ranks(2, job)
