"""What a run writes into its folder, in an order that keeps the folder true at every moment.

Resuming changes nothing for good until there is a new checkpoint. So a run that is refused, fails
or diverges before then leaves the settings and the model as they were.
"""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from torch import Tensor

from minitrain.files import atomically, flush, remove, rename, write_text
from minitrain.hub.loading import trained_parameters
from minitrain.hub.repository import Conventions
from minitrain.hub.tokenizer import Tokenizer
from minitrain.hub.weights import write_model
from minitrain.trainer.checkpoint import checkpoints_in, save_checkpoint
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Records:
    run: RunFolder
    request: TrainConfig
    config: TrainConfig

    def start(self, tokenizer: Tokenizer, conventions: Conventions) -> None:
        """Begin at step 1. If there are older settings, no saved weights were trained with them."""
        self._adopt_settings()
        self.run.save_tokenizer(tokenizer, conventions)

    @contextmanager
    def going_on_after(self, step: int) -> Iterator[None]:
        """Cut the log back to `step`, and put it back if the block fails with nothing saved."""
        log, saved = self._read_log(), checkpoints_in(self.run.checkpoint_folder)
        self._write_log(_lines_up_to(step, log))
        try:
            yield
        except BaseException:
            if saved and saved == checkpoints_in(self.run.checkpoint_folder):
                write_text(self.run.metrics_file, log)
            raise

    def log(self, figures: dict[str, Any]) -> None:
        with self.run.metrics_file.open("ab") as file:
            file.write(_line(figures).encode())

    def save_checkpoint(
        self, step: int, groups: Iterable[dict[str, Tensor]], state: dict[str, Any]
    ) -> None:
        flush(self.run.metrics_file)  # the log must never be behind a checkpoint
        save_checkpoint(self.run.checkpoint_folder, step, groups, state, self._adopt_settings)

    def finish(self, val_loss: float | None, weights: Iterable[dict[str, Tensor]]) -> None:
        run, step = self.run, self.config.steps
        lines = _lines_up_to(step, self._read_log())
        last = lines.pop() if lines and lines[-1]["step"] == step else {"step": step}
        result = {} if val_loss is None else {"val_loss": val_loss}
        if (
            last.keys() >= result.keys()
            and run.weights_file.exists()
            and run.finished_step() == step
        ):
            return  # it was finished before this sitting
        self._adopt_settings()
        self._write_log([*lines, last | result])
        with atomically(run.weights_file) as draft:
            like = trained_parameters(self.config.model, self.config.lora)
            write_model(draft, like, weights, step=str(step))

    def _adopt_settings(self) -> None:
        """A finished run becomes unfinished here."""
        for model in filter(Path.is_file, [self.run.weights_file, self.run.earlier_weights_file]):
            self._set_aside(model)
        remove(self.run.plot_file)
        self.run.save_settings(self.request, self.config)

    def _set_aside(self, model: Path) -> None:
        """Keep a finished model as a run of its own. More steps may make it worse."""
        run = self.run
        step = run.finished_step() or run.settings("train").steps
        names = chain([f"step-{step:06}"], (f"step-{step:06}-{n}" for n in count(2)))
        places = (RunFolder(run.finished_folder / name) for name in names)
        kept = next(place for place in places if not place.weights_file.exists())
        kept.path.mkdir(parents=True, exist_ok=True)
        files = run.config_file, run.tokenizer_file, run.sentencepiece_file, run.conventions_file
        for file in filter(Path.is_file, [*files, run.plot_file]):
            with atomically(kept.path / file.name) as draft:
                shutil.copyfile(file, draft)
        write_text(kept.metrics_file, "".join(map(_line, _lines_up_to(step, self._read_log()))))
        rename(model, kept.weights_file)  # last, so that it is always in a whole run

    def _read_log(self) -> str:
        path = self.run.metrics_file
        return path.read_bytes().decode(errors="replace") if path.exists() else ""

    def _write_log(self, lines: list[dict[str, Any]]) -> None:
        write_text(self.run.metrics_file, "".join(map(_line, lines)))


def _lines_up_to(step: int, log: str) -> list[dict[str, Any]]:
    kept = []
    for line in log.splitlines():
        with suppress(ValueError, KeyError, TypeError):  # a crash can leave half a line
            figures = json.loads(line)
            if figures["step"] <= step:
                kept.append(json.loads(_line(figures)))  # or a figure is no number
    return kept


def _line(figures: dict[str, Any]) -> str:
    """JSON has no NaN."""
    valid = {name: x if x is not None and math.isfinite(x) else None for name, x in figures.items()}
    return json.dumps(valid) + "\n"
