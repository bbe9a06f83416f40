"""From one job's hours and cost to the cheapest way to do it.

A *mix* is a choice of precision, recomputation, ZeRO stage, micro-batch and loss chunk. The
functions here take a job, and try other mixes in the place of its own. They keep its loss chunk if
it has one, and try only one `micro_batch` if they are given one.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from minitrain.cost.hardware import SSD
from minitrain.cost.job import Job
from minitrain.cost.memory import peak_memory
from minitrain.cost.speed import flops_per_token, step_seconds

LOSS_CHUNK = 2048  # tokens: enough to keep a GPU busy
LORA_RANK = 16  # of the alternatives


@dataclass(frozen=True)
class Estimate:
    job: Job
    memory: dict[str, int]  # peak bytes per device, by kind
    seconds: dict[str, float]  # of one step, by what they go on

    @property
    def peak(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.job.usable_memory

    @property
    def hours(self) -> float:
        steps = self.job.tokens / (self.job.batch_size * self.job.model.config.context)
        return steps * sum(self.seconds.values()) / 3600

    @property
    def cost(self) -> float:
        return self.hours * self.job.devices * self.job.price

    @property
    def flops(self) -> float:
        """Of the whole run, recomputation included."""
        job = self.job
        return float(job.tokens * flops_per_token(job.model, job.recompute, bool(job.lora)))

    @property
    def mfu(self) -> float:
        """The share of the devices' peak that goes into the model's own arithmetic."""
        job = self.job
        useful = job.tokens * flops_per_token(job.model, frozen=bool(job.lora))
        return useful / (3600 * self.hours * job.devices * job.hardware.flops[job.precision])

    @property
    def bound(self) -> str:
        """The part of a step that would take longest, if no communication were hidden."""
        seconds = step_seconds(replace(self.job, overlap=0))
        return max(seconds, key=seconds.__getitem__)


def estimate(job: Job) -> Estimate:
    return Estimate(job, peak_memory(job), step_seconds(job))


def estimate_best(job: Job, micro_batch: int | None = None) -> Estimate:
    """Take the fastest micro-batch that fits. If none does, try again with the chunked loss."""
    *parts, whole = [micro_batch] if micro_batch else divisors(job.share)
    tried: list[Estimate] = []
    for chunk in [job.loss_chunk] if job.loss_chunk else [None, LOSS_CHUNK]:
        # The whole share at once can take less than a part of it, as no gradients wait meanwhile.
        for size in [whole, *parts]:
            tried.append(estimate(replace(job, micro_batch=size, loss_chunk=chunk)))
            if size < whole and not tried[-1].fits:  # nor will the larger parts
                break
        if best := cheapest(tried):
            return best
    return min(tried, key=lambda e: e.peak)


def estimate_all(
    job: Job, micro_batch: int | None = None, precisions: Iterable[str] = ()
) -> list[Estimate]:
    """Estimate every precision, recomputation and ZeRO stage. Offload is at stage 3."""
    rules, stages = ("none", "selective", "full"), [3] if job.offload else range(4)
    estimates = [
        estimate_best(replace(job, precision=precision, recompute=rule, zero=stage), micro_batch)
        for precision, rule, stage in product(precisions or job.hardware.flops, rules, stages)
    ]
    if job.optimizer == "adamw8bit":  # the trainer cannot shard it, so that has to gain something
        unsharded = [e for e in estimates if not e.job.zero]
        best, plain = cheapest(estimates), cheapest(unsharded)
        if best and plain and plain.hours <= 1.1 * best.hours:
            return unsharded
    return estimates


def cheapest(estimates: list[Estimate]) -> Estimate | None:
    """Of equals, prefer the one that needs no loss scaling, and then the simpler."""

    def rank(e: Estimate) -> tuple[float, ...]:
        hours = float(f"{e.hours:.12g}")  # or rounding errors would decide between equals
        return hours, e.job.precision == "fp16", e.job.zero, -e.job.micro_batch

    return min((e for e in estimates if e.fits), key=rank, default=None)


def devices_that_fit(job: Job) -> int | None:
    """Double the devices until some mix fits, with one sequence each. Activations may forbid it."""
    for devices in (job.devices * 2**doublings for doublings in range(21)):
        if cheapest(estimate_all(replace(job, devices=devices, batch_size=devices), micro_batch=1)):
            return devices
    return None


def alternatives(job: Job, best: Estimate | None, micro_batch: int | None) -> dict[str, Estimate]:
    """Change what a mix leaves alone. Return the results that fit, by the flags that give them.

    Those that learn the same come first, and then other methods.
    """
    half = "bf16" if "bf16" in job.hardware.flops else "fp16"

    def fitting(changed: Iterable[tuple[str, Job]]) -> Iterator[tuple[str, Estimate]]:
        for flags, other in changed:
            if answer := cheapest(estimate_all(other, micro_batch, [half])):
                yield flags, answer

    found = {}
    if best:
        lightest = replace(job, precision=half, recompute="full", zero=3, micro_batch=1)
        least = estimate(replace(lightest, loss_chunk=job.loss_chunk or LOSS_CHUNK))
        if least.peak < best.peak:
            found["for little memory"] = least
        chunked = fitting([(f"--loss-chunk {LOSS_CHUNK}", replace(job, loss_chunk=LOSS_CHUNK))])
        found |= {flags: e for flags, e in chunked if e.hours < best.hours}
    if splits := dict(fitting(_splits(job, micro_batch or 1))):
        fastest = min(splits, key=lambda flags: splits[flags].hours)
        found[fastest] = splits[fastest]
    return found | dict(fitting(_other_methods(job, fits=bool(best))))


def _splits(job: Job, micro_batch: int) -> Iterator[tuple[str, Job]]:
    for slices, stages in product((1, 2, 4, 8), (1, 2, 4, 8, 16)):
        split = replace(job, tensor_parallel=slices, pipeline_parallel=stages)
        if split == job or obstacle_to_splitting(split):
            continue
        if job.batch_size % (split.replicas * micro_batch) == 0:
            yield f"--tensor-parallel {slices} --pipeline-parallel {stages}", split


def _other_methods(job: Job, fits: bool) -> Iterator[tuple[str, Job]]:
    if not job.offload and job.optimizer == "adamw":
        if not fits:
            yield f"--offload {SSD / 1e9:g}GB/s", replace(job, offload=SSD)
        if not job.lora:
            yield "--optimizer adamw8bit", replace(job, optimizer="adamw8bit")
    if not job.lora:
        rank = min(LORA_RANK, job.model.config.width)
        yield f"--lora {rank}", replace(job, lora=rank)
        yield f"--lora {rank} --quantize nf4", replace(job, lora=rank, quantize="nf4")
    elif not job.quantize:
        yield "--quantize nf4", replace(job, quantize="nf4")


def obstacle_to_splitting(job: Job) -> str | None:
    """Say why the model cannot be split as the job asks, if it cannot."""
    config, slices, stages = job.model.config, job.tensor_parallel, job.pipeline_parallel
    heads = getattr(config, "kv_heads", config.heads)
    if heads % slices:
        counts = ", ".join(map(str, divisors(heads)))
        return (
            f"--tensor-parallel {slices} does not divide {heads} heads of keys: use one of {counts}"
        )
    if stages > config.layers:
        return f"--pipeline-parallel {stages} leaves a stage empty: use up to {config.layers}"
    if job.devices % (slices * stages):
        return f"--devices {job.devices} does not split evenly: use a multiple of {slices * stages}"
    return None


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
