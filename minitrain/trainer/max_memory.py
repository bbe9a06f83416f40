"""`--max-memory`: of the exact techniques, the fastest mix that fits."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from minitrain.cost.architectures import sizes_of
from minitrain.errors import UserError
from minitrain.flags import spelled
from minitrain.trainer.config import AUTO, TrainConfig, resolve
from minitrain.trainer.disk_use import offload_bytes
from minitrain.trainer.run_peak import MB, expected_peak
from minitrain.trainer.sizes import format_size, parse_size

CHUNKS = (None, 32, 64, 128, 256, 512, 1024)
BUDGETS = 8  # steps from a rule's activation memory up to that of no recomputation
# Going over the weights once more is a wait for memory. As a rough price for each weight, this many
# floating-point operations take about as long. A GPU computes faster, and so waits longer.
CPU_PASS, GPU_PASS = 100, 1000


def limit_of(size: str) -> int:
    try:
        limit = parse_size(size)
    except ValueError as error:
        raise UserError(f"--max-memory {error}") from None
    if limit < MB:
        raise UserError(f"--max-memory {size} is only {limit:,} bytes: write it like 500MB or 2GiB")
    return limit


def choose(request: TrainConfig, given: Collection[str] = ()) -> TrainConfig:
    """Fill in what `request` leaves open, or raise `UserError` if nothing fits.

    `given` names the flags whose None was asked for, as by `--no-loss-chunk`.
    """
    assert request.max_memory is not None
    limit = limit_of(request.max_memory)
    fitting = [mix for mix in mixes(request, given) if expected_peak(mix) <= limit]
    if not fitting:
        raise UserError(_refusal(request, given))
    best = min(fitting, key=extra_work)
    if best.recompute != "none" and request.recompute is request.activation_budget is None:
        partly = (mix for mix in _recomputing_less(best) if expected_peak(mix) <= limit)
        best = min([best, *partly], key=extra_work)
    return best


def mixes(request: TrainConfig, given: Collection[str] = ()) -> list[TrainConfig]:
    """List every way to fill in the micro-batch, the recomputation and the loss chunk."""
    usual = resolve(request)
    share = usual.batch_size // usual.nproc
    sizes = [size for size in range(1, share + 1) if share % size == 0]
    if request.micro_batch or request.step_in_backward:
        sizes = [usual.micro_batch]
    rules = ["none", "selective", "full"]
    if request.recompute or request.activation_budget is not None:
        rules = [usual.recompute]
    chunks = [request.loss_chunk] if request.loss_chunk or "loss_chunk" in given else CHUNKS

    found, refusals = [], []
    for size, rule, chunk in product(sizes, rules, chunks):
        mix = replace(usual, micro_batch=size, recompute=rule, loss_chunk=chunk)
        try:
            mix.plan  # noqa: B018
        except UserError as refusal:  # of an --activation-budget, which a smaller mix may meet
            refusals.append(refusal)
        else:
            found.append(mix)
    if not found:
        raise refusals[0]
    return found


def extra_work(mix: TrainConfig) -> int:
    """Price what a mix adds to a step, in floating-point operations."""
    sizes = sizes_of(mix.model)
    one_pass = CPU_PASS if mix.device == "cpu" else GPU_PASS
    # A micro-batch goes over the weights in forward, in backward and to add its gradients. That
    # takes several times as long if they travel, between ranks or to a disk.
    passes = 12 if mix.offload or (mix.zero > 1 and mix.nproc > 1) else 3
    chunks = math.ceil(mix.micro_batch * mix.length / mix.loss_chunk) if mix.loss_chunk else 0
    waiting = one_pass * (passes * sizes.parameters + chunks * sizes.head)
    recomputing = sum(option.cost for option in mix.plan.options)
    return mix.batch_size // (mix.nproc * mix.micro_batch) * (waiting + recomputing)


def describe_choice(config: TrainConfig) -> str:
    where = "on each GPU" if config.device.startswith("cuda") else "in all"
    return (
        f"To fit --max-memory {config.max_memory}: {_flags(config)}\n"
        f"Expected peak: {_megabytes(expected_peak(config))} {where}"
    )


def _recomputing_less(mix: TrainConfig) -> Iterator[TrainConfig]:
    """A rule treats all blocks alike. With room to spare, a budget can leave some as they are."""
    least, most = mix.plan.peak, replace(mix, recompute="none").plan.peak
    for step in range(1, BUDGETS):
        budget = format_size(least + max(0, most - least) * step // BUDGETS)
        yield replace(mix, recompute="selective", activation_budget=budget)


def _refusal(request: TrainConfig, given: Collection[str]) -> str:
    def smallest(request: TrainConfig, given: Collection[str]) -> TrainConfig:
        return min(mixes(request, given), key=expected_peak)

    least = expected_peak(smallest(request, given))
    ways = [f"this run needs at least {_megabytes(least)}"]
    unbound = replace(request, micro_batch=AUTO, recompute=AUTO, activation_budget=None)
    freed = smallest(replace(unbound, loss_chunk=None), ())
    if (need := expected_peak(freed)) < least:
        ways.append(f"or {_megabytes(need)} with {_flags(freed)}")
    if freed.could_offload:
        on_disk = smallest(replace(request, offload="DIR", zero=AUTO), given)
        stage = " --zero 3" if on_disk.nproc > 1 and request.zero not in (None, 3) else ""
        ways.append(
            f"or {_megabytes(expected_peak(on_disk))} with --offload DIR{stage}, which keeps "
            f"{format_size(offload_bytes(on_disk)[0])} on the disk"
        )
    return f"nothing fits --max-memory {request.max_memory}: {', '.join(ways)}"


def _flags(mix: TrainConfig) -> str:
    recomputing = "recompute" if mix.activation_budget is None else "activation_budget"
    names = "micro_batch", recomputing, "loss_chunk"
    return " ".join(spelled(name, getattr(mix, name)) for name in names)


def _megabytes(size: int) -> str:
    """Round up, so that `--max-memory` with this size is enough."""
    return f"{-(-size // MB):,}MB"
