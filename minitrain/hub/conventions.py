"""What a model's makers said about using it: its stop and pad tokens, and its chat template.

A run carries them from its source to `--resume`, `eval`, `sample` and `export`.
"""

from typing import Any

from minitrain.hub.configs import read_json
from minitrain.hub.repository import Repository
from minitrain.hub.tokenizer import END_OF_TEXT, Tokenizer

Conventions = dict[str, dict[str, Any]]  # some fields of each of transformers' files, by its name

MODEL, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"


def conventions_of(source: Repository, vocab_size: int) -> Conventions:
    def without_strays(record: dict[str, Any]) -> dict[str, Any]:
        """transformers writes GPT-2's own ids by default, even for a model that is too small."""
        return {
            key: value
            for key, value in record.items()
            if not key.endswith("_token_id") or all(i < vocab_size for i in _ids(value))
        }

    model = read_json(source.require(MODEL))
    theirs = source.optional_json(TOKENIZER)
    if "added_tokens_decoder" not in theirs:  # or else transformers ignores this older file
        theirs |= source.optional_json("special_tokens_map.json")
    tokenizer = {
        key: _as_text(value)
        for key, value in theirs.items()
        if key.endswith(("_token", "_special_tokens", "_side", "chat_template"))
    }
    if template := source.optional("chat_template.jinja"):
        tokenizer["chat_template"] = template.read_text(encoding="utf-8", errors="replace")
    found = {
        MODEL: without_strays({k: v for k, v in model.items() if k.endswith("_token_id")}),
        GENERATION: without_strays(source.optional_json(GENERATION)),
        TOKENIZER: tokenizer,
    }
    return {name: record for name, record in found.items() if record}


def stop_tokens(conventions: Conventions, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that end a text, by the first of the files that names any."""
    for name in (GENERATION, MODEL):
        if ids := _ids(conventions.get(name, {}).get("eos_token_id")):
            return ids
    return _ids(tokenizer.id_of(str(conventions.get(TOKENIZER, {}).get("eos_token", END_OF_TEXT))))


def stopping_at(tokens: list[int], conventions: Conventions) -> Conventions:
    """Return conventions by which `generate` stops at each of these tokens."""
    generation = conventions.get(GENERATION) or conventions.get(MODEL, {})
    return conventions | {GENERATION: generation | {"eos_token_id": tokens}}


def _ids(value: Any) -> list[int]:
    return [i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)]


def _as_text(token: Any) -> Any:
    """Older files describe a token as an object. tokenizer.json has the rest of what that says."""
    if isinstance(token, list):
        return list(map(_as_text, token))
    return token.get("content", token) if isinstance(token, dict) else token
