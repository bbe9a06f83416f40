"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

from minitrain.course.questions import Measurement, Question


def sent_by_all_reduce(numbers, ranks):
    """Return how many numbers each rank sends."""
    return 2 * numbers * (ranks - 1) // ranks


def on_paper(draw):
    ranks, layers = draw.choice([2, 4, 8]), draw.randrange(16, 81, 4)
    heads, tokens = draw.randrange(16, 65, 8), draw.randrange(2048, 16_385, 1024)
    width = 128 * heads
    mlp_width = width * draw.choice([5, 6, 7]) // 2
    attention, mlp = 2 * (heads + 8) * 128 * width, 3 * width * mlp_width
    whole, held = attention + mlp + 2 * width, (attention + mlp) // ranks + 2 * width
    sent = 2 * layers * 4 * sent_by_all_reduce(tokens * width, ranks)
    return Question(
        "A block's share and its traffic",
        f"""
        A Llama has {layers} blocks of width {width:,}. Each has {heads} heads of queries and 8 of
        keys and values, all of width 128, and an MLP of width {mlp_width:,}. It is split over
        {ranks} ranks, and everything is in bf16. Count the blocks alone.

        How many of one block's weights does a rank hold? How many bytes does it send in a step of
        {tokens:,} tokens? Above how many tokens per step is that more than data parallelism would
        send, on the same ranks?
        """,
        f"""
        Attention has 2 x ({heads} + 8) x 128 x {width:,} = {attention:,} weights, and the MLP
        3 x {width:,} x {mlp_width:,} = {mlp:,}. Those are divided by {ranks}. The two norms, with
        {2 * width:,} together, stay whole. So a rank holds {held:,} of {whole:,}.

        A block takes four all-reduces of {tokens:,} x {width:,} numbers, and each sends
        2 x {ranks - 1}/{ranks} times its tensor. For {layers} blocks and two bytes per number, that
        makes {sent:,} bytes, or {sent / 1e9:.1f} GB.

        Data parallelism all-reduces a block's {whole:,} gradients once, with the same factor. For
        n tokens, 4 x n x {width:,} is more than that above {whole // (4 * width):,} tokens.
        """,
        {
            "the weights, with the norms whole": 1,
            "the bytes, from four all-reduces per block": 1,
            "the number of tokens": 1,
        },
    )


def traffic_of_a_step(ranks, layers, width, tokens, vocab_size):
    import math
    import os

    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.autograd import profiler
    from torch.distributed import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    import minitrain as mt

    def on_a_rank():
        mesh, text = init_device_mesh("cpu", (ranks,)), torch.arange(tokens)

        def split(layer, style):
            return parallel.parallelize_module(layer, mesh, style)

        embedding, head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        model = nn.Sequential(split(embedding, parallel.RowwiseParallel(input_layouts=Replicate())))
        for _ in range(2 * layers):  # attention and the MLP are each split as such a pair is
            model.append(split(nn.Linear(width, width), parallel.ColwiseParallel()))
            model.append(split(nn.Linear(width, width), parallel.RowwiseParallel()))
        model.append(split(head, parallel.ColwiseParallel(use_local_output=False)))
        with parallel.loss_parallel(), profiler.profile(record_shapes=True) as profile:
            F.cross_entropy(model(text), text).backward()
        sums = [event for event in profile.function_events if event.name == "gloo:all_reduce"]
        size = sum(4 * math.prod(event.input_shapes[0]) for event in sums)
        return {"all-reduces": len(sums), "bytes": 2 * size * (ranks - 1) // ranks}

    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop
    return mt.launch(on_a_rank, nproc=ranks)[0]


def measured(draw):
    ranks, layers, width = draw.choice([2, 3]), draw.randrange(1, 6), draw.randrange(24, 121, 12)
    tokens, vocab_size = draw.randrange(12, 97, 6), draw.randrange(600, 3001, 600)
    measurement = Measurement(
        traffic_of_a_step,
        ranks=ranks,
        layers=layers,
        width=width,
        tokens=tokens,
        vocab_size=vocab_size,
    )
    each = 4 * sent_by_all_reduce(tokens * width, ranks)
    predicted, for_loss = 4 * layers * each, 4 * sent_by_all_reduce(3 * tokens, ranks)
    found = predicted + 2 * each + for_loss
    assert measurement.result == {"all-reduces": 4 * layers + 5, "bytes": found}
    return Question(
        "The traffic of a whole step",
        f"""
        A model of depth {layers} and width {width}, with a vocabulary of {vocab_size:,}, is split
        over {ranks} ranks. It takes one sequence of {tokens} tokens forward and backward, in fp32.

        **Predict.** From the chapter's formula for a block, how many all-reduces are there, and
        how many bytes does a rank send?

        **Measure.** The script counts both, with PyTorch's own tensor parallelism. What does it
        find?

        **Explain.** Say where each further all-reduce happens, and whether in forward or backward.
        Account for every byte. What would a vocabulary of twice the size add?
        """,
        f"""
        An all-reduce of {tokens} x {width} numbers sends {each:,} bytes. The blocks take
        {4 * layers} of them, or {predicted:,} bytes. The script finds {4 * layers + 5} all-reduces
        and {found:,} bytes.

        Two more are of that same size, and add {2 * each:,} bytes. In forward, the ranks sum the
        embedding's vectors. In backward, they sum the gradient of the output layer's input. So the
        two ends of the model cost half a block.

        The other three are the loss's, all in forward: for each token's largest logit, for its sum
        of exponentials, and for its target's logit. The chapter's page sends the last two together.
        Three numbers per token make the last {for_loss:,} bytes. No message has the vocabulary as a
        dimension, so a larger one would add nothing.
        """,
        {
            "a prediction from four all-reduces per block": 1,
            "the measured figures": 0.5,
            "the embedding in forward and the output layer in backward, with their bytes": 1.5,
            "the loss's three numbers per token, and that the vocabulary does not count": 1,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
