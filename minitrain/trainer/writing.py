"""`minitrain sample`: from a prompt to printed text."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, takewhile

import torch

from minitrain.errors import UserError
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.conventions import stop_tokens
from minitrain.hub.tokenizer import decode_as_they_come, well_formed
from minitrain.inputs.dataset import describe_lost
from minitrain.sampling import TEMPERATURE, draw
from minitrain.terminal import say, warn
from minitrain.trainer.config_checks import check_seed
from minitrain.trainer.options import flag
from minitrain.trainer.pretrained import Pretrained

REPLY_LENGTH = 500


@dataclass(frozen=True)
class Writer:
    """One field for each flag."""

    prompt: str = flag("", str, "the text to continue (default: a new line)")
    chat: bool = flag(False, bool, "give the prompt as a user's message, and print the reply")
    system: str | None = flag(None, str, "with --chat, a system message to put first")
    length: int | None = flag(
        None, int, "the most tokens to write (default: 60, or 500 for bytes or a reply)"
    )
    temperature: float = flag(TEMPERATURE, float, "0 takes the likeliest token")
    top_k: int | None = flag(None, int, "draw from only this many of the likeliest tokens")
    top_p: float = flag(1.0, float, "draw from the fewest tokens that have this much probability")
    seed: int = flag(0, int, "another seed gives another sample")

    def __post_init__(self) -> None:
        if self.length is not None and self.length < 0:
            raise UserError(f"--length is {self.length}: use 0 or more")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature is {self.temperature}: use 0 or more")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"--top-k is {self.top_k}: use 1 or more")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p is {self.top_p}: use a share above 0 and up to 1")
        if self.chat and not self.prompt:
            raise UserError("--chat needs a message to reply to: add --prompt")
        if self.system is not None and not self.chat:
            raise UserError("--system is a message of a chat: add --chat")
        check_seed(self.seed)

    def write(self, source: Pretrained) -> None:
        chat = source.chat_format()
        tokenizer, prompt = chat.tokenizer, well_formed(self.prompt)
        if lost := tokenizer.lost_in(prompt):
            warn(describe_lost(lost, "--prompt"))
        if self.chat:
            self.continue_from(source, self._opening(source, chat), [], chat.stop_tokens)
        else:
            given = [int(i) for ids in tokenizer.encode([self.prompt or "\n"]) for i in ids]
            stops = stop_tokens(source.conventions(), tokenizer)
            shown = given if prompt else []
            self.continue_from(source, tokenizer.start + given or [0], shown, stops)

    def continue_from(
        self, source: Pretrained, start: list[int], shown: Iterable[int], stops: list[int]
    ) -> None:
        """Print the tokens `shown`, and then those that the model writes after `start`."""
        model, tokenizer = source.model_for_inference(), source.tokenizer()
        usual = REPLY_LENGTH if self.chat else tokenizer.sample_length
        # A model may have more rows than its tokenizer has tokens, since round sizes are faster.
        spare = torch.tensor([*set(range(source.config.vocab_size)) - tokenizer.ids()]).long()
        drawn = draw(
            model,
            torch.tensor(start),
            usual if self.length is None else self.length,
            self.temperature,
            self.seed,
            forbidden=spare,
            top_k=self.top_k,
            top_p=self.top_p,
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

    def _opening(self, source: Pretrained, chat: ChatFormat) -> list[int]:
        if not chat.came_with_model:
            warn(f"{source.source} has no chat template, so it may not reply: using the default")
        turns = {"system": self.system, "user": self.prompt}
        try:
            return chat.prompt(
                [{"role": r, "content": well_formed(text)} for r, text in turns.items() if text]
            )
        except ValueError as error:
            raise UserError(f"cannot chat with {source.source}: {error}") from None
