"""What each command does, once its flags have been parsed."""

import json
import math
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minitrain.architectures import architecture_of
from minitrain.errors import UserError
from minitrain.files import is_vacant
from minitrain.hub.export import export_model
from minitrain.hub.tokenizer import Bytes
from minitrain.planner import report
from minitrain.planner.estimate import estimate_all
from minitrain.planner.question import Question
from minitrain.sampling import TEMPERATURE, generate
from minitrain.terminal import printable
from minitrain.trainer import compare as comparison
from minitrain.trainer.config import check_seed
from minitrain.trainer.job import run_job
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.text import tokenize


def train(resume: bool = False, **flags: Any) -> None:
    if run := run_job(flags, resume):
        show_results(run)


def show_results(run: RunFolder) -> None:
    from minitrain.trainer.pictures import save_losses  # late, since matplotlib is slow to load

    metrics = run.metrics()
    save_losses(metrics, run.plot_file)
    print(f"\nValidation loss {metrics[-1]['val_loss']:.4f}. A sample:\n")
    sample(run.path, prompt="def " if run.settings("train").data is None else "")
    print(f"\nThe weights, the metrics and {run.plot_file.name} are in {run.path}")


def sample(
    run: Path,
    prompt: str = "",
    length: int | None = None,
    temperature: float = TEMPERATURE,
    seed: int = 0,
) -> None:
    if length is not None and length < 0:
        raise UserError(f"--length is {length}: use 0 or more")
    if not 0 <= temperature < math.inf:
        raise UserError(f"--temperature is {temperature}: use 0 or more")
    check_seed(seed)
    model, tokenizer = RunFolder(run).load_model(), RunFolder(run).tokenizer()
    start = torch.tensor(np.concatenate([*tokenizer.encode([prompt or "\n"])]).tolist() or [0])
    length = tokenizer.sample_length if length is None else length
    tokens = generate(model, start, length, temperature, seed)
    print(printable(tokenizer.decode(tokens if prompt else tokens[len(start) :])))


def export(run: Path, folder: Path) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} is not an empty folder: choose another, or remove it")
    trained = RunFolder(run)
    spelling = architecture_of(trained.model_config()).hub
    export_model(trained.load_model(), spelling, trained.tokenizer().to_json(), folder)
    print(f"transformers can now load {folder}, with AutoModelForCausalLM and AutoTokenizer")


def compare(**flags: Any) -> None:
    request = replace(comparison.DEFAULTS, **flags)
    sides = comparison.make_sides(request)
    parameters, ranks = request.model.parameter_count, sides["plain"].ranks_in_words
    title = f"{parameters:,} parameters, {request.steps} steps, {ranks}"
    with tempfile.TemporaryDirectory(prefix="minitrain-", ignore_cleanup_errors=True) as scratch:
        corpus = tokenize(request.text, Bytes(), request.context, Path(scratch))
        folder = RunFolder.create(request, sides["all together"], prefix="compare-").path
        print(f"Training {len(sides)} ways: {title}", *corpus.notes, sep="\n", flush=True)
        outcomes = comparison.run_sides(sides, corpus)
    print(comparison.table(outcomes))
    from minitrain.trainer.pictures import save_comparison

    figures = {name: asdict(outcome) for name, outcome in outcomes.items()}
    (folder / "compare.json").write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
    save_comparison(figures, title, folder / "compare.png")
    print(f"\ncompare.json and compare.png are in {folder}")


def plan(as_json: bool = False, plot: Path | None = None, **flags: Any) -> None:
    job = Question(**flags).job()
    estimates = estimate_all(job)
    if plot is not None:
        from minitrain.planner.picture import save_estimates

        save_estimates(job, estimates, plot)
    print(report.as_json(job, estimates) if as_json else printable(report.as_text(job, estimates)))
