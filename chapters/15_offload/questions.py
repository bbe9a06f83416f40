"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    blocks, block = draw.randrange(16, 49), draw.randrange(40, 201, 10)
    table = draw.randrange(210, 501, 10)
    micro_batches, endurance = draw.randrange(2, 17), draw.randrange(300, 1201, 150)
    millions = blocks * block + table
    held, per_parameter = 2 * 4 * (table + block), 4 * micro_batches + 12
    written = per_parameter * millions
    return Question(
        "What offload holds, and what it wears out",
        f"""
        A model in fp32 has {blocks} blocks of {block} million parameters, and an embedding of
        {table} million that is also its output layer. It trains with AdamW and offload, with a unit
        for each block and {micro_batches} micro-batches per step. How large are its files? How much
        memory do weights and gradients take while a block is in backward? After how many steps has
        it written the {endurance:,} TB for which its SSD is made?
        """,
        f"""
        There are {millions:,} million parameters. Weights, gradients and two moments take 16 bytes
        for each, so the files have {16 * millions / 1000:.1f} GB. The embedding and its gradient
        from the loss stay for all of backward, beside one block and its gradients:
        2 * 4 * ({table} + {block}) million bytes, or {held / 1000:.2f} GB. Each micro-batch writes
        4 bytes per parameter, and the step 12 more, which makes {per_parameter}. That is
        {written / 1000:.1f} GB per step, so the SSD lasts for {endurance * 10**6 // written:,}
        steps.
        """,
        {"the files": 0.5, "the memory, with the embedding's gradient": 1.5, "the steps": 1},
    )


def bytes_read(width, micro_batches, steps):
    from collections import Counter

    import torch

    weight = torch.ones(width, width, requires_grad=True)
    optimizer, files, read = torch.optim.AdamW([weight]), {}, Counter()

    def fetch(name):
        """Take a tensor out of `files`, which stands in for the disk."""
        read[name] += files[name].nbytes
        return files.pop(name)

    for _ in range(steps):
        for _ in range(micro_batches):
            weight.grad = fetch("gradient") if "gradient" in files else None
            weight.square().sum().backward()
            files["gradient"], weight.grad = weight.grad, None
        files["gradient"] = fetch("gradient")  # to find its norm, which changes nothing
        factor = min(1, 1 / files["gradient"].norm())

        weight.grad = fetch("gradient") * factor
        state = optimizer.state[weight]
        state |= {name: fetch(name) for name in list(files)}
        optimizer.step()
        files |= {name: state.pop(name) for name in ("exp_avg", "exp_avg_sq")}
    return {"gradients": read["gradient"], "moments": read["exp_avg"] + read["exp_avg_sq"]}


def measured(draw):
    width, micro_batches, steps = (
        draw.randrange(20, 200),
        draw.randrange(2, 7),
        draw.randrange(3, 7),
    )
    measurement = Measurement(bytes_read, width=width, micro_batches=micro_batches, steps=steps)
    size = 4 * width**2
    predicted, sums = 2 * size * steps, (micro_batches - 1) * size * steps
    assert measurement.result == {"gradients": predicted + sums, "moments": predicted - 2 * size}
    return Question(
        "What a run reads",
        f"""
        An offloaded {width} by {width} matrix in fp32 takes its first {steps} steps of AdamW, each
        with {micro_batches} micro-batches and with clipping.

        **Predict.** The chapter says that a step reads the gradients for clipping's norm and for
        the update, and the moments once. How many bytes of gradients does the run read, and how
        many of moments?

        **Measure.** The script offloads the gradient and the moments by hand, and counts.

        **Explain.** One figure is above your prediction, and one below. Account for both exactly.
        Clipping also multiplies every gradient by a factor: why does that read nothing more?
        """,
        f"""
        The matrix has {size:,} bytes, and so have its gradient and each moment. Two readings of the
        gradient, or one of two moments, make {predicted:,} bytes in {steps} steps.

        The gradients come to {predicted + sums:,}. Accumulation adds to the file, so every
        micro-batch but a step's first has to read the sum so far. That is
        {micro_batches - 1} * {steps} * {size:,} = {sums:,} bytes more. The moments come to
        {predicted - 2 * size:,}, which is {2 * size:,} fewer: in the first step there are none yet,
        and AdamW makes them as zeros in memory. Clipping only notes its factor, which is applied
        when the update reads each piece.
        """,
        {
            "both predictions, and both measurements": 1,
            "the readings of the earlier sum, with their exact size": 1.5,
            "the first step, which has no moments to read": 1,
            "the factor that waits for the next reading": 0.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
