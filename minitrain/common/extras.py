"""Packages that only some commands need, such as Hugging Face's clients for a trained model."""

import importlib
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

from packaging.requirements import Requirement

from minitrain.errors import UserError


def optional(name: str, extra: str = "hub") -> Any:
    """Import a module of one of pyproject.toml's extras."""
    require(extra)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{error}, and {_hint(extra)}") from None


@cache
def require(extra: str) -> None:
    """Raise `UserError` unless each package of the extra is there, in a version that we can use."""
    if not all(map(_is_installed, _packages_of(extra))):
        raise UserError(_hint(extra))


def _hint(extra: str) -> str:
    """Name the packages, since minitrain is not on PyPI and there may be no clone to install."""
    names = " ".join(f'"{each.name}{each.specifier}"' for each in _packages_of(extra))
    return f"this needs minitrain's extra [{extra}]: run `{sys.executable} -m pip install {names}`"


def _packages_of(extra: str) -> list[Requirement]:
    every = map(Requirement, requires("minitrain") or [])
    return [each for each in every if each.marker and each.marker.evaluate({"extra": extra})]


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False
