"""What each command does, once its flags have been parsed."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minitrain.architectures import architecture_of
from minitrain.errors import UserError
from minitrain.files import emptied_on_failure, is_vacant, write_text
from minitrain.hub.adapter import export_adapter
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.configs import read_json
from minitrain.hub.conventions import stopping_at
from minitrain.hub.export import export_model, other_files
from minitrain.hub.repository import Repository
from minitrain.hub.tokenizer import Bytes
from minitrain.inputs.dataset import Reading
from minitrain.planner import report
from minitrain.planner.architecture import trainable_source
from minitrain.planner.estimate import estimate_all
from minitrain.planner.question import Question
from minitrain.terminal import say, warn
from minitrain.trainer import compare as comparison
from minitrain.trainer.adapters import trained_parameters
from minitrain.trainer.allocator import trim
from minitrain.trainer.evaluation import evaluate_file
from minitrain.trainer.fit import explaining_memory
from minitrain.trainer.job import Finished, run_job
from minitrain.trainer.ladder_command import ONLY_FOR_LADDER, run_ladder
from minitrain.trainer.loading import empty_model
from minitrain.trainer.options import spelled
from minitrain.trainer.pretrained import Pretrained, base_of
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.setup import with_data
from minitrain.trainer.writing import Writer

SLOW_SAMPLE = 20  # tokens, if for each all the weights are read from the disk, or decoded


def train(resume: bool = False, **flags: Any) -> None:
    if finished := run_job(flags, resume):
        show_results(finished)


def show_results(finished: Finished) -> None:
    from minitrain.trainer.pictures import save_losses  # late, since matplotlib is slow to load

    run, question = finished
    metrics = run.metrics()
    save_losses(metrics, run.plot_file)
    before, after = metrics[0].get("val_loss_before"), metrics[-1].get("val_loss")
    if after is None:
        say("\nThere was nothing to validate on. A sample:\n")
    else:
        change = "" if before is None else f" (before → after: {before:.4f} → {after:.4f})"
        say(f"\nValidation loss {after:.4f}{change}. A sample:\n")
    trim()  # what training has freed, before the model is read again
    source, settings = Pretrained(str(run.path)), run.settings("train")
    length = SLOW_SAMPLE if settings.offload or settings.quantize else None
    if question:
        Writer(length=length, temperature=0).continue_from(
            source, question, question, source.chat_format().stop_tokens
        )
    else:
        Writer(prompt="def " if settings.data is None else "", length=length).write(source)
    say(f"\nThe weights, the metrics and {run.plot_file.name} are in {run.path}")


def evaluate(
    model: str,
    data: str,
    as_json: bool = False,
    context: int | None = None,
    device: str | None = None,
    **reading: Any,
) -> None:
    source = Pretrained.named(model)
    figures, notes = evaluate_file(source, data, Reading(**reading), context, device)
    for note in notes:
        warn(note)
    examples = f" in {figures['examples']:,} example(s)" if "examples" in figures else ""
    in_words = f"Loss {figures['loss']:.4f} on {figures['tokens']:,} target tokens{examples}"
    say(json.dumps(figures) if as_json else f"{in_words} of {data}")


def sample(model: str, **flags: Any) -> None:
    Writer(**flags).write(Pretrained.named(model))


def export(run: Path, folder: Path, adapter: bool = False) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} is not an empty folder: choose another, or remove it")
    trained = RunFolder(run)
    config, request = trained.model_config(), trained.settings("request")
    if adapter and not request.lora:
        raise UserError(f"{run} was trained without --lora, so it has no adapter: omit --adapter")
    weights = trained.weights() if adapter else Pretrained(str(run)).weights()
    chat = ChatFormat(trained.tokenizer(), trained.conventions())
    spelling, tokenizer = architecture_of(config).hub, chat.tokenizer.to_json()
    conventions = trained.conventions()
    if chat.has_own_end_of_turn:
        conventions = stopping_at(chat.stop_tokens, conventions)
    with emptied_on_failure(folder):
        if adapter:
            base = _name_of_base(trained)
            tensors = {
                name: weights.read(name) for name in trained_parameters(config, request.lora)
            }
            texts = other_files(config, spelling, tokenizer, conventions)
            export_adapter(tensors, base, request.base_revision, spelling, texts, folder)
        else:
            export_model(empty_model(config), spelling, tokenizer, folder, conventions, weights)
        if trained.sentencepiece_file.exists():
            shutil.copyfile(trained.sentencepiece_file, folder / trained.sentencepiece_file.name)
    if not adapter:
        say(f"transformers can now load {folder}, with AutoModelForCausalLM and AutoTokenizer")
        return
    onto = f"an export of {base}" if RunFolder(Path(base)).metrics_file.exists() else base
    how = ", loaded in NF4 with bitsandbytes" if request.quantize else ""
    say(f"peft can now load {folder}, with PeftModel.from_pretrained, onto {onto}{how}")
    if chat.has_own_end_of_turn:  # peft does not read the settings in the adapter's folder
        say(f"Give `generate` eos_token_id={chat.stop_tokens}, or it will not stop after a reply")


def _name_of_base(run: RunFolder) -> str:
    request = run.settings("request")
    place = request.init_from or ""
    if RunFolder(Path(place)).earlier_results():  # a run that has been made longer since
        return base_of(run)[0]
    return place if Path(place).is_absolute() else Repository(place).hub_name


def compare(ladder: bool = False, **flags: Any) -> None:
    if ladder:
        return compare_rungs(**flags)
    if name := next((name for name in ONLY_FOR_LADDER if name in flags), None):
        raise UserError(f"{spelled(name, flags[name])} is for the ladder: add --ladder")
    request = replace(comparison.DEFAULTS, **flags)
    ranks = comparison.make_sides(request)["plain"].ranks_in_words  # which checks the flags
    request, corpus = with_data(request, ChatFormat(Bytes(), {}), flags)
    corpus.held_out()
    title = f"{request.model.parameter_count:,} parameters, {request.steps} steps, {ranks}"
    sides = comparison.make_sides(request)
    folder = RunFolder.create(request, sides["all together"], prefix="compare-").path
    with emptied_on_failure(folder), explaining_memory(sides["plain"]):
        say("\n".join([f"Training {len(sides)} ways: {title}", *corpus.notes]))
        outcomes = comparison.run_sides(sides, corpus)
    from minitrain.trainer.pictures import save_comparison

    figures = {name: asdict(outcome) for name, outcome in outcomes.items()}
    write_text(folder / "compare.json", json.dumps(figures, indent=2) + "\n")
    save_comparison(figures, title, folder / "compare.png")
    say(f"{comparison.table(outcomes)}\n\ncompare.json and compare.png are in {folder}")


def compare_rungs(**flags: Any) -> None:
    folder = run_ladder(**flags)
    from minitrain.trainer.pictures import save_ladder

    save_ladder(read_json(folder / "ladder.json"), folder / "ladder.png")
    say(f"ladder.json and ladder.png are in {folder}")


def plan(
    as_json: bool = False, plot: Path | None = None, every_mix: bool = False, **flags: Any
) -> None:
    question = Question(**flags)
    job = question.job()
    source = trainable_source(question.model, job.model.config.context)
    estimates = estimate_all(job)
    if plot is not None:
        from minitrain.planner.picture import save_estimates

        save_estimates(job, estimates, plot)
    if as_json:
        say(report.as_json(job, estimates, source))
    else:
        say(report.as_text(job, estimates, source, every_mix))
