"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question

FRACTION_BITS = {"fp32": 23, "fp16": 10, "bf16": 7}


def gap_above(weight, precision):
    return 2.0 ** (math.floor(math.log2(weight)) - FRACTION_BITS[precision])


def on_paper(draw):
    weight, millionths = draw.randrange(3, 64) / 16, draw.randrange(5, 51)
    steps, update = draw.randrange(200, 1001, 50), millionths / 1e6
    gaps = {name: gap_above(weight, name) for name in ("fp16", "bf16")}
    first = {name: math.floor(gap / 2 / update) + 1 for name, gap in gaps.items()}
    master = weight + steps * update
    copy = {name: weight + round(steps * update / gap) * gap for name, gap in gaps.items()}
    return Question(
        "Updates that wait in the master",
        f"""
        A weight starts at {weight}, which both fp16 and bf16 hold exactly, and every step adds
        {update:.6f} to it. Answer for both formats, and take a master's sums to be exact. Without a
        master, where is the weight after {steps:,} steps? With one, at which step does the half
        weight first change, and where is it after {steps:,} steps?
        """,
        f"""
        The gap above {weight} is 2^{math.log2(gaps["fp16"]):g} in fp16, and
        2^{math.log2(gaps["bf16"]):g} in bf16. The update is less than half of either, so without a
        master the weight stays at {weight}. With one, it changes once the updates add up to more
        than half a gap: at step {first["fp16"]:,} in fp16, and at step {first["bf16"]:,} in bf16.
        After {steps:,} steps the master is {master:.6f}, which rounds to {copy["fp16"]:.6f} in fp16
        and to {copy["bf16"]:.6f} in bf16.
        """,
        {"both gaps, and the weight that stays": 1, "both first changes": 1, "both last values": 1},
    )


def add_small_updates(start, update, steps):
    import torch

    import minitrain as mt

    model = torch.nn.ParameterList([torch.tensor(start)])
    masters = mt.MasterWeights(model, torch.float16)
    [master] = masters.parameters()
    optimizer = torch.optim.SGD([master], lr=update)
    for _ in range(steps):
        (-model[0]).backward()  # a gradient of -1, so that the step adds `update`
        optimizer.step()
        optimizer.zero_grad()
        masters.copy_to_model()
    return {"the master moved by": master.item() - start}


def measured(draw):
    start, steps = draw.randrange(16, 31) / 16, draw.randrange(500, 1501, 50)
    gap = gap_above(start, "fp32")
    # Choose an update that is well away from a whole number of gaps, and from a tie.
    updates = [hundred_millionths / 1e8 for hundred_millionths in range(7, 50)]
    update = draw.choice([u for u in updates if 0.15 < abs(u / gap - round(u / gap)) < 0.45])
    measurement = Measurement(add_small_updates, start=start, update=update, steps=steps)
    gaps = round(update / gap)
    predicted, found = steps * update, steps * gaps * gap
    assert measurement.result == {"the master moved by": found}
    return Question(
        "How exact is a master?",
        f"""
        An fp16 weight of {start} has an fp32 master. Each of {steps:,} steps adds {update:g}. That
        is about the size of weight decay's change, at a rate of 0.00001 and a decay of 0.01.

        **Predict.** If the master keeps the total of the updates, how far does it move?

        **Measure.** How far does the script's master move? By what percentage were you off?

        **Explain.** Derive the measured distance exactly. Why do the errors of the steps not
        cancel? Below what size would an update not move this master at all?
        """,
        f"""
        The updates add up to {predicted:.4g}, and the master moves by {found:.4g}, which is
        {abs(found / predicted - 1):.0%} {"more" if found > predicted else "less"}. A master rounds
        too: between 1 and 2, fp32's gap is 2^-23. The update is {update / gap:.2f} gaps, so each
        step moves the master by exactly {gaps}, and {steps:,} x {gaps} x 2^-23 is the measured
        distance. Every step starts on an fp32 number and adds the same amount, so every step errs
        the same way. An update below half a gap, 2^-24 or {gap / 2:.1g}, is lost altogether. A
        master does not end the fault of fp16, but makes it 2^13 times smaller.
        """,
        {
            "the sum of the updates": 0.5,
            "the measured distance, and the percentage": 0.5,
            "deriving it from fp32's gap": 2,
            "why the errors add up, and the update that is lost": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
