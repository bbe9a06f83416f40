"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

import torch

from minitrain.course.questions import Measurement, Question
from minitrain.precision.stochastic import round_stochastically


def on_paper(draw):
    exponent, parts = draw.randrange(-6, 0), draw.randrange(3, 64, 2)
    steps, shift = draw.randrange(200, 1001, 100), draw.randrange(17, 20)
    weight, gap, update = 2.0**exponent, 2.0 ** (exponent - 7), parts * 2.0 ** (exponent - shift)
    chance, distance = update / gap, steps * update
    carries = round(chance * 2**16)
    every_noise = torch.arange(2**16, dtype=torch.int32)
    rounded = round_stochastically(torch.full((2**16,), weight + update), every_noise)
    assert (rounded > weight).sum() == carries
    spread = gap * math.sqrt(steps * chance * (1 - chance))
    return Question(
        "A weight that jumps",
        f"""
        A bf16 weight starts at 2^{exponent}. Each step adds {parts} · 2^{exponent - shift} to it in
        fp32, and rounds the sum stochastically, with fresh noise. For how many of the 65,536 values
        of the noise does the weight move? After {steps:,} steps, how far has it gone on average,
        and with what standard deviation? You may take the gap to stay the same. After how many
        steps is that deviation a quarter of the distance?
        """,
        f"""
        bf16 has 7 bits of fraction, so the gap is 2^{exponent - 7}. The update is the share
        p = {parts}/{2 ** (shift - 7):,} of it, so the sum's lower half is {carries:,}, and that
        many values of the noise make it carry. The rounding is unbiased, so the mean distance is
        {steps:,} updates, or {distance:.3g}. Each step jumps one gap with the chance p, which has
        the variance p(1 - p) gaps squared. Variances add up, so the deviation is {spread:.3g}. The
        chapter's sqrt(distance · gap) leaves out the 1 - p, gives {math.sqrt(distance * gap):.3g},
        and is accepted too. After n steps, the deviation is the share sqrt((1 - p) / np) of the
        distance. That is a quarter at n = 16(1 - p) / p, or about {16 * (1 - chance) / chance:,.0f}
        steps ({16 / chance:,.0f} by the chapter's formula).
        """,
        {"the gap and the values that carry": 1, "the mean and the deviation": 1, "the steps": 1},
    )


def size_of_the_moments(rows, width):
    import torch
    from torch import nn

    from minitrain.quantized.adamw8bit import BLOCK, is_quantized

    model = nn.Sequential(
        nn.Embedding(rows, width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(rows)).sum().backward()
    optimizer.step()

    def as_kept(moment):
        count = moment.numel()
        return count + 4 * count // BLOCK if is_quantized(count) else moment.nbytes

    states = optimizer.state.values()
    return {"bytes": sum(as_kept(s["exp_avg"]) + as_kept(s["exp_avg_sq"]) for s in states)}


def coded_bytes(elements):
    """Each of two moments has a byte for each element, and an fp32 scale for each block."""
    return 2 * (elements + 4 * elements / 256)


def measured(draw):
    rows, width = draw.randrange(301, 2000, 2), draw.randrange(40, 129, 8)
    measurement = Measurement(size_of_the_moments, rows=rows, width=width)
    embedding, matrices, biases = rows * width, 8 * width**2, 5 * width
    parameters = embedding + matrices + biases
    found = coded_bytes(matrices) + 8 * (embedding + biases)
    assert measurement.result == {"bytes": found}
    more = -rows % (256 // math.gcd(width, 256))
    mended = coded_bytes(matrices + (rows + more) * width) + 8 * biases
    return Question(
        "Two bytes per parameter?",
        f"""
        An fp32 model has an embedding of {rows:,} rows of width {width}, and then two linear layers
        with biases, from {width} to {4 * width} and back. It trains with `AdamW8bit`.

        **Predict.** If every number is coded, in blocks of 256, how many bytes do the moments take?

        **Measure.** The script takes a step, and adds the moments up as `AdamW8bit` keeps them. It
        asks that optimizer's own rule, `is_quantized`, which of them are coded.

        **Explain.** Which tensors take more than you predicted, and why? Derive the measured bytes.
        What is the least number of rows to add to the embedding that mends most of it, and what do
        the moments take then?
        """,
        f"""
        At 2 + 8/256 bytes each, {parameters:,} parameters would take
        {coded_bytes(parameters):,.0f} bytes. They take {found:,.0f}, or {found / parameters:.2f}
        each. Only the two matrices are coded, in {coded_bytes(matrices):,.0f} bytes. Each bias has
        under 4,096 elements, and the embedding's {embedding:,} are not a whole number of blocks, as
        {embedding % 256} are left over. So those keep fp32 moments, at 8 bytes per parameter:
        {8 * biases:,} for the biases, and {8 * embedding:,} for the embedding. Adding {more} makes
        {rows + more:,} rows, which is a whole number of blocks, and the moments then take
        {mended:,.0f} bytes.
        """,
        {
            "a prediction that counts the scales": 1,
            "the measured bytes": 0.5,
            "both rules for plain moments, and the exact bytes": 1.5,
            "the rows to add, and the bytes with them": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
