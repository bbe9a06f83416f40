"""The safetensors format: writing a file, and reading one tensor at a time."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask
    try:
        save_file(tensors, path, metadata={"format": "pt", **notes})
    except SafetensorError as error:
        raise OSError(f"{path.name}: {error}") from None
    path.chmod(mode)


class TensorFiles:
    """The tensors of some safetensors files, by name."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.notes: dict[str, str] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self.notes |= file.metadata() or {}
                    for name in file.keys():  # noqa: SIM118 (it is not a dict)
                        self.paths[name] = path
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error})") from None

    def read(self, name: str) -> Tensor:
        # A file that stayed open would keep all that had been read of it in this process's memory.
        with safe_open(self.paths[name], "pt") as file:
            return file.get_tensor(name)
