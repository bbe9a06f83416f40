"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import minitrain as mt
from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    layers, kv_heads, group = draw.randrange(12, 49), draw.choice([2, 4, 8]), draw.randrange(3, 7)
    head_width, vocabulary = draw.choice([64, 128]), draw.randrange(32_000, 129_000, 8000)
    heads = kv_heads * group
    width, keys = heads * head_width, kv_heads * head_width
    mlp_width = 3 * width
    block = 2 * width * (width + keys) + 3 * width * mlp_width + 2 * width
    parameters = layers * block + vocabulary * width + width
    shape = {"layers": layers, "heads": heads, "kv_heads": kv_heads, "mlp_width": mlp_width}
    assert parameters == mt.LlamaConfig(vocabulary, width=width, **shape).parameter_count
    per_token = layers * 2 * keys * 2
    tokens = 2 * parameters // per_token
    return Question(
        "A Llama and its cache",
        f"""
        A Llama has {layers} blocks of width {width:,}, with {heads} heads of queries, {kv_heads} of
        keys and values, and an MLP width of {mlp_width:,}. Its vocabulary of {vocabulary:,} is
        tied. Count its parameters. How many bytes does each token add to its key-value cache in
        bf16? How many tokens fit in a cache of the size of its bf16 weights?
        """,
        f"""
        A head has a width of {head_width}, so a token's keys are {keys:,} numbers. In a block, the
        queries and `out` have {width:,}² parameters each, the keys and values {width:,} * {keys:,}
        each, the MLP 3 * {width:,} * {mlp_width:,}, and the norms 2 * {width:,}: {block:,} in all.
        The blocks, {vocabulary * width:,} for the embedding and {width:,} for the last norm make
        {parameters:,}. A token adds {layers} * 2 * {keys:,} * 2 = {per_token:,} bytes to the cache.
        The weights take {2 * parameters:,} bytes, which is room for {tokens:,} tokens.
        """,
        {"the parameters": 1.5, "the cache's bytes per token": 1, "the number of tokens": 0.5},
    )


def saved_by_a_norm(tokens, width):
    import torch

    def saved_bytes(dtype):
        norm, saved = torch.nn.RMSNorm(width, dtype=dtype), {}
        x = torch.ones(tokens, width, dtype=dtype, requires_grad=True)

        def note(tensor):
            saved[tensor.data_ptr()] = tensor  # one that is saved twice counts once

        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            norm(x)
        del saved[norm.weight.data_ptr()]
        return sum(tensor.nbytes for tensor in saved.values())

    return {"fp32": saved_bytes(torch.float32), "bf16": saved_bytes(torch.bfloat16)}


def measured(draw):
    tokens, width = draw.randrange(50, 500), draw.randrange(128, 1025, 64)
    measurement = Measurement(saved_by_a_norm, tokens=tokens, width=width)
    numbers, divisors = tokens * width, 4 * tokens
    found, rounded_early = (4 + 4) * numbers + divisors, (4 + 2) * numbers + divisors
    assert measurement.result == {"fp32": found, "bf16": found}
    return Question(
        "What RMSNorm saves in half precision",
        f"""
        One RMSNorm on a CPU is given {tokens} tokens of width {width}.

        **Predict.** The chapter finds that it saves two vectors per token for backward: its input,
        and the normalised vector. How many bytes is that in fp32, and in bf16?

        **Measure.** The script adds up what PyTorch's own RMSNorm saves, apart from its weight.

        **Explain.** Account for every byte, in both types. The chapter's norm rounds the normalised
        vector before the gain multiplies it: what does that norm save in bf16? What would either
        keep in bf16 if it ran under `mt.recompute`?
        """,
        f"""
        Two vectors per token take {8 * numbers:,} bytes in fp32, and {4 * numbers:,} in bf16. The
        script finds {found:,} in both types. The norm also saves one fp32 number per token, the
        reciprocal of the root mean square, which makes {divisors:,} bytes. And it widens a bf16
        input before it squares it, and rounds only its result. So both vectors are saved in fp32,
        at {4 * numbers:,} bytes each, and bf16 spares nothing.

        In the chapter's norm, the normalised vector shrinks to {2 * numbers:,} bytes, but the fp32
        copy of the input stays. That makes {rounded_early:,}, which spares a quarter and not a
        half. Under `mt.recompute`, only the bf16 input is kept: {2 * numbers:,} bytes.
        """,
        {
            "both predictions, and both measurements": 1,
            "naming the fp32 copy of the input": 1.5,
            "the one number per token, and totals that agree": 1,
            "the bytes of the chapter's norm, and those under recomputation": 0.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
