"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

from torch import nn

import minitrain as mt
from minitrain.course.questions import Measurement, Question


def state_of_qlora(shapes, rank):
    """Return the bytes of the package's own layers, with a gradient and moments for what trains."""
    bases = [nn.Linear(*shape, bias=False, device="meta") for shape in shapes]
    layers = nn.ModuleList(mt.LoRA(mt.NF4Linear(base), rank) for base in bases)
    return sum(p.nbytes * (4 if p.requires_grad else 1) for p in layers.parameters())


def on_paper(draw):
    blocks, width = draw.randrange(16, 49, 2), draw.randrange(1536, 5121, 512)
    hidden, rank = draw.choice([5, 6, 7, 8]) * width // 2, draw.choice([4, 8, 16, 32, 64])
    shapes = [(width, width)] * 4 + [(width, hidden)] * 3
    frozen = blocks * sum(ins * outs for ins, outs in shapes)
    per_rank = blocks * sum(ins + outs for ins, outs in shapes)
    trained, codes = rank * per_rank, frozen // 2 + 4 * frozen // 64
    assert codes + 16 * trained == blocks * state_of_qlora(shapes, rank)
    return Question(
        "The state of QLoRA",
        f"""
        A model has {blocks} blocks. Each has four matrices of {width:,} by {width:,}, and three of
        {width:,} by {hidden:,}. Leave its other parameters out. Every matrix is kept in NF4, and
        gets an adapter of rank {rank}, which AdamW trains in fp32. How many parameters train? How
        many GB does the training state take, and how many would it if every weight trained in fp32?
        From which rank on is the adapters' state larger than the base?
        """,
        f"""
        An adapter has rank · (in + out) numbers. Over all the matrices that is {per_rank:,} for
        each unit of rank, so {trained:,} parameters train. With a gradient and two moments they
        take 16 bytes each, or {16 * trained / 1e9:.3f} GB. The base has {frozen:,} weights. Each
        has half a byte of code, and 64 share a scale of 4 bytes, which makes {codes / 1e9:.3f} GB.
        The state is {(codes + 16 * trained) / 1e9:.2f} GB, where full training takes
        {16 * frozen / 1e9:.1f}. A unit of rank costs {16 * per_rank:,} bytes, so the adapters
        outgrow the base from rank {codes // (16 * per_rank) + 1} on.
        """,
        {"the parameters that train": 1, "both states, with NF4's scales": 1, "the rank": 1},
    )


def saved_for_backward(tokens, width, rank):
    import torch
    from torch import nn

    def activations(layers):
        x, saved = torch.ones(tokens, width, dtype=torch.bfloat16, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            for layer in layers:
                layer(x.to(next(layer.parameters()).dtype))
        parameters = {parameter.data_ptr() for parameter in layers.parameters()}
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in saved}  # a shared one counts once
        return sum(size for address, size in sizes.items() if address not in parameters)

    layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3)).bfloat16()
    full = activations(layers)
    layers.requires_grad_(False)
    for _ in range(3):  # only what is saved matters here, so the adapters just stand beside them
        layers.append(nn.Sequential(nn.Linear(width, rank), nn.Linear(rank, width)))
    return {"every weight trained": full, "LoRA": activations(layers)}


def measured(draw):
    tokens, width = draw.randrange(16, 129, 4), draw.randrange(64, 257, 16)
    rank = draw.choice([2, 4, 8, 16])
    measurement = Measurement(saved_for_backward, tokens=tokens, width=width, rank=rank)
    shared, copies, thin = 2 * tokens * width, 3 * 4 * tokens * width, 3 * 4 * tokens * rank
    assert measurement.result == {"every weight trained": shared, "LoRA": copies + thin}
    return Question(
        "What an adapter saves for backward",
        f"""
        Three bf16 layers of {width} by {width} read the same input of {tokens} tokens, as those for
        the queries, keys and values do. Either their weights train, or adapters of rank {rank} do.

        **Predict.** A matrix that trains needs its input for its gradient. If all activations are
        bf16, how many bytes are saved for backward in each case? Count a shared tensor once, and
        leave out the parameters.

        **Measure.** The script adds up what autograd saves.

        **Explain.** Account for every byte of both numbers. What would LoRA's be if the layers and
        their input were fp32?
        """,
        f"""
        Three trained layers share one input, of {shared:,} bytes, as predicted. With adapters, the
        frozen layers need no input, but each A does, and each B needs A's result. In bf16 that
        would be {shared:,} + {thin // 2:,} = {shared + thin // 2:,}. It is {copies + thin:,}, which
        is {(copies + thin) / shared:.1f} times what full training saves. An adapter works in fp32,
        so each casts the input and saves its own copy: {copies:,} bytes for the three. The results
        of A are fp32 too, and take {thin:,}. On an fp32 input the cast makes no copy, and the three
        share it again: {2 * shared:,} + {thin:,} = {2 * shared + thin:,}, which is less than in
        bf16. LoRA shrinks the state, and not the activations.
        """,
        {
            "a prediction with one shared input, and the results of A": 1,
            "the measured bytes": 0.5,
            "naming each adapter's own fp32 copy of the input": 1.5,
            "deriving the measured bytes, and those in fp32": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
