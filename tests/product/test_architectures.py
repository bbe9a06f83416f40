"""A second architecture takes one entry, and every part of the trainer then works with it."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import assert_same_bits
from torch import nn

import minitrain as mt
from minitrain.activations.plan import Option
from minitrain.architectures import ARCHITECTURES
from minitrain.architectures.interface import Architecture, Sizes
from minitrain.data import training_batch
from minitrain.hub.export import export_model
from minitrain.hub.tokenizer import Bytes
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner
from minitrain.trainer.run_folder import RunFolder


@dataclass(frozen=True)
class WaveConfig:
    vocab_size: int = 256
    context: int = 8
    layers: int = 2
    heads: int = 1
    width: int = 6
    dropout: float = 0.0
    frequency: float = 1.0  # a setting that no flag has

    @property
    def parameter_count(self):
        return 2 * self.vocab_size * self.width + self.layers * self.width * (self.width + 1)


def waves(config):
    places = torch.arange(config.context)[:, None] * torch.arange(1, config.width + 1)
    return (config.frequency * places).cos()


class Wave(nn.Module):
    """It shares no name with the GPT, and has an untied head and a table that is not trained."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.words = nn.Embedding(config.vocab_size, config.width)
        self.stack = nn.ModuleList(
            nn.Linear(config.width, config.width) for _ in range(config.layers)
        )
        self.out = nn.Linear(config.width, config.vocab_size, bias=False)
        self.register_buffer("table", waves(config))

    def features(self, tokens):
        x = self.words(tokens)
        x = x * self.table[: tokens.shape[1]].to(x.dtype)
        for layer in self.stack:
            x = x + layer(x).tanh()
        return x

    def forward(self, tokens):
        return self.out(self.features(tokens))


def block_options(config, sequences, dtype, kernels):
    vectors = sequences * config.context * config.width * dtype.itemsize
    kept = {"full": vectors, "attention": vectors, "none": 2 * vectors}
    return [Option(name, size, 2 * vectors, 2 * vectors - size) for name, size in kept.items()]


WAVE = Architecture(
    title="Wave",
    config=WaveConfig,
    build=Wave,
    blocks=lambda model: model.stack,
    hidden_states=Wave.features,
    head=lambda model: model.out.weight,
    initialise=lambda name, parameter, config: parameter.normal_(std=0.3),
    buffers=lambda config: {"table": waves(config)},
    hub=SimpleNamespace(
        PREFIX="wave.",
        their_name=str.upper,
        turned=lambda name, tensor: tensor.t(),
        unused=lambda stored, theirs: [],
        our_config=lambda theirs: WaveConfig(**theirs["sizes"]),
        their_config=lambda config, _: {"model_type": "wave", "sizes": asdict(config)},
    ),
    sizes=lambda c: Sizes(c, c.parameter_count, 2 * c.vocab_size * c.width, c.width**2, c.width),
    block_options=block_options,
    outer_bytes=lambda c, sequences, dtype: (0, 4 * sequences * c.context * c.vocab_size),
)
QUICK = "--data text.txt --threads 1 --device cpu --micro-batch 2 --clip 0 --save-every 2 --steps 4"


@pytest.fixture(autouse=True)
def second_entry(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "wave", WAVE)


@pytest.fixture
def base():
    """A model in the folder `base`, as the Hub would have it."""
    model = Wave(WaveConfig(frequency=0.3))
    export_model(model, WAVE.hub, Bytes().to_json(), Path("base"))
    return model


@pytest.mark.parametrize("name", [*ARCHITECTURES, "wave"])
def test_an_entry_describes_its_model(name):
    entry = ARCHITECTURES[name]
    config = entry.config()
    model, tokens = entry.build(config), torch.randint(config.vocab_size, (2, config.context))
    sizes = entry.sizes(config)

    assert_same_bits(F.linear(entry.hidden_states(model, tokens), entry.head(model)), model(tokens))
    assert_same_bits(entry.buffers(config), dict(model.named_buffers()))
    counts = [sum(p.numel() for p in m.parameters()) for m in (model, *entry.blocks(model))]
    assert counts == [sizes.parameters, *[sizes.block] * config.layers]


@pytest.mark.parametrize(("zero", "precision"), [(0, "bf16"), (2, "fp32"), (3, "bf16")])
def test_a_table_that_was_built_on_the_meta_device_gets_its_values(on_ranks, zero, precision):
    def job(nproc):
        shape = {"architecture": "wave", "width": 6, "heads": 1, "context": 8, "layers": 2}
        saving = {"zero": zero, "recompute": "full"} if nproc > 1 else {}
        batch = {"batch_size": 4, "micro_batch": 2, "clip": 0, "precision": precision}
        learner = Learner(
            resolve(TrainConfig(**shape, **saving, **batch, nproc=nproc, device="cpu"))
        )
        losses = [
            learner.step(training_batch(torch.arange(99), 4, 8, 0, step), step)["loss"]
            for step in (1, 2, 3)
        ]
        return list(learner.model.buffers()), losses

    def on_a_rank():
        from minitrain.architectures import ARCHITECTURES  # the rank's own, and not a copy of ours

        with patch.dict(ARCHITECTURES, wave=WAVE):
            return job(2)

    tables, losses = job(1)
    assert_same_bits(tables, [waves(WaveConfig())])
    assert_same_bits(on_ranks(2, on_a_rank), [(tables, losses)] * 2)


def test_it_is_fine_tuned_resumed_sampled_and_exported(minitrain, base):
    assert minitrain(f"train {QUICK} --init-from base --out still --lr 1e-30").status == 0
    assert_same_bits(RunFolder(Path("still")).load_model().state_dict(), base.state_dict())

    minitrain(f"train {QUICK} --init-from base --out run --recompute selective")
    unbroken = {name: t.clone() for name, t in load_file("run/model.safetensors").items()}
    shutil.rmtree("run/checkpoints/step-000004")
    assert "after step 2" in minitrain("train --resume --out run --recompute none").out
    assert_same_bits(load_file("run/model.safetensors"), unbroken)

    assert minitrain("sample run").status == minitrain("export run again").status == 0
    assert Path("again/config.json").read_text() == Path("base/config.json").read_text()
    assert_same_bits(
        load_file("again/model.safetensors")["wave.OUT.WEIGHT"].T, unbroken["out.weight"]
    )


def test_the_planner_takes_its_formulas(minitrain, base):
    minitrain(f"train {QUICK} --init-from base --out run")
    for source in ("base", "run"):
        plan = json.loads(minitrain(f"plan --model {source} --batch-size 8 --json").out)
        assert plan["assumptions"]["model"] == asdict(WAVE.sizes(base.config))
        plain = plan["mixes"][0]["memory"]
        assert plain["optimizer state"] == 8 * base.config.parameter_count


def test_a_gpts_settings_are_saved_with_the_keys_of_format_1(minitrain, tiny):
    minitrain(f"train {tiny} --out run")
    fixture = Path(__file__).parents[1] / "11_fine_tuning/format_1/config.json"
    new, old = (json.loads(path.read_text()) for path in (Path("run/config.json"), fixture))
    assert [list(new[part]) for part in list(new)[1:]] == [list(old[p]) for p in list(old)[1:]]
    assert RunFolder(Path("run")).model_config() == mt.GPTConfig(**new["model"])
