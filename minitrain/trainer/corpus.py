"""A run's data, in two parts: one to learn from, and one to tell whether that has worked."""

import hashlib
from dataclasses import dataclass

from minitrain.errors import UserError
from minitrain.hub.chat_format import ChatFormat
from minitrain.inputs.records import Chat
from minitrain.trainer.data_files import DataFile
from minitrain.trainer.examples import Examples, WholeExamples, counted, marked
from minitrain.trainer.text import Stream


@dataclass(frozen=True)
class Corpus:
    name: str
    size: str  # in words
    training: Stream | Examples
    validation: Stream | Examples | None  # None if nothing can be spared
    checksum: str
    notes: list[str]
    kinds: set[type]  # of the records that are learned from

    @property
    def has_examples(self) -> bool:
        return isinstance(self.training, Examples) or isinstance(self.validation, Examples)

    @property
    def has_replies(self) -> bool:
        return bool(self.kinds - {str})

    @property
    def longest(self) -> int | None:
        """The most tokens in a sequence, if all sequences are examples."""
        parts = self.training, self.validation or self.training
        longest = [part.longest for part in parts if isinstance(part, Examples)]
        return max(longest) if len(longest) == len(parts) else None

    def held_out(self) -> Stream | Examples:
        """Return the validation data, for a command that cannot do without."""
        if self.validation is None:
            raise UserError(f"{self.name} has no example to spare for validation: give ten or more")
        return self.validation

    def question(self) -> list[int]:
        """Return an example up to its first target, or nothing for a text."""
        if not isinstance(examples := self.validation or self.training, Examples):
            return []
        tokens, is_target = examples[0]
        return tokens[: is_target.index(True, 1)]


def make_corpus(data: DataFile, unseen: DataFile | None, chat: ChatFormat, context: int) -> Corpus:
    """Without `unseen`, the last tenth of `data` is for validation."""
    whole = data.fitted(context)
    training, held_out = (whole, unseen.fitted(context)) if unseen else whole.split()
    if (
        isinstance(training, Stream)
        and min(len(training), len(training if unseen else held_out)) <= context
    ):
        raise UserError(
            f"{data.name} is too short, with {whole}: give --data at least "
            f"{(1 if unseen else 10) * context + 1:,}, or use a smaller --context"
        )
    notes, checksum = list(data.notes), whole.checksum
    if unseen:
        notes += unseen.notes
        checksum = hashlib.sha256((checksum + held_out.checksum).encode()).hexdigest()

    validation = _not_trained_on(held_out, training) if unseen or data.has_examples else held_out
    if validation is None and unseen and not chat.old_rules:
        raise UserError(
            f"{unseen.name} is part of {data.name}, so the model would be validated on what it has "
            "learned: take it out of --data, or omit --val-data"
        )
    if validation is None:
        notes.append("Not validating, as no example can be spared: add --val-data")
    elif unseen:
        notes.append(f"Validating on {validation} of {unseen.name}")
    elif data.has_examples:
        notes.append(f"Keeping the last {validation} for validation")
    if validation and (repeats := len(held_out) - len(validation)):
        notes.append(f"That is without {counted(repeats, 'example')} that the training has too")

    size, kinds = str(whole), data.tokens.kinds if isinstance(data.tokens, WholeExamples) else set()
    if isinstance(training, Examples):
        size += f" ({len(data.tally.cut):,} cut, {data.tally.dropped:,} dropped)"
        if kinds - {str} and not chat.old_rules and not chat.ends_replies:
            raise UserError(
                "no token ends a reply in this model's format, so it would never learn to stop: "
                "give it an eos token, and have its chat template write that after each reply"
            )
        if Chat in kinds and not chat.came_with_model:
            notes.append("The model came with no chat template, so it gets minitrain's default")
        notes.append(f"The first, with [[its targets]]:\n\n{marked(training[0], chat.tokenizer)}\n")
    return Corpus(data.name, size, training, validation, checksum, notes, kinds)


def _not_trained_on(
    held_out: Stream | Examples, training: Stream | Examples
) -> Stream | Examples | None:
    if isinstance(held_out, Examples) and isinstance(training, Examples):
        return held_out.without(training) or None
    if isinstance(held_out, Stream) and isinstance(training, Stream):
        return None if training.includes(held_out) else held_out
    return held_out
