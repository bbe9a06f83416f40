"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

from minitrain.course.questions import Measurement, Question


def units_held(blocks, size):
    """Count block inputs, at the moment when the last region of `size` blocks is back in full."""
    return blocks // size - 1 + 16 * size


def on_paper(draw):
    blocks, width = draw.randrange(36, 181, 12), draw.randrange(1024, 8193, 512)
    tokens = draw.randrange(1024, 8193, 1024)
    unit = 2 * tokens * width / 1e9
    held = {size: units_held(blocks, size) for size in (1, 2, 3, 4)}
    least = min(held.values())
    best = " or ".join(str(size) for size in held if held[size] == least)
    return Question(
        "The size of a region",
        f"""
        A GPT has {blocks} blocks of width {width:,}, and a micro-batch has {tokens:,} tokens, in
        bf16. A block saves 16 times its input, counting the input itself. How many GB of
        activations do the blocks hold at the peak without recomputation? How many with a region
        for each block? Which number of blocks in a region holds the least, and how much?
        """,
        f"""
        A block's input is {tokens:,} x {width:,} x 2 bytes, or {unit:.4f} GB. Call that a unit.
        Without recomputation the blocks hold 16 x {blocks} units: {16 * blocks * unit:.2f} GB. With
        regions of k blocks, the peak has the last region in full and the inputs of the others:
        16k + {blocks} / k - 1 units. For k = 1 that is {held[1]} units, or {held[1] * unit:.2f} GB.
        The least lies near the square root of {blocks} / 16, which is {(blocks / 16) ** 0.5:.1f}.
        For k = 2, 3 and 4 we get {held[2]}, {held[3]} and {held[4]} units, so k = {best} is best,
        with {least * unit:.2f} GB.
        """,
        {"without recomputation": 1, "a region for each block": 1, "the best region": 1},
    )


def count_flops(regions, blocks_in_each, width, tokens):
    import torch
    from torch import nn
    from torch.utils.flop_counter import FlopCounterMode

    import minitrain as mt

    def new_block():
        return nn.TransformerEncoderLayer(width, 1, 4 * width, dropout=0.0, norm_first=True)

    blocks = nn.Sequential(*(new_block() for _ in range(regions * blocks_in_each)))

    def flops_of_a_step(call):
        x = torch.ones(tokens, width, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            for first in range(0, len(blocks), blocks_in_each):
                x = call(blocks[first : first + blocks_in_each], x)
            x.sum().backward()
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.addmm] + counts[torch.ops.aten.mm]  # the linear layers'

    return {
        "plain": flops_of_a_step(lambda region, x: region(x)),
        "recomputed": flops_of_a_step(mt.recompute),
    }


def measured(draw):
    regions, size = draw.randrange(2, 5), draw.randrange(1, 4)
    width, tokens = draw.randrange(16, 65, 8), draw.randrange(4, 33)
    measurement = Measurement(
        count_flops, regions=regions, blocks_in_each=size, width=width, tokens=tokens
    )
    forward, down = 24 * width**2 * tokens * regions * size, 8 * width**2 * tokens
    found = 4 * forward - regions * down
    assert measurement.result == {"plain": 3 * forward, "recomputed": found}
    return Question(
        "The price of the second run",
        f"""
        {regions * size} blocks of width {width} are cut into {regions} equal regions, and take a
        step on {tokens} tokens. Count only the products of the linear layers, at 2 FLOPs for each
        weight and token in forward.

        **Predict.** How many FLOPs does a plain step take? And one in which every region runs its
        forward twice?

        **Measure.** The script counts both, with PyTorch's own blocks and `mt.recompute`. What does
        recomputation add?

        **Explain.** Which products are not repeated, and why does backward not miss them? Derive
        the measured count. What share would recomputation add with a region around all the blocks?
        """,
        f"""
        A block of width h has 12h^2 weights, so forward takes {forward:,} FLOPs. A plain step takes
        three times that, {3 * forward:,}, and a second forward would make it {4 * forward:,}. The
        script finds {found:,}, which adds {found / (3 * forward) - 1:.1%} and not a third. The
        second run stops once the last saved tensor is back. A product saves its inputs and not its
        result, so the last `down` of each region never runs again. Each has 4h^2 weights and takes
        {down:,} FLOPs, and {regions} of them are the whole difference. A single region would spare
        only one, and add {(forward - down) / (3 * forward):.1%}.
        """,
        {
            "both predictions": 1,
            "the measured counts": 0.5,
            "naming each region's last product, whose result is not saved": 1.5,
            "deriving the measured count, and the share with one region": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
