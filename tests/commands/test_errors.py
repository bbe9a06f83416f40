"""A mistake gets one line, with the cause and the remedy, before anything starts."""

import shutil
from pathlib import Path

import pytest
import torch

from minitrain.cli import sample
from minitrain.ranks import launch
from minitrain.trainer import fit, loop


def assert_one_line(outcome, *phrases):
    assert (outcome.status, outcome.out) == (2, "")
    [line] = outcome.err.splitlines()
    assert all(phrase in line for phrase in phrases), line


@pytest.fixture
def refused(minitrain, tiny, monkeypatch):
    def check(flags, *phrases):
        monkeypatch.setattr(launch, "start_python", lambda *_, **__: pytest.fail("a rank started"))
        assert_one_line(minitrain(f"train {tiny} --nproc 2 {flags}"), *phrases)
        assert not Path("runs").exists()

    return check


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("--step 3", "--step", "train --help"),
        ("--steps many", "many", "train --help"),
        ("--precision fp8", "fp8", "bf16"),
        ("--steps 0", "--steps is 0", "1 or more"),
        ("--nproc 0", "--nproc is 0", "1 or more"),
        ("--micro-batch 0", "--micro-batch is 0", "1 or more"),
        ("--seed -1", "--seed is -1", "from 0"),
        ("--lr nan", "--lr is nan", "positive"),
        ("--clip -1", "--clip is -1", "0 for no clipping"),
        ("--dropout 1", "--dropout is 1", "less than 1"),
        ("--width 10 --heads 4", "a multiple of heads (4)", "--width"),
        ("--batch-size 7", "2 ranks", "a multiple of 2"),
        ("--micro-batch 4", "6 sequences", "1, 2, 3, 6, or another --batch-size"),
        ("--activation-budget lots", "'lots' is not a size", "500MB"),
        ("--activation-budget 1kB", "no plan fits", "at least"),
        ("--activation-budget 1GB --recompute full", "plans", "omit --recompute full"),
        ("--zero 4", "4", "train --help"),
        ("--zero 0 --width 1000000", "memory", "--zero 3"),
        ("--device tpu", "tpu", "cpu"),
        ("--nproc 1 --device cuda:99", "100 GPU", "--device cpu"),
        ("--width 1000000 --layers 100", "memory", "--width"),
        ("--layers 100000 --width 2", "--layers is 100000", "limit of 2,048"),
        ("--nproc 500", "--nproc is 500", "limit of 256"),
        ("--threads 100000", "--threads is 100000", "limit of 1,024"),
        (f"--batch-size {10**30} --micro-batch 7", "--batch-size is", "limit"),
        (f"--steps {10**400}", "--steps is", "limit"),
        ("--data missing.txt", "missing.txt", "a text file"),
        ("--encoding klingon", "klingon is unknown", "cp1252"),
        ("--encoding base64", "base64 is unknown", "cp1252"),
        ("--encoding utf-32", "not UTF-32 text", "--encoding"),
        ("--encoding utf-16", "not UTF-16 text", "--encoding"),
        ("--save-every -1", "--save-every is -1", "0 or more"),
        ("--context 100000 --batch-size 100000", "of activations", "--micro-batch 1"),
        ("--resume", "nothing in runs/", "--out"),
        ("--resume --out nowhere", "not a run", "minitrain train"),
        ("--context 1000", "too short", "10,001"),
        ("--out text.txt", "not an empty folder", "--out"),
        ("--out text.txt/run", "cannot write", "--out"),
    ],
)
def test_wrong_flags(refused, flags, cause, remedy):
    refused(flags, cause, remedy)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"", "", "empty"),
        (b"x" * 80, "", "at least 81"),
        ("café ".encode("latin-1") * 99, "--encoding utf-8", "line 1: it is not UTF-8 text"),
        (b"\x00\x01" * 99, "", "binary"),
    ],
    ids=["empty", "short", "latin-1", "binary"],
)
def test_wrong_data(refused, content, flags, cause):
    Path("text.txt").write_bytes(content)
    refused(flags, "text.txt", cause)


def test_the_shortest_text_that_the_message_asks_for_trains(minitrain, tiny):
    Path("text.txt").write_bytes(b"x" * 81)
    assert minitrain(f"train {tiny}").status == 0


def test_each_process_counts_against_the_memory(refused, monkeypatch):
    monkeypatch.setattr(fit, "machine_memory", lambda: 4 * fit.PROCESS_BYTES + 1)
    refused("--nproc 4 --batch-size 100", "for the processes", "a smaller --nproc")


@pytest.mark.parametrize("how", ["on the CPU", "on a rank", "on CUDA", "in Python"])
def test_memory_that_runs_out_gets_the_flags_that_would_help(minitrain, tiny, monkeypatch, how):
    def run_out(*_):
        if how == "on CUDA":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return bytearray(2**60) if how == "in Python" else torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(loop, "train", run_out)
    monkeypatch.setattr(loop, "launch", lambda _, **options: launch.launch(run_out, **options))
    outcome = minitrain(f"train {tiny} --nproc {2 if how == 'on a rank' else 1}")
    [line] = outcome.err.splitlines()
    assert outcome.status == 2 and "memory ran out" in line and "--micro-batch 1" in line

    monkeypatch.setattr(sample.Pretrained, "named", run_out)
    assert_one_line(minitrain("sample run"), "memory ran out")


def test_an_encoding_needs_a_file(minitrain):
    assert_one_line(minitrain("train --encoding cp1252"), "add --data")


def test_no_command_lists_the_commands(minitrain):
    assert_one_line(minitrain(""), "train", "sample")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "not a run"),
        ("config.json", b"[", "config.json is damaged"),
        ("config.json", b'{"format": 99}', "newer"),
        ("model.safetensors", None, "missing"),
        ("model.safetensors", b"oops", "model.safetensors is damaged"),
    ],
)
def test_a_broken_run(minitrain, tiny, file, content, cause):
    minitrain(f"train {tiny} --out run")
    Path("run", file).unlink()
    shutil.rmtree("run/checkpoints")
    if content:
        Path("run", file).write_bytes(content)
    assert_one_line(minitrain("sample run"), cause)
