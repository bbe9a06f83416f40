"""A learner's state as whole tensors and a few numbers, and the way back."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from minitrain.precision.stochastic import MOMENTS
from minitrain.trainer.checkpoint import Checkpoint
from minitrain.trainer.learner import Learner

SCALES = [f"{kind}_scale" for kind in MOMENTS]  # of the moments that are kept in 8 bits


def tensors_of(learner: Learner) -> Iterator[dict[str, Tensor]]:
    """Yield the trained weights and then the moments, in groups. Every rank must call."""
    state = learner.optimizer.state

    def pick(kind: str, parameter: Tensor) -> Tensor:
        return state[parameter][kind]

    for kind in ("weight", *MOMENTS) if state else ("weight",):
        for group in learner.placement.unsharded(
            Tensor.detach if kind == "weight" else partial(pick, kind)
        ):
            yield {f"{kind}/{name}": group.pop(name) for name in list(group)}
    coded = {name: state[p] for name, p in learner.named.items() if SCALES[0] in state.get(p, ())}
    if coded:  # they are never sharded
        yield {f"{kind}/{name}": its[kind].cpu() for name, its in coded.items() for kind in SCALES}


def numbers_of(learner: Learner) -> dict[str, Any]:
    # Fewer than the run's steps, if the scaler has skipped some.
    updates = max((state["step"] for state in learner.optimizer.state.values()), default=0)
    return {"updates": updates, "scaler": learner.scaler.state_dict() if learner.scaler else None}


def restore(learner: Learner, checkpoint: Checkpoint) -> None:
    """Give the optimizer and the scaler their state. The learner was built with the weights."""
    if learner.scaler and checkpoint.state["scaler"]:
        learner.scaler.load_state_dict(checkpoint.state["scaler"])
    if not checkpoint.state["updates"]:
        return
    for name, parameter in learner.named.items():
        state = learner.optimizer.state[parameter] = {"step": checkpoint.state["updates"]}
        is_coded = f"{SCALES[0]}/{name}" in checkpoint.tensors.shapes
        for kind in (*MOMENTS, *SCALES) if is_coded else MOMENTS:
            whole = checkpoint.tensors.read(f"{kind}/{name}")
            if not is_coded:
                whole = whole.to(parameter.dtype)  # the run may go on in another precision
            state[kind] = learner.placement.keep(kind, parameter, whole)
            del whole  # before the next is read
