"""A merged model has plain layers, which compute what the adapted ones did."""

import pytest
import torch
from adapted import Conv1D, by_hand, with_adapters
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, assert_same_in_float64, seeds
from torch import nn

import minitrain as mt
from minitrain.lora import QuantizedLinear, merged

OUTPUT = "the output after the merge, and before it"
sizes = st.integers(1, 5)


def test_the_merged_weight_is_the_old_one_plus_the_scale_times_b_a():
    a, b = torch.tensor([[1.0, 2, 3]]), torch.tensor([[0.0], [1]])
    found = merged(torch.ones(2, 3), a, b, scale=4).tolist()
    assert found == [[1, 1, 1], [5, 9, 13]], "ones plus 4 B A, where A is 1, 2, 3 and B is 0, 1"


def test_the_arguments_are_left_alone():
    given = {"weight": torch.randn(2, 3), "a": torch.randn(1, 3), "b": torch.randn(2, 1)}
    before = {name: tensor.clone() for name, tensor in given.items()}
    merged(**given, scale=4)
    assert_same_bits(given, before, what="the arguments of merged afterwards, and before")


def test_a_bf16_weight_stays_bf16_and_is_rounded_once():
    # In bf16 the change would be 2**-8, half of the gap above 1, and the tie would go down to 1.
    a, b = torch.tensor([[1 + 2**-10]]), torch.tensor([[2**-8]])
    weight = merged(torch.ones(1, 1, dtype=torch.bfloat16), a, b, scale=1)
    assert weight.dtype == torch.bfloat16, "the type of the merged weight, and the old one's"
    assert weight.item() == 1 + 2**-7, "1 plus a little over half a gap, rounded only once"


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_the_scale_and_the_way_round_survive_a_merge(kind):
    model = nn.Sequential(by_hand(kind(2, 2)))
    mt.merge_lora(model)
    assert type(model[0]) is kind, "the class of the merged layer, and the base's"
    y = model(torch.tensor([[1.0, 2.0]]))
    assert y.tolist() == [[0, 4]], (
        "the output for 1, 2, if the adapter added 4 times the first input"
    )


@given(sizes, sizes, sizes, seeds)
def test_a_merged_model_has_the_old_names_and_the_adapted_outputs(ins, middle, rank, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(ins, middle), nn.Sequential(nn.Tanh(), Conv1D(3, middle)))
    names, x = list(model.state_dict()), torch.randn(2, ins).double()
    before = with_adapters(model.double(), rank)(x)
    mt.merge_lora(model)
    assert list(model.state_dict()) == names, "the names in the state dict, and the plain model's"
    assert_same_in_float64(model(x), before, what=OUTPUT)


def test_a_merged_model_can_be_adapted_and_merged_again():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).double(), torch.randn(3).double()
    for rank in 1, 2:
        before = with_adapters(model, rank)(x)
        mt.merge_lora(model)
        classes = [type(layer) for layer in model]
        assert classes == [nn.Linear] * 2, f"the classes of the layers after merge {rank}"
        assert_same_in_float64(model(x), before, what=OUTPUT)


def test_merging_a_tied_head_leaves_the_embedding_as_it_was():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).double()
    model[1].weight = model[0].weight
    embedding, before = model[0].weight.clone(), with_adapters(model)(torch.arange(5))
    mt.merge_lora(model)
    assert torch.equal(model[0].weight, embedding), "the merge wrote into the weight that is tied"
    assert_same_in_float64(model(torch.arange(5)), before, what=OUTPUT)


def test_a_layer_in_two_places_is_merged_once_and_is_still_one_layer():
    layer, x = nn.Linear(3, 3).double(), torch.randn(2, 3).double()
    model = with_adapters(nn.Sequential(layer, layer))
    before = model(x)
    mt.merge_lora(model)
    assert len({*model}) == 1, "the number of different layers in the two places"
    assert_same_in_float64(model(x), before, what=OUTPUT)


def test_each_old_weight_is_freed_before_the_next_is_merged():
    with mt.measure_memory() as memory:
        model = with_adapters(nn.Sequential(*(nn.Linear(100, 100) for _ in range(12))))
        mt.merge_lora(model)
    # Twelve weights, with adapters and biases worth less than one more, and three temporaries.
    assert memory.peak < 16 * 4 * 100 * 100, (
        "the peak in bytes for 12 layers, and 16 weights' worth"
    )


class WholeNumbers(QuantizedLinear):
    """The simplest of quantised layers. Like any, it decodes into fp32."""

    in_features = out_features = 1
    bias = None

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.tensor([[3]]), requires_grad=False)

    @property
    def weight(self):
        return self.codes.float()


@pytest.mark.parametrize("rest", [torch.bfloat16, torch.float64, None])
def test_a_decoded_weight_takes_the_type_of_the_rest_of_the_model(rest):
    after = nn.LayerNorm(1, dtype=rest) if rest else nn.Identity()
    model = nn.Sequential(mt.LoRA(WholeNumbers(), rank=1), after)
    mt.merge_lora(model)
    what = "the merged weight, and the decoded one in the type of the rest of the model"
    assert_same_bits(model[0].weight.data, torch.tensor([[3.0]], dtype=rest), what=what)


def test_a_decoded_weight_takes_the_first_type_of_several_and_a_plain_one_keeps_its_own():
    layers = WholeNumbers(), nn.Linear(1, 1, dtype=torch.bfloat16), nn.Linear(1, 1).double()
    model = nn.Sequential(*(mt.LoRA(layer, rank=1) for layer in layers))
    mt.merge_lora(model)
    types = [layer.weight.dtype for layer in model]
    what = "the types of the merged weights, on bases that were quantised, bf16 and float64"
    assert types == [torch.bfloat16, torch.bfloat16, torch.float64], what


def test_a_model_with_no_adapter_is_refused():
    with pytest.raises(ValueError, match="adapter"):
        mt.merge_lora(nn.Sequential(nn.Linear(2, 2)))


def test_the_user_of_a_lone_adapter_is_told_to_read_its_weight():
    with pytest.raises(ValueError, match="read its weight"):
        mt.merge_lora(mt.LoRA(nn.Linear(2, 2), rank=1))
