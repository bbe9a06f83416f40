"""How much of stage 3's traffic hides behind compute, on a slow link.

The ranks run in two network namespaces, joined by a virtual cable whose rate is limited. That takes
Linux, iproute2 and root. No other network is touched, and the namespaces are removed afterwards.
"""

import argparse
import ctypes
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from common import WORKLOADS, in_turn, ratio
from hosts import CAN_MAKE_HOSTS, two_hosts

import minitrain as mt
from minitrain.parallel.collectives import join_group, start_all_gather

CONFIG = WORKLOADS["medium"].model
BLOCKING = mt.Tuning(prefetch=False, overlap_reduction=False)  # it sends the very same bytes


def move_to(hosts, store):
    """Leave the group on loopback, and meet the other rank again over the cable."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    with Path("/run/netns", hosts[rank]).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {hosts[rank]}")
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"
    join_group("cpu", timeout=60, store=dist.FileStore(store, 2))


def forward_and_backward(model, sequences):
    model.zero_grad()
    model(torch.zeros(sequences, CONFIG.context, dtype=torch.long)).mean().backward()


def slowest_rank(action):
    dist.barrier()
    started = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - started


def measure(rounds):
    models = {"compute alone": mt.GPT(CONFIG)}
    for name, tuning in {"blocking": BLOCKING, "overlapped": mt.Tuning()}.items():
        gpt = mt.GPT(CONFIG)
        models[name] = mt.Sharded(gpt, gpt.blocks, tuning=tuning)
    with mt.measure_traffic() as traffic:
        forward_and_backward(models["overlapped"], 1)
    chunks = torch.zeros(2, traffic.sent, dtype=torch.uint8)

    def transfer():
        start_all_gather(chunks, "sending a step's bytes").wait()

    def seconds_for(action):
        times = torch.tensor(statistics.median(slowest_rank(action) for _ in range(5)))
        dist.broadcast(times, 0)  # so that both ranks make the same choice
        return times.item()

    sequences, goal = 1, seconds_for(transfer)  # about as much compute as transfer
    while (
        seconds_for(partial(forward_and_backward, models["compute alone"], sequences)) < 0.9 * goal
    ):
        sequences += 1

    sides = {"transfer alone": transfer}
    sides |= {name: partial(forward_and_backward, m, sequences) for name, m in models.items()}
    return sequences, traffic.sent, in_turn(list(sides), lambda n: slowest_rank(sides[n]), rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="1gbit", help="in tc's words")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if not CAN_MAKE_HOSTS:
        sys.exit("This benchmark makes network namespaces: run it as root, on Linux with iproute2.")

    with (
        two_hosts(options.rate) as hosts,
        tempfile.TemporaryDirectory() as folder,
        mt.Ranks(2) as ranks,
    ):
        ranks.run(move_to, hosts, f"{folder}/store")
        sequences, sent, seconds = ranks.run(measure, options.rounds)[0]

    print(f"{sequences} sequences per rank, {sent / 1e6:.1f} MB each way at {options.rate}")
    for name, times in seconds.items():
        print(f"{name:15}{1000 * statistics.median(times):5.0f} ms")
    transfer, compute, blocking, overlapped = map(np.array, seconds.values())
    print("hidden by overlap, as a share of the transfer:", ratio(blocking - overlapped, transfer))
    print("left above compute alone, as the same share:  ", ratio(overlapped - compute, transfer))


if __name__ == "__main__":
    main()
