"""An untidy model, and a training run like the chapter's script: on ranks, and in one process."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from capstones import STEPS, Block, sgd
from torch import nn

import minitrain as mt

# The type of the weights, and whether they have masters.
PRECISIONS = {
    "fp32": (torch.float32, False),
    "fp64": (torch.float64, False),
    "bf16": (torch.bfloat16, False),
    "fp16 with masters": (torch.float16, True),
    "bf16 with masters": (torch.bfloat16, True),
}
CALLS = {
    "one argument": lambda model, x, route: model(x),
    "several arguments": lambda model, x, route: model(x, route, 0.5),
    "keywords": lambda model, x, route: model(inputs=x, route=route, factor=0.5),
    "nested arguments": lambda model, x, route: model({"terms": [x, x]}, route),
    "nested results": lambda model, x, route: model(x, route, nested=True)["losses"][0],
}


class Model(nn.Module):
    """Three blocks, in the order of `route`. Each seed gives other weights and other buffers."""

    def __init__(self, seed, width, tied, frozen):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.blocks = nn.ModuleList(Block(width, dropout=0.0) for _ in range(3))
        self.register_buffer("offset", torch.rand(()), persistent=False)
        # No float, not even in fp64, has enough digits for this counter.
        self.blocks[0].register_buffer("counter", torch.tensor(2**60 + 1 + seed))
        transposed = self.blocks[0].linear.weight
        transposed.data = transposed.data.T  # so neither it nor its gradient is contiguous
        if tied:
            self.blocks[2].linear.weight = self.blocks[0].linear.weight
        self.blocks[1].requires_grad_(not frozen)

    def forward(self, inputs, route=(0, 1, 2), factor=1.0, nested=False):
        x = sum(inputs["terms"]) if isinstance(inputs, dict) else inputs
        x = x.to(self.gain.dtype)
        for index in route:
            x = self.blocks[index](x)
        shift = 0 if self.training else 1
        loss = factor * (self.gain * x - self.offset - shift).float().square().mean()
        return {"losses": [loss], "largest": x.argmax(), "cache": None} if nested else loss


@dataclass
class Run:
    """What is drawn. In step 2, rank r adds `overflows[r]` to the gradient of one weight."""

    world_size: int
    width: int
    tied: bool
    frozen: bool
    call: str
    precision: str
    bucket_bytes: int
    micro_batches: int
    no_sync: bool
    set_to_none: bool
    overflows: dict[int, float]


class Trainer:
    """All of a run that a rank and the one process have in common."""

    def __init__(self, run, seed):
        self.run, self.module = run, Model(seed, run.width, run.tied, run.frozen)
        dtype, has_masters = PRECISIONS[run.precision]
        self.masters = mt.MasterWeights(self.module, dtype) if has_masters else None
        owner = self.masters or self.module.to(dtype)
        self.trained = {name: p for name, p in owner.named_parameters() if p.requires_grad}
        self.optimizer = sgd(self.trained.values())

    def loss(self, model, step, index, rank):
        """Each rank has its own data, and goes through the blocks in its own order."""
        generator = torch.Generator().manual_seed(100 * step + 10 * index + rank)
        x = torch.randn(2, self.run.width, generator=generator)
        route = [(rank + place) % 3 for place in range(4)]  # one block is used twice
        loss = CALLS[self.run.call](model, x, route)
        if (step, index) == (2, 0) and rank in self.run.overflows:
            return loss + self.run.overflows[rank] * self.module.gain
        return loss

    def gradients(self):
        return {name: p.grad.clone() for name, p in self.trained.items()}

    def step(self):
        if are_finite(self.gradients()):
            nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
            self.optimizer.step()
            if self.masters:
                self.masters.copy_to_model()
        self.optimizer.zero_grad(self.run.set_to_none)

    def state(self):
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        if self.masters:
            tensors += [(f"master of {name}", master) for name, master in self.trained.items()]
        return {name: tensor.detach().clone() for name, tensor in tensors}

    @torch.no_grad()
    def validation_loss(self, model):
        model.eval()
        return self.loss(model, step=0, index=0, rank=0)


def are_finite(gradients):
    return all(gradient.isfinite().all() for gradient in gradients.values())


@contextmanager
def empty_tensors_full_of_nan():
    """Fresh memory often happens to hold zeros, which would hide that it is read too early."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # in this mode, torch fills what it leaves empty
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def train_on_this_rank(wrapper, run):
    """Return the state at the start and after each step, each step's gradients, and a last loss."""
    rank = dist.get_rank()
    trainer = Trainer(run, seed=rank)
    masters = [trainer.masters.parameters()] if trainer.masters else []
    with empty_tensors_full_of_nan():
        model = wrapper(trainer.module, *masters, bucket_bytes=run.bucket_bytes)
        states, gradients = [trainer.state()], []
        for step in range(1, STEPS + 1):
            for index in range(run.micro_batches):
                is_last = index == run.micro_batches - 1
                with model.no_sync() if run.no_sync and not is_last else nullcontext():
                    trainer.loss(model, step, index, rank).backward()
            dist.all_reduce(torch.zeros(()))  # as the script does with its loss
            gradients.append(trainer.gradients())
            trainer.step()
            states.append(trainer.state())
        return states, gradients, trainer.validation_loss(model)


def mean_in_one_process(trainer, step):
    """Return the mean over the ranks of a step's gradients, and how far rounding can move it.

    Each micro-batch's gradient has the same bits here as on its rank. A wrapper may add the n terms
    in any order, and divide at any point. That is at most 2n roundings, each by at most eps / 2 of
    the sum of the terms' sizes.
    """
    run, terms = trainer.run, []
    for rank in range(run.world_size):
        for index in range(run.micro_batches):
            trainer.loss(trainer.module, step, index, rank).backward()
            terms.append(trainer.gradients())
            trainer.optimizer.zero_grad()
    for name, parameter in trainer.trained.items():
        shares = torch.stack([term[name] for term in terms]).double() / run.world_size
        error = len(terms) * torch.finfo(parameter.dtype).eps * shares.abs().sum(0).max().item()
        yield name, shares.sum(0).to(parameter.dtype), error
