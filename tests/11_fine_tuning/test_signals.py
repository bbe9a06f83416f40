"""A run that is signalled, killed or started twice loses nothing."""

import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from product.saved_runs import PROMISE, result, saved
from pythons import python_running
from support import assert_same_bits

from minitrain.trainer.checkpoint import Checkpoint

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@contextmanager
def running(flags):
    """Start a run. After a few steps yield it, its ranks, and a function that waits for its end."""
    command = ["-m", "minitrain", "train", "--out", "run", *flags.split()]
    others = working_here()
    with python_running(*command) as (process, ending):
        log = Path("run/metrics.jsonl")
        while not (log.exists() and log.read_bytes().count(b"\n") >= 3):
            assert process.poll() is None, ending().stderr
            time.sleep(0.01)
        yield process, sorted(working_here() - others - {process.pid}), ending


def working_here():
    """Ranks from the fork server are not their parent's children, but they share its folder."""
    return {p.pid for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == os.getcwd()}


unbroken = {}  # results by their flags, so that the cases below need only one such run


@pytest.mark.parametrize(
    ("victim", "number", "nproc", "status"),
    [
        ("everyone", "SIGINT", 1, 130),
        ("parent", "SIGTERM", 2, 143),
        ("everyone", "SIGTERM", 2, 143),
        ("parent", "SIGKILL", 2, -9),
        ("rank 0", "SIGKILL", 2, 1),
    ],
)
def test_a_signal(minitrain, tiny, victim, number, nproc, status):
    flags, number = f"{tiny} {PROMISE} --batch-size 4 --steps 150", getattr(signal, number)
    if flags not in unbroken:
        minitrain(f"train {flags} --out whole")
        unbroken[flags] = result("whole")
    killed = number == signal.SIGKILL
    with running(f"{flags} --nproc {nproc} --save-every {int(killed)}") as (process, ranks, ending):
        assert len(ranks) == (nproc if nproc > 1 else 0)
        while killed and not list(Path("run/checkpoints").glob(".*.partial")):
            time.sleep(0.001)  # the worst moment is in the middle of saving
        victims = {"everyone": [process.pid, *ranks], "parent": [process.pid], "rank 0": ranks[:1]}
        for pid in victims[victim]:
            os.kill(pid, number)
        error, deadline = ending().stderr, time.monotonic() + 60
        while working_here() & set(ranks):
            assert time.monotonic() < deadline, "a rank has outlived its parent"
            time.sleep(0.01)
    assert process.returncode == status
    if not killed:
        last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"]
        assert Checkpoint(saved("run")[-1]).step == last and "--resume" in error
    elif victim == "rank 0":
        assert "rank 0 was killed" in error

    assert (
        "Resuming after"
        in minitrain("train --resume --out run --nproc 1 --zero 0 --save-every 0").out
    )
    assert_same_bits(result("run"), unbroken[flags])
    assert not list(Path("run").rglob("*.partial"))


def test_two_runs_cannot_write_one_folder(minitrain, tiny):
    with running(f"{tiny} --steps 1000000"):
        assert "another run is writing" in minitrain("train --resume --out run").err
        assert "not an empty folder" in minitrain(f"train {tiny} --out run").err
