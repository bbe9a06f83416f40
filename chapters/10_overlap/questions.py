"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    blocks, millions = draw.randrange(12, 49, 4), draw.randrange(50, 401, 25)
    ranks, link = draw.choice([4, 8, 16]), draw.choice([10, 12.5, 20, 25, 50])
    megabytes = 2 * millions * (ranks - 1) / ranks
    transfer = megabytes / link  # in ms
    compute = math.floor(transfer * draw.uniform(1.1, 2)) + 1
    plain, tuned = 3 * blocks * (compute + transfer), 3 * blocks * compute + 2 * transfer
    return Question(
        "A step with overlap",
        f"""
        {ranks} ranks train {blocks} blocks of {millions} million parameters each, at stage 3.
        Weights and gradients travel in bf16, and each rank can send {link} GB a second. A block
        takes {compute} ms in forward, and twice that in backward. Leave out the root unit, the
        optimizer and each transfer's fixed cost. How long does one block's all-gather take? How
        long is a plain step, and a tuned one? How slow may the link become before prefetching
        stops hiding the all-gathers of forward?
        """,
        f"""
        In an all-gather or a reduce-scatter, a rank sends {ranks - 1}/{ranks} of a block's
        {2 * millions} MB. That is {megabytes:g} MB, and takes {transfer:.2f} ms. A plain step waits
        for three of them in each block: {blocks} x 3 x ({compute} + {transfer:.2f}) is
        {plain:,.0f} ms. In a tuned one, forward hides one transfer behind each block and backward
        hides two, and the last block is kept at the turn. Only the first all-gather and the last
        reduce-scatter show: {blocks} x 3 x {compute} + 2 x {transfer:.2f} is {tuned:,.0f} ms. This
        holds while a transfer takes at most {compute} ms, so down to {megabytes / compute:.1f} GB a
        second.
        """,
        {"the time of a transfer": 0.5, "both steps": 1.5, "the slowest link": 1},
    )


def bytes_sent_in_steps(blocks, width, skipped):
    import itertools

    import torch
    from torch.distributed import fsdp, init_device_mesh

    import minitrain as mt

    class Stack(torch.nn.Sequential):
        def forward(self, x, skip):
            for index, block in enumerate(self):
                x = x if index == skip else block(x)
            return x.sum()

    def on_each_rank():
        stack = Stack(*(torch.nn.Linear(width, width, bias=False) for _ in range(blocks)))
        mesh, sent = init_device_mesh("cpu", (2,)), {}
        for module in [*stack, stack]:
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=module is not stack[-1])
        for block, guess in itertools.pairwise(stack):
            block.set_modules_to_forward_prefetch([guess])
        for step, skip in [("step 1", None), ("step 2", skipped)]:
            with mt.measure_traffic() as traffic:
                stack(torch.ones(width), skip).backward()
            sent[step] = traffic.by_operation["allgather_base"]
        return sent

    return mt.launch(on_each_rank, nproc=2)[0]


def measured(draw):
    blocks, width = draw.randrange(4, 11), draw.randrange(64, 257, 2)
    skipped = draw.randrange(1, blocks - 1)
    measurement = Measurement(bytes_sent_in_steps, blocks=blocks, width=width, skipped=skipped)
    half, used = 2 * width**2, blocks - 1
    first, second = (2 * blocks - 1) * half, 2 * used * half
    assert measurement.result == {"step 1": first, "step 2": second}
    return Question(
        "What a guess costs",
        f"""
        Two ranks train {blocks} blocks at stage 3. Each block is one fp32 matrix of
        {width} x {width}. Step 1 runs them all, and step 2 skips block {skipped}, counting from 0.

        **Predict.** If each block that runs is gathered twice, how many bytes does a rank send in
        each step's all-gathers?

        **Measure.** The script tunes PyTorch's own sharding. Its forward prefetches the next block
        of the stack, and its backward retraces the forward that has just run. What does it send?

        **Explain.** Account for every byte. Why does only one of your predictions hold? What would
        step 2 send with the chapter's forecast, which goes by the last pass of the same kind? Why
        does that not go on guessing wrongly for the rest of the pass?
        """,
        f"""
        An all-gather sends half a block, {half:,} bytes. So we predict {2 * blocks} halves or
        {2 * blocks * half:,} bytes, and then {2 * used} halves or {2 * used * half:,}.

        In step 1 the last block is kept at the turn, which saves a gather. That leaves
        {2 * blocks - 1} halves, or {first:,} bytes. Step 2 saves that gather too, but forward
        prefetches block {skipped} in vain. The two cancel, so the prediction of {second:,} holds by
        chance. Backward knows which blocks have run, and wastes nothing.

        The chapter's forecast expects step 1's backward again, and so fetches block {skipped} in
        vain in both passes: {2 * used + 1} halves, or {second + half:,} bytes. After the skip, no
        block is at the position that it had in the last pass, so the forecast makes no more
        guesses. That wastes no bytes, but hides no all-gathers either.
        """,
        {
            "both predictions": 1,
            "the measured bytes": 0.5,
            "the kept block, and the wrong guess that cancels it": 1,
            "the forecast's wrong guess in each pass, and why there are no more": 1.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
