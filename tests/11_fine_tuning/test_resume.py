"""A resumed run is the unbroken run, whatever stopped it."""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch
from cells import definitions
from commands.saved_runs import PROMISE, cut_short, files_of, result, saved
from support import assert_same_bits

from minitrain.trainer import checkpoint as checkpoints
from minitrain.trainer.checkpoint import Checkpoint
from minitrain.trainer.pretrained import Pretrained


def contents(path):
    checkpoint = Checkpoint(path)
    numbers = {key: checkpoint.state[key] for key in ("step", "updates", "scaler")}
    return {name: checkpoint.tensors.read(name) for name in checkpoint.tensors.shapes}, numbers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "before", "after"),
    [
        ("fp32", "", ""),
        ("fp16", "--nproc 2", "--nproc 3 --zero 2"),
        ("bf16", "--nproc 2 --zero 2 --recompute full", "--nproc 1 --zero 0"),
    ],
)
def test_a_run_goes_on_to_the_same_bits_on_any_ranks(minitrain, tiny, precision, before, after):
    common = f"train {tiny} {PROMISE} --precision {precision} --steps 8 --save-every 5"
    minitrain(f"{common} --out whole")
    minitrain(f"{common} --out broken {before}")
    assert_same_bits(contents(saved("broken")[0]), contents(saved("whole")[0]))
    cut_short("broken")

    outcome = minitrain(f"train --resume --out broken {after}")

    assert "Resuming after step 5" in outcome.out
    assert_same_bits(result("broken"), result("whole"))
    assert_same_bits(contents(saved("broken")[-1]), contents(saved("whole")[-1]))


def test_a_finished_run_can_be_made_longer_from_another_folder(minitrain, tiny, monkeypatch):
    minitrain(f"train {tiny} --dropout 0.1 --out whole")
    minitrain(f"train {tiny} --dropout 0.1 --steps 2")
    assert "--steps 4 (was 2)" in minitrain("train --resume --steps 4").out
    assert_same_bits(result("runs/1")[0], result("whole")[0])
    monkeypatch.chdir("runs")
    assert minitrain("train --resume --out 1").status == 0  # nothing is left to do
    assert_same_bits(result("1")[0], result("../whole")[0])


@pytest.mark.parametrize("older_weights", [False, True])
def test_a_stopped_run_lends_its_newest_weights(minitrain, tiny, older_weights):
    minitrain(f"train {tiny} --out run --steps 2")
    shutil.copy("run/model.safetensors", "older")
    minitrain("train --resume --out run --steps 9")
    newest = {name: tensor.clone() for name, tensor in result("run")[0].items()}
    os.replace("older", "run/model.safetensors") if older_weights else os.remove(
        "run/model.safetensors"
    )

    assert "step-000009" in minitrain("sample run").err
    assert_same_bits(dict(Pretrained("run").load_model().state_dict()), newest)
    minitrain(f"train {tiny} --init-from run --out next --lr 1e-30")
    assert_same_bits(result("next")[0], newest)


def test_a_checkpoint_from_before_the_first_update(minitrain, tiny, monkeypatch):
    from minitrain.trainer import learner

    huge_scale = learner.LossScaler
    monkeypatch.setattr(learner, "LossScaler", lambda _: huge_scale(2.0**24))
    for name in ("whole", "broken"):
        minitrain(
            f"train {tiny} --precision fp16 --steps {1 if name == 'broken' else 12} --out {name}"
        )
    assert Checkpoint(saved("broken")[0]).state["updates"] == 0
    minitrain("train --resume --out broken --steps 12")
    assert Checkpoint(saved("broken")[-1]).state["updates"] > 0
    assert_same_bits(result("broken")[0], result("whole")[0])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--width 20", "--width is 20"),
        ("--context 4", "--context is 4"),
        ("--data other.txt", "corpus has changed: other.txt"),
        ("--steps 3", "has done 4"),
        ("--init-from gpt2", "did not start from gpt2"),
        ("--nproc 5", "5 ranks"),
    ],
)
def test_what_cannot_change_is_named_and_nothing_is_touched(minitrain, tiny, flags, cause):
    minitrain(f"train {tiny} --out run")
    Path("other.txt").write_bytes(Path("text.txt").read_bytes().replace(b"77", b"78"))
    before, outcome = files_of("run"), minitrain(f"train --resume --out run {flags}")
    assert (outcome.status, files_of("run")) == (2, before) and cause in outcome.err


def test_a_flipped_bit_in_any_file_is_named_and_the_remedy_works(minitrain, tiny):
    minitrain(f"train {tiny} --out run --save-every 1")
    whole, (older, newest) = result("run"), saved("run")
    for path in sorted(newest.iterdir()):
        good = path.read_bytes()
        place = good.index(b'"step": 4') + 8 if path.suffix == ".json" else len(good) - 1
        path.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        error = minitrain("train --resume --out run").err
        assert f"{path} is damaged" in error and older.name in error
        path.write_bytes(good)
    shutil.rmtree(newest)
    minitrain("train --resume --out run")
    assert_same_bits(result("run"), whole)


def test_a_full_disk_at_any_write_loses_nothing(minitrain, tiny, monkeypatch):
    flags = f"train {tiny} --layers 1 --steps 3 --save-every 1"
    minitrain(f"{flags} --out whole")
    write = checkpoints.write_tensors
    for fatal in count(0, 5):
        writes = count()

        def filling(path, tensors, fatal=fatal, writes=writes):
            write(path, tensors)
            if next(writes) == fatal:
                os.truncate(path, 10)
                raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "write_tensors", filling)
            outcome = minitrain(f"{flags} --out {fatal}")
        if outcome.status == 0:
            break
        assert outcome.status == 1 and "No space" in outcome.err and "--resume" in outcome.err
        assert not list(Path(str(fatal)).rglob("*.partial"))
        with Path(str(fatal), "metrics.jsonl").open("a") as log:
            log.write('{"step": 9' if fatal % 2 else "")  # half a line, in some of the runs
        minitrain(f"train --resume --out {fatal}")
        assert_same_bits(result(str(fatal)), result("whole"))
    assert fatal > 20


def test_the_notebooks_first_attempt_loads_a_damaged_file_and_its_checksum_does_not():
    cells = definitions("11_fine_tuning", "after_a_flipped_bit", "pack", "unpack")
    plainly = safetensors.torch.save, safetensors.torch.load
    assert cells.after_a_flipped_bit(*plainly) == "1.5 loads as -1.5"
    assert cells.after_a_flipped_bit(cells.pack, cells.unpack).startswith("refused")


def test_the_notebooks_first_attempt_leaves_a_broken_file_and_its_rename_does_not():
    cells = definitions("11_fine_tuning", "after_saving", "write_plainly", "write_atomically")
    assert cells.after_saving(cells.write_plainly, power_fails=True) == "nothing loads"
    assert cells.after_saving(cells.write_atomically, power_fails=True) == "w is 1.5"
    assert cells.after_saving(cells.write_atomically, power_fails=False) == "w is 2.5"
