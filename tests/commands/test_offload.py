"""`--offload` and `--step-in-backward`: the same bits, nothing lost, and honest about the disk."""

import errno
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from commands.saved_runs import cut_short, files_of, result, saved
from pythons import python_running
from safetensors.torch import load_file
from support import assert_same_bits, random_batch

import minitrain as mt
from minitrain.cost.speed import offload_files
from minitrain.offload.disk import File
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.run_folder import RunFolder

LLAMA = "--architecture llama --width 8"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("common", "saving"),
    [
        ("--micro-batch 4 --dropout 0.1", "--offload disk"),
        (f"{LLAMA} --precision fp16 --micro-batch 4 --loss-chunk 5", "--offload disk"),
        ("--precision bf16 --micro-batch 3 --nproc 2", "--offload disk --recompute full"),
        (f"{LLAMA} --clip 0", "--step-in-backward"),
        ("--clip 0 --precision bf16", "--step-in-backward --recompute full"),
        ("--clip 0 --precision bf16", "--step-in-backward --offload disk"),
        ("--clip 0 --nproc 2 --zero 0", "--step-in-backward"),
        ("--clip 0 --nproc 2 --zero 1", "--step-in-backward"),
        ("--clip 0 --nproc 2", "--step-in-backward --offload disk"),
    ],
)
def test_no_bit_changes(minitrain, tiny, common, saving):
    minitrain(f"train {tiny} {common} --out plain")
    assert minitrain(f"train {tiny} {common} {saving} --out saving").status == 0
    assert_same_bits(result("saving"), result("plain"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--step-in-backward", "use --clip 0"),
        ("--step-in-backward --clip 0 --micro-batch 4", "--micro-batch 12"),
        ("--step-in-backward --clip 0 --precision fp16", "fp32 or bf16"),
        ("--offload disk --nproc 2 --zero 1", "use --zero 3"),
        ("--offload text.txt", "it is a file"),
        ("--offload=", "--offload is empty"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(minitrain, tiny, flags, cause):
    outcome = minitrain(f"train {tiny} {flags}")
    assert outcome.status == 2 and cause in outcome.err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "--offload disk"),
        ("--offload disk", "--no-offload"),
        ("--offload disk", "--nproc 2"),
    ],
)
def test_a_checkpoint_resumes_with_or_without_offload(minitrain, tiny, before, after):
    common = f"train {tiny} --micro-batch 3 --clip 0 --save-every 2"
    minitrain(f"{common} --out whole")
    minitrain(f"{common} --out broken {before}")
    cut_short("broken")
    assert "Resuming after step 2" in minitrain(f"train --resume --out broken {after}").out
    assert_same_bits(result("broken"), result("whole"))


def test_two_runs_share_a_folder_and_a_kill_leaves_nothing_in_it(minitrain, tiny):
    Path("disk").mkdir()
    Path("disk/weight").write_text("somebody's file")
    flags, before = f"{tiny} --layers 1 --steps 40 --dropout 0.1", files_of("disk")
    command = f"-m minitrain train {flags} --offload disk --save-every 2 --out killed --steps 9999"
    with python_running(*command.split(), "--warmup", "4") as (process, ending):
        while not (Path("killed/checkpoints").exists() and saved("killed")):
            assert process.poll() is None, ending().stderr
            time.sleep(0.005)
        psutil.Process(process.pid).suspend()  # wherever in a step it happens to be
        minitrain(f"train {flags} --offload disk --out other")
    assert files_of("disk") == before

    # The rate holds until half of the steps are done, so this run is the start of the long one.
    steps = max(40, 2 * len(RunFolder(Path("killed")).metrics()) + 2)
    shutil.rmtree("disk")
    assert minitrain(f"train --resume --out killed --steps {steps}").status == 0
    minitrain(f"train {flags} --out plain")
    minitrain(f"train {flags} --out whole --steps {steps} --warmup 4")
    assert_same_bits([result("other"), result("killed")], [result("plain"), result("whole")])


def test_a_disk_that_fills_in_the_middle_of_a_step_costs_only_that_step(
    minitrain, tiny, monkeypatch
):
    minitrain(f"train {tiny} --out whole")
    write = File.write

    def filling(file, offset, tensor):
        # By then the gradients are written, and some weights have had their third step.
        if Path("run/checkpoints/step-000002").exists() and file.bytes_written > 3.5 * file.size:
            with file._at(offset):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, offset, tensor)

    with monkeypatch.context() as patch:
        patch.setattr(File, "write", filling)
        outcome = minitrain(f"train {tiny} --offload disk --save-every 2 --out run")
    assert outcome.status == 1 and len(outcome.err.splitlines()) == 1
    assert all(part in outcome.err for part in ("No space left", "disk", "--resume"))
    assert "Resuming after step 2" in minitrain("train --resume --out run").out
    assert_same_bits(result("run"), result("whole"))


@pytest.mark.parametrize(
    "flags", [{}, {"micro_batch": 4}, {"step_in_backward": True, "clip": 0}], ids=str
)
def test_the_space_and_the_writes_that_are_announced_are_the_true_ones(flags):
    config = resolve(TrainConfig(layers=1, width=8, context=4, offload=".", device="cpu", **flags))
    learner = Learner(config)
    files = learner.model.files.values()
    before = sum(file.bytes_written for file in files)
    learner.step(random_batch(config.model, config.batch_size), 1)
    size = sum(file.size for file in files if file.bytes_written)
    written = sum(file.bytes_written for file in files) - before
    assert offload_files(config.job) == (size, written)


def test_too_little_space_is_refused_with_the_figures(minitrain, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    outcome = minitrain(f"train {tiny} --offload disk")
    assert outcome.status == 2 and "free, and this run needs" in outcome.err
    assert not Path("runs").exists()


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_the_wear_is_printed_and_a_folder_in_ram_gets_a_warning(minitrain, tiny, monkeypatch, kind):
    mounts = {Path.cwd().anchor: "tmpfs", Path.cwd().resolve(): kind}
    parts = [SimpleNamespace(mountpoint=str(place), fstype=x) for place, x in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: parts)
    printed = minitrain(f"train {tiny} --offload disk").out
    assert "Disk space needed" in printed and "Each step writes" in printed
    assert ("is in RAM" in printed) == (kind == "tmpfs")


@pytest.mark.parametrize("model", ["", LLAMA])
def test_sample_eval_and_export_give_what_they_give_without_offload(minitrain, tiny, model):
    def uses(name, flags=""):
        minitrain(f"train {tiny} {model} --out {name} {flags}")
        printed = [f"sample {name} --length 20", f"eval {name} --data text.txt --json"]
        printed = [minitrain(line).out for line in printed]
        assert minitrain(f"export {name} {name}-exported").status == 0 and all(printed)
        return printed, load_file(f"{name}-exported/model.safetensors")

    (ours, our_file), (plain, plain_file) = uses("offloaded", "--offload disk"), uses("plain")
    assert ours == plain
    assert_same_bits(our_file, plain_file)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "train --resume --out {} --steps 2",
        "eval {} --data short.txt",
        "export {0} {0}-exported",
        "train --init-from {} --data text.txt --batch-size 1 --steps 1 --offload disk "
        "--recompute full --val-data short.txt",
    ],
    ids=lambda command: " ".join(command.split()[:2]),
)
def test_no_command_needs_more_memory_for_a_deeper_model(minitrain, tiny, command):
    Path("short.txt").write_text("a few words, to be done soon")
    flags = "--width 64 --batch-size 1 --steps 1 --val-data short.txt --recompute full"

    def peak(layers):
        minitrain(f"train {tiny} {flags} --offload disk --layers {layers} --out {layers}")
        with mt.measure_memory() as memory:
            assert minitrain(command.format(layers)).status == 0
        return memory.peak

    one_block = 4 * 12 * 64**2
    assert peak(6) < peak(2) + one_block / 4


def test_the_blocks_of_a_model_that_samples_share_the_memory_of_one(minitrain, tiny):
    minitrain(f"train {tiny} --offload disk --layers 3 --out run")
    blocks = Pretrained("run").model_for_inference().blocks
    places = [[parameter.data_ptr() for parameter in block.parameters()] for block in blocks]
    assert places[0] == places[1] == places[2]
