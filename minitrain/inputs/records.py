"""What a row means: a conversation, a prompt with its completion, or a text.

Each key is taken out of the row as it is read. So what remains is what the model would never see.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from minitrain.chat import Message
from minitrain.errors import UserError
from minitrain.hub.chat_format import THOUGHTS

LONGEST = 10_000_000  # characters in a record
TOO_LONG = f"it is over the limit of {LONGEST:,} characters for a record"

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
REPLIES = ("completion", "output", "response", "solution", "answer", "reply", "target")
PAIRS = [("prompt", "completion"), ("instruction", "output"), *product(PROMPTS, REPLIES)]
PAIRS += [("user", "assistant"), ("source", "target"), ("inputs", "targets")]
# The keys of each shape. Alpaca's records often have a `text` too, so that comes last.
SHAPES = [*((key,) for key in CHATS), *PAIRS, ("text",)]
DETAILS = ("input", "context")  # they follow the prompt
SYSTEMS = ("system", "system_prompt")
ROLES = {
    **{role: role for role in ("system", "user", "assistant")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "chatgpt": "assistant"},
}
TOOLS = ("tools", "functions", "tool_calls", "function_call")

# A key that was not read is an error if it has one of these names, or if it holds a sentence.
CONTENT = {*CHATS, *PROMPTS, *REPLIES, *DETAILS, *SYSTEMS, *THOUGHTS, "text", "content", "value"}
CONTENT |= {"history", "choices", "options", "answers", "chosen", "rejected", "image", "images"}
# Four words, or eight characters of a script that has no spaces, such as Thai or Chinese.
SENTENCE = re.compile(r"\S\s+(?:\S+\s+){2}\S|[\u0e00-\u0eff\u3000-\u9fff]{8}")
# These only describe a record, however long they are.
LABEL = re.compile(
    r"(.*[_ ])?(id|url|source|category|license|title|name|author|date|tags|labels?|meta(data)?)"
)
REPEATED = " (repeated)"  # added to a key that comes twice in a row

Row = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the indices of those to learn


class Completion(NamedTuple):
    prompt: str
    completion: str


Record = Chat | Completion | str


def as_row(pairs: Iterable[tuple[str, Any]]) -> Row:
    """Make a row with stripped, lower-case keys. One that comes twice keeps both its values."""
    row: Row = {}
    for spelled, value in pairs:
        key = spelled.strip().lower()
        if row.get(key) is not None:
            row[key + REPEATED] = row[key]
        row[key] = value
    return row


def texts_of(value: Any) -> Iterator[str]:
    """Yield every text in a record, or in any nest of lists and dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_of(part)


class RecordReader:
    """Turns rows into records. A row with content that would be lost is a `ValueError`.

    `columns` is the text of `--columns`. `old_rules` is for resuming a run of format 2 or 3.
    """

    def __init__(self, columns: str | None = None, old_rules: bool = False) -> None:
        self._columns, self._old_rules = _parse_columns(columns), old_rules
        self.unread: set[str] = set()  # the keys that were passed over, such as "id"

    def read(self, value: Any) -> Record:
        if not isinstance(value, dict):
            raise ValueError(f"{_brief(value)} is not an object with keys")
        row = {key: x for key, x in value.items() if x is not None}  # tables have empty cells
        if self._columns:
            row = self._chosen(row)
        elif self._old_rules:
            row = _as_format_3_read_it(row)
        if (shape := next((keys for keys in SHAPES if row.keys() >= set(keys)), None)) is None:
            raise ValueError(
                f"its keys with a value are {_listed(row)}, and not a usual pair such as prompt "
                "and completion. Name yours with --columns prompt=KEY,reply=KEY, or text=KEY, or "
                "messages=KEY. A table must begin with its header, and JSON must be one record "
                "after another, or one list of them"
            )
        _refuse_tools(row)
        record = _take(row, "text") if shape == ("text",) else self._exchange(row, shape)

        said = {text.strip() for text in texts_of(record)}
        if sum(map(len, said)) > LONGEST:
            raise ValueError(TOO_LONG)
        if isinstance(record, Chat):
            said -= ROLES.keys()
        paragraphs = (paragraph.strip() for text in said for paragraph in text.split("\n\n"))
        if isinstance(row.get("text"), str) and all(each in row["text"] for each in paragraphs):
            del row["text"]  # the same again, written out as one text
        if key := self._first_with_content(row, said):
            raise ValueError(
                f'its "{key}" would be lost, as only {_listed(shape)} would be read. Name all the '
                "keys to read with --columns, as in prompt=KEY,prompt=KEY,reply=KEY or text=KEY"
            )
        return record

    def _chosen(self, row: Row) -> Row:
        """Keep the columns that the user has named, under the usual keys."""
        named = {key for keys in self._columns.values() for key in keys}
        self.unread |= row.keys() - named
        chosen: Row = {}
        for part, keys in self._columns.items():
            if present := [key for key in keys if key in row]:
                if len(present) == 1:
                    chosen[part] = row[present[0]]
                else:
                    chosen[part] = "\n\n".join(filter(None, (_text(row, k) for k in present)))
            elif part != "system":
                raise ValueError(f"--columns asks for {_listed(keys)}, but it has {_listed(row)}")
        if self._columns.get("reply") == ["completion"]:
            chosen["completion"] = chosen.pop("reply")
        return chosen

    def _exchange(self, row: Row, shape: tuple[str, ...]) -> Chat | Completion:
        """Read a list of messages, or a prompt with its reply. `shape` has their keys."""
        system = next((_take(row, key) for key in SYSTEMS if row.get(key)), "")
        given = 0  # the first so many turns are only there to be read
        if len(shape) == 1:
            turns = row.pop(shape[0])
            if isinstance(turns, str):  # a CSV's cell can hold the list only as JSON
                with suppress(ValueError, RecursionError):
                    turns = json.loads(turns)
            if not isinstance(turns, list):
                raise ValueError(f'its "{shape[0]}" is {_brief(turns)}, not a list of messages')
        elif isinstance(row[shape[0]], list):
            before, rest = row.pop(shape[0]), row.pop(shape[1])
            rest = rest if isinstance(rest, list) else [{"role": "assistant", "content": rest}]
            turns, given = before + rest, len(before)
        else:
            prompt, reply = (_take(row, key) for key in shape)
            details = [_take(row, key) for key in DETAILS if row.get(key) not in (None, "")]
            history = row.pop("history", None) or []
            if shape == ("prompt", "completion") and not (system or details or history):
                return Completion(prompt, reply)
            turns = _turns_of(history, "\n\n".join(filter(None, [prompt, *details])), reply)

        read = [self._message(turn, number) for number, turn in enumerate(turns, start=1)]
        own = [message["content"] for message, _ in read if message["role"] == "system"]
        if system and not own:
            read, given = [({"role": "system", "content": system}, False), *read], given + 1
        elif system and system not in own and not self._old_rules:
            raise ValueError('it has both a "system" and another system message: keep one')
        if not self._old_rules and all(m["role"] != "assistant" for m, _ in read[given:]):
            raise ValueError("it has no reply of the assistant's to learn: add one, or remove it")
        replies = [index for index, (_, learn) in enumerate(read) if learn and index >= given]
        return Chat([message for message, _ in read], replies)

    def _message(self, turn: Any, number: int) -> tuple[Message, bool]:
        """Return a message, and whether it is a reply to learn."""
        try:
            if not isinstance(turn, dict):
                raise ValueError(f'it is {_brief(turn)}, not an object with "role" and "content"')
            turn = dict(turn)
            _refuse_tools(turn)
            who, what = ("role", "content") if turn.get("from") is None else ("from", "value")
            if (role := ROLES.get((name := _take(turn, who)).strip().lower())) is None:
                raise ValueError(f'its "{who}" is {_brief(name)}, not system, user or assistant')
            parts = turn.get(what)
            if isinstance(parts, list) and all(isinstance(p, dict) and "text" in p for p in parts):
                turn[what] = "".join(_text(part, "text") for part in parts)
            message = {"role": role, "content": _take(turn, what)}
            if self._old_rules:
                turn = {"weight": turn.get("weight")}
            message |= {key: _take(turn, key) for key in THOUGHTS if turn.get(key)}
            switches = [_take_switch(turn, key) for key in ("weight", "loss", "train", "training")]
            if key := self._first_with_content(turn, {message["content"].strip()}):
                raise ValueError(f'its "{key}" would be lost: move it into "{what}", or remove it')
            return message, role == "assistant" and all(switches)
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None

    def _first_with_content(self, rest: Row, said: set[str]) -> str | None:
        """Find a key that says something which is not among the texts `said`. Note the others."""
        for key, value in rest.items():
            if value in (None, "", [], {}) or (isinstance(value, str) and value.strip() in said):
                continue
            if key.removesuffix(REPEATED) in CONTENT:
                return key
            if not LABEL.fullmatch(key) and any(map(SENTENCE.search, texts_of(value))):
                return key
            self.unread.add(key)
        return None


def _parse_columns(flag: str | None) -> dict[str, list[str]]:
    """Turn "prompt=a,prompt=b,reply=c" into {"prompt": ["a", "b"], "reply": ["c"]}."""
    columns: dict[str, list[str]] = {}
    if flag is None:
        return columns
    for pair in flag.lower().split(","):
        part, equals, key = pair.partition("=")
        columns.setdefault(part.strip() if equals else "", []).append(key.strip())
    exchange = set(columns) - {"system"}
    if exchange not in ({"prompt", "reply"}, {"messages"}) and set(columns) != {"text"}:
        raise UserError(
            f"--columns is {flag!r}: use prompt=KEY,reply=KEY or messages=KEY, either with "
            "system=KEY if you like, or else text=KEY"
        )
    return columns


def _as_format_3_read_it(row: Row) -> Row:
    """Keep only the keys that a run of format 2 or 3 read, which must resume on the same tokens."""
    shapes = [("messages",), ("conversations",), *PAIRS[:2], ("text",)]
    keys = next((keys for keys in shapes if row.keys() >= set(keys)), ())
    if "instruction" in keys or ("prompt" in keys and row.get("system")):
        keys += ("input", "history")
    if "text" not in keys:
        keys += ("system",)
    return {key: row[key] for key in keys if key in row}


def _turns_of(history: Any, prompt: str, reply: str) -> list[Row]:
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise ValueError('its "history" is not a list of pairs')
    return [
        {"role": role, "content": content}
        for pair in [*history, [prompt, reply]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _take(holder: Row, key: str) -> str:
    text = _text(holder, key)
    del holder[key]
    return text


def _take_switch(turn: Row, key: str) -> bool:
    """Take out a key such as "loss", and tell whether it lets the reply be learned."""
    value = turn.pop(key, None)
    if value not in (None, 0, 1, "0.0", "1.0"):
        raise ValueError(f'its "{key}" is {_brief(value)}, not 0 or 1, or true or false')
    return value not in (0, "0.0")


def _text(holder: Row, key: str) -> str:
    if key not in holder:
        raise ValueError(f'it has no "{key}"')
    if isinstance(text := holder[key], int | float) and text == text:  # NaN stands for no value
        return json.dumps(text)
    if not isinstance(text, str):
        raise ValueError(f'its "{key}" is {_brief(text)}, not text')
    if stray := re.search("[\0\ud800-\udfff]", text):  # JSON can spell these, and no text has them
        raise ValueError(f'its "{key}" holds {json.dumps(stray[0])}, which is no character')
    return text


def _refuse_tools(holder: Row) -> None:
    for key in TOOLS:
        if holder.pop(key, None) not in (None, "", "[]", []):
            raise ValueError(f'it has "{key}", and calls of tools are not supported')


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(map(_brief, list(keys)[:20])) or "none"


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else text[:37] + "..."
