"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import torch

from minitrain.course.questions import Measurement, Question
from minitrain.measure.formulas import state_bytes


def on_paper(draw):
    billions, ranks = draw.randrange(10, 141, 2) / 10, draw.choice([4, 8, 16, 32])
    micro_batches = draw.randrange(2, 17)
    first, second = 4 + 12 / ranks, 2 + 16 / ranks
    count = round(billions * 1e9)
    assert sum(state_bytes(count, torch.bfloat16, 2, ranks).values()) == second * count
    transfer = 2 * billions * (ranks - 1) / ranks
    return Question(
        "Stage 1 or stage 2",
        f"""
        A model of {billions:g} billion parameters trains with AdamW on {ranks} ranks, in bf16 with
        fp32 masters, as on the chapter's page. Each rank has {micro_batches} micro-batches in a
        step. How many GB of training state does a rank hold in the middle of a step at stage 1,
        and how many at stage 2? How many GB does it send in a step at each stage, if everything
        travels in bf16 round a ring?
        """,
        f"""
        At stage 1 the weights and the full gradients take 2 bytes each, and the masters and two
        moments 12 / {ranks}. That is {first:g} bytes a parameter, or {first * billions:.1f} GB.
        Stage 2 trades the full gradients for fp32 shards of them: 2 + 16 / {ranks} = {second:g}
        bytes, or {second * billions:.1f} GB.

        A reduce-scatter and an all-gather each send {ranks - 1}/{ranks} of {2 * billions:g} GB,
        which is {transfer:.2f}. Stage 1 has one of each: {2 * transfer:.1f} GB. Stage 2 must reduce
        after every micro-batch, so it has {micro_batches + 1} transfers:
        {(micro_batches + 1) * transfer:.1f} GB.
        """,
        {"the memory at stage 1": 1, "the memory at stage 2": 1, "the traffic of both": 1},
    )


def bytes_sent_in_a_step(layers, width, micro_batches):
    import torch
    from torch.distributed import fsdp, init_device_mesh

    import minitrain as mt

    def on_each_rank():
        model = torch.nn.Sequential(
            *(torch.nn.Linear(width, width, bias=False) for _ in range(layers))
        )
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
        model.set_reshard_after_backward(False)  # the full weights stay, which makes it stage 2
        with mt.measure_traffic() as traffic:
            for _ in range(micro_batches):
                model(torch.ones(width)).sum().backward()
        return {name.removesuffix("_base"): sent for name, sent in traffic.by_operation.items()}

    return mt.launch(on_each_rank, nproc=2)[0]


def measured(draw):
    layers, width = draw.randrange(2, 9), draw.randrange(10, 101, 2)
    micro_batches = draw.randrange(2, 7)
    measurement = Measurement(
        bytes_sent_in_a_step, layers=layers, width=width, micro_batches=micro_batches
    )
    count = layers * width**2
    transfer = 2 * count // 2  # two bytes each, for the half that is the other rank's
    reducing = micro_batches * transfer
    assert measurement.result == {"reduce_scatter": 4 * reducing, "allgather": transfer}
    return Question(
        "What stage 2 sends",
        f"""
        A stack of {layers} layers, each a matrix of {width} x {width}, trains in bf16 on two ranks
        at stage 2. Each rank has {micro_batches} micro-batches in a step.

        **Predict.** If everything travelled in bf16 round a ring, how many bytes would a rank send
        in a step's reduce-scatters, and how many in its all-gathers?

        **Measure.** The script sets PyTorch's own sharding up to send what the chapter's page
        does, and counts the bytes that go through gloo.

        **Explain.** One prediction holds. Account for the other's whole factor, and say how each
        part of it could be saved without rounding the sum of the gradients.
        """,
        f"""
        There are {count:,} parameters, and a rank sends half of them at 2 bytes each, which is
        {transfer:,} bytes a transfer. That predicts {reducing:,} for {micro_batches} rounds of
        reduce-scatters, and {transfer:,} for the all-gathers, which is right: the shards are
        rounded before they travel.

        The reduce-scatters send {4 * reducing:,}, four times as much. The gradients are widened
        to fp32 first, so that their sum is not rounded, which doubles the bytes. And gloo's
        reduce-scatter sends as much as an all-reduce, which doubles them again. The engine saves
        both: it sends each bf16 chunk straight to its owner, which adds them up in fp32.
        """,
        {
            "both predictions, with a reduction for each micro-batch": 1,
            "the measured bytes": 0.5,
            "a factor of two for fp32, and another for gloo": 1.5,
            "sending half gradients to their owner, and widening them there": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
