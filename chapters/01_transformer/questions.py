"""This chapter's questions, with their answers. `minitrain course questions` draws the numbers."""

import math

from minitrain.course.questions import Measurement, Question


def on_paper(draw):
    first, second = draw.randrange(2, 10), -draw.randrange(11, 40)
    beta1, beta2 = draw.choice([0.8, 0.9]), draw.choice([0.9, 0.95, 0.99])
    weight, lr, decay = draw.randrange(2, 10), 0.1, draw.choice([0.1, 0.2, 0.5])
    kept = 1 - lr * decay
    after_one = kept * weight - lr
    mean = (1 - beta1) * (beta1 * first + second)
    square = (1 - beta2) * (beta2 * first**2 + second**2)
    direction, size = mean / (1 - beta1**2), math.sqrt(square / (1 - beta2**2))
    return Question(
        "Two steps of AdamW",
        f"""
        A weight starts at {weight}. Its first gradient is {first}, and its second is {second}.
        AdamW has a learning rate of {lr}, betas of {beta1} and {beta2}, a weight decay of {decay},
        and an epsilon too small to matter. Where is the weight after the first step? What are its
        two stored moments after the second, and where is it then?
        """,
        f"""
        After one step the corrected moments are the gradient and its square, so the weight moves
        by one learning rate. Decay keeps {kept:g} of the old weight, which gives {after_one:g}.

        The second step stores the moments {mean:g} and {square:g}. Their corrections are
        {1 - beta1**2:g} and {1 - beta2**2:g}, so the direction is {direction:.4f} and the typical
        size {size:.4f}. The weight decays to {kept * after_one:.4f}, and then rises by
        {-direction / size:.4f} learning rates to {kept * after_one - lr * direction / size:.4f}.
        """,
        {"the first step": 1, "the two moments": 1, "the second step, corrected and decayed": 1},
    )


def rows_with_a_gradient(vocabulary, length, different, front, back):
    import torch
    import torch.nn.functional as F
    from torch import nn

    torch.manual_seed(0)
    tokens, positions = nn.Embedding(vocabulary, 16), nn.Embedding(64, 16)
    block = nn.TransformerEncoderLayer(16, nhead=2, dropout=0.0)
    head = nn.Linear(16, vocabulary, bias=False)
    head.weight = tokens.weight

    text = torch.arange(length + 1) % different
    targets = text[1:].clone()
    targets[:front] = targets[-back:] = -100  # which the loss ignores
    mask = nn.Transformer.generate_square_subsequent_mask(length)
    logits = head(block(tokens(text[:-1]) + positions.weight[:length], mask))
    F.cross_entropy(logits, targets).backward()
    tables = {"tokens": tokens, "positions": positions}
    return {name: int(table.weight.grad.any(dim=1).sum()) for name, table in tables.items()}


def measured(draw):
    vocabulary, length = draw.randrange(100, 300), draw.randrange(40, 61)
    different, front, back = draw.randrange(5, 20), draw.randrange(3, 11), draw.randrange(3, 11)
    measurement = Measurement(
        rows_with_a_gradient,
        vocabulary=vocabulary,
        length=length,
        different=different,
        front=front,
        back=back,
    )
    assert measurement.result == {"tokens": vocabulary, "positions": length - back}
    return Question(
        "Which embeddings learn",
        f"""
        A GPT has a vocabulary of {vocabulary} and a context of 64. It reads one sequence of
        {length} tokens, which repeats the same {different} over and over. The loss ignores the
        first {front} targets and the last {back}.

        **Predict.** An embedding is a table, and only a row that is looked up can affect the loss.
        By that rule, how many rows get a gradient in the tokens' table, and in the positions'?

        **Measure.** The script makes such a GPT of PyTorch's own layers, and counts the rows whose
        gradient is not all zeros.

        **Explain.** One count is above your prediction and the other below. Derive both. Why do
        the ignored targets at the two ends not have the same effect?
        """,
        f"""
        The lookups touch {different} rows of tokens and {length} of positions, and the script
        finds {vocabulary} and {length - back}.

        The tokens' table is tied: it also makes the logits. The softmax gives every token some
        probability, so the other {vocabulary - different} rows get a gradient too.

        A position whose target is ignored can reach the loss only through a later position that
        attends to it. The first {front} do. The causal mask hides the last {back} from every
        position that counts, which leaves {length} - {back} = {length - back}.
        """,
        {
            "a prediction from the lookups": 0.5,
            "the measured counts": 0.5,
            "the tied table, and the softmax that reaches every row": 1.5,
            "the causal mask, and why the two ends differ": 1.5,
        },
        measurement,
    )


QUESTIONS = [on_paper, measured]
