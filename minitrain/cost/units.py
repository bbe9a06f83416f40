"""Sizes, counts and speeds, as people write them."""

import math
import re
from decimal import Decimal

POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
COUNTS = POWERS | {"b": 3, "bn": 3, "thousand": 1, "million": 2, "billion": 3, "trillion": 4}

# A comma may only part thousands: in 7,5 it could be a decimal point.
_NUMBER = r"((?:(?:\d{1,3}(?:[,_]\d{3})+|\d{1,30})(?:\.\d*)?|\.\d+)(?:e\+?\d{1,2})?)"


def parse_size(text: str) -> int:
    """Read a size such as 500MB, 1.5 GiB, 64k or 2e9. A kB is 1,000 bytes, and a KiB 1,024."""
    match = re.fullmatch(rf"\s*{_NUMBER}\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size: write it like 500MB or 2GiB")
    number, prefix, binary = match.groups("")
    return round(_value(number) * (1024 if binary else 1000) ** POWERS[prefix])


def parse_count(text: str) -> int:
    """Read a count such as 7B, 124M, 7.5e9, 2 trillion or 1,000,000."""
    match = re.fullmatch(rf"\s*{_NUMBER}\s*({'|'.join(COUNTS)})\s*", text.lower())
    count = _value(match[1]) * 1000 ** COUNTS[match[2]] if match else 0
    if count < 1 or count != int(count):
        raise ValueError(f"{text!r} is not a count: write it like 7B, 124M or 7.5e9")
    return int(count)


def parse_speed(text: str) -> float:
    """Read a link's speed, such as 100Gbit/s, 100Gbps or 25GB/s, as bytes per second."""
    units = "(?i:bits?(?:/s)?|bps)|b/s|B/s|Bps"
    match = re.fullmatch(rf"\s*(?i:{_NUMBER})\s*((?i:[kmgt]))(i?)({units})\s*", text)
    if not match or not _value(match[1]):
        raise ValueError(f"{text!r} is not a speed: write it like 100Gbit/s or 25GB/s")
    number, prefix, binary, unit = match.groups()
    speed = float(_value(number) * (1024 if binary else 1000) ** POWERS[prefix.lower()])
    return speed if unit in ("B/s", "Bps") else speed / 8


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def format_size(size: int) -> str:
    """Write a size with one decimal, rounded up, so that `parse_size` gives back no less."""
    prefix = max(
        (p for p in POWERS if 1000 ** POWERS[p] <= size), key=POWERS.__getitem__, default=""
    )
    tenths = math.ceil(size * 10 / 1000 ** POWERS[prefix])
    return f"{tenths / 10:g}{prefix.upper().replace('K', 'k')}B"
