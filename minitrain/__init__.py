"""A minimal transformer trainer that builds its memory savings from scratch."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from minitrain.common.handover import hand_over_to_workspace

hand_over_to_workspace()

if TYPE_CHECKING:
    from minitrain.api import *  # noqa: F403
else:
    # api.py has the names. It is imported when one is first used, because torch takes seconds to
    # load, and the `minitrain course` commands do not need it.

    def __getattr__(name: str) -> object:
        # On macOS and Windows, "Llama.py" would find llama.py.
        if name.islower() and Path(__file__).with_name(f"{name}.py").is_file():
            return import_module(f"minitrain.{name}")
        api = import_module("minitrain.api")
        globals().update({key: getattr(api, key) for key in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'minitrain' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return list(globals())
