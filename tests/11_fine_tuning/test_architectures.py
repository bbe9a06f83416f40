"""Each architecture has the parts that the trainer relies on, and loads in one way."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits

import minitrain as mt
from minitrain.cost.architectures import sizes_of
from minitrain.hub.architectures import ARCHITECTURES, build, head_name
from minitrain.hub.loading import empty_model, initialiser, load_model
from minitrain.parallel.full_state import materialise

CONFIGS = [kind(width=16, layers=3) for kind in ARCHITECTURES.values()]
CONFIGS.append(mt.LlamaConfig(width=16, layers=3, tied=False))
TOKENS = torch.tensor([[3, 1, 4, 1], [5, 9, 2, 6]])


def copying(model):
    """Return an `init` that takes its values from this model."""
    return lambda name, tensor: tensor.detach().copy_(model.state_dict()[name])


@pytest.mark.parametrize("config", CONFIGS)
def test_a_model_has_the_parts_that_the_trainer_uses(config):
    model, sizes = build(config), sizes_of(config)
    head = model.get_parameter(head_name(config))

    assert_same_bits(F.linear(model.hidden_states(TOKENS), head), model(TOKENS))
    assert not list(model.buffers())
    counts = [sum(p.numel() for p in m.parameters()) for m in (model, *model.blocks)]
    assert counts == [sizes.parameters, *[sizes.block] * config.layers]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_loaded_model_computes_what_its_source_does(config, streamed):
    source = build(config)
    model = load_model(empty_model(config), copying(source), streamed=streamed)
    with torch.no_grad():
        assert_same_bits([model(TOKENS), model(TOKENS)], [source(TOKENS)] * 2)


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("config", CONFIGS)
def test_adapting_an_empty_model_gives_what_adapting_the_whole_one_does(config, quantize):
    source = build(config)
    loaded, piecewise = (empty_model(config, 2, quantize) for _ in range(2))
    torch.manual_seed(0)
    load_model(loaded, initialiser(loaded, copying(source)))
    torch.manual_seed(0)
    materialise(dict(piecewise.named_parameters()), initialiser(piecewise, copying(source)), "cpu")

    if quantize:
        mt.quantize_nf4(source, layers="blocks")
    torch.manual_seed(0)
    mt.add_lora(source, 2, layers="blocks")
    assert_same_bits([loaded.state_dict(), piecewise.state_dict()], [source.state_dict()] * 2)
