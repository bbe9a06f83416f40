"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

import torch

from minitrain.course.questions import Measurement, Question
from minitrain.measure.formulas import state_bytes


def on_paper(draw):
    blocks, block = draw.randrange(32, 97, 4), draw.randrange(200, 901, 50)  # millions
    root, room = draw.randrange(200, 801, 100), draw.randrange(24, 65, 4)
    micro_batches = draw.randrange(2, 9)
    millions = blocks * block + root
    state = sum(state_bytes(millions, torch.bfloat16, stage=3).values())  # MB, on all the ranks
    gathered = 2 * root + 4 * block
    ranks = math.ceil(state / (1000 * room - gathered))
    transfer = 2 * millions * (ranks - 1) / ranks / 1000
    return Question(
        "How many ranks",
        f"""
        A model has {blocks} blocks of {block} million parameters, and {root} million more in its
        root. It trains with AdamW at stage 3, in bf16 with fp32 shards. Besides its shards, a rank
        holds the root's full weights, and one block's full weights and gradients, all in bf16.
        Activations and temporaries leave it {room} GB. How much do those full tensors take?
        What is the least number of ranks? How many GB does each of those send in a step of
        {micro_batches} micro-batches, if every unit is gathered for each pass, and everything
        travels in bf16 round a ring?
        """,
        f"""
        The root takes 2 x {root} MB and the block 4 x {block}, which is {gathered / 1000:g} GB on
        any number of ranks. The shards, their gradients and two moments take 16 bytes for each of
        {millions:,} million parameters, or {state / 1000:,g} GB. That must fit in
        {room - gathered / 1000:g} GB a rank, which needs {ranks} ranks.

        A transfer sends {ranks - 1}/{ranks} of {2 * millions / 1000:g} GB, which is {transfer:.2f}.
        Each micro-batch has two all-gathers and a reduce-scatter, so a step has {3 * micro_batches}
        transfers: {3 * micro_batches * transfer:,.0f} GB.
        """,
        {"the part that is not sharded": 1, "the number of ranks": 1, "the traffic": 1},
    )


def most_bytes_gathered(layers, width, frozen):
    import torch

    import minitrain as mt

    def on_each_rank():
        storages, most = set(), {"forward": 0, "backward": 0}

        def look(when):
            most[when] = max(most[when], sum(storage.nbytes() for storage in storages))

        class Layer(torch.nn.Linear):
            def forward(self, x):
                storages.add(self.weight.untyped_storage())  # that of the full weight
                look("forward")
                y = super().forward(x)
                y.register_hook(lambda _: look("backward"))
                return y

        stack = [Layer(width, width, bias=False) for _ in range(layers)]
        stack[-1].weight = stack[0].weight
        for layer in stack[-1 - frozen : -1]:
            layer.requires_grad_(False)
        model = mt.Sharded(torch.nn.Sequential(*stack), stack, stage=3, tuning=None)
        model(torch.ones(width)).sum().backward()
        return most

    return mt.launch(on_each_rank, nproc=2)[0]


def measured(draw):
    layers, width = draw.randrange(10, 21), draw.randrange(10, 101, 2)
    frozen = draw.randrange(2, 7)
    measurement = Measurement(most_bytes_gathered, layers=layers, width=width, frozen=frozen)
    layer = 4 * width**2
    assert measurement.result == {"forward": 2 * layer, "backward": 2 * layer}
    return Question(
        "One unit at a time?",
        f"""
        A stack of {layers} fp32 layers, each a matrix of {width} x {width} and a unit of its own,
        trains on two ranks at stage 3, with the engine. The last layer shares its weight with the
        first, and the {frozen} before the last are frozen.

        **Predict.** If only the unit at work were gathered, what is the most that the full weights
        would take on a rank, in forward and in backward?

        **Measure.** The script adds up their storages whenever a layer computes.

        **Explain.** Which weights are gathered at each of the two peaks, and why? The chapter's
        page frees a unit in the backward of its all-gather, or else when backward ends. What would
        its peak be in backward? And if the frozen layers came straight after the first?
        """,
        f"""
        One layer takes {layer:,} bytes, in either pass. Both peak at two layers, {2 * layer:,}
        bytes. One is the layer at work. The other is the tied weight, which belongs to the root,
        and the root stays gathered through each pass.

        The backward of an all-gather never runs for a frozen unit. The engine releases such a unit
        when backward reaches the next. The page keeps those {frozen} until backward ends, beside
        the root and the trainable layer at work: {frozen + 2} layers, or {(frozen + 2) * layer:,}
        bytes. If they came straight after the first layer, whose weight is the root's, no other
        unit would be gathered after them. The page would then peak at {(frozen + 1) * layer:,}
        bytes.
        """,
        {
            "a prediction of one layer": 0.5,
            "the measured peaks": 0.5,
            "that the tied weight is the root's, and stays": 1,
            "why the page keeps frozen units until backward ends": 1,
            "deriving the page's peak, in both orders": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
