"""Which half weights have an fp32 master.

This is kept here so that mixed precision and the parallel wrappers need not import each other.
And the hook below runs for every optimizer, so it cannot be in precision/: a capstone's tests fail
a student's page if any code of that folder runs.
"""

import weakref
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

# The `MasterLink`s of precision/master_weights.py, by the id of the weight and of its master. They
# are noted here, not on the model, which can therefore still be copied and pickled.
_links: dict[int, Any] = {}
_step_hook = ExitStack()  # holds our hook on all optimizers, for as long as there is a link


def link_of(parameter: Tensor) -> Any:
    """Return the `MasterLink` of a half weight or of its master. Other parameters have None."""
    return _links.get(id(parameter))


def master_of(weight: Tensor) -> Tensor:
    """Return the tensor that the optimizer steps for `weight`: its master, or else itself."""
    return link.master if (link := link_of(weight)) else weight


def register_link(link: Any, weight: Tensor, master: Tensor) -> None:
    """Note a link until its weight is freed, and tell it of each optimizer's step on either."""
    keys = id(weight), id(master)
    _links.update(dict.fromkeys(keys, link))
    weakref.finalize(weight, _forget_link, keys)
    if len(_links) == len(keys):  # it is the only one
        _step_hook.enter_context(register_optimizer_step_pre_hook(_tell_links_of_step))


def _forget_link(keys: tuple[int, int]) -> None:
    for key in keys:
        del _links[key]
    if not _links:
        _step_hook.close()


def _tell_links_of_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if link := link_of(parameter):
                link.before_step(parameter)
