"""`minitrain compare` measures each side, or each rung of the ladder, on the same training."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from minitrain.trainer import compare, fit
from minitrain.trainer.run_folder import RunFolder

pytestmark = pytest.mark.slow

EXACT = {"recomputation", "step in backward", "offload"}


def rungs_in(folder):
    return json.loads(Path(folder, "ladder.json").read_text())["rungs"]


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(compare, "in_new_processes", lambda config, work, *x: [work(config, *x)])
    monkeypatch.setattr(compare, "tune_allocator", lambda config: None)


def test_each_technique_shows_its_own_saving(minitrain, tiny):
    flags = f"{tiny} --layers 8 --width 32 --context 16 --batch-size 12 --steps 5 --clip 0"
    outcome = minitrain(f"compare {flags} --precision bf16")
    sides = json.loads(Path("runs/compare-1/compare.json").read_text())
    assert list(sides) == ["plain", "bf16", "recomputation", "ZeRO-3", "all together"]
    assert Path("runs/compare-1/compare.png").read_bytes().startswith(b"\x89PNG")
    for name, side in sides.items():
        [line] = [line for line in outcome.out.splitlines() if line.startswith(name)]
        assert f"{side['val_loss']:.4f}" in line and side["seconds"] > 0

    plain, half, recomputed, sharded, together = sides.values()
    assert half["peak"]["activations"] < 0.55 * plain["peak"]["activations"]
    assert recomputed["peak"]["activations"] < 0.3 * plain["peak"]["activations"]
    assert sharded["peak"]["optimizer state"] < 0.51 * plain["peak"]["optimizer state"]
    assert min(sides.values(), key=lambda side: sum(side["peak"].values())) is together
    assert together["sent"] < plain["sent"] < sharded["sent"]

    minitrain(f"train {flags} --micro-batch 6 --out alone")
    alone = RunFolder(Path("alone")).metrics()[-1]["val_loss"]
    assert plain["val_loss"] == recomputed["val_loss"] == sharded["val_loss"] == alone
    assert half["val_loss"] == together["val_loss"] != alone


def test_a_side_that_diverges_is_named(minitrain, tiny):
    outcome = minitrain(f"compare {tiny} --lr 1e30 --out run")
    assert outcome.status == 2 and "diverged (in plain): use an --lr below" in outcome.err
    assert not list(Path("run").iterdir())


def test_every_rung_is_measured_and_only_the_exact_ones_are_marked(minitrain, tiny):
    outcome = minitrain(f"compare --ladder {tiny} --layers 1 --width 64 --loss-chunk 16 --seeds 2")
    rungs = rungs_in("runs/ladder-1")
    assert len(rungs) == 11 and {name for name in rungs if rungs[name]["same_bits"]} == EXACT
    assert len({rung["weights"] for rung in rungs.values()}) == 11 - len(EXACT)
    for name, rung in rungs.items():
        [line] = [line for line in outcome.out.splitlines() if line.startswith(f"{name}  ")]
        assert f"{rung['val_loss']:.4f}" in line and ("the bits of" in line) == (name in EXACT)
        assert rung["peak_memory"] > 10**7 and rung["tokens_per_second"] > 0
    [other] = rungs["plain"]["other_seeds"]
    assert other != rungs["plain"]["val_loss"] and f"{other:.4f}" in outcome.out.splitlines()[-2]
    assert Path("runs/ladder-1/ladder.png").read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in Path().iterdir()} == {"runs", "text.txt"}


def test_a_rung_is_the_run_that_train_makes(minitrain, tiny, in_this_process):
    minitrain(f"train {tiny} --out base")
    Path("unseen.txt").write_text("5 bottles")  # one window
    data = "--data text.txt --val-data unseen.txt --context 8 --batch-size 4"
    flags = f"--init-from base {data} --steps 4 --threads 1 --device cpu"
    minitrain(
        f"compare --ladder {flags} --lr 0.001 --lora 2 --loss-chunk 16 --seeds 1 --out ladder"
    )
    qlora = "--lr 0.01 --lora 2 --quantize nf4 --precision bf16 --loss-chunk 16"
    for name, more in {"plain": "--lr 0.001", "QLoRA": qlora}.items():
        minitrain(f"train {flags} --clip 0 {more} --out {name}")
        alone, rung = RunFolder(Path(name)).weights(), rungs_in("ladder")[name]
        assert rung["weights"] == alone.checksum(sorted(alone.files.shapes))
        in_fp32 = json.loads(minitrain(f"eval {name} --data unseen.txt --json").out)["loss"]
        assert rung["val_loss"] == pytest.approx(in_fp32, abs=1e-5)


def test_rungs_that_are_too_large_are_left_out(minitrain, tiny, in_this_process, monkeypatch):
    minitrain(f"train {tiny} --width 64 --out base")
    monkeypatch.setattr(fit, "machine_memory", lambda: fit.PROCESS_BYTES + 10**6)
    flags = "--init-from base --data text.txt --steps 4 --context 8 --threads 1 --device cpu"
    outcome = minitrain(f"compare --ladder {flags} --out ladder")
    rungs = rungs_in("ladder")
    assert "plain" not in rungs and {"offload", "QLoRA"} < rungs.keys()
    assert "too large for this machine" in outcome.out and "With 3 seeds, offload" in outcome.out


def test_a_rung_that_diverged_is_shown_as_such(minitrain, tiny, in_this_process):
    minitrain(f"train {tiny} --width 64 --layers 1 --out $_$")  # a title is no formula
    flags = "--init-from $_$ --data text.txt --steps 4 --context 8 --threads 1 --device cpu"
    outcome = minitrain(f"compare --ladder {flags} --lr 1e30 --seeds 2 --out ladder")
    assert outcome.status == 0 and outcome.out.count("diverged") == 11
    assert "the bits of" not in outcome.out
    assert {rung["val_loss"] for rung in rungs_in("ladder").values()} == {None}
    assert Path("ladder/ladder.png").stat().st_size


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 3", "4 or more"),
        ("--precision fp32", "bf16"),
        ("--batch-size 7", "2 ranks"),
        ("--ladder --nproc 2", "omit --nproc 2"),
        ("--ladder --clip 1", "omit --clip"),
        ("--ladder --seeds 0", "from 1 to 100"),
        ("--ladder --steps 3", "4 or more"),
        ("--ladder --lora 0", "--lora"),
        ("--ladder --offload text.txt", "it is a file"),
        ("--seeds 2", "add --ladder"),
    ],
)
def test_wrong_flags_leave_nothing_behind(minitrain, tiny, flags, cause):
    outcome = minitrain(f"compare {tiny} {flags}")
    assert outcome.status == 2 and cause in outcome.err and not Path("runs").exists()


def test_a_process_does_not_count_the_memory_of_the_one_that_started_it():
    held = b"x" * 10**9
    code = "from minitrain.trainer.machine import peak_memory; print(peak_memory('cpu'))"
    assert 10**8 < int(subprocess.check_output([sys.executable, "-c", code])) < len(held)
