"""GPT-2's weights and tokenizer come in, and go out again, without changing what it computes."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pythons import run_python
from safetensors.torch import load_file, save_file
from support import assert_same_bits
from transformers import AutoModelForCausalLM, AutoTokenizer

import minitrain as mt
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.run_folder import RunFolder

QUICK = "--data text.txt --steps 3 --batch-size 2 --threads 1 --device cpu"


def imported(source):
    pretrained = Pretrained(str(source))
    model, weights = mt.GPT(pretrained.config), pretrained.weights()
    for name, parameter in model.named_parameters():
        weights.fill(name, parameter)
    return model


def encoded(tokenizer, pieces):
    return [token for part in tokenizer.encode(pieces) for token in part.tolist()]


@torch.no_grad()
def assert_same_logits(ours, theirs, tokens):
    # Both compute one formula in fp32, in different orders. Real logits reach 100, where fp32's
    # step is 1e-5, and a weight in the wrong place moves them by whole numbers.
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("saved", ["as it is", "in several files", "without a prefix"])
def test_the_logits_are_those_of_transformers(tiny_gpt2, saved):
    theirs = AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    writer = theirs.transformer if saved == "without a prefix" else theirs
    writer.save_pretrained("model", max_shard_size="5KB" if "several" in saved else "1GB")
    assert_same_logits(imported("model"), theirs, torch.randint(280, (2, 24)))


@given(st.lists(st.text("bottles of\n 9's\t世😀", max_size=20)))
def test_where_the_text_is_cut_into_pieces_changes_no_token(tiny_gpt2, pieces):
    ours, text = Pretrained(str(tiny_gpt2)).tokenizer(), "".join(pieces)
    with patch("minitrain.hub.tokenizer.CUT_AFTER", 3):
        assert encoded(ours, pieces) == ours._tokenizer.encode(text).ids
    assert ours.decode(torch.tensor(encoded(ours, pieces))) == text


def test_the_older_tokenizer_files_will_do(tiny_gpt2):
    new, text = Pretrained(str(tiny_gpt2)).tokenizer(), "99 bottles<|endoftext|> of 世"
    shutil.copytree(tiny_gpt2, "old", ignore=shutil.ignore_patterns("tokenizer.json"))
    new._tokenizer.model.save("old")
    assert encoded(Pretrained("old").tokenizer(), [text]) == encoded(new, [text])


@pytest.mark.parametrize("start", ["GPT-2", "random weights"])
def test_transformers_generates_from_an_export_what_we_sample(minitrain, tiny, tiny_gpt2, start):
    flags = f"{QUICK} --init-from {tiny_gpt2}" if start == "GPT-2" else f"{tiny} --context 24"
    assert minitrain(f"train {flags} --out run --steps 40 --lr 0.02", show_results=True).status == 0
    assert minitrain("export run exported").status == 0
    theirs, report = AutoModelForCausalLM.from_pretrained("exported", output_loading_info=True)
    tokenizer, run = AutoTokenizer.from_pretrained("exported"), RunFolder(Path("run"))

    assert not any(report.values())
    text = "".join(map(chr, range(600))) + "世 99 bottles"
    assert tokenizer(text).input_ids == encoded(Pretrained(str(run.path)).tokenizer(), [text])
    assert_same_logits(Pretrained(str(run.path)).load_model(), theirs, torch.randint(256, (2, 24)))
    assert_same_bits(
        imported("exported").state_dict(), Pretrained(str(run.path)).load_model().state_dict()
    )
    written = theirs.generate(**tokenizer("9 b", return_tensors="pt"), max_new_tokens=8)
    ours = minitrain("sample run --temperature 0 --length 8 --prompt", "9 b").out
    assert ours.removesuffix(os.linesep) == tokenizer.decode(written[0])
    assert "not an empty folder" in minitrain("export run exported").err


def test_fine_tuning_starts_from_the_weights_and_needs_them_no_more(minitrain, tiny_gpt2):
    shutil.copytree(tiny_gpt2, "base")
    minitrain(f"train {QUICK} --init-from base --out run --context 8 --lr 1e-30 --zero 3")
    shutil.rmtree("base")
    assert minitrain("train --resume --out run --steps 4 --zero 0").status == 0
    minitrain(f"train {QUICK} --init-from run --out again --lr 1e-30")
    assert_same_bits(load_file("again/model.safetensors"), dict(imported(tiny_gpt2).state_dict()))
    assert Pretrained("again").tokenizer().unit == "tokens"


def test_a_run_on_bytes_can_be_started_from_too(minitrain, tiny):
    minitrain(f"train {tiny} --out first --steps 30")
    minitrain(f"train {QUICK} --init-from first --out second --precision fp16")
    first, second = (RunFolder(Path(name)) for name in ("first", "second"))
    assert second.metrics()[0]["loss"] < first.metrics()[0]["loss"] - 0.5
    assert (second.settings("train").lr, second.metrics()[0]["loss_scale"]) == (1e-4, 2 * 8)


def set_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "flags", "cause"),
    [
        (lambda: set_config(model_type="mamba"), "", "'mamba'"),
        (lambda: set_config(activation_function="relu"), "", "activation_function"),
        (lambda: set_config(tie_word_embeddings=False), "", "tie_word_embeddings"),
        (lambda: set_config(n_layer=3), "", "h.2.ln_1.weight"),
        (lambda: set_config(vocab_size=99), "", "280 tokens"),
        (lambda: set_config(n_layer=1000, n_embd=100_000), "", "GB of memory"),
        (lambda: Path("model/config.json").write_text("[]"), "", "config.json is damaged"),
        (lambda: Path("model/model.safetensors").unlink(), "", "no model.safetensors"),
        (lambda: Path("model/model.safetensors").write_text("oops"), "", "is damaged"),
        (lambda: save_file({}, "model/model.safetensors"), "", "wte.weight"),
        (lambda: Path("model/tokenizer.json").unlink(), "", "no tokenizer.json"),
        (lambda: Path("model/tokenizer.json").write_text("{"), "", "tokenizer.json"),
        (lambda: None, "--layers 5", "model has 2"),
        (lambda: None, "--context 25", "at most 24"),
        (lambda: None, "--init-from ./no/such/folder", "neither a folder"),
    ],
    ids=range(15),
)
def test_a_model_that_cannot_be_used_gets_one_line(minitrain, tiny_gpt2, spoil, flags, cause):
    shutil.copytree(tiny_gpt2, "model")
    spoil()
    outcome = minitrain(f"train {QUICK} --init-from model {flags}")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and cause in outcome.err
    assert not Path("runs").exists()


def test_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    result = run_python("-m", "minitrain", "train", "--init-from", "gpt2", check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "network" in result.stderr


def test_a_missing_extra_says_what_to_install(minitrain, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "[hub]" in minitrain("train --init-from gpt2").err


@pytest.mark.slow
def test_the_real_distilgpt2(minitrain):
    name, text = "distilbert/distilgpt2", "Alas, poor Yorick!  I knew him,\n\nHoratio. 世界"
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert encoded(Pretrained(name).tokenizer(), text.partition("him")) == tokens[0].tolist()
    assert_same_logits(imported(name), AutoModelForCausalLM.from_pretrained(name), tokens)

    flags = "--context 16 --nproc 2 --precision bf16 --recompute full --out run"
    assert minitrain(f"train {QUICK} --init-from distilgpt2 {flags}").status == 0
    minitrain("export run exported")
    run = RunFolder(Path("run"))
    assert run.metrics()[-1]["val_loss"] < run.metrics()[0]["loss"]
    assert_same_logits(
        Pretrained(str(run.path)).load_model(),
        AutoModelForCausalLM.from_pretrained("exported"),
        tokens,
    )
    assert AutoTokenizer.from_pretrained("exported").eos_token_id == 50256
    for folder in ("run", "exported"):
        shutil.rmtree(folder)
