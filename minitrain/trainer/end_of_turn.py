"""Will LoRA's frozen embedding let the model end its replies?"""

import torch
import torch.nn.functional as F

from minitrain.errors import UserError
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.weights import Weights
from minitrain.trainer.loading import head_name
from minitrain.trainer.pretrained import Pretrained

# Tokens that never occurred all got the same gradients, so their rows end up almost parallel. In
# SmolLM2-135M their cosines are above 0.9998. Once tuned for chat, the end of turn's is 0.991.
PARALLEL = 0.999


def check_end_can_be_learned(source: Pretrained, weights: Weights, chat: ChatFormat) -> None:
    """An adapter changes what the head is given, and not the head.

    So it cannot make a token the likeliest if that token's row is another's twin, or zero, or the
    mean of all the rows, which is what a token gets when it is added to a trained model.
    """
    if (end := chat.reply_end) is None:
        return
    head = weights.read(head_name(source.config))
    row, pieces = head[end].float(), head.split(1024)
    mean = sum(rows.float().sum(dim=0) for rows in pieces) / len(head)
    cosines = torch.cat([F.cosine_similarity(rows.float(), row[None]) for rows in pieces])
    distances = torch.cat([(rows.float() - mean).norm(dim=1) for rows in pieces])
    has_twin, is_mean = (cosines > PARALLEL).sum() > 1, distances[end] < distances.median() / 10
    if has_twin or is_mean or not row.any():
        raise UserError(
            f"{source.source} has never learnt the token that ends a reply, and --lora freezes "
            "that token's row, so it would not learn to stop: start from a model that was tuned "
            "for chat, or omit --lora"
        )
