"""The model and the training loop of the capstone's last stage, and stock PyTorch's run."""

from functools import partial

import torch
from capstones import Block
from torch import nn
from torch.func import functional_call

from minitrain.optim import decay_groups

VOCABULARY, TOKENS = 5, 4


class Tagger(nn.Module):
    """A small language model with many kinds of weight, of argument and of result."""

    def __init__(self, width=3, tied=False, frozen="nothing"):
        super().__init__()
        torch.manual_seed(width)
        self.sharpness = nn.Parameter(torch.tensor(1.1))
        self.register_buffer("prior", torch.rand(VOCABULARY))
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.block, self.norm = Block(width, dropout=0.0), nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            weight.requires_grad_(not name.startswith(frozen))

    def forward(self, tokens, importance, *, labels, skip_block):
        x = self.embedding(tokens)
        x = self.norm(x if skip_block else self.block(x))
        logits = (self.sharpness * self.head(x)).float() + self.prior
        losses = nn.functional.cross_entropy(logits, labels["next"], reduction="none")
        return logits, {"loss": (importance * losses).mean()}


def backward(run, scaler, step, model, rank):
    """Add up one rank's micro-batches. Every other step leaves the block without a gradient."""
    for index in range(run.micro_batches):
        generator = torch.Generator().manual_seed(hash((step, index, rank)) % 2**31)
        tokens, targets = torch.randint(VOCABULARY, (2, TOKENS), generator=generator)
        importance = torch.rand(TOKENS, generator=generator)
        _, results = model(tokens, importance, labels={"next": targets}, skip_block=step % 2 == 0)
        fault = run.faults[step].get(rank, 1.0) if index == 0 else 1.0
        scaler.scale(fault * results["loss"]).backward()


def snapshot(tensors):
    return {name: None if x is None else x.detach().clone() for name, x in tensors.items()}


def train(run, masters, find_gradients, weights_after_step):
    """Return the history of a run. The scaler is PyTorch's, so chapter 4's need not be written."""
    optimizer = torch.optim.AdamW(decay_groups(masters.values()), lr=0.01, weight_decay=0.1)
    scaler, history = torch.amp.GradScaler("cpu", run.init_scale), {}
    for step in range(len(run.faults)):
        find_gradients(partial(backward, run, scaler, step))
        gradients = snapshot({name: master.grad for name, master in masters.items()})
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(masters.values(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        weights = snapshot(weights_after_step())
        optimizer.zero_grad()
        state = {"scaled gradients": gradients, "masters": snapshot(masters), "weights": weights}
        history[f"step {step + 1}"] = state
    return history


def train_with_casts(run):
    """Train an fp32 model in one process. Each forward rounds its weights, in autograd's sight."""
    model = Tagger(run.width, run.tied, run.frozen)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def rounded():
        return {name: weight.to(run.dtype) for name, weight in model.named_parameters()}

    def call(*args, **kwargs):
        return functional_call(model, rounded(), args, kwargs)

    def find_gradients(backward):
        totals = {}
        for rank in range(run.world_size):
            backward(call, rank)
            for weight in trainable.values():
                if weight.grad is not None:
                    totals[weight], weight.grad = totals.get(weight, 0) + weight.grad, None
        for weight, total in totals.items():
            weight.grad = total

    return train(run, trainable, find_gradients, rounded)
