"""Telling how a text file was saved."""

import chardet

LEAST_CONFIDENCE = 0.02  # right guesses on short texts go down to 0.04; at 0 there is no evidence


def find_encoding(data: bytes, limit: int = 1 << 20) -> str:
    """Name the encoding that the first `limit` bytes suggest. Without evidence it is UTF-8."""
    guess = chardet.detect(
        data,
        max_bytes=limit,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        compat_names=False,  # Python's own names
        # These rare ones would claim a terminal's log, for its escape codes.
        exclude_encodings=["iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext"],
    )
    name = guess["encoding"] if guess["confidence"] >= LEAST_CONFIDENCE else None
    return "utf-8" if name in (None, "ascii", "utf-8-sig") else str(name)
