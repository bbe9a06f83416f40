"""Simulated ranks compute what real ones do, and leave the process as they found it."""

import _thread
import random
import re
import signal
import sys
import threading
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.distributed as dist
from capstones import Stack, sgd, train
from hypothesis import given
from hypothesis import strategies as st
from pythons import run_python
from support import ROOT, assert_same_bits, dtypes, seeds
from torch.nn.parallel import DistributedDataParallel

import minitrain as mt
from minitrain.simple.data_parallel import DataParallel
from minitrain.simple.recompute import recompute
from minitrain.simple.zero2 import Zero2
from minitrain.simple.zero3 import Zero3


def every_call(seed, length, dtype):
    """On more than two ranks gloo adds in another order, so there the numbers are whole."""
    rank, size = dist.get_rank(), dist.get_world_size()
    generator = torch.Generator().manual_seed(seed + rank)

    def drawn(count=length):
        numbers = torch.randn(count, generator=generator) * 4
        return (numbers if size <= 2 else numbers.round() + 0).to(dtype)

    def blanks():
        return [torch.zeros(length, dtype=dtype) for _ in range(size)]

    got = {op: drawn() for op in ("SUM", "MAX", "MIN")}
    for op, tensor in got.items():
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    dist.broadcast(got.setdefault("broadcast", drawn()), size - 1)
    dist.reduce(total := drawn(), 0)
    got["reduce"] = total if rank == 0 else None
    dist.all_gather(got.setdefault("all_gather", blanks()), drawn())
    dist.gather(drawn(), got.setdefault("gather", blanks() if rank == 0 else None))
    parts = list(drawn(size * length).chunk(size))
    dist.scatter(got.setdefault("scatter", drawn()), parts if rank == 0 else None)
    dist.reduce_scatter(got.setdefault("reduce_scatter", drawn()), parts)
    dist.all_to_all_single(got.setdefault("all_to_all", torch.cat(blanks())), torch.cat(parts))
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    got["objects"] = [each["rank"] for each in objects]
    if size > 1:
        sending = dist.isend(drawn(), (rank + 1) % size)
        dist.recv(got.setdefault("recv", drawn()), (rank - 1) % size)
        sending.wait()
    dist.barrier()
    return got


@given(st.integers(1, 3), seeds, st.integers(1, 9), dtypes)
def test_every_call_gives_the_bits_of_gloo(on_ranks, world_size, seed, length, dtype):
    simulated = mt.simulate(every_call, seed, length, dtype, world_size=world_size)
    assert_same_bits(list(simulated), list(on_ranks(world_size, every_call, seed, length, dtype)))


def trained(wrapper):
    stack = Stack(dropout=0.3, tied=True)
    torch.manual_seed(dist.get_rank())
    with mt.measure_traffic() as traffic:
        if wrapper == "Zero2":
            zero = Zero2(stack, stack.blocks)
            train(stack, stack, zero.parameters(), after_step=zero.all_gather)
        elif wrapper in ("Zero3", "Sharded"):
            zero = (Zero3 if wrapper == "Zero3" else mt.Sharded)(stack, stack.blocks)
            stack.call = recompute
            train(stack, zero, zero.parameters())
            return zero.full_state_dict(), traffic.sent
        else:
            kinds = {"page": DataParallel, "engine": mt.DataParallel}
            model = kinds.get(wrapper, DistributedDataParallel)(stack)
            train(stack, model, stack.parameters())
    return dict(stack.state_dict()), traffic.sent if wrapper != "stock" else None


@pytest.mark.parametrize("wrapper", ["page", "engine", "stock", "Zero2", "Zero3", "Sharded"])
def test_training_with_dropout_gives_the_bits_and_the_traffic_of_real_ranks(on_ranks, wrapper):
    assert_same_bits(list(mt.simulate(trained, wrapper)), list(on_ranks(2, trained, wrapper)))


def test_each_ranks_meter_counts_its_own_memory():
    def peak():
        with mt.measure_memory() as memory:
            kept = torch.ones(1000 * (1 + dist.get_rank()))
            dist.barrier()
            del kept
        return max(moment.total for moment in memory.timeline) // 1000

    assert mt.simulate(peak) == [4, 8]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_subgroups_add_up_their_own_members(sizes):
    ends = list(accumulate(sizes))
    teams = [list(range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def total():
        groups = [dist.new_group(team) for team in teams]
        [own] = [g for g, team in zip(groups, teams, strict=True) if dist.get_rank() in team]
        dist.all_reduce(number := torch.tensor(dist.get_rank()), group=own)
        return number.item(), dist.get_rank(own), dist.get_world_size(own)

    expected = [(sum(team), place, len(team)) for team in teams for place in range(len(team))]
    assert mt.simulate(total, world_size=sum(sizes)) == expected


def test_each_rank_has_its_own_random_state_and_so_has_the_caller():
    def draw(seed, pause):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        pause()
        return torch.rand(()).item(), random.random(), np.random.rand()

    alone = [draw(seed, pause=tuple) for seed in range(3)]
    assert draw(2, lambda: mt.simulate(lambda: draw(9, tuple))) == alone[2]
    assert mt.simulate(lambda: draw(dist.get_rank(), dist.barrier)) == alone[:2]
    assert len(set(mt.simulate(lambda: torch.rand(()).item(), world_size=3))) == 3


def test_each_rank_gets_its_own_copy_of_the_arguments():
    def step(model):
        model(model.batch(dist.get_rank())).backward()
        sgd(model.parameters()).step()
        return model.gain.detach()

    model = Stack()
    first, second = mt.simulate(step, model)
    assert not first.equal(second)
    assert_same_bits(model.gain, Stack().gain)


def test_a_print_says_which_rank_spoke(capsys):
    def speak():
        print("one\ntwo", end="")
        dist.barrier()
        print("three", file=sys.stderr)

    mt.simulate(speak)
    out, err = capsys.readouterr()
    assert out == "[rank 0] one\n[rank 0] two\n[rank 1] one\n[rank 1] two"
    assert err == "[rank 0] three\n[rank 1] three\n"


def interrupted():
    _thread.interrupt_main()
    while True:
        pass


@pytest.mark.parametrize(
    ("ending", "error"),
    [(lambda: 1 / 0, mt.RankError), (tuple, mt.RankError), (interrupted, KeyboardInterrupt)],
    ids=["exception", "deadlock", "Ctrl-C"],
)
def test_a_failure_leaves_nothing_behind(ending, error, default_interrupt):
    def job():
        torch.set_default_dtype(torch.float64)
        with torch.no_grad(), mt.measure_memory():
            ending() if dist.get_rank() == 1 else dist.barrier()

    def state():
        streams = sys.stdout, sys.stderr, sys.excepthook, sys.breakpointhook
        modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
        return threading.enumerate(), streams, modes, dist.is_initialized()

    before = state()
    with pytest.raises(error):
        mt.simulate(job, world_size=3)
    assert state() == before
    assert mt.simulate(dist.get_rank) == [0, 1]


@pytest.fixture
def default_interrupt():
    """Python ignores Ctrl-C if it was started in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("world_size", [0, 1025, 2.0])
def test_an_impossible_world_size_is_refused(world_size):
    with pytest.raises(ValueError, match="from 1 to 1024"):
        mt.simulate(dist.get_rank, world_size=world_size)


def test_a_rank_cannot_simulate():
    with pytest.raises(mt.RankError, match="is a rank already"):
        mt.simulate(lambda: mt.simulate(tuple))


def five_weights():
    shard = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 0.0]][dist.get_rank()])
    full = torch.empty(6)
    dist.all_gather(list(full.chunk(2)), shard)
    dist.reduce_scatter(shard, list(full.chunk(2)))


def test_the_trace_shows_what_each_rank_gives_gets_and_holds():
    trace = mt.simulate(five_weights).trace
    gather, scatter = trace.rows
    assert [(row.number, row.name) for row in trace.rows] == [
        (1, "all_gather"),
        (2, "reduce_scatter"),
    ]
    assert "dist.all_gather(list(full.chunk(2)), shard)" in str(gather.line)
    assert (gather.cells[1].gives, gather.cells[1].gets) == ("[4, 5, 0]", "[1, 2, 3] [4, 5, 0]")
    assert gather.cells[1].holds == "36 bytes: [4, 5, 0] [1, 2, 3, 4, 5, 0]"
    assert [cell.gets for _, cell in sorted(scatter.cells.items())] == ["[2, 4, 6]", "[8, 10, 0]"]
    for drawing in (str(trace[1:]), trace[1:]._repr_html_()):
        assert "rank 1" in drawing and "[8, 10, 0]" in drawing and "all_gather" not in drawing


def test_a_long_trace_of_large_tensors_stays_short():
    trace = mt.simulate(lambda: [dist.all_reduce(torch.ones(2000)) for _ in range(45)]).trace
    assert "gives 2,000 x float32" in str(trace)
    assert str(trace).endswith("5 more rows: see trace[40:]")
    assert "45. all_reduce" in str(trace[40:])


def test_the_manuals_example_prints_what_the_manual_shows(tmp_path):
    manual = (ROOT / "docs/debugging.md").read_text(encoding="utf-8")
    code, shown = re.findall(r"(?s)```\w+\n(.*?)```", manual)[:2]
    (tmp_path / "job.py").write_text(code)
    assert run_python(tmp_path / "job.py").stdout == shown
