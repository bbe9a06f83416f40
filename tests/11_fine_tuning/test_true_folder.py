"""A run folder describes its run at every moment, and a finished model is never lost."""

import json
import os
import shutil
import signal
import tempfile
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from commands.saved_runs import files_of, result, saved
from support import assert_same_bits

from minitrain.common.flags import flag_name
from minitrain.errors import UserError
from minitrain.trainer import checkpoint as checkpoints
from minitrain.trainer import loop
from minitrain.trainer.checkpoint import step_of
from minitrain.trainer.learner import Learner
from minitrain.trainer.loop import StopRequest, check_same_start
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.run_folder import RunFolder


@pytest.fixture
def run(minitrain, tiny):
    """A run that has finished at step 4, with checkpoints of steps 2 and 4."""
    assert minitrain(f"train {tiny} --out run --save-every 2").status == 0
    return RunFolder(Path("run"))


def weights_of(run):
    return dict(Pretrained(str(run.path)).load_model().state_dict())


@pytest.mark.parametrize(
    ("removed", "flags", "status", "words"),
    [
        ("checkpoints", "--steps 2", 2, "--init-from run"),
        ("checkpoints", "", 2, "no checkpoint"),
        ("checkpoints/step-000004", "--steps 3", 2, "has done 4"),
        ("checkpoints/step-000004", "--lr 1e30", 2, "diverged"),
        ("", "--lr 1e30 --steps 9", 2, "diverged"),
        ("", "--lr 1e30 --steps 5", 2, "diverged"),  # only the weights after the step show it
        ("", "--lr 1e30 --steps 9 --nproc 2", 2, "diverged"),
        ("", "--lr 0.5 --precision bf16 --seed 7 --batch-size 2", 0, "no setting changes"),
    ],
)
def test_flags_that_are_refused_or_never_used(minitrain, run, removed, flags, status, words):
    if removed:
        shutil.rmtree(run.path / removed)
    before, outcome = files_of("run"), minitrain(f"train --resume --out run {flags}")
    assert (outcome.status, files_of("run")) == (status, before)
    assert words in outcome.out + outcome.err


def test_a_run_that_lacks_only_its_ending_gets_that_of_its_own_settings(minitrain, run):
    before = files_of("run")[run.config_file], weights_of(run), run.metrics()
    run.weights_file.unlink()
    assert minitrain("train --resume --out run --precision bf16 --lr 0.5").status == 0
    assert_same_bits((run.config_file.read_bytes(), *result("run")), before)


def test_a_longer_run_that_is_stopped(minitrain, run, monkeypatch):
    finished = weights_of(run)
    run.plot_file.touch()
    with monkeypatch.context() as patch:
        patch.setattr(StopRequest, "agreed", lambda _: 15)
        assert minitrain("train --resume --out run --steps 9").status == 143

    assert (run.settings("train").steps, step_of(saved("run")[-1])) == (9, 5)
    assert not run.weights_file.exists() and not run.plot_file.exists()
    assert "step-000005" in minitrain("sample run --length 1").err

    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    assert minitrain("train --resume --out bare").status == 2
    assert_same_bits(weights_of(RunFolder(Path("bare"))), finished)

    assert minitrain("train --resume --out run").status == 0
    assert run.finished_step() == 9
    assert_same_bits(weights_of(RunFolder(Path("run/finished/step-000004"))), finished)


def test_a_kill_before_any_rename_leaves_a_true_folder_that_resumes(minitrain, run, monkeypatch):
    copies, rename = [], Path.replace

    def copying(path, target):
        copies.append(RunFolder(shutil.copytree("run", Path(f"killed-{len(copies)}"))))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        minitrain("train --resume --out run --steps 6")

    assert {copy.settings("train").steps for copy in copies} == {4, 6}
    for copy in copies:
        steps = copy.settings("train").steps
        assert step_of(saved(copy.path)[-1]) <= steps and copy.finished_model()
        assert not copy.weights_file.exists() or copy.finished_step() == steps
        assert minitrain(f"train --resume --out {copy.path} --steps 6").status == 0
        assert_same_bits(result(copy.path), result("run"))


def test_a_full_disk_before_the_first_new_checkpoint_changes_nothing(minitrain, run, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_tensors", full)
    before, outcome = files_of("run"), minitrain("train --resume --steps 9 --out run")
    assert (
        files_of("run") == before
        and "`minitrain train --resume --out run --steps 9`" in outcome.err
    )


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train --init-from run --data text.txt --steps 1 --out", "config.json"),
        ("train --init-from run --data text.txt --steps 1 --out", "conventions.json"),
        ("export run", "config.json"),
    ],
)
def test_after_a_full_disk_the_same_command_works(minitrain, run, monkeypatch, command, name):
    real = Path.open

    def full(path, *args, **options):
        is_writing = options.get("mode", args[0] if args else "r") in ("xb", "wb")
        if is_writing and "new" in path.parts and name in path.name:
            path.touch()
            raise OSError(28, "No space left on device")
        return real(path, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        assert "No space left" in minitrain(f"{command} new").err
    assert minitrain(f"{command} new").status == 0


def test_every_model_that_a_run_has_finished_is_kept_as_a_run(minitrain, run):
    results = [result("run")]
    for steps in (6, 9):
        minitrain(f"train --resume --out run --steps {steps} --lr 0.5")
        results.append(result("run"))
    assert_same_bits([result(path) for path in run.earlier_results()], results[1::-1])
    assert minitrain("export run/finished/step-000004 out").status == 0


def test_a_model_that_an_older_release_had_set_aside_is_kept_too(minitrain, run):
    finished = weights_of(run)
    run.weights_file.rename(run.earlier_weights_file)
    minitrain("train --resume --out run --steps 6")
    assert_same_bits(weights_of(RunFolder(*run.earlier_results())), finished)


@pytest.mark.parametrize(("every", "due"), [(100, [3, 6, 7]), (0, [7])])
def test_slow_steps_are_saved_and_validated_by_the_clock(minitrain, tiny, monkeypatch, every, due):
    clock, step, saves = SimpleNamespace(now=0), Learner.step, []

    def slowly(*args):
        clock.now += 250
        return step(*args)

    monkeypatch.setattr(Learner, "step", slowly)
    monkeypatch.setattr(loop, "monotonic", lambda: clock.now)
    monkeypatch.setattr(loop, "save", lambda *args: saves.append(args[2]))
    minitrain(f"train {tiny} --steps 7 --save-every {every} --eval-every {every} --out run")
    assert saves == [line["step"] for line in result("run")[1] if "val_loss" in line] == due


def test_ranks_agree_on_what_is_due_by_the_clock(on_ranks):
    def job():
        chore = loop.Periodic(every=100)
        early = chore.is_due(1)
        chore.deadline -= loop.INTERVAL * dist.get_rank()
        return early, chore.is_due(2)

    assert on_ranks(2, job) == [(False, True)] * 2


@pytest.mark.parametrize(
    ("which", "words"), [(1, "before the first step"), (2, "after step 2"), (4, "after step 4")]
)
def test_a_signal_ends_a_validation_at_once(minitrain, tiny, monkeypatch, which, words):
    flags, calls, evaluate, share = (
        f"{tiny} --micro-batch 1 --eval-every 2",
        count(1),
        Learner.evaluate,
        [],
    )
    minitrain(f"train {flags} --out whole")

    def interrupted(learner, batch, *between):
        if next(calls) != which:
            return evaluate(learner, batch, *between)
        loss_share = learner.loss_share

        def signalling(*args):
            share.append(signal.raise_signal(signal.SIGTERM))
            learner.loss_share = lambda *args: share.append(args) or loss_share(*args)
            return loss_share(*args)

        learner.loss_share = signalling
        try:
            return evaluate(learner, batch, *between)
        finally:
            learner.loss_share = loss_share

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "evaluate", interrupted)
        outcome = minitrain(f"train {flags} --out run")
    answer, ending = outcome.err.splitlines()
    assert (outcome.status, len(share)) == (143, 1) and "stopping" in answer and words in ending
    assert minitrain("train --resume --out run").status == 0
    assert_same_bits(result("run")[0], result("whole")[0])


@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_keeps_no_file_in_the_temporary_folder(minitrain, tiny, monkeypatch, forks):
    """Not even its ranks need the folder, once they have found each other."""
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", folder := os.path.abspath("tmp"))
    if not forks:
        monkeypatch.delenv("MINITRAIN_FORK_SERVER", raising=False)

    train = loop.train

    def cleaned_first(*args):
        dist.barrier()
        assert {path.name for path in Path(folder).rglob("*") if path.is_file()} <= {"store"}
        dist.barrier()
        shutil.rmtree(folder, ignore_errors=True)
        return train(*args)

    minitrain(f"train {tiny} --nproc 2 --out whole")
    monkeypatch.setattr(loop, "train", cleaned_first)
    status = minitrain(f"train {tiny} --nproc 2 --out run").status
    monkeypatch.setattr(tempfile, "tempdir", None)  # pytest needs a folder
    assert status == 0
    assert_same_bits(result("run"), result("whole"))


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("where", ["the last weight", "a middle one", "the step"])
def test_a_flipped_bit_in_a_model_is_named_by_all_that_read_it(minitrain, run, where):
    good, content = weights_of(run), run.weights_file.read_bytes()
    places = {"a middle one": len(content) // 2, "the step": content.index(b'"step":"4') + 8}
    flip(run.weights_file, places.get(where, -1))
    for command in ("sample run", "export run out", "train --init-from run --data text.txt"):
        outcome = minitrain(command)
        assert outcome.status == 2 and f"{run.weights_file} is damaged" in outcome.err
    assert not Path("out").exists() and not Path("runs").exists()

    minitrain("train --resume --out run")
    assert_same_bits(weights_of(run), good)


def test_an_export_has_a_checksum_too(minitrain, run):
    minitrain("export run out")
    flip(Path("out/model.safetensors"), -1)
    assert "model.safetensors is damaged" in minitrain("train --init-from out --data text.txt").err


@pytest.mark.parametrize(
    ("part", "field", "value", "command"),
    [
        ("request", "steps", "many", "train --resume --out"),
        ("request", "lr", None, "train --resume --out"),
        ("request", "seed", 1.5, "train --resume --out"),
        ("request", "precision", "fp8", "train --resume --out"),
        ("request", "data", 5, "train --resume --out"),
        ("request", "stepz", 5, "train --resume --out"),
        ("request", "architecture", "rnn", "train --resume --out"),
        ("request", "vocab_size", -1, "train --resume --out"),
        ("request", "heads", 1, "train --resume --out"),
        ("train", "steps", "many", "train --resume --out"),
        ("train", "micro_batch", 0, "train --resume --out"),
        ("train", "architecture", "rnn", "sample"),
        ("model", "width", None, "sample"),
        ("model", "heads", 1, "sample"),  # the weights would fit
        ("model", "layers", 1, "sample"),
        ("model", "layers", True, "plan --model"),
    ],
)
def test_a_wrong_field_is_named(minitrain, run, part, field, value, command):
    record = json.loads(run.config_file.read_text())
    record[part][field] = value
    run.config_file.write_text(json.dumps(record))
    before, outcome = files_of("run"), minitrain(f"{command} run")
    [line] = outcome.err.splitlines()
    assert (outcome.status, files_of("run")) == (2, before)
    assert (field in line or flag_name(field) in line) and "config.json" in line


@pytest.mark.parametrize(("differing", "words"), [("text", "--data"), ("step", "copy the run")])
def test_ranks_that_read_for_themselves_must_have_read_the_same(on_ranks, differing, words):
    def job():
        rank = dist.get_rank()
        check_same_start("a" * 64, 4)
        with pytest.raises(UserError, match=words):
            check_same_start(*(("ab"[rank] * 64, 4) if differing == "text" else ("a" * 64, rank)))

    on_ranks(2, job)


def test_what_runs_write_is_no_part_of_the_text(minitrain, tiny, monkeypatch):
    Path("set").mkdir()
    Path("set/config.json").write_text('{"format": "txt", "train": "text.txt"}\n')
    Path(".both").write_text(Path("set/config.json").read_text() + Path("text.txt").read_text())
    minitrain(f"train {tiny} --data .both --data-format text --out .alone --steps 6")
    os.mkdir("tmp")
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("tmp"))
    minitrain(f"train {tiny} --data . --data-format text --steps 2")
    minitrain("export runs/1 exported")
    minitrain(f"train {tiny} --data . --data-format text --steps 6")
    assert minitrain("train --resume --out runs/1").status == 0
    assert_same_bits(result("runs/2"), result(".alone"))
