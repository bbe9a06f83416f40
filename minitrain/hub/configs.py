"""Reading a config.json, which people edit. A wrong field is a `ValueError` that names it."""

import json
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from minitrain.errors import UserError

T = TypeVar("T")

LARGEST_SIZE = 10**9
KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    except (ValueError, RecursionError):
        pass
    raise UserError(f"{path} is damaged: restore it")


def is_run(record: dict[str, Any]) -> bool:
    """Tell a run's config.json from a model's on the Hub, even if it is damaged or newer."""
    return "model_type" not in record and ("format" in record or "train" in record)


def size_in(record: dict[str, Any], key: str, default: int | None = None) -> int:
    size = record[key] if default is None else record.get(key, default)
    if type(size) not in (int, float) or not 1 <= size <= LARGEST_SIZE or size % 1:
        raise wrong_field(key, size, f"a whole number from 1 to {LARGEST_SIZE:,}")
    return int(size)


def check_choices(record: dict[str, Any], choices: dict[str, tuple[Any, ...]]) -> None:
    """Each of these keys must be absent, or have one of its values. The first is the usual one."""
    for key, allowed in choices.items():
        if key in record and record[key] not in allowed:
            raise wrong_field(key, record[key], json.dumps(allowed[0]))


def filled_in(kind: type[T], record: dict[str, Any]) -> T:
    """Make the dataclass `kind` from a record, which must keep to its annotations and choices."""
    declared: Any = kind
    annotations = get_type_hints(kind)
    choices = {field.name: field.metadata.get("choices") for field in fields(declared)}
    for name, value in record.items():
        if name not in choices:
            raise ValueError(f"it has an unknown field, {name}")
        hint = annotations[name]
        types = get_args(hint) if isinstance(hint, UnionType) else (get_origin(hint) or hint,)
        is_checked = types[0] in (*KINDS, dict)
        if is_checked and type(value) not in types and not (float in types and type(value) is int):
            raise wrong_field(name, value, KINDS.get(types[0], "an object"))
        if (allowed := choices[name]) and value not in (*allowed, None):
            raise wrong_field(name, value, " or ".join(map(json.dumps, allowed)))
    return kind(**record)


def wrong_field(name: str, value: Any, wanted: str) -> ValueError:
    return ValueError(f"its {name} is {json.dumps(value)[:40]}, not {wanted}")
