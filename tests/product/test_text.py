"""However a text was saved, the model sees the same tokens."""

import random
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minitrain import corpus
from minitrain.corpus import read_text
from minitrain.data import training_batch
from minitrain.hub.tokenizer import Bytes
from minitrain.trainer.config import TrainConfig
from minitrain.trainer.run_folder import RunFolder
from minitrain.trainer.text import tokenize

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


@pytest.mark.parametrize(
    "content",
    [
        "Привет, мир\n".encode("cp1251") * 20,
        "こんにちは\n".encode("shift_jis") * 20,
        ("Привет" * 20).encode("utf-16-le"),  # valid UTF-8, and no space shows the order
        "some words\n".encode("utf-32-le") * 20,
        "some words\n".encode("utf-16") * 20 + b"x",
        "世界".encode() * 20 + b"\xe4",
        random.Random(0).randbytes(4000),
        b"text " * 300_000 + b"\0",
    ],
    ids=range(8),
)
def test_what_cannot_be_told_is_refused_by_name(content):
    Path("odd.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"odd\.txt.*encoding"):
        read_text("odd.txt")


def test_a_large_corpus_is_never_in_memory(tmp_path):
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

    tokens = tokenize(TrainConfig(data="large.txt"), Watched(), tmp_path)
    for step in range(500):
        training_batch(tokens.open()[0], 12, 64, seed=0, step=step)
    assert tokens.length == 200 * 2**20
    assert max(most, process.memory_info().rss) - before < tokens.length / 5
    for name in ("large.txt", "tokens"):
        Path(name).unlink()
