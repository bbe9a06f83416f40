"""A run that is signalled, killed or started twice loses nothing."""

import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from commands.saved_runs import PROMISE, result, saved
from pythons import RUN, python_running
from support import assert_same_bits

from minitrain.ranks.forks import start_python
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
        ("everyone", "SIGUSR1", 1, 128 + getattr(signal, "SIGUSR1", 0)),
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


def writing_to(output, command):
    """Start a command, and give it the only copy of the file descriptor `output`."""
    arguments, environment = ["-m", "minitrain", *command.split()], {"OMP_NUM_THREADS": "1"}
    process = start_python(RUN, arguments, os.environ | environment, (None, output, output))
    os.close(output)
    return process


@pytest.mark.parametrize("nproc", [1, 2])
@pytest.mark.parametrize(("output", "status"), [("terminal", 129), ("pipe", 141)])
def test_a_run_is_saved_when_its_output_closes(tiny, output, status, nproc):
    ours, theirs = os.openpty() if output == "terminal" else os.pipe()
    if output == "terminal":
        pytest.importorskip("termios").tcsetwinsize(theirs, (24, 100))
    others = working_here()
    steps = 10**6 if output == "terminal" else 1000  # a pipe gets a line for each twentieth
    process = writing_to(theirs, f"train {tiny} --steps {steps} --save-every 0 --nproc {nproc}")
    try:
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(ours, 1000) or pytest.fail(shown.decode())
        os.close(ours)
        for pid in working_here() - others if output == "terminal" else []:
            os.kill(pid, signal.SIGHUP)  # as the shell then does
        assert process.wait() == status
    finally:
        process.kill()
    last = json.loads(Path("runs/1/metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert Checkpoint(saved("runs/1")[-1]).step == last < steps


def test_a_sample_ends_when_its_reader_does(minitrain, tiny):
    minitrain(f"train {tiny} --out run")
    ours, theirs = os.pipe()
    process = writing_to(theirs, f"sample run --length {10**12}")
    try:
        assert os.read(ours, 10)
        os.close(ours)
        assert process.wait() == 141
    finally:
        process.kill()


def test_a_log_beside_the_text_is_no_part_of_it(tiny):
    for flags in (f"{tiny} --data . --steps 2", "--resume --steps 3"):
        log = os.open("train.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        assert writing_to(log, f"train {flags}").wait() == 0, Path("train.log").read_text()


def test_two_runs_cannot_write_one_folder(minitrain, tiny):
    with running(f"{tiny} --steps 1000000"):
        assert "another run is writing" in minitrain("train --resume --out run").err
        assert "not an empty folder" in minitrain(f"train {tiny} --out run").err
