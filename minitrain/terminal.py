"""Showing text that someone else wrote."""

import unicodedata


def printable(text: str) -> str:
    """Replace control codes, which a model can write as easily as letters, and a terminal obeys."""
    return "".join(
        "\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
    )
