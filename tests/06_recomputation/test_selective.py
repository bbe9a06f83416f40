"""What is kept is not computed again, and a plan stays within its budget."""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from references import plain
from support import assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import minitrain as mt
from minitrain.cost.units import format_size, parse_size
from minitrain.data import training_batch
from minitrain.errors import UserError
from minitrain.model import Block
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner

aten = torch.ops.aten


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.overloadpacket] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("keep", "linears", "attentions", "vectors"),
    [
        ((), 3, 1, 1),
        ("attention", 3, 0, 2),
        (["matmul"], 0, 1, 9),
        (["matmul", "attention"], 0, 0, 10),
    ],
)
def test_a_block_trades_stored_vectors_for_second_calls(keep, linears, attentions, vectors):
    block, x = Block(mt.GPTConfig()), torch.randn(2, 8, 128, requires_grad=True)
    with mt.measure_memory() as memory:
        loss = mt.Recompute(keep)(block, x).sum()
    with Count() as count:
        loss.backward()
    assert count.calls[aten.addmm] == linears
    assert count.calls[aten._scaled_dot_product_flash_attention_for_cpu] == attentions
    assert memory.timeline[-1].by_kind["activations"] // x.nbytes == vectors


def test_skipping_a_random_operation_does_not_disturb_the_next():
    def run(call):
        torch.manual_seed(0)
        x = torch.ones(50, requires_grad=True)
        return torch.autograd.grad(call(lambda x: F.dropout(x * torch.rand(50)), x).sum(), x)

    assert_same_bits(run(mt.Recompute([aten.rand])), run(plain))


def test_a_kept_result_that_the_caller_overwrites_is_not_used():
    def run(call):
        x = torch.ones(2, 2, requires_grad=True)
        product, rest = call(lambda x: (y := x @ x, (y + 1).sin()), x)
        return torch.autograd.grad((product.mul_(7) + rest).sum(), x)

    assert_same_bits(run(mt.Recompute("matmul")), run(plain))


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"attention.*'softmax'"):
        mt.Recompute(keep=["softmax"])


@st.composite
def runs(draw):
    heads, micro_batch = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    return TrainConfig(
        layers=draw(st.integers(1, 6)),
        heads=heads,
        width=heads * draw(st.integers(4, 24)),
        context=draw(st.integers(2, 128)),
        dropout=draw(st.sampled_from([0.0, 0.0, 0.1])),
        precision=draw(st.sampled_from(["fp32", "fp16", "bf16"])),
        micro_batch=micro_batch,
        batch_size=micro_batch * draw(st.integers(1, 3)),
        device="cpu",
    )


def measured_activations(config):
    learner = Learner(resolve(config))
    batch = training_batch(torch.arange(256), config.batch_size, config.context, seed=0, step=1)
    with mt.measure_memory() as memory:
        learner.step(batch, step=1)
    return memory.most("activations")


def least_from_the_message(config):
    with pytest.raises(UserError) as refusal:
        Learner(resolve(replace(config, activation_budget="0")))
    return parse_size(re.search(r"at least (\S+),", str(refusal.value))[1])


@settings(max_examples=settings().max_examples // 2)
@given(runs(), st.floats(0, 1), st.booleans())
@example(TrainConfig(layers=2, width=8, batch_size=1, dropout=0.1, device="cpu"), 0.0, False)
def test_the_measured_peak_stays_within_the_budget(on_ranks, config, slack, sharded):
    least = least_from_the_message(config)
    budget = int(least * (1 + slack * config.layers))
    config = replace(config, activation_budget=str(budget), zero=3 if sharded else 0)
    assert on_ranks(1, measured_activations, config)[0] <= budget


def test_a_budget_is_used_and_not_just_respected():
    config = TrainConfig(layers=6, batch_size=2, device="cpu")
    least, most = least_from_the_message(config), measured_activations(config)
    assert measured_activations(replace(config, recompute="full")) > 0.9 * least
    for budget in (least, (least + most) // 2, int(1.01 * most)):
        used = measured_activations(replace(config, activation_budget=str(budget)))
        assert 0.9 * budget < used <= budget
    assert used == most


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 5e8), ("1.5 GiB", 1.5 * 2**30), ("64k", 64_000), ("2e9", 2e9), ("12b", 12)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1GB", "1,5GB", "nan", "5 bananas", "1iB"])
def test_nonsense_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@given(st.integers(0, 10**14))
def test_a_printed_size_is_enough_and_at_most_a_tenth_more(size):
    assert size <= parse_size(format_size(size)) <= 1.1 * size
