"""However examples were spelled and saved, the model gets the same ones, or the line is named."""

import csv
import gzip
import io
import json
import os
import threading
from pathlib import Path

import pytest
from commands.chats import counting, save_lines, turns
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minitrain.errors import UserError
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.tokenizer import Bytes
from minitrain.inputs.dataset import DataFile, Reading
from minitrain.inputs.records import Chat, Completion, RecordReader
from minitrain.inputs.tokens import marked

SYSTEM = {"role": "system", "content": "s"}
RECORDS = [*counting(range(3)), {"messages": turns("Grüße, 世界\u2028😀", "a\nb")}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(name, context=200, **reading):
    file = DataFile("--data", name, Reading(**reading), ChatFormat(Bytes(), {}))
    file.tokenize()
    return file.fitted(context), file.notes


def shown(examples):
    return [marked(examples[index], Bytes()) for index in range(len(examples))]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": turns("a", "b", "c", "d"), "id": 7}, Chat(turns("a", "b", "c", "d"), [1, 3])),
        (
            {
                "system": "s",
                "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}],
            },
            Chat([SYSTEM, *turns("a", "b")], [2]),
        ),
        ({"instruction": "a", "input": "", "output": "b"}, Chat(turns("a", "b"), [1])),
        (
            {"instruction": "a", "input": "i", "output": "b", "text": "Do a with i: b"},
            Chat(turns("a\n\ni", "b"), [1]),
        ),
        ({"question": "1+1?", "answer": "2"}, Chat(turns("1+1?", "2"), [1])),
        ({"input": "2+2", "output": 4}, Chat(turns("2+2", "4"), [1])),
        ({"question": "a", "answer": False}, Chat(turns("a", "false"), [1])),
        (
            {"instruction": "a", "context": "c", "response": "b", "category": "one two three four"},
            Chat(turns("a\n\nc", "b"), [1]),
        ),
        (
            {"system_prompt": "s", "question": "a", "response": "b"},
            Chat([SYSTEM, *turns("a", "b")], [2]),
        ),
        (
            {"prompt": "Translate:", "input": "chat", "completion": "cat"},
            Chat(turns("Translate:\n\nchat", "cat"), [1]),
        ),
        ({"prompt": "a", "messages": turns("a", "b")}, Chat(turns("a", "b"), [1])),
        ({"messages": json.dumps(turns("a", "b"))}, Chat(turns("a", "b"), [1])),
        (
            {"messages": [m | {"loss": m["content"] != "b"} for m in turns(*"abcd")]},
            Chat(turns("a", "b", "c", "d"), [3]),
        ),
        ({"instruction": "a", "input": "i", "output": "b"}, Chat(turns("a\n\ni", "b"), [1])),
        (
            {"instruction": "c", "output": "d", "history": [["a", "b"]]},
            Chat(turns("a", "b", "c", "d"), [1, 3]),
        ),
        ({"prompt": "a", "completion": "b", "messages": None}, Completion("a", "b")),
        ({"system": "s", "prompt": "a", "completion": "b"}, Chat([SYSTEM, *turns("a", "b")], [2])),
        (
            {"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]},
            Chat(turns("a", "b", "c", "d"), [3]),
        ),
        (
            {"messages": [m | {"weight": int(m["content"] != "b")} for m in turns(*"abcd")]},
            Chat(turns("a", "b", "c", "d"), [3]),
        ),
        (
            {"messages": [{"role": "Assistant", "content": [{"type": "text", "text": "b"}]}]},
            Chat(turns("a", "b")[1:], [0]),
        ),
        ({"text": "a"}, "a"),
    ],
)
def test_each_shape_of_record(record, expected):
    assert RecordReader().read(record) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"messages": turns("example", "text"), "completion": "x"}, '"completion" would be lost'),
        ({"question": "a", "choices": ["b", "c"], "answer": 1}, '"choices" would be lost'),
        ({"question": "a", "answer": "b", "why": "since a is b"}, '"why" would be lost'),
        ({"text": "a", "zh": "今天天气很好我们去公园"}, '"zh" would be lost'),
        ({"system": "t", "messages": [SYSTEM, *turns("a", "b")]}, "another system message"),
        ({"messages": [{"role": "assistant", "content": "", "refusal": "No, I will not"}]}, "lost"),
        ('{"prompt": "a", "prompt": "b", "completion": "c"}', "repeated"),
        ({"messages": turns("a")}, "no reply"),
        ({"frage": "a", "antwort": "b"}, r'"frage", "antwort".*--columns prompt=KEY,reply=KEY'),
        ({"data": [{"text": "a"}]}, r'keys with a value are "data".*--columns'),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_no_content_is_dropped_unseen(name, line, cause):
    Path(name).write_text(line if isinstance(line, str) else json.dumps(line))
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        read(name)


def test_columns_names_what_is_read_and_the_rest_is_listed():
    save_lines("a.jsonl", [{"Frage": "a", "text": "c", "Antwort": 1.5, "why": "as it has to be"}])
    examples, notes = read("a.jsonl", columns="prompt=text,prompt=Frage, reply=antwort")
    assert shown(examples) == ["User:\nc\n\na\nAssistant:\n[[1.5<NUL>]]"]
    assert notes == ["Not reading these keys of a.jsonl: why"]
    assert shown(read("a.jsonl", columns="text=why")[0]) == ["a[[s it has to be<NUL>]]"]
    for columns, cause in {"text=x": 'asks for "x"', "prompt=a": "use prompt=KEY"}.items():
        with pytest.raises(UserError, match=cause):
            read("a.jsonl", columns=columns)


def test_a_number_keeps_its_spelling():
    Path("a.jsonl").write_text('{"prompt": "x", "completion": 1.50, "input": NaN}')
    assert shown(read("a.jsonl")[0]) == ["x[[1.50<NUL>]]"]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


cells = st.text('ab é,;\t"\n\u2028', min_size=1, max_size=8).map(lambda text: f"{text}.")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.integers(20, 40))
def test_every_kind_of_file_gives_the_same_examples(monkeypatch, pairs, piece):
    import pyarrow.parquet

    monkeypatch.setattr("minitrain.corpus.PIECE", piece)
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in pairs]
    rows = [("prompt", "completion"), *pairs]
    save_lines("a.jsonl", records)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    files = {
        "a.csv": table(rows).encode(),
        "a.tsv": table(rows, delimiter="\t", lineterminator="\n").rstrip("\n").encode(),
        "excel.CSV": ("sep=;\n" + table([*rows, ("", "")], delimiter=";")).encode("utf-8-sig"),
        "excel.txt": table([("Prompt ", "Completion"), *pairs], delimiter="\t").encode("utf-16"),
        "joined.csv": b"".join(table([rows[0], pair]).encode("utf-8-sig") for pair in pairs),
        "pandas.csv": table([("", *rows[0]), *((i, *p) for i, p in enumerate(pairs))]).encode(),
        "a.json": json.dumps(records).encode(),
    }
    for name in ("a.jsonl", "a.parquet"):
        files[name] = Path(name).read_bytes()
    files |= {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    for name, content in files.items():
        Path(name).write_bytes(content)
        assert shown(read(name)[0]) == [f"{a}[[{b}<NUL>]]" for a, b in pairs], name


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Hello, you,Hi", "3 cells, and the header has 2"),
        ("Hello", "1 cells"),
        ('"Hello,Hi\nmore,rows', "quotes do not match"),
        ("Hello,", 'value are "prompt", and'),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, cause):
    Path("bad.csv").write_text(f'\nprompt,completion\n"two\nlines",b\n{row}\n')
    with pytest.raises(UserError, match=rf"^bad\.csv, line 5: .*{cause}"):
        read("bad.csv")


def test_a_damaged_parquet_file_is_named():
    Path("bad.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(UserError, match=r"bad\.parquet is not a whole parquet file"):
        read("bad.parquet")


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n")])
def test_a_record_over_the_limit_is_refused_before_it_has_been_read(monkeypatch, name, start):
    monkeypatch.setattr("minitrain.corpus.PIECE", 100)
    monkeypatch.setattr("minitrain.inputs.rows.LONGEST", 1000)
    Path(name).write_bytes(start.encode() + b"a " * 600 + b"\xff")  # that byte is never reached
    with pytest.raises(UserError, match="over the limit of"):
        read(name)


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join(LINES).encode("utf-8-sig"),
        ("\n\n" + "\n \n".join(LINES) + "\n\n").encode("utf-16"),
        "".join(f"\ufeff{line}\n" for line in LINES).encode(),  # files that were joined
        ",\n".join(LINES).encode(),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
        "".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("name", ["saved.jsonl", "saved.txt"])
def test_each_way_to_save_them(name, content):
    save_lines("clean.jsonl", RECORDS)
    clean = shown(read("clean.jsonl")[0])
    Path(name).write_bytes(content)
    assert shown(read(name)[0]) == clean and len(clean) == len(RECORDS)


def test_a_folder_of_json_files_names_the_file_and_its_own_line():
    save_lines("parts/a.jsonl", RECORDS[:1])
    Path("parts/b.json").write_text(json.dumps(RECORDS[1:]))
    assert len(read("parts")[0]) == len(RECORDS)
    save_lines("parts/c.jsonl", [RECORDS[0], {}])
    with pytest.raises(UserError, match=r"c\.jsonl, line 2: "):
        read("parts")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_is_read_once():
    os.mkfifo("pipe")
    threading.Thread(target=save_lines, args=("pipe", RECORDS)).start()
    assert len(read("pipe")[0]) == len(RECORDS)


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (LINES[1][:-1], "not valid JSON"),
        (LINES[1][:-9], "not valid JSON"),
        (LINES[1].replace('"', "'"), "not valid JSON"),
        ("A heading", "not valid JSON"),
        ('{"prompt": "a"}', 'keys with a value are "prompt"'),
        ("7", "not an object"),
        ('{"prompt": "a", "completion": [4]}', '"completion" is [4], not text'),
        ('{"messages": "hello"}', "not a list"),
        ('{"messages": ["hello"]}', "in message 1"),
        ('{"messages": [{"role": "user"}]}', 'it has no "content"'),
        ('{"messages": [{"role": "user", "content": null}]}', "is null"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', '"asistant", not system'),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "tools are not supported"),
        ('{"text": "half of a pair: \\ud83d"}', "no character"),
        ('{"text": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(16),
)
def test_a_bad_record_is_named_by_its_line(bad, cause, number):
    Path("bad.jsonl").write_text("\n".join([*LINES[: number - 1], bad, *LINES[:2]]))
    with pytest.raises(UserError, match=rf"^bad\.jsonl, line {number}: ") as error:
        read("bad.jsonl")
    assert cause in str(error.value)


def test_in_an_array_the_line_is_that_of_the_mistake():
    lines = json.dumps(RECORDS, indent=2).splitlines()
    Path("short.json").write_text("\n".join(lines[:-1]))
    with pytest.raises(UserError, match="ends before the ]"):
        read("short.json")
    Path("fenced.json").write_text("\n".join(["```json", *lines, "```"]))
    with pytest.raises(UserError, match="line 1: it is not valid JSON"):
        read("fenced.json")
    Path("odd.json").write_text(json.dumps([*RECORDS, {"a": 1}], indent=2))
    with pytest.raises(UserError, match=f"line {len(lines)}: its keys with a value are"):
        read("odd.json")
    number = max(i for i, line in enumerate(lines, start=1) if "role" in line)
    lines[number - 1] = lines[number - 1].replace(":", "")
    Path("bad.json").write_text("\n".join(lines))
    with pytest.raises(UserError, match=f"line {number}: it is not valid JSON"):
        read("bad.json")


@pytest.mark.parametrize(
    ("content", "data_format"),
    [
        (LINES[0], "text"),
        ("[Chorus]\nla la la\n", "auto"),
        (f"A record looks like this:\n{LINES[0]}\n", "auto"),
        ("Every good exam has a, question, answer, and a mark to go with them\n", "auto"),
    ],
)
def test_anything_else_is_text(content, data_format):
    Path("a.txt").write_text(content)
    assert bytes(read("a.txt", data_format=data_format)[0].open().tolist()).decode() == content


def test_a_data_sets_folder_is_its_records_and_other_text_beside_them_is_refused():
    save_lines("set/train.jsonl", RECORDS)
    for name in ("README.md", "LICENSE", "dataset_info.json"):
        Path("set", name).write_text('{"about": "them"}')
    assert len(read("set")[0]) == len(RECORDS)
    Path("set/notes.txt").write_text("notes")
    with pytest.raises(UserError, match=r"records, as in .*train\.jsonl, and text, as in .*notes"):
        read("set")
    assert read("set", data_format="text")[0].unit == "bytes"


def test_what_does_not_fit_is_counted_and_a_long_text_loses_nothing():
    pairs = [("abc", "def"), ("abc", "defg"), ("abcdef", "g"), ("abcdefg", "h")]
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in pairs]
    save_lines("a.jsonl", [*records, {"text": ""}, {"text": "0123456789"}])

    examples, notes = read("a.jsonl", context=6)

    assert shown(examples) == [
        *["abc[[def<NUL>]]", "abc[[defg]]", "abcdef[[g]]"],
        *["0[[123456]]", "6[[789<NUL>]]"],
    ]
    assert (examples.targets, examples.longest) == (19, 6)
    assert notes == [
        "Cut 2 examples at 6 tokens, before the end of a reply (first: a.jsonl, line 2); "
        "the longest needs --context 8",
        "Dropped 1 example with no reply in the first 6 tokens (first: a.jsonl, line 4); "
        "the longest needs --context 8",
        "Dropped 1 example with nothing to learn in it (first: a.jsonl, line 5)",
        "Divided 1 example into pieces of 6 tokens (first: a.jsonl, line 6)",
    ]
    save_lines("a.jsonl", records)
    with pytest.raises(UserError, match=r"nothing is left.*Dropped 4 examples.*--context 8"):
        read("a.jsonl", context=2)
