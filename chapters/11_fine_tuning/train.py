"""Chapter 11: fine-tune distilgpt2 on two ranks, with everything on. It downloads 350 MB."""

import io
import runpy
import sys
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import split_tokens, training_batch, validation_batch
from minitrain.loss import evaluate, loss_share
from minitrain.optim import decay_groups, learning_rate
from minitrain.trainer.pretrained import Pretrained

CONTEXT, STEPS, BATCH_SIZE, MICRO_BATCH, PEAK_LR, SEED = 64, 8, 2, 1, 1e-4, 0

source = Pretrained("distilbert/distilgpt2")
tokenizer, weights = source.tokenizer(), source.weights()
if not dist.is_initialized():  # then we are not a rank: have two of them run this same file
    mt.launch(lambda: bool(runpy.run_path(__file__)), nproc=2)
    sys.exit()
assert BATCH_SIZE % (MICRO_BATCH * dist.get_world_size()) == 0, "ranks need equal shares"
if dist.get_rank() != 0:
    sys.stdout = io.StringIO()

tokens = np.concatenate([*tokenizer.encode([standard_library()[:200_000]])])
training, validation = split_tokens(torch.from_numpy(tokens))
with torch.device("meta"):
    gpt = mt.GPT(source.config)
for block in gpt.blocks:
    block.forward = partial(mt.recompute, block.forward)
model = mt.Sharded(gpt, gpt.blocks, compute_dtype=torch.float16, reduction="sum", init=weights.fill)
parameters = list(model.parameters())
optimizer = mt.AdamW(decay_groups(parameters), betas=(0.9, 0.99), weight_decay=0.1)
scaler = mt.LossScaler(init_scale=1024)  # so short a run has no steps to spend on finding it


def train_step(batch, step):
    loss = torch.zeros(())
    for micro_batch in batch.split(MICRO_BATCH)[dist.get_rank() :: dist.get_world_size()]:
        with mt.emulate_tensor_cores():
            share = loss_share(model, micro_batch, batch.tokens)
            scaler.scale(share).backward()
        loss += share.item()
    dist.all_reduce(loss)

    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step, STEPS, PEAK_LR)
    scaler.unscale_(optimizer)
    mt.clip_grad_norm_(parameters, 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss


def validate():
    with mt.emulate_tensor_cores():
        held_out = validation_batch(validation, CONTEXT, limit=512)
        print(f"validation loss {evaluate(model, held_out, 8):.3f}")


validate()
for step in range(1, STEPS + 1):
    batch = training_batch(training, BATCH_SIZE, CONTEXT, SEED, step)
    print(f"step {step}  loss {train_step(batch, step):.3f}  scale {scaler.get_scale():.0f}")
validate()
