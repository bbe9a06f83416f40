"""A source is the model that transformers takes it for, and keeps its tokens and its template."""

import json
import shutil
from itertools import compress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from commands.chats import turns
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file, save_model
from support import assert_same_bits
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from minitrain.cli import sample
from minitrain.common.terminal import printable
from minitrain.errors import UserError
from minitrain.hub.repository import Repository
from minitrain.hub.tokenizer import Bytes, decode_as_they_come
from minitrain.hub.weights import TensorFiles
from minitrain.trainer.pretrained import Pretrained

TRAIN = "train --data text.txt --steps 1 --batch-size 2 --threads 1 --device cpu --lr 1e-30"
TEMPLATE = "{% for m in messages %}{{ m.role }} → {{ m.content }}<|stop|>{% endfor %}"


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture
def chatty(tiny_gpt2):
    """The folder `base`: a model of 1,024 rows, with 282 tokens, two of them added."""
    model = AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    tokenizer = AutoTokenizer.from_pretrained(tiny_gpt2)
    tokenizer.add_special_tokens({"eos_token": "<|stop|>", "pad_token": "<|pad|>"})
    tokenizer.chat_template = TEMPLATE
    model.resize_token_embeddings(1024, mean_resizing=False)
    model.config.eos_token_id, model.config.pad_token_id = 280, 281
    model.generation_config = GenerationConfig(eos_token_id=[280, 7], pad_token_id=281)
    for part in (model, tokenizer):
        part.save_pretrained("base")
    return tokenizer


@pytest.mark.parametrize("saved", ["as it is", "the older way"])
def test_stop_and_pad_tokens_and_the_template_survive(minitrain, chatty, saved):
    if saved == "the older way":
        chatty.backend_tokenizer.model.save("base")
        for name in ("tokenizer.json", "chat_template.jinja"):
            Path("base", name).unlink()
        older = {
            "added_tokens": {"<|pad|>": 281, "<|stop|>": 280},
            "special_tokens_map": {"eos_token": {"content": "<|stop|>"}, "pad_token": "<|pad|>"},
            "tokenizer_config": {"chat_template": TEMPLATE},
        }
        for name, record in older.items():
            Path(f"base/{name}.json").write_text(json.dumps(record))
    minitrain(f"{TRAIN} --init-from base --out first")
    shutil.rmtree("base")
    minitrain("train --resume --out first --steps 2")
    minitrain(f"{TRAIN} --init-from first --out second")
    assert minitrain("export second out").status == 0

    tokenizer, config = AutoTokenizer.from_pretrained("out"), AutoConfig.from_pretrained("out")
    for ids in (tokenizer, config):
        assert (ids.eos_token_id, ids.pad_token_id) == (280, 281)
    assert GenerationConfig.from_pretrained("out").eos_token_id == [280, 7]
    chat = [{"role": "user", "content": "9 bottles"}]
    assert tokenizer.apply_chat_template(chat) == chatty.apply_chat_template(chat)


def test_a_sample_has_only_real_tokens_and_ends_at_a_stop_token(minitrain, chatty, monkeypatch):
    minitrain(f"{TRAIN} --init-from base --out run")
    drawn, draw = [], sample.draw

    def watched(*args, **options):
        for token in draw(*args, **options):
            drawn.append(token)
            yield token

    monkeypatch.setattr(sample, "draw", watched)
    text = minitrain("sample run --length 5000 --temperature 100").out
    assert 20 < len(drawn) < 5000 and max(drawn) < 282
    assert drawn[-1] in (280, 7) and not {280, 7} & set(drawn[:-1])
    assert text == printable(chatty.decode(drawn[:-1])) + "\n"


@given(
    st.lists(st.one_of(st.integers(0, 255).map(lambda b: bytes([b])), st.text().map(str.encode)))
)
def test_text_in_pieces_is_the_whole_text(tiny_gpt2, parts):
    raw = list(b"".join(parts))
    for tokenizer in (Bytes(), Pretrained(str(tiny_gpt2)).tokenizer()):
        assert "".join(decode_as_they_come(tokenizer, raw)) == tokenizer.decode(torch.tensor(raw))


@pytest.mark.parametrize(("change", "status"), [(0, 0), (1, 2)])
def test_a_stored_head_must_be_the_embedding(minitrain, tiny_gpt2, change, status):
    shutil.copytree(tiny_gpt2, "base")
    tensors = load_file(tiny_gpt2 / "model.safetensors")
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += change
    save_file(tensors, "base/model.safetensors")
    outcome = minitrain(f"{TRAIN} --init-from base")
    assert (outcome.status, "lm_head.weight differs" in outcome.err) == (status, bool(change))


def test_a_size_under_its_other_name_counts(tiny_gpt2):
    shutil.copytree(tiny_gpt2, "base")
    edit("base/config.json", num_attention_heads=4)
    assert Pretrained("base").config.heads == AutoConfig.from_pretrained("base").n_head == 4


def test_tensors_of_every_type_are_read_as_safetensors_reads_them():
    kinds = (torch.float64, torch.bfloat16, torch.float16, torch.float32, torch.bool)
    tensors = {str(kind): torch.randn(3, 5).to(kind) for kind in kinds} | {"one": torch.tensor(2.0)}
    save_file(tensors, "file")
    files = TensorFiles([Path("file")])
    assert_same_bits({name: files.read(name) for name in tensors}, tensors)


def test_a_cached_model_needs_no_network_for_the_files_that_it_may_lack(monkeypatch, capfd):
    from huggingface_hub import errors

    def offline(*_, revision):
        raise errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, revision: None)
    assert Repository("someone/model").optional_json("generation_config.json") == {}
    assert "cannot fetch generation_config.json" in capfd.readouterr().err


def test_a_mirrors_bare_404_means_that_the_file_is_not_there(monkeypatch, capfd):
    from huggingface_hub import errors

    def mirror(*_, revision):
        answer = OSError("404")
        answer.response = SimpleNamespace(status_code=404)
        raise errors.LocalEntryNotFoundError("no such file") from answer

    monkeypatch.setattr("huggingface_hub.hf_hub_download", mirror)
    assert Repository("someone/model").find("model.safetensors") is None
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("model", ["tiny_gpt2", "chat_model"])
def test_a_tied_matrix_may_be_stored_only_as_the_head(request, model):
    folder = request.getfixturevalue(model)
    shutil.copytree(folder, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    save_model(AutoModelForCausalLM.from_pretrained(folder), "base/model.safetensors")
    assert not [
        name for name in load_file("base/model.safetensors") if "wte" in name or "embed" in name
    ]
    ours, expected = (Pretrained(str(name)).load_model().state_dict() for name in ("base", folder))
    assert_same_bits(dict(ours), dict(expected))


def test_the_older_file_of_special_tokens_counts_only_where_transformers_reads_it(chatty):
    Path("base/special_tokens_map.json").write_text('{"eos_token": "<|pad|>"}')
    for more, expected in [({}, "<|pad|>"), ({"added_tokens_decoder": {}}, "<|stop|>")]:
        edit("base/tokenizer_config.json", **more)
        ours = Pretrained("base").conventions()["tokenizer_config.json"]["eos_token"]
        assert ours == AutoTokenizer.from_pretrained("base").eos_token == expected


@pytest.fixture
def sentencepiece(chat_model):
    """The folder `base`, with a tokenizer.json in the form that Llama 2's has."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *"▁ab", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = Tokenizer(
        models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(pieces[:3])
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    shutil.copytree(chat_model, "base", ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer.save("base/tokenizer.json")
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    Path("base/tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    Path("base/tokenizer.model").write_bytes(b"SentencePiece's own file")


@pytest.mark.parametrize("more", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentencepiece_marks_spaces_as_in_transformers(sentencepiece, more):
    edit("base/tokenizer_config.json", **more)
    chat, theirs = Pretrained("base").chat_format(), AutoTokenizer.from_pretrained("base")
    assert chat.encode_text("a b</s>b").tolist() == theirs("a b</s>b</s>").input_ids
    completion = chat.encode_completion("a", " b")
    assert completion.tokens == theirs("a b</s>").input_ids
    assert theirs.convert_ids_to_tokens(list(compress(*completion))) == ["▁b", "</s>"]

    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    edit("base/tokenizer_config.json", chat_template=template)
    chat, messages = Pretrained("base").chat_format(), turns("a", "b")
    expected = theirs.apply_chat_template(messages, chat_template=template, return_dict=False)
    assert chat.encode(messages).tokens == expected
    assert chat.encode(turns("a", "b<s>")).tokens[: len(expected) - 1] == expected[:-1]


def test_an_export_has_what_llama_cpps_converter_reads(minitrain, sentencepiece, tiny):
    minitrain(f"{TRAIN} --init-from base --context 8 --out first")
    minitrain(f"{TRAIN} --init-from first --context 8 --out second")
    minitrain("export second out")
    assert Path("out/tokenizer.model").read_bytes() == Path("base/tokenizer.model").read_bytes()
    added = json.loads(Path("out/tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert added["2"]["content"] == "</s>"
    before, after = (AutoTokenizer.from_pretrained(name)("a b</s>b") for name in ("base", "out"))
    assert after.input_ids == before.input_ids

    minitrain(f"train {tiny} --out gpt")
    minitrain("export gpt gpt2")
    assert json.loads(Path("gpt2/config.json").read_text())["n_ctx"] == 8


@pytest.fixture
def hub(monkeypatch):
    """A Hub with one model. Each commit is a folder of `upstream`, and `main` names the newest."""
    from huggingface_hub import errors

    state = SimpleNamespace(main="a" * 40, offline=False)

    def cached(_, name, revision):
        path = Path("cache", revision or state.main, name).absolute()
        return str(path) if path.exists() else None

    def download(_, name, revision):
        if path := cached(_, name, revision):
            return path
        if state.offline:
            raise errors.LocalEntryNotFoundError("offline")
        if not (original := Path("upstream", revision or state.main, name)).exists():
            raise errors.EntryNotFoundError("no such file")
        (folder := Path("cache", original.parent.name)).mkdir(parents=True, exist_ok=True)
        return str(Path(shutil.copy(original, folder)).absolute())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    return state


def test_cached_shards_are_found_offline(hub, tiny_gpt2):
    folder = f"upstream/{hub.main}"
    shutil.copytree(tiny_gpt2, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny_gpt2).save_pretrained(folder, max_shard_size="5KB")
    online = dict(Pretrained("someone/model").load_model().state_dict())
    hub.offline = True
    assert_same_bits(dict(Pretrained("someone/model").load_model().state_dict()), online)


def test_a_run_on_the_hub_is_fetched_and_an_adapter_keeps_its_commit(minitrain, tiny, hub):
    for seed, commit in enumerate("ab"):
        minitrain(f"train {tiny} --seed {seed} --out upstream/{commit * 40}")
    assert minitrain(f"{TRAIN} --init-from someone/model --lora 2 --out run").status == 0
    losses = [
        minitrain(f"eval {name} --data text.txt --json").out for name in ("run", "someone/model")
    ]

    hub.main = "b" * 40
    shutil.rmtree("cache")
    for name, loss in zip(("run", f"someone/model@{'a' * 40}"), losses, strict=True):
        assert minitrain(f"eval {name} --data text.txt --json").out == loss != ""
    minitrain("export run adapter --adapter")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == "a" * 40


def test_a_gated_model_asks_for_its_licence_and_a_login(monkeypatch):
    from huggingface_hub import errors

    def gated(*_, revision):
        raise errors.GatedRepoError.__new__(errors.GatedRepoError)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    with pytest.raises(UserError, match=r"accept its licence.*hf auth login"):
        Pretrained("someone/model")
