"""A bucket: gradients that travel together, so that small ones do not each pay for a message."""

from torch import Tensor

from minitrain.parallel.collectives import ReduceScatter, add_up, start_all_gather
from minitrain.parallel.group import rank_and_count
from minitrain.parallel.layout import Layout


class Bucket:
    """An all-reduce of the `.grad` of `parameters`, in three steps. Backward goes on in between."""

    def __init__(self, name: str, parameters: list[Tensor], mean: bool) -> None:
        self.name, self.parameters, self.mean = name, parameters, mean
        self.layout = Layout(parameters, *rank_and_count())

    def scatter(self) -> None:
        """Move the gradients into one buffer, and start sending chunk r of it to rank r."""
        first, gradients = self.parameters[0], [p.grad for p in self.parameters]
        self.flat = self.layout.fill(self.layout.new_flat(first.dtype, first.device), gradients)
        inbox, used = self.flat.new_empty(self.flat[1:].shape), [g is not None for g in gradients]
        self.scattering = ReduceScatter(self.flat, inbox, used, f"reducing {self.name}")
        for parameter in self.parameters:
            parameter.grad = None

    def add_and_share(self) -> None:
        """Add up this rank's chunk, and start sending the result to the others."""
        terms, self.used = self.scattering.wait()
        total = add_up(terms[1:], self.flat.dtype, onto=terms[0])
        self.flat[self.layout.rank] = total.div_(len(terms)) if self.mean else total
        self.sharing = start_all_gather(self.flat, f"sharing the sum of {self.name}")
        del self.scattering

    def finish(self) -> None:
        """Make views of the buffer the new gradients."""
        self.sharing.wait()
        totals = self.layout.unflatten(self.flat)
        for parameter, total, used in zip(self.parameters, totals, self.used, strict=True):
            # None, unlike zero, tells the optimizer to leave the parameter alone.
            parameter.grad = total if used else None
        del self.flat


def fill_buckets(parameters: dict[str, Tensor], capacity: int, mean: bool) -> list[Bucket]:
    """Start with the last parameter, whose gradient comes first, and go on to the first."""
    groups: list[list[str]] = []
    room, kind = 0, None
    for name, parameter in reversed(parameters.items()):
        if room <= 0 or kind != (parameter.dtype, parameter.device):
            groups.append([])
            room, kind = capacity, (parameter.dtype, parameter.device)
        groups[-1].append(name)
        room -= parameter.nbytes
    return [
        Bucket(f"the bucket of {names[0]}", [parameters[name] for name in names], mean)
        for names in groups
    ]
