"""`--tensorboard`: the figures of metrics.jsonl again, in TensorBoard's format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minitrain.extras import optional


def writer_class() -> Any:
    optional("tensorboard", extra="tensorboard")
    return optional("torch.utils.tensorboard", extra="tensorboard").SummaryWriter


@contextmanager
def dashboard(folder: Path | None, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that takes a step's figures. Without a `folder`, it drops them."""
    if folder is None:
        yield lambda figures: None
        return
    # TensorBoard then forgets the steps after `done`, which a run that was killed takes again.
    with writer_class()(folder, purge_step=done + 1 if done else 0, flush_secs=5) as writer:

        def show(figures: dict[str, Any]) -> None:
            for name, value in figures.items():
                if name == "val_loss_before":
                    writer.add_scalar("val_loss", value, 0)
                elif name != "step":
                    writer.add_scalar(name, float(value), figures["step"])

        yield show
