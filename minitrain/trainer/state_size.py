"""The bytes of a run's weights, gradients and moments, whichever method trains it."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from minitrain.cost.architectures import Sizes, sizes_of
from minitrain.hub.architectures import ModelConfig
from minitrain.hub.loading import empty_model
from minitrain.measure.formulas import FP32, state_bytes
from minitrain.quantized.adamw8bit import BLOCK, is_quantized
from minitrain.trainer.config import PRECISIONS, STOCHASTIC, TrainConfig


class Census(NamedTuple):
    """A model's numbers, by what happens to them."""

    trained: int
    in_8_bits: int = 0  # of the trained ones, those whose moments are quantised
    frozen: int = 0  # these are kept in the type that the model computes in
    packed: int = 0  # bytes of NF4's codes and scales

    def frozen_bytes(self, dtype: torch.dtype) -> int:
        return self.frozen * dtype.itemsize + self.packed

    def held(self, precision: str, stage: int, nproc: int, paper: bool = False) -> dict[str, int]:
        """Return what `state_bytes` does, for one rank at this ZeRO stage."""
        dtype, moment = PRECISIONS[precision], FP32
        held = state_bytes(self.trained, dtype, stage, nproc, paper)
        if precision == STOCHASTIC:  # as in fp32, but that each number takes half
            in_fp32, moment = state_bytes(self.trained, torch.float32, stage, nproc), FP32 // 2
            held = {kind: size // 2 for kind, size in in_fp32.items()}
        if self.in_8_bits:
            plain, coded = self.trained - self.in_8_bits, self.in_8_bits * (BLOCK + FP32) // BLOCK
            held["optimizer state"] = 2 * (plain * moment + coded) // (nproc if stage else 1)
        held["parameters"] += self.frozen_bytes(dtype) // (nproc if stage == 3 else 1)
        return held


class Trained(NamedTuple):
    """The weights that get gradients: of each part, of the largest in a block, and of all."""

    root: int
    block: int
    head: int
    matrix: int
    largest: int


def trained_parts(model: Sizes, census: Census, lora: int | None) -> Trained:
    width, wide = model.config.width, max(model.hidden, model.config.width)
    if lora:
        thin = 3 * lora * wide  # a GPT's widest layer makes all of q, k and v
        return Trained(0, census.trained // model.config.layers, 0, thin, thin)
    matrix = min(wide * width, model.block)
    largest = max(model.head, matrix, model.root - 2 * model.head)
    return Trained(model.root, model.block, model.head, matrix, largest)


def take_census(model: Sizes, optimizer: str, lora: int | None, quantize: str | None) -> Census:
    if not lora and optimizer == "adamw":
        return Census(model.parameters)
    trained, in_8_bits, frozen, packed = _count(model.config, lora, quantize)
    # The planner's sizes need not be those of their config, as when a stage lacks an embedding.
    more = model.parameters - model.config.parameter_count
    if lora:
        return Census(trained, in_8_bits * (optimizer == "adamw8bit"), frozen + more, packed)
    return Census(trained + more, in_8_bits + more)


def census_of(config: TrainConfig) -> Census:
    model = sizes_of(config.model)
    return take_census(model, config.optimizer, config.lora, config.quantize)


@cache
def _count(config: ModelConfig, rank: int | None, quantize: str | None) -> Census:
    model = empty_model(replace(config, layers=1), rank, quantize)  # the blocks are all alike
    in_block = set(model.blocks[0].parameters())
    trained = in_8_bits = frozen = packed = 0
    for parameter in model.parameters():
        count = parameter.numel() * (config.layers if parameter in in_block else 1)
        if parameter.requires_grad:
            trained += count
            in_8_bits += count * is_quantized(parameter.numel())
        elif parameter.is_floating_point():
            frozen += count
        else:
            packed += count * parameter.itemsize
    return Census(trained, in_8_bits, frozen, packed)


def held_bytes(config: TrainConfig, stage: int) -> dict[str, int]:
    return census_of(config).held(config.precision, stage, config.nproc)
