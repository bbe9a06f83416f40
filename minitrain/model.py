"""GPT-2's architecture: embeddings, a stack of blocks, and the embeddings again as the output.

Vaswani et al., "Attention Is All You Need": https://arxiv.org/abs/1706.03762
Radford et al., "Language Models are Unsupervised Multitask Learners":
https://github.com/openai/gpt-2

Each block, and its attention and its MLP, maps (batch, length, width) to the same shape.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class GPTConfig:
    """The shape of a GPT. The defaults are the *small* model, with 0.8M parameters."""

    vocab_size: int = 256
    context: int = 64
    layers: int = 4
    heads: int = 4
    width: int = 128
    dropout: float = 0.0
    fused_attention: bool = True

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "layers", "heads", "width"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")

    @property
    def parameter_count(self) -> int:
        """The number of weights and biases in a GPT of this shape."""
        block = 12 * self.width**2 + 13 * self.width
        embeddings = (self.vocab_size + self.context) * self.width
        return self.layers * block + embeddings + 2 * self.width


def causal_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
    """Give each position a weighted mean of the values at and before it.

    The inputs and the result have the shape (batch, heads, length, head width).
    """
    length, head_width = query.shape[-2:]
    scores = query @ key.transpose(-2, -1) / math.sqrt(head_width)
    future = torch.ones(length, length, dtype=torch.bool, device=query.device).triu(1)
    weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)
    return F.dropout(weights, dropout) @ value


class Attention(nn.Module):
    """Several heads of causal attention side by side: where positions exchange information."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        query, key, value = (
            part.view(batch, length, self.config.heads, -1).transpose(1, 2)
            for part in self.qkv(x).split(width, dim=-1)
        )
        dropout = self.config.dropout if self.training else 0.0
        if self.config.fused_attention:
            y = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        else:
            y = causal_attention(query, key, value, dropout)
        return self.out(y.transpose(1, 2).reshape(batch, length, width))


class MLP(nn.Module):
    """Two linear layers with a bend between them, applied to each position alone."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, 4 * config.width)
        self.down = nn.Linear(4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class Block(nn.Module):
    """Attention, then an MLP. Each reads a normalised copy of `x` and adds its result to `x`."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(config.width)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Map tokens (batch, length) to logits for each next token (batch, length, vocab_size)."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width)
        for name, parameter in self.named_parameters():
            initialise(name, parameter, config)

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """Return a vector for each token: all that the model has made of the text up to there."""
        length = tokens.shape[1]
        if length > self.config.context:
            raise ValueError(f"{length} tokens do not fit a context of {self.config.context}")
        positions = torch.arange(length, device=tokens.device)
        x = self.dropout(self.token_embedding(tokens) + self.position_embedding(positions))
        for block in self.blocks:
            x = block(x)
        return self.final_norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.hidden_states(tokens), self.token_embedding.weight)


def initialise(name: str, parameter: Tensor, config: GPTConfig) -> None:
    """Fill in the starting value of one of the GPT's parameters."""
    # GPT-2's 0.02 suits its width of 768. Narrow models learn much faster from larger weights.
    std = math.sqrt(0.5 / config.width)
    if name.endswith("bias"):
        nn.init.zeros_(parameter)
    elif name.endswith("norm.weight"):
        nn.init.ones_(parameter)
    elif name.endswith(("out.weight", "down.weight")):
        # Each block adds two of these outputs to x, whose variance should not grow with depth.
        nn.init.normal_(parameter, std=std / math.sqrt(2 * config.layers))
    else:
        nn.init.normal_(parameter, std=std)
