"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

import torch

import minitrain as mt
from minitrain.course.questions import Measurement, Question
from minitrain.measure.formulas import attention_flops, matmul_flops, state_bytes


def on_paper(draw):
    layers, width = draw.randrange(24, 49, 4), draw.randrange(4096, 6145, 512)
    context, billions = draw.choice([2048, 4096, 8192]), draw.randrange(20, 141, 5)
    percent, price = draw.randrange(35, 56), draw.choice([1.5, 2, 2.5, 3])
    activations = draw.randrange(20, 51, 5)
    parameters, attention = 12 * layers * width**2, 12 * layers * context * width
    config = mt.GPTConfig(context=context, layers=layers, width=width)
    forward = matmul_flops(parameters, 1) + layers * attention_flops(config, 1)
    assert 6 * parameters + attention == 3 * forward
    flops = (6 * parameters + attention) * billions * 1e9
    hours = flops / (312e12 * percent / 100) / 3600
    room = 77 - activations
    devices = math.ceil(16 * parameters / (room * 1e9))
    state = [state_bytes(parameters, torch.bfloat16, 3, n) for n in (devices, devices - 1)]
    assert sum(state[0].values()) <= room * 1e9 < sum(state[1].values())
    return Question(
        "A budget",
        f"""
        A GPT has {layers} blocks of width {width:,}, and a context of {context:,}. Count only the
        blocks' matrices as its parameters. It is to train on {billions} billion tokens, in bf16
        with masters and AdamW, at stage 3 and with no recomputation. A GPU has 77 usable GB, of
        which activations and buffers take {activations}. It peaks at 312 TFLOP/s, reaches an MFU of
        {percent}%, and costs {price:g} per hour. How many FLOPs does the run take, attention
        included? What does it cost? On how few GPUs does it fit, and how many days do they need?
        """,
        f"""
        There are 12 · {layers} · {width:,}² = {parameters / 1e9:.2f} billion parameters. A token
        takes 6 FLOPs for each, and attention adds the share s / 6h = {context / (6 * width):.3f}.
        That makes {flops:.3g} FLOPs in all. At {3.12 * percent:.1f} TFLOP/s they take {hours:,.0f}
        GPU-hours, which cost {hours * price:,.0f} however many GPUs share them. At stage 3 the
        state is 16 bytes per parameter, or {16 * parameters / 1e9:.1f} GB. Each GPU has room for
        {room} of them, so it takes {devices} GPUs, and {hours / devices / 24:.1f} days.
        """,
        {"the FLOPs, with attention": 1, "the cost": 1, "the GPUs and the days": 1},
    )


def count_flops(layers, width, context):
    import torch
    from torch import nn
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    tokens, positions = nn.Embedding(256, width), nn.Embedding(context, width)
    blocks = [nn.TransformerEncoderLayer(width, 2, 4 * width) for _ in range(layers)]
    rest = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 256, bias=False))
    rest[-1].weight = tokens.weight
    # The counter cannot see into the CPU's fused attention, so have it written out.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        rest(tokens(torch.zeros(context, dtype=torch.long)) + positions.weight).sum().backward()
    return {"FLOPs per token": counter.get_total_flops() // context}


def measured(draw):
    layers, width = draw.randrange(2, 6), draw.randrange(32, 97, 8)
    context = draw.randrange(96, 321, 16)
    measurement = Measurement(count_flops, layers=layers, width=width, context=context)
    parameters = mt.GPTConfig(256, context, layers, width=width).parameter_count
    positions, vectors = context * width, (13 * layers + 2) * width
    attention = 12 * layers * context * width
    found = 6 * (parameters - positions - vectors) + attention
    assert measurement.result == {"FLOPs per token": found}
    return Question(
        "Six FLOPs per parameter",
        f"""
        A GPT has {layers} blocks of width {width}, a context of {context} and a vocabulary of 256,
        which makes {parameters:,} parameters.

        **Predict.** By the rule of thumb, how many FLOPs do forward and backward take per token?

        **Measure.** The script makes a model of that size of PyTorch's own layers. It counts the
        FLOPs of the matrix products, for one full sequence.

        **Explain.** The rule leaves some work out, and counts some that is never done. Find both,
        and derive the measured number exactly. Why does the token embedding need no correction?
        """,
        f"""
        The rule gives 6 · {parameters:,} = {6 * parameters:,}, and the count is {found:,}.
        Attention's two products have no weights. They take 4sh per block in forward and twice that
        in backward, which adds 12 · {layers} · {context} · {width} = {attention:,}. But some
        parameters are in no matrix product: the {positions:,} of the position embedding, which is
        looked up, and the {vectors:,} of the biases and norms. That takes away
        {6 * (positions + vectors):,}. The token embedding is looked up too, but it is also the
        output layer's matrix, and there it costs its 6 FLOPs per parameter.
        """,
        {
            "the prediction and the measured count": 1,
            "attention's FLOPs": 1,
            "the parameters that are in no product, and the exact count": 1.5,
            "the token embedding, which is also the output layer": 0.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
