"""What a reader sees of ranks and checks in a real Jupyter kernel, and in a terminal."""

import os
import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.slow

IMPORTS = "import ctypes, time, torch, torch.distributed as dist, minitrain as mt"
# A cell's two ranks get as far as `{}`, each with a `secret` of its own.
JOB = """
def job():
    secret = 1000 + dist.get_rank()
    print("rank", dist.get_rank(), "was here")
    dist.barrier()
    if dist.get_rank() == 1:
        {}
    dist.barrier()
"""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """`run_cell(code, typed, interrupt_at)` types at each prompt, or interrupts at some output."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    environment.pop("PYTEST_CURRENT_TEST", None)  # which would change how a kernel takes output
    manager, client = start_new_kernel(env=environment, cwd=tmp_path_factory.mktemp("kernel"))

    def run(code, typed=(), interrupt_at=None):
        cell, answers = SimpleNamespace(shown="", error=""), iter(typed)

        def show(message):
            content = message["content"]
            was_due = interrupt_at and interrupt_at in cell.shown
            cell.shown += content.get("text", "") + content.get("data", {}).get("text/html", "")
            cell.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content.get("traceback", [])))
            if interrupt_at and interrupt_at in cell.shown and not was_due:
                manager.interrupt_kernel()

        hooks = {"output_hook": show, "stdin_hook": lambda _: client.input(next(answers))}
        client.execute_interactive(code, allow_stdin=True, timeout=300, **hooks)
        return cell

    assert run(IMPORTS).error == ""
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("raise KeyError(secret)", ["rank 1 failed", "raise KeyError(secret)"]),
        ("ctypes.string_at(0)", ["rank 1 was killed", "line 6: ctypes.string_at(0)"]),
        ("time.sleep(600)", ["rank 1: still running", "line 6: time.sleep(600)", "line 7: dist.b"]),
        ("breakpoint()", ["Run the same function with mt.simulate"]),
    ],
    ids=["exception", "crash", "timeout", "breakpoint"],
)
def test_real_ranks_keep_their_prints_and_show_the_cells_lines(run_cell, line, phrases):
    cell = run_cell(JOB.format(line) + "mt.launch(job, timeout=10)")
    assert "rank 0 was here" in cell.shown and "rank 1 was here" in cell.shown
    message = cell.error.rpartition("RankError: ")[2]
    assert [phrase for phrase in phrases if phrase not in message] == [], cell.error


@pytest.mark.parametrize("start", ["launch", "simulate"])
def test_prints_arrive_while_ranks_run_and_an_interrupt_ends_them(run_cell, start):
    code = JOB.format("while True: pass") + f"mt.{start}(job)"
    assert "KeyboardInterrupt" in run_cell(code, interrupt_at="rank 1 was here").error
    again = run_cell(
        "import psutil; print(psutil.Process().children(), mt.simulate(dist.get_rank))"
    )
    assert again.shown == "[] [0, 1]\n"


def test_breakpoint_stops_in_the_simulated_ranks_variables(run_cell):
    cell = run_cell(JOB.format("breakpoint()") + "mt.simulate(job)", ["p secret * 2", "continue"])
    assert "2002" in cell.shown and cell.error == ""


def test_debug_stops_where_the_simulated_rank_failed(run_cell):
    cell = run_cell(JOB.format("torch.nn.Linear(2, 2)(torch.ones(3))") + "mt.simulate(job)")
    assert "rank 1 raised RuntimeError" in cell.error
    assert "2002" in run_cell("%debug", ["p secret * 2", "quit"]).shown


def test_a_trace_draws_itself(run_cell):
    cell = run_cell("mt.simulate(lambda: dist.all_reduce(torch.tensor([21]))).trace")
    assert re.search(r"<table>.*Cell In\[\d+\], line 1.*\[42\]", cell.shown)


def test_a_check_shows_the_cells_line_and_stops_at_a_breakpoint(run_cell):
    scaler = """
    class LossScaler:
        def __init__(self, init_scale=21.0, growth_interval=1):
            {}
    mt.check(LossScaler)
    """
    cell = run_cell(textwrap.dedent(scaler).format("print('my print'); {}['oops']"))
    assert re.search(r"Cell In\[\d+\], line 3: print", cell.shown) and "  my print" in cell.shown
    stops_once = "globals().setdefault('first', self) is self and breakpoint()"
    cell = run_cell(textwrap.dedent(scaler).format(stops_once), ["p init_scale * 2", "continue"])
    assert "42.0" in cell.shown and "0 of 4 points" in cell.shown


def test_breakpoint_works_in_a_terminal(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(IMPORTS + JOB.format("breakpoint()") + "print(mt.simulate(job))")
    typed = "p secret * 2\ncontinue\n"
    ended = subprocess.run([sys.executable, script], input=typed, capture_output=True, text=True)
    assert "2002" in ended.stdout and ended.stdout.endswith("[None, None]\n"), ended
