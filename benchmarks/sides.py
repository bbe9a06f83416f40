"""One rank's half of a benchmark: the same GPT, data and optimizer under each wrapper."""

import contextlib
import importlib.util
import io
import os
import re
import runpy
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import minitrain as mt
from minitrain.data import training_batch
from minitrain.loss import loss_share
from minitrain.model import Block
from minitrain.simple.zero3 import Zero3

HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
definitions = runpy.run_path(str(Path(__file__).parents[1] / "book/cells.py"))["definitions"]
NOTEBOOK_10 = definitions("10_overlap", "speed_ladder", "count_work")
LADDER = NOTEBOOK_10.speed_ladder()


def device_of(gpt):
    return gpt.token_embedding.weight.device


def fsdp1(gpt):
    policy = ModuleWrapPolicy({Block})
    return FullyShardedDataParallel(gpt, auto_wrap_policy=policy, device_id=device_of(gpt))


def fsdp2(gpt):
    mesh = init_device_mesh(device_of(gpt).type, (dist.get_world_size(),))
    for module in [*gpt.blocks, gpt]:
        fully_shard(module, mesh=mesh)
    return gpt


def deepspeed_engine(gpt, optimizer):
    os.environ["DS_ACCELERATOR"] = device_of(gpt).type
    # By default it would keep so small a model wholly gathered, and would clip.
    block = sum(p.numel() for p in gpt.blocks[0].parameters())
    zero = {
        "stage": 3,
        "memory_efficient_linear": False,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_live_parameters": block,
        "stage3_prefetch_bucket_size": block,
        "reduce_bucket_size": block,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": zero,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed

        return deepspeed.initialize(model=gpt, optimizer=optimizer, config=config)[0]


def sharded(gpt, **options):
    return mt.Sharded(gpt, gpt.blocks, **options)


WRAPPERS = {
    "stock DDP": DistributedDataParallel,
    "FSDP1": fsdp1,
    "FSDP2": fsdp2,
    "DeepSpeed": lambda gpt: gpt,  # wrapped together with its optimizer
    "DataParallel": mt.DataParallel,
    "stage 1": partial(sharded, stage=1),
    "stage 2": partial(sharded, stage=2),
    "stage 3": sharded,
    "stage 3, plain": partial(sharded, tuning=None),
    "ZeRO-3 page": lambda gpt: Zero3(gpt, gpt.blocks),
}


class Side:
    def __init__(self, name, config, device, fused=False):
        self.name, self.config, self.losses = name, config, []
        self.device = torch.device(
            device, torch.cuda.current_device() if device == "cuda" else None
        )
        self.tokens = torch.randint(256, (100_000,), generator=torch.manual_seed(0))
        with warnings.catch_warnings(action="ignore"):
            self.model = (WRAPPERS | LADDER)[name](mt.GPT(config.model).to(self.device))
            self.optimizer = torch.optim.AdamW(
                self.model.parameters(), lr=3e-4, fused=fused or None
            )
            if name == "DeepSpeed":
                self.model = deepspeed_engine(self.model, self.optimizer)

    def step(self):
        sequences, nproc = self.config.batch_size, dist.get_world_size()
        batch = training_batch(
            self.tokens, sequences * nproc, self.config.context, 0, len(self.losses)
        )
        share = batch.split(sequences)[dist.get_rank()].to(self.device)
        loss = loss_share(self.model, share, share.tokens)
        if self.name == "DeepSpeed":
            self.model.backward(loss)
            self.model.step()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.losses.append(loss.item())  # on a GPU, this also waits for the step to end

    def timed_step(self):
        dist.barrier()
        started = time.perf_counter()
        self.step()
        return time.perf_counter() - started

    def measure(self):
        """Return the losses so far, and what one more step holds and sends."""
        figures = {"losses": self.losses.copy(), "resident": most_resident()}
        with mt.measure_memory(self.optimizer) as memory:
            self.step()
        with mt.measure_traffic() as traffic:
            self.step()
        return figures | {"peak": memory.at_peak.total, "sent": traffic.sent}

    def count(self):
        """Return the losses so far, and what a further step sends, allocates and copies."""
        return {"losses": self.losses.copy(), **NOTEBOOK_10.count_work(self.step)}


def most_resident(pid="self"):
    """Return the most memory that a process has held, or NaN if the system does not say."""
    status = Path(f"/proc/{pid}/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
    return 1024 * int(found[1]) if found else float("nan")


_side = None


def start(*args):
    global _side
    _side = Side(*args)


def call(method):
    with warnings.catch_warnings(action="ignore"):
        return method(_side)
