"""Climb the ladder on SmolLM2-360M, and put `transformers` and peft beside it, in one picture.

Usage: python benchmarks/memory_ladder.py PICTURE [more flags of `minitrain compare --ladder`]

The peers get the same batches, rates and validation tokens, and a new process each. Both are in
fp32, with gradient checkpointing and fused AdamW. It needs peft, 10 GB of memory and 6 GB of disk.
"""

import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch
from methods_step import RANK, stock_loss, stock_trainer
from whole_run import run, write_texts

from minitrain.cli.compare import rung_line
from minitrain.cli.pictures import save_ladder
from minitrain.trainer import compare
from minitrain.trainer.loop import QUICK_EVALUATION
from minitrain.trainer.machine import peak_memory
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.start import with_data

FLAGS = f"--init-from HuggingFaceTB/SmolLM2-360M --steps 5 --lr 5e-5 --lora {RANK}"


def measure_peer(config, corpus):
    torch.manual_seed(config.seed)
    model, step = stock_trainer(config.init_from, config)
    speed = compare.time_steps(step, config, corpus, config.steps).tokens_per_second
    peak = peak_memory("cpu")
    batch = corpus.held_out().validation_batch(config.context, QUICK_EVALUATION)
    with torch.no_grad():
        total = sum(stock_loss(model.eval(), one).item() * one.tokens for one in batch.split(1))
    return compare.RungOutcome(None, peak, speed, total / batch.tokens, weights="")


def main(picture, *more):
    with tempfile.TemporaryDirectory(dir=".") as name:
        write_texts(folder := Path(name).absolute())
        data = "--data", str(folder / "text.txt"), "--val-data", str(folder / "unseen.txt")
        run("ladder", folder, "compare", "--ladder", *FLAGS.split(), *data, "--out", "run", *more)
        record = json.loads((folder / "run/ladder.json").read_text())

        plain, request = (RunFolder(folder / "run").settings(key) for key in ("train", "request"))
        _, corpus = with_data(plain, Pretrained(plain.init_from).chat_format())
        adapted = replace(plain, lora=request.lora, lr=compare.LORA_SPEED_UP * plain.lr)
        for peer, config in {"transformers": plain, "transformers and peft": adapted}.items():
            [outcome] = compare.in_new_processes(config, measure_peer, corpus)
            print(rung_line(peer, outcome), flush=True)
            record["rungs"][peer] = asdict(outcome) | {"peer": True}
    print(json.dumps(record))
    save_ladder(record, Path(picture))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.platform != "linux":
        sys.exit(__doc__)
    import memory_ladder  # by this name a peer's process can import it too

    memory_ladder.main(*sys.argv[1:])
