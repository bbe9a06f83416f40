"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    layers, heads = draw.randrange(12, 37, 2), draw.randrange(12, 21, 2)
    context, device = draw.choice([512, 768, 1024, 2048]), draw.choice([40, 48, 64, 80])
    width = 64 * heads
    state = 16 * 12 * width**2 * layers
    fused = 4 * 16 * width * context * layers
    weights = 4 * heads * context**2 * layers
    room = device * 10**9 - state
    return Question(
        "How many sequences fit",
        f"""
        A GPT has {layers} blocks of width {width:,}, with {heads} heads and a context of
        {context:,}. It trains in fp32 with AdamW and gradient accumulation, without dropout, on a
        device of {device} GB (of 10^9 bytes). Count only the blocks' matrices and their large
        activations. How large is the training state? How many sequences fit in a micro-batch with
        fused attention, and how many with attention written by hand?
        """,
        f"""
        A block has 12h² parameters of 16 bytes, so the state takes {state / 1e9:.2f} GB and leaves
        {room / 1e9:.2f}. With fused attention a block saves 16h numbers of 4 bytes for each token.
        That is {fused / 1e9:.3f} GB for a sequence, and there is room for {room // fused}.
        Attention by hand also saves a·s² weights in each block, or {weights / 1e9:.3f} GB more for
        a sequence, and then there is room for {room // (fused + weights)}.
        """,
        {"the training state": 1, "the count with fused attention": 1, "the count without": 1},
    )


def saved_by_a_block(sequences, context, heads, width):
    import torch
    from torch import nn

    def activation_bytes(dropout):
        block = nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout, activation="gelu", norm_first=True
        )
        block.dropout = nn.Identity()  # the book's block has none inside its MLP
        mask = nn.Transformer.generate_square_subsequent_mask(context)
        x, saved = torch.ones(context, sequences, width, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            block(x, mask, is_causal=True)
        parameters = {parameter.data_ptr() for parameter in block.parameters()}
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in saved}  # a shared one counts once
        return sum(size for address, size in sizes.items() if address not in parameters)

    return {"without dropout": activation_bytes(0.0), "with dropout": activation_bytes(0.1)}


def measured(draw):
    sequences, context = draw.randrange(2, 5), draw.randrange(64, 257, 8)
    heads = draw.randrange(2, 7)
    width = heads * draw.choice([8, 16, 24])
    measurement = Measurement(
        saved_by_a_block, sequences=sequences, context=context, heads=heads, width=width
    )
    column = 4 * sequences * context  # the bytes of one number for each token
    plain, masked = 16 * width * column, 18 * width * column
    statistics, rows, weights = 4 * column, heads * column, 3 * heads * context * column
    without, with_dropout = plain + statistics + rows, masked + statistics + weights
    assert measurement.result == {"without dropout": without, "with dropout": with_dropout}
    return Question(
        "The price of dropout",
        f"""
        One block of width {width}, with {heads} heads and fused attention, runs in fp32 on a CPU.
        It is given {sequences} sequences of {context} tokens.

        **Predict.** From the chapter's table, how many bytes does it save for backward? How many
        if the dropout on each of its two branches also saves a mask, in fp32?

        **Measure.** The script adds up what PyTorch's own block saves, without dropout and with it.

        **Explain.** One prediction is close, and the other is not. Account for both differences to
        the byte. Which term would grow fourfold if the context doubled?
        """,
        f"""
        At 16h and 18h numbers for a token, the predictions are {plain:,} and {masked:,} bytes. The
        script finds {without:,} and {with_dropout:,}.

        In both runs each of the two norms saves a mean and a spread for each token, which makes
        {statistics:,} bytes. Without dropout, the fused kernel saves one number for each token and
        head, {rows:,} bytes, and that closes the first gap.

        The CPU's fused kernel has no dropout, so torch writes attention out. In place of those
        {rows:,} bytes it saves the weights before dropout, their mask, and the weights after:
        3 · {heads} · {context}² · {sequences} numbers, or {weights:,} bytes. Only that term grows
        with the square of the context.
        """,
        {
            "both predictions": 1,
            "the measured bytes": 0.5,
            "the norms' statistics, and the fused kernel's number for each row": 1,
            "the three tensors of unfused attention, and how they grow": 1.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
