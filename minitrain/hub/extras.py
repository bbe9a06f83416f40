"""Hugging Face's clients, which only GPT-2 needs."""

import importlib
from typing import Any

from minitrain.errors import UserError


def optional(name: str) -> Any:
    """Import a module of the extra `gpt2`."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(
            f"this needs the package {name}: in minitrain's folder, run `pip install -e '.[gpt2]'`"
        ) from None
