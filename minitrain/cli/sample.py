"""`minitrain sample`: from a prompt to printed text."""

from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import torch

from minitrain.common.flags import NOT_NEGATIVE, SEEDS, Range, check_ranges, flag
from minitrain.common.terminal import say, warn
from minitrain.errors import UserError
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.repository import stop_tokens
from minitrain.hub.tokenizer import decode_as_they_come, well_formed
from minitrain.inputs.dataset import describe_lost
from minitrain.sampling import TEMPERATURE, draw
from minitrain.trainer.pretrained import Pretrained

MODEL = "a run, a folder that transformers saved, or a name on the Hugging Face Hub"
REPLY_LENGTH = 500  # tokens


@dataclass(frozen=True)
class SampleConfig:
    """One field for each flag."""

    prompt: str = flag("", "the text to continue (default: a new line)")
    chat: bool = flag(False, "give the prompt as a user's message, and print the reply")
    system: str | None = flag(None, "with --chat, a system message to put first")
    length: int | None = flag(
        None, "the most tokens to write (default: 60, or 500 for bytes or a reply)", NOT_NEGATIVE
    )
    temperature: float = flag(TEMPERATURE, "0 takes the likeliest token", NOT_NEGATIVE)
    top_k: int | None = flag(
        None,
        "draw from only this many of the likeliest tokens",
        Range(lambda x: x >= 1, "1 or more"),
    )
    top_p: float = flag(
        1.0,
        "draw from the fewest tokens that have this much probability",
        Range(lambda x: 0 < x <= 1, "a share above 0 and up to 1"),
    )
    seed: int = flag(0, "another seed gives another sample", SEEDS)


def add_command(commands: Any) -> None:
    parser = commands.add_parser("sample", help="write text or a reply with a trained model")
    parser.set_defaults(command=sample)
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_flags(SampleConfig)


def sample(model: str, **flags: Any) -> None:
    config = SampleConfig(**flags)
    check_ranges(config)
    if config.chat and not config.prompt:
        raise UserError("--chat needs a message to reply to: add --prompt")
    if config.system is not None and not config.chat:
        raise UserError("--system is a message of a chat: add --chat")
    print_sample(Pretrained.named(model), config)


def print_sample(source: Pretrained, config: SampleConfig) -> None:
    """Print the prompt and what the model writes after it, or with `--chat` only the reply."""
    chat = source.chat_format()
    tokenizer, prompt = chat.tokenizer, well_formed(config.prompt)
    if lost := tokenizer.lost_in(prompt):
        warn(describe_lost(lost, "--prompt"))
    if config.chat:
        start = _chat_prompt(source, chat, config)
        print_continuation(source, config, start, shown=[], stops=chat.stop_tokens)
    else:
        given = [int(i) for ids in tokenizer.encode([config.prompt or "\n"]) for i in ids]
        start = tokenizer.start + given or [0]
        stops = stop_tokens(source.conventions(), tokenizer)
        print_continuation(source, config, start, shown=given if prompt else [], stops=stops)


def print_continuation(
    source: Pretrained, config: SampleConfig, start: list[int], shown: list[int], stops: list[int]
) -> None:
    """Print the tokens `shown`, and then those that the model writes after `start`."""
    model, tokenizer = source.model_for_inference(), source.tokenizer()
    usual = REPLY_LENGTH if config.chat else tokenizer.sample_length
    # A model may have more rows than its tokenizer has tokens, since round sizes are faster.
    spare = torch.tensor([*set(range(source.config.vocab_size)) - tokenizer.ids()]).long()
    drawn = draw(
        model,
        torch.tensor(start),
        usual if config.length is None else config.length,
        config.temperature,
        config.seed,
        forbidden=spare,
        top_k=config.top_k,
        top_p=config.top_p,
    )
    tokens = chain(shown, takewhile(lambda token: token not in stops, drawn))
    try:
        for piece in decode_as_they_come(tokenizer, tokens):
            say(piece, end="")
    except FloatingPointError as error:
        raise UserError(
            f"{error}, so {source.source} has diverged: train with a lower --lr"
        ) from None
    say()


def _chat_prompt(source: Pretrained, chat: ChatFormat, config: SampleConfig) -> list[int]:
    """Return the tokens of the chat up to where the reply begins."""
    if not chat.came_with_model:
        warn(f"{source.source} has no chat template, so it may not reply: using the default")
    turns = {"system": config.system, "user": config.prompt}
    try:
        return chat.prompt(
            [{"role": role, "content": well_formed(text)} for role, text in turns.items() if text]
        )
    except ValueError as error:
        raise UserError(f"cannot chat with {source.source}: {error}") from None
