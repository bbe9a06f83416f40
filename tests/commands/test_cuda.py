"""The trainer on GPUs. These tests are skipped on a machine without one."""

from pathlib import Path

import pytest
import torch
from llamas import run_of
from support import random_batch

import minitrain as mt
from minitrain.trainer.learner import Learner
from minitrain.trainer.run_folder import RunFolder

GPUS = torch.cuda.device_count()


@pytest.mark.skipif(GPUS == 0, reason="needs a CUDA GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "saving",
    ["", f"--recompute full --zero 3 --nproc {min(GPUS, 2)}", "--offload . --loss-chunk 16"],
)
def test_a_run_learns_on_cuda(minitrain, tiny, precision, saving):
    flags = f"--steps 120 --width 32 --dropout 0.05 --precision {precision} {saving}"
    assert minitrain(f"train {tiny} --device cuda --out run {flags}").status == 0
    assert RunFolder(Path("run")).metrics()[-1]["val_loss"] < 1


@pytest.mark.skipif(GPUS == 0, reason="needs a CUDA GPU")
def test_the_other_methods_learn_on_cuda(minitrain, tiny):
    small = "--precision bf16-stochastic --optimizer adamw8bit"
    minitrain(f"train {tiny} --device cuda --steps 60 --width 64 {small} --out small")
    flags = "--data text.txt --context 8 --device cuda --steps 60 --precision bf16 --recompute full"
    minitrain(f"train --init-from small --lora 4 --quantize nf4 {flags} --out qlora")
    for name in "small", "qlora":
        first, *_, last = RunFolder(Path(name)).metrics()
        assert last["val_loss"] < first["val_loss_before"]


@pytest.mark.skipif(GPUS == 0, reason="needs a CUDA GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_llama_keeps_to_its_planned_activations_on_cuda(precision):
    config = mt.LlamaConfig(layers=2, heads=4, kv_heads=2, width=128, context=512)
    run = run_of(config, precision=precision, batch_size=2, device="cuda")
    learner = Learner(run)
    with mt.measure_memory() as memory:
        learner.step(random_batch(config, 2), step=1)
    assert memory.most("activations") <= run.plan.peak
