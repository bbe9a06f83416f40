"""A model and its optimizer, with the techniques that the settings ask for switched on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minitrain.chunked_loss import chunked_loss_share, end_in_the_loss
from minitrain.data import IGNORE, Batch
from minitrain.hub.architectures import Model
from minitrain.hub.loading import empty_model, initialiser
from minitrain.loss import evaluating, loss_share
from minitrain.offload.step_in_backward import step_in_backward
from minitrain.offload.wrapper import Offloaded
from minitrain.optim import AdamW, clip_grad_norm_, decay_groups, learning_rate
from minitrain.parallel.collectives import from_every_rank
from minitrain.parallel.group import rank_and_count
from minitrain.parallel.materialise import Init
from minitrain.precision.loss_scaler import LossScaler
from minitrain.precision.native import fastest_half_arithmetic
from minitrain.precision.stochastic import StochasticAdamW
from minitrain.quantized.adamw8bit import AdamW8bit
from minitrain.trainer.allocator import trim_between
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.placement import Replicas, Shards, ShardsOnDisk
from minitrain.trainer.recomputation import apply_plan


class Learner:
    """One rank's part of a run. Every rank is given the whole batch, and takes its share."""

    def __init__(
        self, config: TrainConfig, init: Init | None = None, adapter: Init | None = None
    ) -> None:
        """`init` gives the weights their values, and `adapter` LoRA's. Or else they are new."""
        self.config = config
        self.device = torch.device(config.device)
        if self.device.index is not None:  # or whatever asks for the current GPU would get GPU 0
            torch.cuda.set_device(self.device)
        self.micro_batch = config.micro_batch
        self.rank, self.world_size = rank_and_count()
        self.half = None if config.precision == "fp32" else config.dtype

        torch.manual_seed(config.seed)
        module = _empty_module(config)  # shapes without memory, so that stage 3 never has them all
        apply_plan(module, config.plan.names)
        trim_between(list(module.blocks), config)
        if config.loss_chunk:
            end_in_the_loss(module, config.loss_chunk)
        self.loss_share = chunked_loss_share if config.loss_chunk else loss_share
        init = initialiser(module, init, adapter)
        half_with_masters = None if config.is_stochastic else self.half
        parts = module, list(module.blocks), half_with_masters, init, self.device
        self.placement: Replicas | Shards | ShardsOnDisk
        if config.offload:
            self.placement = ShardsOnDisk(*parts, config.offload)
        else:
            self.placement = Shards(*parts, config.zero) if config.zero else Replicas(*parts)

        self.model, self.masters = self.placement.model, self.placement.masters
        self.named = self.placement.named  # what the optimizer steps
        self.parameters = list(self.named.values())
        self.optimizer = _optimizer_for(self.parameters, config)
        if isinstance(self.model, Offloaded):
            self.model.offload(self.optimizer)
        scale = _first_scale(config.batch_size * config.length, trained=bool(config.init_from))
        self.scaler = LossScaler(scale) if config.precision == "fp16" else None

    def step(self, batch: Batch, step: int) -> dict[str, Any]:
        """Learn from one batch, and return the figures for the log."""
        shares, tokens = [], batch.tokens
        micro_batches = self._own_micro_batches(batch)
        for index, micro_batch in micro_batches:
            # Dropout then depends on the micro-batch, and not on the rank that happens to get it.
            entropy = np.random.SeedSequence([self.config.seed, step], spawn_key=[index])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            with self._arithmetic(), self._syncing(index == micro_batches[-1][0]):
                share = self.loss_share(self.model, micro_batch, tokens)
                self._backward(share, step)
            shares.append(share.detach())
        return {"step": step, "loss": self._total(shares), **self._update(step)}

    def evaluate(self, batch: Batch, between: Callable[[], None] = lambda: None) -> float:
        """Return the batch's mean loss. `between` is called before each micro-batch."""
        shares, tokens = [], batch.tokens
        with evaluating(self.model), self._arithmetic():
            for _, micro_batch in self._own_micro_batches(batch):
                between()
                shares.append(self.loss_share(self.model, micro_batch, tokens))
        return self._total(shares)

    def _backward(self, share: Tensor, step: int) -> None:
        if self.config.step_in_backward:  # `_update` then finds no gradients, and only reports
            lr = learning_rate(step, self.config.steps, self.config.lr, self.config.warmup)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            step_in_backward(share, self.optimizer)
        else:
            (self.scaler.scale(share) if self.scaler else share).backward()

    def _update(self, step: int) -> dict[str, Any]:
        lr = learning_rate(step, self.config.steps, self.config.lr, self.config.warmup)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        figures: dict[str, Any] = {"lr": lr}

        if self.scaler:
            self.scaler.unscale_(self.optimizer)  # first, so that clipping sees the true size
        if self.config.clip:
            figures["grad_norm"] = clip_grad_norm_(self.parameters, self.config.clip).item()
        if self.scaler:
            figures["loss_scale"] = self.scaler.get_scale()
            figures["skipped"] = not self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.masters:
            self.masters.copy_to_model()
        return figures

    def _own_micro_batches(self, batch: Batch) -> list[tuple[int, Batch]]:
        """Deal micro-batch i to rank i mod world_size."""
        micro_batches = batch.to(self.device).split(self.micro_batch)
        # Ranks gather weights together, so one that would be left out computes on padding.
        inputs, targets = micro_batches[-1]
        padding = Batch(inputs, torch.full_like(targets, IGNORE))
        micro_batches += [padding] * (-len(micro_batches) % self.world_size)
        return list(enumerate(micro_batches))[self.rank :: self.world_size]

    def _total(self, shares: list[Tensor]) -> float:
        """Add up all the ranks' shares of a loss, in micro-batch order."""
        table = torch.stack(shares)
        if self.world_size > 1:
            table = from_every_rank(table, "adding up the loss").T
        return sum(table.flatten().tolist())

    def _syncing(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.placement.no_sync()

    def _arithmetic(self) -> AbstractContextManager[Any]:
        if self.half and self.device.type == "cpu":
            return fastest_half_arithmetic(self.half)
        return nullcontext()


def _empty_module(config: TrainConfig) -> Model:
    """A weight that gets no master is read straight into the type that it computes in."""
    module = empty_model(config.model, config.lora, config.quantize)
    for parameter in module.parameters():
        if parameter.is_floating_point():
            dtype = config.trained_dtype if parameter.requires_grad else config.dtype
            parameter.data = parameter.data.to(dtype)
    return module


def _optimizer_for(parameters: list[Tensor], config: TrainConfig) -> AdamW:
    groups = decay_groups(parameters)
    options: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": config.weight_decay}
    if config.optimizer == "adamw8bit":
        return AdamW8bit(groups, **options, seed=config.seed)
    if config.is_stochastic:
        return StochasticAdamW(groups, **options, seed=config.seed)
    return AdamW(groups, **options)


def _first_scale(tokens: int, trained: bool) -> float:
    """A trained model overflows at the usual scale, and each halving would cost it a step."""
    # With a scale of `tokens`, the number in a batch, each token's loss counts once.
    return 2.0 ** (min(16, tokens.bit_length() - 1) if trained else 16)
