"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    stages, percent = draw.randrange(4, 17), draw.randrange(4, 16)
    count, megabytes = draw.randrange(stages + 1, 3 * stages), draw.randrange(200, 901, 50)
    stage, ticks = draw.randrange(1, stages - 1), 3 * (count + stages - 1)
    enough, ahead = math.ceil((stages - 1) * (100 - percent) / percent), stages - stage
    return Question(
        "The bubble, and the price of shrinking it",
        f"""
        A pipeline has {stages} equal stages, numbered from 0. A forward takes one tick, a backward
        two, and a message none. A micro-batch leaves {megabytes} MB of activations on each stage.

        With {count} micro-batches, how many ticks does a step of GPipe take, and how large is the
        bubble? How many micro-batches does it take to bring the bubble down to {percent}% or less?
        With that many, what is the most that stage {stage} holds under GPipe, and under 1F1B?
        """,
        f"""
        The step takes 3 x ({count} + {stages} - 1) = {ticks} ticks. A stage works for {3 * count}
        of them, so the bubble is {stages - 1}/{count + stages - 1}, or {1 - 3 * count / ticks:.1%}.

        For {stages - 1} / (m + {stages - 1}) to be at most {percent}%, m must be at least
        {stages - 1} x {100 - percent} / {percent}, so it takes {enough} micro-batches.

        GPipe holds them all, which is {enough * megabytes:,} MB. Under 1F1B, stage {stage} holds
        one for itself and one for each stage after it: {ahead} in all, or {ahead * megabytes:,} MB.
        """,
        {"the ticks and the bubble": 1, "the micro-batches": 1, "the memory under both": 1},
    )


def traffic_of_a_step(runs, micro_batches, tokens, width, vocab_size):
    import torch
    import torch.distributed as dist
    import torch.nn.functional as F
    from torch import nn
    from torch.distributed import pipelining

    import minitrain as mt

    def on_a_rank():
        embedding, head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size, bias=False)
        head.weight = embedding.weight
        rank, text, losses = dist.get_rank(), torch.arange(micro_batches * tokens), []
        module = [embedding, head][rank]
        stage = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
        schedule = pipelining.Schedule1F1B(stage, micro_batches, F.cross_entropy)
        inputs = [text] if rank == 0 else []
        schedule.step(*inputs, target=text)  # in a first run, the stages tell each other shapes
        with mt.measure_traffic() as traffic:
            for _ in range(runs):
                schedule.step(*inputs, target=text, losses=losses)
            loss = torch.tensor(sum(each.item() for each in losses), dtype=torch.float64)
            for total in (module.weight.grad, loss):
                dist.all_reduce(total)
        return {"messages": traffic.calls.total(), "bytes": traffic.sent}

    return mt.launch(on_a_rank, nproc=2)[0]


def measured(draw):
    runs, count, tokens = draw.randrange(2, 4), draw.randrange(2, 7), draw.randrange(8, 33, 4)
    width, vocab_size = draw.randrange(16, 65, 8), draw.randrange(1000, 4001, 250)
    measurement = Measurement(
        traffic_of_a_step,
        runs=runs,
        micro_batches=count,
        tokens=tokens,
        width=width,
        vocab_size=vocab_size,
    )
    each, tied = 4 * tokens * width, 4 * vocab_size * width
    predicted = runs * count * each
    found = predicted + tied + 8
    assert measurement.result == {"messages": runs * count + 2, "bytes": found}
    return Question(
        "What a pipeline sends",
        f"""
        Stage 0 is an embedding of {vocab_size:,} tokens and width {width}, in fp32. Stage 1 is the
        output layer, which is tied to it. A step has {runs} runs of 1F1B, each with {count}
        micro-batches of {tokens} tokens. It ends with all that the optimizer and the log need.

        **Predict.** From what crosses the boundary for each micro-batch, how many messages does
        stage 0 send in a step, and how many bytes?

        **Measure.** The script counts both, with PyTorch's own pipeline, and takes a collective for
        one message. What does it find?

        **Explain.** Account for every further message and byte. How many tokens would a step need
        for the activations to weigh as much as the largest message? Would a wider model change
        that number?
        """,
        f"""
        Stage 0 sends one activation of {tokens} x {width} x 4 = {each:,} bytes per micro-batch.
        That makes {runs * count} messages and {predicted:,} bytes. The meter finds
        {runs * count + 2} and {found:,}, which is {found / predicted:.1f} times the bytes.

        Both further messages are sums, so they can wait for the end of the step, and come once and
        not in each run. Each stage has only a part of the tied weight's gradient. Adding the parts
        up sends {vocab_size:,} x {width} x 4 = {tied:,} bytes each way. The last 8 bytes are the
        all-reduce of the loss, one number in float64, which only the last stage knows.

        A token's activation is as large as a row of the embedding. So the two weigh the same at
        {vocab_size:,} tokens per step, whatever the width. This step has {runs * count * tokens}.
        """,
        {
            "a prediction from one activation per micro-batch": 1,
            "the measured figures": 0.5,
            "the tied weight's gradient, once per step, with its bytes": 1.5,
            "the loss's 8 bytes, and as many tokens as the vocabulary has, at any width": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
