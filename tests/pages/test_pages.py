"""The pages of minitrain/simple, alone and composed, beside stock PyTorch and beside the engine."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from capstones import STEPS
from hypothesis import given, settings
from hypothesis import strategies as st
from paged import Paged, gradient_in_one_step
from references import stock_checkpoint, stock_fully_shard, whole_weights
from support import assert_same_bits, dtypes, gpt_configs, seeds
from torch.nn.parallel import DistributedDataParallel
from wrapping import world_sizes, wrap

import minitrain as mt
from minitrain.optim import decay_groups
from minitrain.simple import zero2
from minitrain.simple.mixed_precision import LossScaler
from minitrain.simple.recompute import recompute

each_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])  # 0 is data parallelism
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16], ids=str)
a_few_each = settings(max_examples=settings().max_examples // 10)


@dataclass(frozen=True)
class Run:
    config: mt.GPTConfig
    seed: int
    dtype: torch.dtype
    recompute: bool
    scale: float | None  # in fp16, 65,536 often overflows
    stage: int = 0
    micro_batches: int = 1
    clip: bool = False

    def gpt(self, checkpoint):
        torch.manual_seed(self.seed)
        gpt = mt.GPT(self.config)
        for block in gpt.blocks if self.recompute else []:
            block.forward = partial(checkpoint, block.forward)
        return gpt

    def backward(self, model, step, scaler=None):
        for index in range(self.micro_batches):
            torch.manual_seed(hash((self.seed, step, index, dist.get_rank())))
            tokens = torch.randint(self.config.vocab_size, (2, self.config.context))
            more_follow = index < self.micro_batches - 1 and hasattr(model, "no_sync")
            with self.arithmetic(), model.no_sync() if more_follow else nullcontext():
                loss = F.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten())
                (scaler.scale(loss) if scaler else loss).backward()

    def arithmetic(self):
        return nullcontext() if self.dtype == torch.float32 else mt.emulate_tensor_cores()


runs = st.builds(
    Run,
    config=gpt_configs(dropout=(0.0, 0.3)),
    seed=seeds,
    dtype=dtypes,
    recompute=st.booleans(),
    scale=st.sampled_from([None, 2.0**10, 2.0**16]),
)


def adamw(parameters):
    return torch.optim.AdamW(decay_groups(parameters), lr=0.01, weight_decay=0.1, foreach=False)


def on_pages(run):
    paged = Paged(run.gpt(recompute), run.stage, run.dtype)
    optimizer, scaler = adamw(paged.parameters), run.scale and LossScaler(run.scale, 2)
    for step in range(STEPS):
        run.backward(paged.model, step, scaler)
        paged.reduce()
        finite = scaler.unscale_(paged.parameters) if scaler else True
        if finite:
            if run.clip:
                (zero2 if run.stage else mt).clip_grad_norm_(paged.parameters, 0.1)
            optimizer.step()
            paged.refresh()
        if scaler:
            scaler.update(finite)
        optimizer.zero_grad()
    return paged.masters(), scaler and scaler.loss_scale


def on_the_engine(run):
    gpt = run.gpt(mt.recompute)
    has_masters = run.stage == 0 and run.dtype != torch.float32
    masters = mt.MasterWeights(gpt, run.dtype) if has_masters else None
    model = wrap(gpt, run.stage, **({"compute_dtype": run.dtype} if run.stage else {}))
    parameters = list((masters or model).parameters())
    optimizer, scaler = adamw(parameters), run.scale and mt.LossScaler(run.scale, growth_interval=2)
    for step in range(STEPS):
        run.backward(model, step, scaler)
        if scaler:
            scaler.unscale_(optimizer)
        if run.clip:
            mt.clip_grad_norm_(parameters, 0.1)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        if masters:
            masters.copy_to_model()
    state = model.full_state_dict().values() if run.stage else parameters
    return [tensor.data for tensor in state], scaler and scaler.get_scale()


def on_stock(run):
    """Stock has no master weights of its own outside FSDP, so they are a second model here."""
    masters = run.gpt(stock_checkpoint)
    gpt, optimizer = run.gpt(stock_checkpoint).to(run.dtype), adamw(masters.parameters())
    scaler = torch.amp.GradScaler("cpu", run.scale or 1, growth_interval=2, enabled=bool(run.scale))
    for step in range(STEPS):
        gpt.load_state_dict(masters.state_dict())
        gpt.zero_grad()
        run.backward(gpt, step, scaler)
        for master, weight in zip(masters.parameters(), gpt.parameters(), strict=True):
            master.grad = weight.grad.float()
            dist.all_reduce(master.grad)
            master.grad /= dist.get_world_size()
        scaler.step(optimizer)
        scaler.update()
    return [p.data for p in masters.parameters()], run.scale and scaler.get_scale()


def on_stock_wrappers(run):
    gpt = run.gpt(stock_checkpoint)
    use_ddp = run.stage == 0 and run.dtype == torch.float32
    model = (
        DistributedDataParallel(gpt) if use_ddp else stock_fully_shard(gpt, run.dtype, gpt.blocks)
    )
    optimizer = adamw(model.parameters())
    for step in range(STEPS):
        run.backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
    return list((gpt.state_dict() if use_ddp else whole_weights(gpt)).values()), None


def compare(run, other):
    assert_same_bits(on_pages(run), other(run))


@each_stage
@each_dtype
@a_few_each
@given(runs)
def test_the_pages_have_the_bits_of_stock_pytorch(on_ranks, stage, dtype, run):
    for world_size in (1, 2):
        on_ranks(world_size, compare, replace(run, stage=stage, dtype=dtype), on_stock)


@pytest.mark.slow
@each_stage
@a_few_each
@given(runs)
def test_the_pages_have_the_bits_of_ddp_and_fsdp2(on_ranks, stage, run):
    on_ranks(2, compare, replace(run, stage=stage, scale=None), on_stock_wrappers)


@pytest.mark.slow
@each_stage
@each_dtype
@a_few_each
@given(runs, st.sampled_from([2, 1]), st.integers(1, 2), st.booleans())
def test_the_pages_have_the_bits_of_the_engine(
    on_ranks, stage, dtype, run, world_size, micro_batches, clip
):
    if stage == 1 and dtype != torch.float32:
        micro_batches = 1  # as the page says, it adds up stage 1's in half precision
    run = replace(run, stage=stage, dtype=dtype, micro_batches=micro_batches, clip=clip)
    on_ranks(world_size, compare, run, on_the_engine)


@each_stage
def test_an_overflow_skips_a_step_and_training_then_goes_on(on_ranks, stage):
    config = mt.GPTConfig(vocab_size=9, context=4, layers=2, heads=1, width=4, dropout=0.3)
    run = Run(config, 0, torch.float16, recompute=True, scale=2.0**16, stage=stage, clip=True)
    on_ranks(2, compare, run, on_the_engine)
    masters, scale = on_ranks(2, on_pages, run)[0]
    assert scale < run.scale and not masters[0].equal(run.gpt(recompute).token_embedding.weight)


def test_clipping_before_any_backward_finds_a_norm_of_zero_as_stock_does(on_ranks):
    weights = [torch.nn.Parameter(torch.ones(3))]
    expected = torch.nn.utils.clip_grad_norm_(weights, 1.0)
    assert on_ranks(2, zero2.clip_grad_norm_, weights, 1.0) == [expected] * 2


def test_a_rank_with_no_gradient_takes_part_in_clipping(on_ranks):
    def job():
        shard = torch.ones(2)
        shard.grad = torch.tensor([3.0, 4.0]) if dist.get_rank() == 0 else None
        return zero2.clip_grad_norm_([shard], 1.0).item()

    assert on_ranks(2, job) == [5, 5]


def assert_is_the_mean(found, own, roundings):
    """A rounding errs by at most 2**-24 of the sum of the terms' sizes, or by the least float."""
    for ours, gradient in zip(found, own, strict=True):
        terms = [torch.empty_like(gradient) for _ in range(dist.get_world_size())]
        dist.all_gather(terms, gradient)
        terms = torch.stack(terms).double()
        bound = roundings * (2**-24 * terms.abs().mean(0) + 2**-149)
        assert ((ours - terms.mean(0)).abs() <= bound).all()


def check_the_mean_gradient(run, stage):
    gpt, backward = run.gpt(stock_checkpoint).to(run.dtype), partial(run.backward, step=0)
    backward(gpt)
    found = gradient_in_one_step(Paged(run.gpt(recompute), stage, run.dtype), backward)
    # N - 1 additions and a division, and a thousandth more for the error of the errors.
    roundings = dist.get_world_size() + 0.001
    assert_is_the_mean(found, [p.grad.float() for p in gpt.parameters()], roundings)


@each_stage
@a_few_each
@given(world_sizes, runs)
def test_any_number_of_ranks_finds_the_mean_gradient(simulated, stage, world_size, run):
    simulated(world_size, check_the_mean_gradient, run, stage)


@pytest.mark.slow
@each_stage
@each_dtype
@a_few_each
@given(runs)
def test_three_ranks_find_the_mean_gradient_but_for_three_roundings(on_ranks, stage, dtype, run):
    on_ranks(3, check_the_mean_gradient, replace(run, dtype=dtype), stage)
