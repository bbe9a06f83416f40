"""What a run shows while it trains: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from typing import Any, Self

from tqdm import tqdm

from minitrain.terminal import say

PLAIN_LINES, LONGEST_SILENCE = 20, 60  # lines in a run, and seconds


class Progress:
    def __init__(self, steps: int, done: int) -> None:
        self.steps, self.done = steps, done
        self.started = self.last_line = time.monotonic()
        self.bar = tqdm(
            total=steps,
            initial=done,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left  {desc}",
        )

    def update(self, figures: dict[str, Any]) -> None:
        step, speed = figures["step"], figures["tokens_per_second"]
        scale = f"  scale {figures['loss_scale']:.0f}" if "loss_scale" in figures else ""
        status = f"loss {figures['loss']:.3f}{scale}  {speed:,.0f} tokens/s"
        if "val_loss" in figures or "val_loss_before" in figures:
            with self.bar.external_write_mode(sys.stdout):
                for name, when in ("val_loss_before", "before"), ("val_loss", "after"):
                    if name in figures:
                        say(f"validation loss {figures[name]:.4f} {when} step {step}")
        if not self.bar.disable:
            self.bar.set_description_str(status, refresh=False)
            self.bar.update()
            return
        now = time.monotonic()
        is_round = (
            step in (self.done + 1, self.steps) or step % max(1, self.steps // PLAIN_LINES) == 0
        )
        if is_round or now - self.last_line >= LONGEST_SILENCE:
            left = (self.steps - step) * (now - self.started) / (step - self.done)
            say(f"step {step}/{self.steps}  {status}  {tqdm.format_interval(left)} left")
            self.last_line = now

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
