"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    tokens, classes = draw.randrange(4096, 16_385, 1024), draw.randrange(32_000, 153_000, 4000)
    width, kept = draw.randrange(1024, 4097, 512), draw.randrange(2100, 3900, 50)
    table, gradients = 4 * tokens * classes, 4 * (tokens + classes) * width
    budget = math.ceil((gradients + 4 * classes * draw.randrange(100, 1000)) / 1e8) * 10**8
    chunk = (budget - gradients) // (4 * classes)
    plain, chunked = (3 * 2 * rows * width * classes for rows in (tokens, kept))
    return Question(
        "A chunk that fits",
        f"""
        A model in fp32 has {classes:,} classes and a width of {width:,}. Of a micro-batch's
        {tokens:,} tokens, {kept:,} have a target. How much do the unchunked loss's tables take as
        backward begins? The chunked loss has {budget / 1e9:g} GB, of 10^9 bytes each, for its
        gradients and its logits: what is the largest chunk that fits? How many operations do the
        matrix products of each loss take, forward and backward, at two for each multiply-add?
        """,
        f"""
        A table has {tokens:,} * {classes:,} * 4 bytes, and three take {3 * table / 1e9:.2f} GB. The
        two gradients take ({tokens:,} + {classes:,}) * {width:,} * 4 = {gradients:,} bytes, since a
        row with no target still has a gradient of zeros. That leaves {budget - gradients:,}, and a
        row of logits takes {4 * classes:,}, so a chunk can have {chunk:,} rows. Each loss has three
        products, of 2 * {width:,} * {classes:,} operations per row. The unchunked one makes all the
        rows, for {plain / 1e12:.2f} trillion. The chunked one makes only the {kept:,} that have a
        target, for {chunked / 1e12:.2f} trillion, whatever the size of a chunk.
        """,
        {"the three tables": 0.5, "the largest chunk": 1.5, "the operations of both losses": 1},
    )


def peaks_of_the_loss(tokens, width, classes, chunk):
    import itertools
    import os

    import torch
    import torch.nn.functional as F

    import minitrain as mt

    def loss_of(hidden, weight, targets):
        return F.cross_entropy(F.linear(hidden, weight), targets, reduction="sum")

    def peak(size):
        hidden, targets = torch.ones(tokens, width), torch.zeros(tokens, dtype=torch.long)
        weight = torch.zeros(classes, width, requires_grad=True)
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            sum(mt.recompute(loss_of, x, weight, y) for x, y in chunks).backward()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = [event.nbytes() for event in events]  # negative where a tensor is freed
        return max(itertools.accumulate(x for x in changes if abs(x) >= 4 * size * classes))

    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop
    return {f"chunks of {size}": peak(size) for size in (chunk, chunk // 2)}


def measured(draw):
    chunk, width = draw.choice([16, 20, 24]), draw.randrange(64, 161, 16)
    tokens, classes = chunk * draw.randrange(3, 9), draw.randrange(2000, 6001, 100)
    measurement = Measurement(
        peaks_of_the_loss, tokens=tokens, width=width, classes=classes, chunk=chunk
    )
    gradient, table = 4 * classes * width, 4 * chunk * classes
    found = 3 * gradient
    assert measurement.result == {f"chunks of {chunk}": found, f"chunks of {chunk // 2}": found}
    return Question(
        "What a smaller chunk cannot shrink",
        f"""
        A loss in fp32 has {tokens} tokens of width {width} and {classes:,} classes. It takes them
        in chunks of {chunk}, each under `mt.recompute`, as the chapter's second attempt does. Only
        the weight needs a gradient.

        **Predict.** Beside its inputs, backward holds that gradient, and a chunk's part of the
        three tables. How many bytes is that? How many in chunks of half the size?

        **Measure.** The script finds both peaks, and leaves out what is smaller than those parts.

        **Explain.** Which tensors are alive at the peak? Derive it exactly. Above which size does
        the chunk begin to matter? How does the chapter's sweep get below this peak?
        """,
        f"""
        The gradient takes {gradient:,} bytes, and a chunk's part of a table {table:,}. So we
        predict {gradient + 3 * table:,}, and {gradient + 3 * table // 2:,} for half the chunk. The
        script finds {found:,} for both.

        The peak comes after a chunk's tables have gone. The chunk has made a whole gradient of the
        weight, and autograd adds that to the total of the earlier chunks, in a new tensor. So three
        are alive, whatever the chunk: 3 * {gradient:,} bytes.

        The prediction holds once three parts of tables outweigh two gradients. A part has a number
        for each class and token, and a gradient for each class and unit of width. So that is above
        two thirds of the width, or {2 * width // 3} tokens. The sweep has each chunk's product add
        straight into the one gradient, and so needs no other.
        """,
        {
            "both predictions, and the measured peaks": 1,
            "naming the three gradients of the weight, with their exact size": 1.5,
            "the size above which the chunk matters": 1,
            "that the sweep adds into one gradient": 0.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
