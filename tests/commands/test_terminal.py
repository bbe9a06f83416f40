"""What the commands show: at once, with no control codes, and with a warning where one is due."""

import io
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import minitrain as mt
from minitrain.cli import main
from minitrain.common.terminal import printable
from minitrain.sampling import generate
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.run_folder import RunFolder

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX names and pipes")
NAME = "a\x1b[2J\x07\r\x9bb"


@posix_only
def test_no_name_reaches_the_terminal_as_control_codes(minitrain, tiny):
    shutil.copy("text.txt", f"{NAME}.txt")
    data = "--data", f"{NAME}.txt"
    outcomes = [
        minitrain(f"train {tiny}", *data, "--out", NAME, show_results=True),
        minitrain(f"train {tiny} --out next --init-from", NAME),
        minitrain("export", NAME, f"{NAME} exported"),
        minitrain("plan --plot", f"{NAME}/missing/plan.png"),
        minitrain("course new --chapters 4", f"{NAME} work"),
        minitrain(f"train {tiny} --out", NAME),
    ]
    Path(NAME, "model.safetensors").unlink()
    outcomes.append(minitrain("sample --length 0", NAME))

    assert [outcome.status for outcome in outcomes] == [0, 0, 0, 1, 0, 2, 0]
    for outcome in outcomes:
        shown = outcome.out + outcome.err
        assert "[2J" in shown and not set(shown) & set("\x1b\x07\r\x9b")


def test_a_sample_is_printed_as_it_is_drawn(minitrain, tiny, monkeypatch):
    minitrain(f"train {tiny} --out run")  # so young a model writes whole and broken characters
    model = Pretrained("run").load_model()
    tokens = generate(model, torch.tensor(list("né".encode())), 300)
    screen, shown, multinomial = io.BytesIO(), [], torch.multinomial

    def watched(*args, **options):
        shown.append(screen.getvalue())
        return multinomial(*args, **options)

    monkeypatch.setattr(torch, "multinomial", watched)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(screen, "utf-8", newline="\n"))
    main(["sample", "run", "--prompt", "né", "--length", "300"])

    assert shown[0].decode() == "né" and len(set(shown)) > 100
    assert screen.getvalue().decode() == printable(mt.data.decode(tokens)) + "\n"


def test_sampling_a_diverged_model_gets_one_line(minitrain, tiny):
    minitrain(f"train {tiny} --out run")
    ruined = {name: t * torch.nan for name, t in load_file("run/model.safetensors").items()}
    save_file(ruined, "ruined")
    os.replace("ruined", "run/model.safetensors")
    outcome = minitrain("sample run --temperature 0")
    assert (outcome.status, outcome.out) == (2, "") and "--lr" in outcome.err


@pytest.mark.parametrize(
    ("flags", "warns"), [("--lr 5", True), ("--lr 5 --steps 1", True), ("--lr 1e-9", False)]
)
def test_a_loss_that_ends_far_above_its_start_gets_a_warning(minitrain, tiny, flags, warns):
    outcome = minitrain(f"train {tiny} {flags}")
    assert (outcome.status, "warning" in outcome.err, "--lr" in outcome.err) == (0, warns, warns)


@posix_only
def test_a_pipe_says_that_it_is_waited_for_and_then_trains(minitrain, tiny, monkeypatch):
    os.mkfifo("pipe")
    told = threading.Event()

    def write():
        was_told.append(told.wait(30))
        Path("pipe").write_bytes(Path("text.txt").read_bytes())

    monkeypatch.setattr("minitrain.corpus.warn", lambda text: "pipe" in text and told.set())
    was_told = []
    threading.Thread(target=write, daemon=True).start()
    minitrain(f"train {tiny} --data pipe --out piped")
    minitrain(f"train {tiny} --out plain")
    assert was_told == [True]
    assert RunFolder(Path("piped")).metrics() == RunFolder(Path("plain")).metrics()
