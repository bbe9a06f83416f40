"""The two sides of test_any_sequence.py: our wrappers on ranks, and stock PyTorch in one process.

They have the same methods, and each method returns something for the two to agree on.
"""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from random_models import Blueprint, Drawn
from references import arithmetic_for
from torch import nn

import minitrain as mt

SCALING = {"init_scale": 2.0**14, "growth_interval": 1}  # so that some steps overflow


@dataclass(frozen=True)
class Recipe:
    blueprint: Blueprint
    nproc: int
    stage: int  # 0 stands for `DataParallel`
    tuned: bool
    recomputed: bool
    dtype: torch.dtype


class Changeable(Drawn):
    """It may take its loss from the middle of a block."""

    def forward(self, x, side_door=False):
        seen, x = [], x.to(self.gain.dtype)
        tapped = self.blocks[self.blueprint.route[0]].out
        with tapped.register_forward_hook(lambda _, __, output: seen.append(output)):
            for index in self.blueprint.route:
                x = self.blocks[index](x)
        y = self.gain * (seen[0] if side_door else x)
        return y.float().square().mean()


class Side:
    """What is the same on both: `weights` are the trained ones in fp32, by name."""

    def __init__(self, weights, optimizer, scaler):
        self.weights, self.optimizer, self.scaler = weights, optimizer, scaler
        self.graphs = []  # of the forwards that have had no backward yet

    def scaled(self, loss):
        return self.scaler.scale(loss) if self.scaler else loss

    def clip(self, max_norm, unscale):
        if self.scaler and unscale:
            self.scaler.unscale_(self.optimizer)
        return mt.clip_grad_norm_(self.weights.values(), max_norm)  # chapter 1 holds it to stock

    def step(self):
        self.graphs.clear()
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.copy_to_model()
        return self.scaler and self.scaler.get_scale()

    def freeze(self, block, frozen):
        for name, weight in self.module.named_parameters():
            if name in self.weights and name.startswith(f"blocks.{block}."):
                weight.requires_grad_(not frozen)

    def halve_through_data(self):
        for weight in self.weights.values():
            weight.data.mul_(0.5)
        self.copy_to_model()

    def cast_there_and_back(self):
        dtype = self.module.gain.dtype
        self.model.double().to(dtype)

    def hook(self, index):
        weights = list(trainable(self.module).values())
        weights[index % len(weights)].register_hook(
            lambda gradient: gradient.clamp(-1 / 64, 1 / 64)
        )

    def go_on_with_a_copy(self):
        vars(self).update(deepcopy(vars(self)))

    def abandon(self):
        self.optimizer.zero_grad()

    def inputs(self, only):
        """For `backward`: everything, or just the gain and one block."""
        chosen = ("gain", f"blocks.{only}.")
        named = trainable(self.module).items()
        return None if only is None else [p for name, p in named if name.startswith(chosen)]

    def save(self):
        holders = filter(None, [self.optimizer, self.scaler])
        self.saved = deepcopy((self.state(), [holder.state_dict() for holder in holders]))

    def load(self):
        self.graphs.clear()
        weights, states = deepcopy(self.saved)
        self.load_state(weights)
        for holder, state in zip([self.optimizer, self.scaler], states, strict=False):
            holder.load_state_dict(state)

    def look(self, at_gradients):
        """Return the whole weights, Adam's moments and perhaps the gradients, where they exist."""
        state = self.optimizer.state
        picks = {
            "weight": lambda p: p.detach(),
            "exp_avg": lambda p: state.get(p, {}).get("exp_avg"),
            "exp_avg_sq": lambda p: state.get(p, {}).get("exp_avg_sq"),
            "gradient": lambda p: p.grad if at_gradients else None,
        }
        return {kind: self.unsharded(pick) for kind, pick in picks.items()}

    def unsharded(self, pick):
        return {name: pick(p) for name, p in self.weights.items() if pick(p) is not None}


def trainable(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


class Ours(Side):
    """One rank."""

    def __init__(self, recipe):
        self.module, self.masters = Changeable(recipe.blueprint), None
        half = None if recipe.dtype == torch.float32 else recipe.dtype
        for block in self.module.blocks if recipe.recomputed else ():
            block.forward = partial(mt.recompute, block.forward)
        if recipe.stage:
            tuning = mt.Tuning() if recipe.tuned else None
            self.model = mt.Sharded(
                self.module, self.module.units, recipe.stage, half, "sum", tuning
            )
        else:
            self.masters = half and mt.MasterWeights(self.module, half)
            self.model = mt.DataParallel(self.module, "sum", 40 if recipe.tuned else 10**6)
        weights = trainable(self.masters or self.module)
        scaler = mt.LossScaler(**SCALING) if half == torch.float16 else None
        super().__init__(weights, mt.AdamW(weights.values(), lr=0.01), scaler)

    def loss(self, batch, side_door=False, unwrapped=False):
        model = self.module if unwrapped else self.model
        with arithmetic_for(self.model):
            return model(self.module.batch(batch, dist.get_rank()), side_door)

    def forward(self, batch, side_door, unwrapped):
        self.graphs.append(self.loss(batch, side_door, unwrapped))
        return self.graphs[-1].detach()

    def evaluate(self, batch, mode):
        self.model.eval()
        with mode():
            loss = self.loss(batch)
        self.model.train()
        return loss

    def backward(self, index, sync, only):
        with nullcontext() if sync else self.model.no_sync(), arithmetic_for(self.model):
            self.scaled(self.graphs.pop(index)).backward(inputs=self.inputs(only))

    def copy_to_model(self):
        if self.masters:
            self.masters.copy_to_model()

    def add_parameter(self):
        """It is refused until it is taken away again."""
        self.module.added = nn.Parameter(torch.tensor([1.5]))
        with pytest.raises(RuntimeError, match=r"added was added .* finish the model first"):
            self.loss(0).backward()
        del self.module.added

    def go_on_with_a_copy(self):
        if isinstance(self.model, mt.Sharded):
            with pytest.raises(TypeError, match="full_state_dict"):
                super().go_on_with_a_copy()
        else:
            super().go_on_with_a_copy()

    def state(self):
        if isinstance(self.model, mt.Sharded):
            return self.model.full_state_dict()
        return (self.masters or self.module).state_dict()

    def load_state(self, state):
        if isinstance(self.model, mt.Sharded):
            self.model.load_full_state_dict(state)
        else:
            (self.masters or self.module).load_state_dict(state)

    def unsharded(self, pick):
        pieces = super().unsharded(pick)
        if not (pieces and isinstance(self.model, mt.Sharded)):
            return pieces
        units = self.model.whole_units(lambda p: p.detach() if pick(p) is None else pick(p))
        return {name: whole for unit in units for name, whole in unit.items() if name in pieces}


class Plain(Side):
    """One process, which takes each rank's batch in turn. A list has a result for each rank."""

    def __init__(self, recipe):
        self.recipe, weights = recipe, trainable(Drawn(recipe.blueprint))
        self.model = self.module = Changeable(recipe.blueprint).to(recipe.dtype)
        self.unsent = [{} for _ in range(recipe.nproc)]  # each rank's own sum, under `no_sync`
        optimizer = torch.optim.AdamW(weights.values(), lr=0.01, foreach=False)
        scaler = torch.GradScaler("cpu", **SCALING) if recipe.dtype == torch.float16 else None
        super().__init__(weights, optimizer, scaler)

    def losses(self, batch, side_door=False):
        batches = (self.model.batch(batch, rank) for rank in range(self.recipe.nproc))
        with arithmetic_for(self.model):
            return [self.model(x, side_door) for x in batches]

    def forward(self, batch, side_door, _unwrapped):
        self.graphs.append(self.losses(batch, side_door))
        return [loss.detach() for loss in self.graphs[-1]]

    @torch.no_grad()
    def evaluate(self, batch, _mode):
        return self.losses(batch)

    def backward(self, index, sync, only):
        """Add up in fp32, in the order that the manual gives under "Same bits"."""
        for rank, loss in enumerate(self.graphs.pop(index)):
            with arithmetic_for(self.model):
                self.scaled(loss).backward(inputs=self.inputs(only))
            unsent = self.unsent[rank]
            for name, weight in trainable(self.model).items():
                if weight.grad is not None:
                    unsent[name] = plus(unsent.get(name), weight.grad.float())
                    weight.grad = None
            # At stage 0, it is rank 0 that carries the sum so far, and adds to it directly.
            stage = self.recipe.stage
            for name in list(unsent):
                if sync or stage >= 2 or (stage, rank) == (0, 0):
                    self.weights[name].grad = plus(self.weights[name].grad, unsent.pop(name))

    def abandon(self):
        super().abandon()
        self.unsent = [{} for _ in self.unsent]

    def add_parameter(self):
        """The wrappers refuse it, so nothing changes."""

    def go_on_with_a_copy(self):
        if self.recipe.stage == 0:  # `Sharded` refuses it, and so keeps the hooks that a copy drops
            super().go_on_with_a_copy()

    @torch.no_grad()
    def copy_to_model(self):
        for name, master in self.weights.items():
            self.model.get_parameter(name).copy_(master)

    def state(self):
        return self.unsharded(torch.Tensor.detach)

    @torch.no_grad()
    def load_state(self, state):
        for name, weight in self.weights.items():
            weight.copy_(state[name])
        self.copy_to_model()


def plus(total, term):
    return term if total is None else total + term


ours = None  # on a rank, it lives from one call to the next


def start(recipe):
    global ours
    ours = Ours(recipe)


def call(method, arguments, at_gradients):
    return getattr(ours, method)(*arguments), ours.look(at_gradients)
