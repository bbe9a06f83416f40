"""`launch` starts real ranks, reports the first failure, and leaves nothing behind."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import minitrain as mt
from minitrain.ranks.forks import ADDRESS


@pytest.fixture(params=["fresh", "forked"])
def either_start(request, monkeypatch):
    """A user's ranks are new Pythons. Those of the tests come from a fork server, on Linux."""
    if request.param == "fresh":
        monkeypatch.delenv(ADDRESS, raising=False)
    elif ADDRESS not in os.environ:
        pytest.skip("there is no fork server here")


@given(st.integers(1, 3), st.lists(st.integers(-99, 99), min_size=1))
def test_a_closure_runs_on_separate_ranks_that_can_all_reduce(on_ranks, nproc, numbers):
    def job(factor):
        total = torch.tensor(numbers) * (dist.get_rank() + factor)
        dist.all_reduce(total)
        return dist.get_rank(), os.getpid(), total.tolist()

    ranks, pids, totals = zip(*on_ranks(nproc, job, 10), strict=True)
    assert ranks == tuple(range(nproc))
    assert len({*pids, os.getpid()}) == nproc + 1
    assert totals == ([n * sum(range(10, 10 + nproc)) for n in numbers],) * nproc


def test_a_function_and_a_class_from_a_notebook_cell(on_ranks):
    cell = {"__name__": "__main__"}  # like a notebook's, they have no file to be imported from
    exec("class Box:\n    size = 7\ndef job():\n    return Box()", cell)
    assert [box.size for box in on_ranks(2, cell["job"])] == [7, 7]


def test_a_cells_function_may_name_dist_and_a_config(on_ranks):
    """cloudpickle then takes along `dist.config`, which is no plain module."""
    pytest.importorskip("torch.distributed.config")
    model = mt.GPT(mt.GPTConfig(layers=1, width=8))
    assert on_ranks(2, lambda: dist.get_rank() + model.config.width) == [8, 9]


def test_the_traffic_meter_refuses_a_dtensors_collectives(on_ranks):
    def job():
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh

        terms = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
        with pytest.raises(NotImplementedError, match="all_reduce"), mt.measure_traffic():
            terms.exp()

    on_ranks(2, job)


def test_kept_ranks_are_the_same_processes(on_ranks):
    assert on_ranks(2, os.getpid) == on_ranks(2, os.getpid)


def test_ranks_listen_on_loopback_only(on_ranks):
    def listening():
        sockets = psutil.Process().net_connections("inet")
        return [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]

    for addresses in on_ranks(2, listening):
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def raises():
    raise KeyError("the real cause")


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [
        (raises, r"(?s)rank 1 failed.*in raises.*the real cause"),
        (lambda: os._exit(3), "rank 1 exited with code 3"),
        (lambda: time.sleep(600), r"(?si)rank 0 failed.*timed out"),
    ],
    ids=["exception", "death", "hang"],
)
def test_the_first_failure_is_reported_and_no_process_is_left(
    either_start, tmp_path, misbehave, message
):
    def job():
        (tmp_path / str(os.getpid())).touch()
        group = dist.new_group(timeout=timedelta(seconds=2))
        if dist.get_rank() == 1:
            misbehave()
        dist.barrier(group)

    before = set(psutil.Process().children())
    with pytest.raises(mt.RankError, match=message):
        mt.launch(job, nproc=2)
    assert set(psutil.Process().children()) == before
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False, False]


@pytest.mark.parametrize("ending", ["kill", "Ctrl-C"])
def test_ranks_die_with_their_parent(either_start, tmp_path, ending):
    if ending == "Ctrl-C" and os.name != "posix":
        pytest.skip("needs process groups")
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        "import os, signal, time, minitrain as mt\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def job(): os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)\n"
        "mt.launch(job, nproc=2)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], start_new_session=True, **pipes) as parent:
        ranks = {int(parent.stdout.readline()) for _ in range(2)}
        parent.kill() if ending == "kill" else os.killpg(parent.pid, signal.SIGINT)
        _, errors = parent.communicate(timeout=30)  # returns once the ranks let go of the pipes too
    assert len(ranks - {parent.pid}) == 2
    assert errors.count(b"Traceback") == (ending == "Ctrl-C")  # the parent's, and no rank's


def test_closed_ranks_say_so():
    with mt.Ranks(1) as ranks:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        ranks.run(print)
