"""However a text was saved, the model sees the same tokens."""

import gzip
import random
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minitrain import corpus
from minitrain.corpus import read_text
from minitrain.hub.chat_format import ChatFormat
from minitrain.hub.tokenizer import Bytes
from minitrain.inputs.dataset import DataFile, Reading
from minitrain.trainer.run_folder import RunFolder

TEXTS = [
    "plain words\n",
    "Grüße, 世界 😀\n",
    "Привет, мир\n",
    "一二三、第一章。\n",
    "ਪੰਜਾਬੀ ਬੋਲੀ\n",
    "x",
]
ENCODINGS = [
    (name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")
]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(TEXTS),
    st.sampled_from([*ENCODINGS, ("utf-32-le", "\ufeff"), ("utf-32-be", "\ufeff")]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(64, 99),
)
def test_any_encoding_and_line_end_in_pieces_of_any_size(monkeypatch, line, saved, line_end, piece):
    monkeypatch.setattr(corpus, "PIECE", piece)
    encoding, mark = saved
    line = line if mark or encoding == "utf-8" else f"1. {line}"  # ASCII shows the order of bytes
    Path("saved.txt").write_bytes((mark + line * 30).replace("\n", line_end).encode(encoding))
    assert read_text("saved.txt") == line * 30


def test_a_folder_trains_as_its_files_joined_in_order(minitrain, tiny):
    lines = Path("text.txt").read_text().splitlines(keepends=True)
    files = {
        "a.txt": "".join(lines[:9]).rstrip().encode("utf-8-sig"),
        "b/empty.txt": b"",
        "b/inner": "".join(lines[9:20]).replace("\n", "\r\n").encode("utf-16-le"),
        "c.md": "".join(lines[20:]).encode("utf-16"),
        ".git/index": b"\0\1",
        "Thumbs.db": b"\0\1",
    }
    for name, content in files.items():
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        Path("texts", name).write_bytes(content)
    minitrain(f"train {tiny} --out file")
    minitrain(f"train {tiny} --out folder --data texts")
    assert RunFolder(Path("folder")).metrics() == RunFolder(Path("file")).metrics()

    Path("texts/b/photo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    assert "photo.png" in minitrain(f"train {tiny} --data texts").err


FRENCH = "Où est passé l\u2019été ? Il était déjà là, près de la forêt, à côté du château.\n"
JAPANESE = "今日は天気がいいので、公園まで歩いて行きました。\n"


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("some words\n", "utf-32-le"), ("\x1b[1mbold\x1b(B\x1b[m and plain\n", "ascii")],
)
def test_rarer_forms_of_unicode(line, encoding):
    Path("saved.txt").write_bytes((line * 20).encode(encoding))
    assert read_text("saved.txt") == line * 20


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("A naïve reader.\n", "cp1252"),
        ("Wałęsa\n", "cp1250"),
        ("Привет, мир\n", "cp1251"),
        (JAPANESE, "shift_jis"),
        ("今天天气很好。\n", "gbk"),
    ],
)
def test_an_older_encoding_is_never_guessed(monkeypatch, line, encoding):
    monkeypatch.setattr(corpus, "PIECE", 50)
    text = "plain words\n" * 40 + line
    Path("saved.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    with pytest.raises(ValueError, match=r"saved\.txt, line 41: .*--encoding"):
        read_text("saved.txt")
    assert read_text("saved.txt", encoding) == text


def test_a_gzipped_text_is_read_and_half_of_one_is_refused():
    zipped = gzip.compress((FRENCH * 20).encode("utf-16"))
    Path("whole.txt.gz").write_bytes(zipped)
    Path("half.txt.gz").write_bytes(zipped[:-20])
    assert read_text("whole.txt.gz") == FRENCH * 20
    with pytest.raises(ValueError, match=r"half\.txt\.gz is not a whole gzip file"):
        read_text("half.txt.gz")


def test_ascii_at_the_start_does_not_rule_out_utf_8():
    text = "text " * 300_000 + FRENCH
    Path("saved.txt").write_bytes(text.encode())
    assert read_text("saved.txt") == text


def test_a_run_takes_the_encoding_from_its_flag_and_remembers_it(minitrain, tiny):
    for encoding in ("utf-8-sig", "mac-roman"):
        Path(encoding).write_bytes((FRENCH * 20).encode(encoding))
    minitrain(f"train {tiny} --out plain --data utf-8-sig")
    minitrain(f"train {tiny} --out told --data mac-roman --encoding macintosh")
    assert RunFolder(Path("plain")).metrics() == RunFolder(Path("told")).metrics()
    assert minitrain("train --resume --out told --steps 5").status == 0


@pytest.mark.parametrize(
    "content",
    [
        "こんにちは\n".encode("shift_jis") * 20,
        ("Привет" * 20).encode("utf-16-le"),  # valid UTF-8, and no space shows the order
        "一二三、第一章。".encode("utf-16-le") * 20,  # the same, and a NUL suggests the wrong one
        "Grüße aus Köln\n".encode() * 20 + b"\xff and more",  # one damaged byte
        b"plain text. " * 200 + "café ".encode() + b"\xff and more",
        b"plain text. " * 200 + "café".encode()[:-1],
        "\ufeffmarked as UTF-8: ".encode() + FRENCH.encode("cp1252") * 20,
        b"text " * 300_000 + "café au lait".encode("cp1252"),
        "some words\n".encode("utf-16") * 20 + b"x",
        "世界".encode() * 20 + b"\xe4",
        random.Random(0).randbytes(4000),
        b"text " * 300_000 + b"\0",
    ],
    ids=range(12),
)
def test_what_cannot_be_told_is_refused_by_name(content):
    Path("odd.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"odd\.txt.*encoding"):
        read_text("odd.txt")


def test_a_large_corpus_is_never_in_memory():
    with Path("large.txt").open("wb") as file:
        file.writelines([b"a line of text.\n" * 65_536] * 200)
    process = psutil.Process()
    before, most = process.memory_info().rss, 0

    class Watched(Bytes):
        def encode(self, pieces):
            nonlocal most
            for tokens in super().encode(pieces):
                most = max(most, process.memory_info().rss)
                yield tokens

    file = DataFile("--data", "large.txt", Reading(), ChatFormat(Watched(), {}))
    file.tokenize()
    tokens = file.fitted(64)
    for step in range(500):
        tokens.training_batch(12, 64, seed=0, step=step)
    assert len(tokens) == 200 * 2**20
    assert max(most, process.memory_info().rss) - before < len(tokens) / 5
    Path("large.txt").unlink()
