"""What `minitrain plan` reads and prints."""

import json
from pathlib import Path

import pytest

from minitrain.cost.units import parse_count, parse_size, parse_speed


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (
            parse_count,
            "7.5B;7.5b;7.5e9;7500M;7.5 billion;7,500,000,000;7_500_000_000;.0075T",
            75 * 10**8,
        ),
        (parse_size, "80GB;80 gb;8e10;80,000MB;80G", 80 * 10**9),
        (parse_size, "80GiB;81920MiB", 80 * 2**30),
        (parse_speed, "100Gbit/s;100 Gbps;100gbit;100Gb/s;12.5GB/s;12500MBps", 12.5e9),
    ],
)
def test_sizes_as_people_type_them(parse, spellings, value):
    assert {parse(text) for text in spellings.split(";")} == {value}


def test_the_table_the_json_and_the_plot_tell_the_same(minitrain):
    flags = "plan --model 7B --tokens 2T --devices 16 --memory 40GiB --utilisation 0.5 --price 1.5"
    text = minitrain(f"{flags} --all --plot plan.png").out
    answer = json.loads(minitrain(f"{flags} --json").out)
    best = answer["recommended"]

    assert len(answer["mixes"]) == 3 * 3 * 4 == text.count(" yes ") + text.count(" no ")
    assert best["cost"] == min(mix["cost"] for mix in answer["mixes"] if mix["fits"])
    assert best["peak"] == sum(best["memory"].values()) < 40 * 2**30
    assert answer["assumptions"]["utilisation"] == 0.5 and "--utilisation 0.5" in text
    assert f"--recompute {best['recompute']} --zero {best['zero']}" in text
    assert f"Cost      {best['cost']:,.0f}" in text.splitlines()[:5]
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_answer_comes_first_and_the_table_only_when_asked_for(minitrain):
    lines = minitrain("plan").out.splitlines()
    assert [line.split()[0] for line in lines[1:5]] == ["Memory", "Time", "Cost", "MFU"]
    assert "bound by compute" in lines[4] and len(lines) < 25
    assert "bound by communication" in minitrain("plan --link 1Gbit/s").out
    assert "bound by the bubble" in minitrain("plan --pipeline-parallel 8 --batch-size 2").out
    assert "bound by offload" in minitrain("plan --offload 10MB/s").out


def test_each_alternative_is_the_answer_to_its_own_question(minitrain):
    question = "plan --model llama-3-70b --devices 8 --tokens 1B --json"
    answer = json.loads(minitrain(question).out)
    assert answer["recommended"] is None and len(answer["alternatives"]) >= 3
    for alternative in answer["alternatives"]:
        changed = minitrain(f"{question} {alternative.pop('change')}")
        assert json.loads(changed.out)["recommended"] == alternative


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["", "--lora 2 --quantize nf4", "--offload 1GB/s", "--optimizer adamw8bit"]
)
def test_the_trainer_takes_the_command_that_is_recommended(minitrain, tiny, method):
    minitrain(f"train {tiny} --out base")
    flags = f"--model base --devices 1 --batch-size 2 --context 8 --tokens 32 {method}"
    command = json.loads(minitrain(f"plan {flags} --json").out)["command"]
    assert "--steps 2 " in command and f"To run    {command}" in minitrain(f"plan {flags}").out
    assert minitrain(f"{command.removeprefix('minitrain ')} --data text.txt").status == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model 7B", "cannot load"),
        ("--model gpt2 --context 2048", "this context"),
        ("--tensor-parallel 2", "no tensor or pipeline"),
        ("--optimizer adamw8bit", "cannot shard"),
    ],
)
def test_there_is_no_command_for_what_the_trainer_cannot_do(minitrain, flags, words):
    assert words in minitrain(f"plan {flags}").out
    assert json.loads(minitrain(f"plan {flags} --json").out)["command"] is None


def test_a_name_on_the_hub_needs_only_its_config(minitrain, monkeypatch):
    Path("fetched.json").write_text(json.dumps(LLAMA))
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda *name, revision: asked.append(name) or "fetched.json",
    )
    assert "2 blocks of width 32" in minitrain("plan --model someone/tiny").out
    assert "8,030,261,248" in minitrain("plan --model meta-llama/Llama-3.1-8B").out
    assert set(asked) == {("someone/tiny", "config.json")}


LLAMA = {
    "model_type": "llama",
    "vocab_size": 99,
    "max_position_embeddings": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 32,
    "intermediate_size": 80,
}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        *(({key: bad}, key) for key in list(LLAMA)[1:] for bad in (None, -8)),
        *(({"hidden_size": bad}, "hidden_size") for bad in ("32", 32.5, True, 10**400)),
        *(({"num_key_value_heads": bad}, "num_key_value_heads") for bad in (-2, "2")),
        ({"num_key_value_heads": 3}, "kv_heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"model_type": "gpt2", "n_positions": None, "max_position_embeddings": 0}, "max_position"),
    ],
)
def test_a_wrong_field_of_a_config_is_named(minitrain, changes, field):
    Path("config.json").write_text(json.dumps(LLAMA | changes))
    outcome = minitrain("plan --model config.json")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and field in outcome.err


def test_when_nothing_fits_the_remedy_does(minitrain):
    first, second, *others = minitrain(
        "plan --model llama-2-70b --hardware a100-40gb"
    ).out.splitlines()
    assert first.startswith("Nothing fits") and "--quantize nf4" in "".join(others)
    remedy = second.partition("It would with ")[2].rstrip(".")
    assert minitrain(f"plan --model llama-2-70b --hardware a100-40gb {remedy}").out[:3] == "Use"
    assert "--context" in minitrain("plan --context 10M").out.splitlines()[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model big", "llama-2-7b"),
        ("--model 7", "1M to"),
        ("--model 7,5B", "unknown"),
        ("--model text.txt", "cannot use text.txt"),
        ("--tokens 0", "not a count"),
        ("--tokens 2.5", "not a count"),
        ("--tokens 80GB", "not a count"),
        ("--memory 80", "80GB"),
        ("--memory nan", "not a size"),
        ("--link 100", "100Gbit/s"),
        ("--link 0GB/s", "not a speed"),
        ("--devices 0", "1 or more"),
        ("--batch-size 12", "multiple of 8"),
        ("--batch-size 4B", "sequences"),
        ("--utilisation 42", "0.4"),
        ("--price nan", "0 or more"),
        ("--hardware abacus", "h100"),
        ("--plot plan.txt", ".png"),
        ("--plot plan.pgf", ".png"),
        ("--model no/such/config.json", "unknown"),
        ("--model missing/config.json", "unknown"),
        ("--tensor-parallel 0", "1 or more"),
        ("--tensor-parallel 3", "1, 2, 4, 8, 16, 32"),
        ("--tensor-parallel 4 --pipeline-parallel 4", "multiple of 16"),
        ("--pipeline-parallel 33 --devices 33", "up to 32"),
        ("--node-size 0", "1 or more"),
        ("--node-link fast", "--node-link"),
        ("--offload .", "not a speed"),
        ("--offload 1GB/s --optimizer adamw8bit", "omit"),
        ("--quantize nf4", "--lora"),
        ("--lora 5000", "4096"),
    ],
)
def test_nonsense_gets_one_line(minitrain, flags, words):
    outcome = minitrain(f"plan {flags}")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert words in outcome.err
