"""One way to drive the pages at every stage of ZeRO. Stage 0 is data parallelism."""

import torch

from minitrain.simple import zero2
from minitrain.simple.data_parallel import DataParallel
from minitrain.simple.mixed_precision import MasterWeights
from minitrain.simple.zero3 import Zero3


class Paged:
    """A model under the pages, with one way to train it at every stage."""

    def __init__(self, module, stage, dtype=torch.float32, units=None):
        units = module.blocks if units is None else units
        self.reduce = self.refresh = lambda: None
        if stage == 0:
            half = dtype != torch.float32
            self.owner = MasterWeights(module, dtype) if half else module
            self.model = DataParallel(module, self.owner.parameters() if half else (), 200)
            self.refresh = self.owner.copy_to_model if half else self.refresh
        elif stage < 3:
            self.model, self.owner = module, zero2.Zero2(module, units, dtype, stage)
            self.reduce, self.refresh = self.owner.reduce_scatter, self.owner.all_gather
        else:
            self.model = self.owner = Zero3(module, units, dtype)
        self.module, self.parameters = module, list(self.owner.parameters())

    def masters(self):
        """Return the full fp32 value of each trainable parameter, in the model's order."""
        trained = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        if isinstance(self.owner, Zero3):
            state = self.owner.full_state_dict()
            return [state[name] for name in trained]
        if isinstance(self.owner, zero2.Zero2):
            shard_of = {
                w: s for u in self.owner.units for w, s in zip(u.weights, u.shards, strict=True)
            }
            return [zero2.all_gather([shard_of[w].data], [w.shape])[0] for w in trained.values()]
        return [p.data for p in self.parameters if p.requires_grad]


def gradient_in_one_step(paged, backward):
    """Read the mean gradient from the effect of one step on zeros."""
    backward(paged.model)
    paged.reduce()
    for parameter in paged.parameters:
        parameter.data.zero_()
    torch.optim.SGD(paged.parameters, lr=1, maximize=True).step()
    return paged.masters()
