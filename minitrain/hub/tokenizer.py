"""From text to tokens and back: bytes for a new model, and its own tokenizer for a trained one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from minitrain.chat import Span
from minitrain.common.extras import optional
from minitrain.data import decode
from minitrain.errors import UserError

END_OF_TEXT = "<|endoftext|>"
SPACE = "\u2581"  # as SentencePiece spells it
CUT_AFTER = 50_000  # characters, since a tokenizer takes far more memory than its text


class Bytes:
    """Each byte of UTF-8 is a token."""

    unit, dtype, sample_length = "bytes", torch.uint8, 500

    def __init__(self) -> None:
        self.control_tokens: dict[str, int] = {}
        self.added_tokens: set[str] = set()
        self.start: list[int] = []
        self.sentencepiece: Path | None = None

    def encode(self, pieces: Iterable[str]) -> Iterator[NDArray[np.integer]]:
        for piece in pieces:
            yield np.frombuffer(piece.encode(errors="surrogateescape"), np.uint8)

    def locate(
        self, text: str, as_text: bool = False, is_start: bool = True
    ) -> tuple[list[int], list[Span]]:
        """Return the tokens, and the characters that each came from."""
        spans = [(i, i + 1) for i, character in enumerate(text) for _ in character.encode()]
        return list(text.encode()), spans

    def lost_in(self, text: str) -> Counter[str]:
        """Count the characters that there is no token for."""
        return Counter()

    def decode(self, tokens: torch.Tensor) -> str:
        return decode(tokens)

    def ids(self) -> set[int]:
        return set(range(256))

    def id_of(self, token: str) -> int | None:
        """Return the id of a special token. Bytes have none."""
        return None

    def to_json(self) -> str:
        """Describe it as a byte-pair tokenizer that has no pairs."""
        tokenizers = optional("tokenizers")
        # Such a tokenizer spells a byte as itself if that prints, or else as a letter after 255.
        letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        stand_ins = iter(sorted(letter for letter in letters if ord(letter) > 255))
        vocabulary = {chr(b) if chr(b) in letters else next(stand_ins): b for b in range(256)}
        return _byte_pairs(tokenizers.models.BPE(vocabulary, [])).to_str()


class BytePairs:
    """A tokenizer of Hugging Face's, in which a token is a common run of bytes."""

    unit, dtype, sample_length = "tokens", torch.int32, 60

    def __init__(self, *files: Path, added: dict[str, int] | None = None) -> None:
        """Read a tokenizer.json, or a vocab.json and a merges.txt with the tokens `added` later."""
        tokenizers = optional("tokenizers")
        try:
            if len(files) == 1:
                self._tokenizer = tokenizers.Tokenizer.from_file(str(*files))
            else:
                self._tokenizer = _byte_pairs(tokenizers.models.BPE.from_file(*map(str, files)))
                if self._tokenizer.token_to_id(END_OF_TEXT) is not None:
                    self._tokenizer.add_special_tokens([END_OF_TEXT])
                if added:
                    self._tokenizer.add_tokens(sorted(added, key=added.__getitem__))
        except Exception as error:  # it raises nothing narrower
            raise UserError(f"cannot read {files[0]} ({error}): restore it") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = 1 + max(self.ids())
        known = self._tokenizer.get_added_tokens_decoder()
        self.control_tokens = {token.content: i for i, token in known.items() if token.special}
        self.added_tokens = {token.content for token in known.values() if token.content.strip()}
        self.sentencepiece: Path | None = None  # the same in its first form, which llama.cpp reads
        probe = self._tokenizer.encode("a")
        # What it puts before every text, such as Llama's <|begin_of_text|>.
        self.start: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        self._is_lost: dict[str, bool] = {}

    @property
    def is_sentencepiece(self) -> bool:
        return getattr(self._tokenizer.model, "byte_fallback", False) and bool(self.id_of(SPACE))

    def mark_spaces(self, settings: dict[str, Any]) -> None:
        """Follow a tokenizer_config.json on where a SentencePiece tokenizer adds a space.

        transformers' `LlamaTokenizer` does that too, whatever tokenizer.json says.
        """
        if not str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
            return
        scheme = "always" if settings.get("legacy") else "first"
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        marker = optional("tokenizers").pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        self._tokenizer.normalizer, self._tokenizer.pre_tokenizer = None, marker

    def encode(self, pieces: Iterable[str]) -> Iterator[NDArray[np.integer]]:
        # Some tokenizers put a space before a text. A word in front, whose tokens we then drop,
        # keeps them from doing that to each of its later pieces.
        lead = ""
        for text in _cut_between_words(pieces):
            tokens, dropped = (self._ids_of(words) for words in (lead + text, lead))
            yield np.array(tokens[len(dropped) :], np.int32)
            lead = "a"

    def _ids_of(self, text: str) -> list[int]:
        return self._tokenizer.encode(well_formed(text), add_special_tokens=False).ids

    def locate(
        self, text: str, as_text: bool = False, is_start: bool = True
    ) -> tuple[list[int], list[Span]]:
        """With `as_text`, the spelling of a control token is tokenized like any other text.

        Unless it `is_start`, the text follows a control token, and gets no space of a first word.
        """
        marker = self._tokenizer.pre_tokenizer
        omits_space = not is_start and getattr(marker, "prepend_scheme", None) == "first"
        self._tokenizer.encode_special_tokens = as_text
        if omits_space:
            marker.prepend_scheme = "never"
        try:
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
        finally:
            self._tokenizer.encode_special_tokens = False
            if omits_space:
                marker.prepend_scheme = "first"
        return encoding.ids, encoding.offsets

    def lost_in(self, text: str) -> Counter[str]:
        characters = set(text)
        for character in characters - self._is_lost.keys():
            ids, _ = self.locate(character)
            # Without its control tokens, so that one which stands for "unknown" leaves nothing.
            back = self._tokenizer.decode(ids)
            is_there = bool(ids) if character.isspace() else back and "\ufffd" not in back
            self._is_lost[character] = not is_there and back != character
        return Counter({c: text.count(c) for c in characters if self._is_lost[c]})

    def decode(self, tokens: torch.Tensor) -> str:
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)

    def ids(self) -> set[int]:
        return set(self._tokenizer.get_vocab().values())

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def to_json(self) -> str:
        return self._tokenizer.to_str()


Tokenizer = Bytes | BytePairs


def decode_as_they_come(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """Yield the text in pieces. A character waits until the last of its bytes has come."""

    def text_of(ids: list[int]) -> str:
        return tokenizer.decode(torch.tensor(ids))

    before: list[int] = []  # some tokenizers spell a token differently at the start of a text
    waiting: list[int] = []
    shown = 0  # characters
    for token in tokens:
        waiting.append(token)
        text = text_of(before + waiting)
        whole = text.rstrip("\ufffd")
        yield whole[shown:]
        shown = max(shown, len(whole))
        if whole == text:
            before, waiting, shown = waiting, [], len(text_of(waiting))
    yield text_of(before + waiting)[shown:]


def well_formed(text: str) -> str:
    """A command line can hold bytes that are not UTF-8. They become U+FFFD."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _byte_pairs(model: object) -> Any:
    tokenizers = optional("tokenizers")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """No token runs from a word into the space after it, so a cut there changes none."""
    waiting = ""
    for piece in (
        text[i : i + CUT_AFTER] for text in pieces for i in range(0, len(text), CUT_AFTER)
    ):
        cut = re.search(r"\w(?=[ \n])", piece) or re.search(r"\S(?=[ \n])", piece)
        if cut and len(waiting) >= CUT_AFTER:
            yield waiting + piece[: cut.end()]
            waiting, piece = "", piece[cut.end() :]
        waiting += piece
    yield waiting
