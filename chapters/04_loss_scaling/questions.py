"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question


def highest_exponent(gradient):
    """Return the largest e for which gradient * 2**e is finite in fp16."""
    return math.floor(math.log2(65504 / gradient))


def on_paper(draw):
    gradient, start = draw.randrange(3, 200) / 1000, draw.randrange(26, 41)
    interval, steps = draw.randrange(100, 2001, 100), draw.randrange(10_000, 50_001, 1000)
    ceiling = highest_exponent(gradient)
    descent = start - ceiling
    probes = (steps - descent) // (interval + 1)
    return Question(
        "Skipped steps",
        f"""
        The largest gradient in fp16 stays at {gradient} before scaling. A dynamic scaler starts at
        2^{start}, halves its scale at an overflow, and doubles it after {interval} finite steps in
        a row. What is the highest scale at which it steps? What is the smallest gradient that fp16
        holds exactly at that scale? How many of the first {steps:,} steps are skipped?
        """,
        f"""
        65,504 / {gradient} is {65504 / gradient:,.0f}, so the highest scale is 2^{ceiling}. The
        smallest subnormal is 2^-24, which stands for 2^-{24 + ceiling}. Coming down takes {descent}
        skips. After that, one step in {interval + 1} tries the doubled scale and is skipped, which
        makes {probes} more: {descent + probes} in all.
        """,
        {"the scale": 1, "the smallest gradient": 1, "both kinds of skip": 1},
    )


def search_for_a_scale(tokens, gradient):
    import torch

    weight, scale = torch.ones(1, requires_grad=True), 2.0**30
    while True:
        outputs = weight.half() * torch.ones(tokens, dtype=torch.float16)
        (scale * gradient * outputs.float().sum()).backward()
        if weight.grad.isfinite():
            return {"scale": scale}
        weight.grad, scale = None, scale / 2


def measured(draw):
    tokens, gradient = draw.randrange(20, 500), draw.randrange(3, 60) / 64
    # Near the limit, the rounding of the sum would decide.
    while highest_exponent(tokens * gradient * 1.002) != highest_exponent(tokens * gradient):
        tokens += 1
    measurement = Measurement(search_for_a_scale, tokens=tokens, gradient=gradient)
    predicted, found = highest_exponent(gradient), highest_exponent(tokens * gradient)
    assert measurement.result == {"scale": 2.0**found}
    return Question(
        "Where the scale settles",
        f"""
        One weight multiplies {tokens} inputs of 1, in fp16. Backward starts with a gradient of
        {gradient} at each output.

        **Predict.** From that gradient alone, what is the highest power of two that can scale it?

        **Measure.** The script halves the scale until a step is finite. Where does it stop?

        **Explain.** Which tensor overflows at your predicted scale? Derive the measured one, and
        say what a micro-batch of twice the tokens would do to it.
        """,
        f"""
        The outputs' gradients allow 2^{predicted}, and the search stops at 2^{found}. The weight's
        gradient is their sum over the tokens, {tokens * gradient:g}, and it passes through fp16 too
        before it is widened. Twice the tokens would halve the scale.
        """,
        {
            "a prediction from fp16's largest number": 1,
            "the measured scale": 0.5,
            "naming the weight's gradient, a sum over the tokens": 1.5,
            "deriving the measured scale, and the effect of twice the tokens": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
