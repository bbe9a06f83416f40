"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    ranks, bucket = draw.choice([4, 8, 16, 32, 64]), draw.choice([4, 8, 20, 40])  # MB
    millions = draw.randrange(100, 2001, 50)
    bandwidth, delay = draw.choice([5, 10, 20, 25]), draw.randrange(10, 101, 10)
    size, hops = 4 * millions, 2 * (ranks - 1)
    sent, buckets = size * hops / ranks, size // bucket
    in_bytes, in_delays = sent / bandwidth, buckets * hops * delay / 1000  # milliseconds
    return Question(
        "The time of a ring",
        f"""
        A model has {millions:,} million fp32 parameters, and trains on a ring of {ranks} ranks. A
        hop takes {delay} microseconds, plus its bytes at {bandwidth} GB/s. The gradients travel in
        buckets of {bucket} MB, one all-reduce after another. How many MB does a rank send in a
        step? How long do all the all-reduces take? How long would one bucket for everything take,
        and why might the step still be slower with it?
        """,
        f"""
        An all-reduce has 2 x {ranks - 1} = {hops} hops, each with 1/{ranks} of the tensor. So of
        {size:,} MB of gradients a rank sends {sent:,g} MB, whatever the buckets, and that takes
        {in_bytes:,.1f} ms. The {buckets} buckets have {buckets * hops:,} hops, whose delays add
        {in_delays:,.1f} ms: {in_bytes + in_delays:,.1f} ms in all. One bucket would take
        {in_bytes + hops * delay / 1000:,.1f} ms, but it could not leave until backward was over, so
        no computing would hide any of it.
        """,
        {"the bytes": 1, "the time, with every hop's delay": 1, "one bucket, and its cost": 1},
    )


def count_all_reduces(layers, width, bucket_bytes):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    import minitrain as mt

    def on_each_rank():
        stack = torch.nn.Sequential(
            *(torch.nn.Linear(width, width, bias=False) for _ in range(layers))
        )
        model, started = DistributedDataParallel(stack, bucket_cap_mb=bucket_bytes / 2**20), []
        model(torch.ones(width)).sum().backward()  # it forms its buckets after a first pass
        loss = model(torch.ones(width)).sum()
        # This hook runs when the first layer's gradient has been computed, just before it is sent.
        stack[0].weight.register_hook(lambda _: started.append(traffic.calls.total()))
        with mt.measure_traffic() as traffic:
            loss.backward()
        return {"all-reduces": traffic.calls.total(), "before the last gradient": started[0]}

    return mt.launch(on_each_rank, nproc=2)[0]


def measured(draw):
    layers, width = draw.randrange(24, 49), draw.randrange(40, 101, 10)
    layer = 4 * width**2
    bucket_bytes = layer * draw.choice([110, 120, 130, 140, 150, 210, 220, 230]) // 100
    measurement = Measurement(
        count_all_reduces, layers=layers, width=width, bucket_bytes=bucket_bytes
    )
    predicted, each = math.ceil(layers * layer / bucket_bytes), math.ceil(bucket_bytes / layer)
    found = math.ceil(layers / each)
    assert found < predicted
    assert measurement.result == {"all-reduces": found, "before the last gradient": found - 1}
    return Question(
        "How many buckets",
        f"""
        A stack of {layers} fp32 layers, each a matrix of {width} x {width}, trains on two ranks
        in buckets of {bucket_bytes:,} bytes. It uses PyTorch's `DistributedDataParallel`, which
        fills its buckets as the chapter's page does.

        **Predict.** If each bucket carried just that many bytes, how many all-reduces would a
        backward pass start?

        **Measure.** The script counts them, and those that start before the last gradient is ready.

        **Explain.** Derive both counts. How many bytes does a full bucket really carry? Which
        layers are in the bucket that no computing can hide?
        """,
        f"""
        The gradients take {layers} x {layer:,} = {layers * layer:,} bytes, which predicts
        {predicted} all-reduces. There are {found}. A parameter is never split, and a bucket takes
        one more as long as it has any room. So a full one has {each} layers, or {each * layer:,}
        bytes, and {layers} / {each} rounds up to {found}. Buckets are filled from the last layer,
        in the order of backward, so {found - 1} start early. The last has what is left at the front
        of the model, {layers - each * (found - 1)} of the {layers} layers, and it cannot leave
        until backward has nothing more to compute.
        """,
        {
            "a prediction from the bytes": 1,
            "the measured counts": 0.5,
            "that a bucket takes whole parameters, and overflows": 1.5,
            "deriving both counts, and the layers of the last bucket": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
