"""All that a run needs, found and checked before a rank starts or a folder is made."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from datetime import date
from pathlib import Path
from typing import Any

from minitrain.errors import UserError
from minitrain.hub.architectures import DEFAULT, name_of
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.repository import Conventions
from minitrain.hub.tokenizer import Bytes, Tokenizer
from minitrain.hub.weights import Weights
from minitrain.inputs.dataset import Corpus, DataFile, Reading, context_for, make_corpus
from minitrain.inputs.records import Chat
from minitrain.inputs.tokens import Examples
from minitrain.parallel.materialise import Init
from minitrain.trainer.checkpoint import Checkpoint, checkpoints_in, step_of
from minitrain.trainer.config import SHAPE, TrainConfig, resolve
from minitrain.trainer.dashboard import writer_class
from minitrain.trainer.disk_use import check_disk
from minitrain.trainer.fit import check_fit
from minitrain.trainer.machine import bf16_notes
from minitrain.trainer.max_memory import choose, limit_of
from minitrain.trainer.pretrained import Pretrained, base_of, check_end_can_be_learned, checksum_of
from minitrain.trainer.resume import (
    check_continues,
    check_nothing_is_lost,
    check_same_shape,
    portable,
    resumed_request,
)
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.run_peak import bytes_at_start

FINE_TUNING_LR = 1e-4  # the default for a new model would wreck a trained one
LORA_LR = 1e-3  # an adapter starts from nothing, and has far fewer ways to move
FINE_TUNING_EPOCHS = 3  # more, and a trained model learns its data by heart
FINE_TUNING_CONTEXT = 512  # most chats fit it, and it fits a laptop
GIVEN_TO_EVERY_MODEL = (*SHAPE, "vocab_size", "context", "dropout")


@dataclass(frozen=True)
class Setup:
    request: TrainConfig  # with None where the machine and the number of ranks decide
    config: TrainConfig
    tokenizer: Tokenizer
    conventions: Conventions
    corpus: Corpus
    init: Init | None  # None for random weights. With LoRA, the checkpoint has only the adapter.
    checkpoint: Checkpoint | None
    notes: list[str]  # to print before the first step

    @property
    def done(self) -> int:
        """The steps that earlier sittings have saved."""
        return self.checkpoint.step if self.checkpoint else 0


def prepare(flags: dict[str, Any], earlier: RunFolder | None) -> Setup:
    """Prepare a new run, or the rest of the `earlier` one. Raise `UserError` if it cannot be."""
    if {"steps", "epochs"} <= flags.keys():
        raise UserError("--steps and --epochs both say how long to train: omit one")
    request = resumed_request(earlier, flags) if earlier else TrainConfig(**flags)
    saved = checkpoints_in(earlier.checkpoint_folder) if earlier else []
    source = None
    if request.init_from is not None and not saved:
        source = Pretrained(request.init_from)
        request = fitted_to(source, request, given=vars(request) if earlier else flags)
        if request.lora:
            source.check_will_last()
    _check_early(request)
    if request.tensorboard:
        writer_class()

    origin = source or (earlier if saved else None)
    tokenizer, conventions = (origin.tokenizer(), origin.conventions()) if origin else (Bytes(), {})
    today = date.fromisoformat(request.today) if request.today else None
    chat = ChatFormat(tokenizer, conventions, today, old_rules=bool(saved) and request.rules == 1)
    # A chunk decides the last bits, so a resumed run keeps even the lack of one.
    given = {"loss_chunk", "context"} if earlier else set(flags)
    request, corpus = with_data(request, chat, given)
    if corpus.has_examples:
        conventions = chat.conventions_after(has_chats=Chat in corpus.kinds)
    per_epoch = corpus.training.steps_per_epoch(request.batch_size, request.context)
    # A text can be so long that even one epoch would take weeks.
    is_short = (
        isinstance(corpus.training, Examples) or FINE_TUNING_EPOCHS * per_epoch < request.steps
    )
    if source and is_short and not earlier and not {"steps", "epochs"} & flags.keys():
        request = replace(request, epochs=FINE_TUNING_EPOCHS)
    if request.epochs:
        request = replace(request, steps=math.ceil(round(request.epochs * per_epoch, 6)) or 1)
    if earlier and saved and request.steps == step_of(saved[-1]):
        # Only the last validation is left, which must be in the precision of the training.
        request = replace(request, precision=earlier.settings("train").precision)
    request = replace(request, epochs=None)
    if request.offload:
        request = replace(request, offload=str(Path(request.offload).expanduser().absolute()))
    config = _settled(request, given)

    if earlier:
        check_nothing_is_lost(earlier, config.steps)
    notes, checkpoint = bf16_notes(config.device) if "bf16" in config.precision else [], None
    weights: Weights | None
    if config.offload:
        run = earlier.path if earlier else Path(config.out or "runs")
        notes += check_disk(config, run, step_of(saved[-1]) if saved else 0, len(saved))
    if earlier and saved:
        checkpoint = Checkpoint(saved[-1])
        check_continues(earlier, checkpoint, config, corpus)
        weights = base_of(earlier, request.init_from)[1] if config.lora else checkpoint.weights
    else:
        weights = source.weights() if source else None
    if source and weights and config.lora:
        if corpus.has_replies:
            check_end_can_be_learned(source, weights, chat)
        base: dict[str, Any] = {"base_checksum": checksum_of(weights, source.config)}
        base["base_revision"] = source.files.revision
        request, config = replace(request, **base), replace(config, **base)

    paths: dict[str, Any] = {
        name: portable(getattr(request, name)) for name in ("data", "val_data", "init_from")
    }
    parts = replace(request, **paths), config, tokenizer, conventions, corpus
    return Setup(*parts, weights.fill if weights else None, checkpoint, notes)


def _check_early(request: TrainConfig) -> None:
    """Refuse what no data could mend, as reading it can take long."""
    shortest = resolve(replace(request, longest=1))
    if request.max_memory is None:
        check_fit(shortest)
    else:  # its refusal names the least size that would do, which needs the true length
        limit_of(request.max_memory)
        bytes_at_start()  # while no data is in memory


def _settled(request: TrainConfig, given: Collection[str]) -> TrainConfig:
    config = resolve(request) if request.max_memory is None else choose(request, given)
    check_fit(config)
    return config


def with_data(
    request: TrainConfig, chat: ChatFormat, given: Collection[str] = ()
) -> tuple[TrainConfig, Corpus]:
    """Tokenize the data, and fill in the settings that follow from it and were not `given`."""
    reading = Reading(request.encoding, request.data_format, request.columns)
    data, unseen = DataFile("--data", request.data, reading, chat, request.val_data), None
    if not data.has_examples:
        _settled(replace(request, longest=None), given)  # before a large text is tokenized
    if request.val_data is not None:
        unseen = DataFile("--val-data", request.val_data, reading, chat, request.data)
        unseen.tokenize(whole=True)
    data.tokenize()
    files, context = [data, unseen] if unseen else [data], request.context
    if "context" not in given:
        context = context_for(files, context, request.positions)
    corpus = make_corpus(data, unseen, chat, context)
    has_records = any(file.has_examples for file in files)
    return replace(
        request,
        context=context,
        data_format="auto" if has_records else "text",
        longest=corpus.longest,
        today=chat.today.isoformat() if has_records and chat.tells_the_date else None,
        rules=1 if chat.old_rules else 2,
    ), corpus


def fitted_to(source: Pretrained, request: TrainConfig, given: dict[str, Any]) -> TrainConfig:
    model = source.config
    check_same_shape(given, model, f"{source.source} has")
    if name_of(model) != DEFAULT:  # a GPT-2 keeps the defaults of a new model
        request = replace(request, context=FINE_TUNING_CONTEXT, dropout=model.dropout)
    context = given.get("context", min(request.context, model.context))
    if context > model.context:
        raise UserError(
            f"--context is {context}, but {source.source} takes at most {model.context}"
        )
    shape: dict[str, Any] = {name: getattr(model, name) for name in SHAPE}
    return replace(
        request,
        **shape,
        architecture=name_of(model),
        kv_heads=None,
        model_options={
            field.name: getattr(model, field.name)
            for field in fields(model)
            if field.name not in GIVEN_TO_EVERY_MODEL
            and getattr(model, field.name) != field.default
        },
        vocab_size=model.vocab_size,
        positions=model.context,
        context=context,
        dropout=given.get("dropout", request.dropout),
        lr=given.get("lr", LORA_LR if request.lora else FINE_TUNING_LR),
    )
