"""`add_lora`, `quantize_nf4` and `merge_lora` on awkward models, and with bad arguments."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from adapted import TABLE, Conv1D, as_if_trained, output_and_gradients, trained, with_adapters
from llamas import SMALL
from support import assert_same_bits, assert_same_in_float64, random_tokens
from torch import nn

import minitrain as mt
from minitrain.lora import initialise
from minitrain.quantized.nf4 import encode

add_lora = partial(mt.add_lora, rank=2)
either_change = pytest.mark.parametrize("change", [add_lora, mt.quantize_nf4], ids=["lora", "nf4"])
either_base = pytest.mark.parametrize("quantized", [False, True], ids=["lora", "qlora"])


def stack():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3, bias=False))


def changed(model):
    return [n for n, m in model.named_modules() if isinstance(m, mt.LoRA | mt.NF4Linear)]


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@either_base
def test_training_lowers_the_loss_and_changes_only_the_adapters(quantized):
    model, x = stack(), torch.randn(8, 5)
    model(x).sum().backward()  # leaves gradients on what is about to be frozen
    if quantized:
        mt.quantize_nf4(model)
    mt.add_lora(model, 2)
    before, optimizer, losses = state_of(model), mt.AdamW(model.parameters(), lr=0.01), []
    for _ in range(5):
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = [name for name, now in model.state_dict().items() if not torch.equal(now, before[name])]
    assert moved == list(trained(model)) == ["0.lora_A", "0.lora_B", "2.lora_A", "2.lora_B"]
    assert losses[-1] < losses[0]


def test_norms_and_embeddings_are_frozen_too_and_alpha_defaults_to_the_rank():
    model = mt.Llama(SMALL)
    mt.add_lora(model, 4)
    assert len(trained(model)) == 2 * 7 * SMALL.layers
    assert {m.scale for m in model.modules() if isinstance(m, mt.LoRA)} == {1}


def test_a_lone_adapter_freezes_its_base():
    assert list(trained(mt.LoRA(nn.Linear(2, 2), 1))) == ["lora_A", "lora_B"]


@either_change
@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("1", ["1.up", "1.up_too"]),
        (iter, ["0.up", "1.up", "10.up"]),
        (["10.up", "0"], ["0.up", "0.up_too", "10.up"]),
    ],
)
def test_layers_are_chosen_by_whole_parts_of_their_names(change, layers, expected):
    def block():
        return nn.ModuleDict({"up": nn.Linear(2, 2), "up_too": nn.Linear(2, 2)})

    model = nn.ModuleDict({name: block() for name in ("0", "1", "10")})
    change(model, layers=iter(["up"]) if layers is iter else layers)
    assert changed(model) == expected


@either_change
def test_a_layer_in_two_places_is_still_one_layer_even_if_one_place_is_named(change):
    layer = nn.Linear(3, 3)
    model = nn.Sequential(layer, nn.Sequential(layer))
    change(model, layers="1")
    assert model[0] is model[1][0] is not layer


def test_two_adapters_on_one_base_are_merged_apart():
    base, x = nn.Linear(3, 3).double(), torch.randn(2, 3).double()
    model = as_if_trained(nn.Sequential(mt.LoRA(base, 1), mt.LoRA(base, 1)))
    before = model(x)
    mt.merge_lora(model)
    assert_same_in_float64(model(x), before)


@either_change
def test_layers_that_only_look_linear_are_left_alone(change):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(2, 2), type("Conv1D", (nn.Conv1d,), {})(2, 2, 1), Conv1D(2, 2))
    change(model)
    assert changed(model) == ["2"]


def test_new_layers_are_in_eval_mode_if_the_old_ones_were():
    model = with_adapters(stack().eval(), quantized=True)
    assert not any(module.training for module in model.modules())
    mt.merge_lora(model)
    assert not any(module.training for module in model.modules())


@either_base
@pytest.mark.parametrize("training", [True, False])
def test_torchs_transformer_layer_which_reads_weights_directly_sees_the_adapters(
    quantized, training
):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).double()
    x = torch.randn(2, 3, 8).double()
    with_adapters(layer, quantized=quantized).train(training)
    gradients = output_and_gradients(layer, x)
    assert gradients["the gradient of self_attn.out_proj.lora_A"].any()
    with torch.no_grad():  # in eval mode, this takes torch's fused path
        assert_same_in_float64(layer(x), gradients["output"])
        mt.merge_lora(layer)
        assert_same_in_float64(layer(x), gradients["output"])


def test_torchs_attention_in_bf16_gets_a_decoded_weight_in_bf16():
    attention, x = nn.MultiheadAttention(8, 2).bfloat16(), torch.randn(3, 8).bfloat16()
    twin = copy.deepcopy(attention)
    mt.quantize_nf4(attention)
    twin.out_proj.weight.data = attention.out_proj.weight.bfloat16()
    assert_same_bits(attention(x, x, x)[0], twin(x, x, x)[0])


def test_a_transposed_layer_is_quantised_as_the_plain_one_would_be():
    transposed = Conv1D(7, 30)
    plain, x = nn.Linear(30, 7), torch.randn(2, 30)
    plain.weight.data, plain.bias = transposed.weight.data.T.contiguous(), transposed.bias
    assert_same_bits(mt.NF4Linear(transposed)(x), mt.NF4Linear(plain)(x))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3), (2, 0, 3)])
def test_an_nf4_layer_takes_any_batch_and_its_output_may_be_changed_in_place(batch):
    layer, x = mt.NF4Linear(nn.Linear(5, 4)).double(), torch.randn(*batch, 5).double()
    assert_same_in_float64(
        output_and_gradients(layer, x, lambda m, x: m(x).relu_()),
        output_and_gradients(layer, x, lambda m, x: (x @ m.weight.T + m.bias).relu()),
    )


def test_an_nf4_layer_has_a_second_derivative():
    layer, x = mt.NF4Linear(nn.Linear(3, 2)).double(), torch.randn(2, 3).double()
    assert torch.autograd.gradgradcheck(lambda x: layer(x).tanh(), x.requires_grad_())


def test_a_weight_takes_four_and_a_half_bits():
    layer = mt.NF4Linear(nn.Linear(64, 10, bias=False))
    assert 8 * sum(tensor.nbytes for tensor in layer.state_dict().values()) == 4.5 * 640


def test_qlora_merges_into_the_weight_that_training_saw():
    model = nn.Sequential(nn.Linear(64, 1, bias=False))
    model[0].weight.data = torch.tensor([[1, 0.5] + [0.0] * 62])
    with_adapters(model, rank=1, alpha=1, quantized=True)
    model[0].lora_A.data, model[0].lora_B.data = torch.eye(64)[1:2], torch.tensor([[0.01]])
    seen = model(torch.eye(64))
    mt.merge_lora(model)
    assert round(model[0].weight[0, 1].item(), 4) == 0.4507 == round(TABLE[12] + 0.01, 4)
    assert_same_bits(model(torch.eye(64)), seen)


def test_a_bf16_model_is_all_bf16_after_qlora_and_a_merge():
    model = with_adapters(mt.Llama(SMALL).bfloat16(), quantized=True)
    mt.merge_lora(model)
    assert {p.dtype for p in model.parameters()} == {model(random_tokens(SMALL)).dtype}


def test_quantising_after_add_lora_gives_the_same_model_as_before_it():
    first = stack()
    second = with_adapters(copy.deepcopy(first))
    mt.quantize_nf4(second)
    with_adapters(first, quantized=True).load_state_dict(trained(second), strict=False)
    assert_same_bits(state_of(first), state_of(second))
    assert list(trained(first)) == list(trained(second))


def test_quantising_twice_changes_nothing():
    model = stack()
    mt.quantize_nf4(model, layers="0")
    first = model[0]
    mt.quantize_nf4(model)
    assert model[0] is first and changed(model) == ["0", "2"]


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16, nn.Module.double])
def test_casting_the_model_leaves_the_bytes_and_the_scales_alone(cast):
    layer = mt.NF4Linear(nn.Linear(30, 7, bias=False))
    before = state_of(layer)
    assert_same_bits(state_of(cast(layer)), before)


@either_base
def test_a_state_dict_a_pickle_and_a_copy_each_give_the_same_model(quantized):
    model, other = (with_adapters(stack(), quantized=quantized) for _ in range(2))
    state, whole, x = io.BytesIO(), io.BytesIO(), torch.randn(2, 5)
    torch.save(model.state_dict(), state)
    torch.save(model, whole)
    other.load_state_dict(torch.load(io.BytesIO(state.getvalue())))
    unpickled = torch.load(io.BytesIO(whole.getvalue()), weights_only=False)
    for twin in (other, unpickled, copy.deepcopy(model)):
        assert_same_bits(output_and_gradients(twin, x), output_and_gradients(model, x))


def test_a_model_on_the_meta_device_can_be_filled_in_a_layer_at_a_time():
    source, x = stack(), torch.randn(2, 5)
    with torch.device("meta"):
        model = stack()
    mt.quantize_nf4(model)
    mt.add_lora(model, 2)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device="cpu")
    for index in (0, 2):
        packed, scales = encode(source[index].weight)
        codes = {"packed": packed, "scale_bits": scales.view(torch.int32)}
        model[index].base.load_state_dict(codes, strict=False)
    model[0].base.bias.copy_(source[0].bias.detach())
    for name, parameter in trained(model).items():
        initialise(name, parameter)
    mt.quantize_nf4(source)
    assert_same_bits(model(x), source(x))


def assert_refused(model, action, words, error=ValueError):
    def facts():
        return [*model.modules(), *((id(p), p.requires_grad) for p in model.parameters())]

    before = facts()
    with pytest.raises(error, match=words):
        action(model)
    assert facts() == before


@pytest.mark.parametrize("rank", [0, -1, 1.5, None, "8"])
def test_a_bad_rank_is_refused(rank):
    assert_refused(stack(), partial(mt.add_lora, rank=rank), "rank must be a whole number")


@pytest.mark.parametrize("alpha", [0, -1, math.nan, math.inf])
def test_a_bad_alpha_is_refused(alpha):
    assert_refused(stack(), partial(add_lora, alpha=alpha), "alpha must be above 0")


@either_change
@pytest.mark.parametrize(
    ("layers", "words"),
    [([], "layers is empty"), (["0", "q_proj"], "called 'q_proj'.*such as '0'"), ("1", "called")],
)
def test_a_choice_of_no_layer_is_refused(change, layers, words):
    assert_refused(stack(), partial(change, layers=layers), words)


@either_change
def test_a_model_with_no_layer_to_replace_is_refused(change):
    assert_refused(nn.Linear(2, 2), change, "for a lone one, use the class")


@pytest.mark.parametrize("make", [partial(mt.LoRA, rank=1), mt.NF4Linear])
def test_the_classes_take_only_linear_layers(make):
    assert_refused(nn.Embedding(2, 2), make, "linear layer is needed", TypeError)


def test_second_adapters_are_refused_until_the_first_are_merged():
    model = with_adapters(stack())
    assert_refused(model, add_lora, "call merge_lora first")
    mt.merge_lora(model)
    add_lora(model)
    assert changed(model) == ["0", "2"]


def test_merging_a_lone_adapter_is_refused():
    assert_refused(mt.LoRA(nn.Linear(2, 2), 1), mt.merge_lora, "read its weight")


def test_a_nan_in_the_last_layer_leaves_the_first_unquantised():
    model = stack()
    model[2].weight.data[1, 1] = math.nan
    assert_refused(model, mt.quantize_nf4, "infinite or NaN")


@either_change
def test_a_model_with_masters_is_refused(change):
    model = stack()
    masters = mt.MasterWeights(model, torch.bfloat16)
    assert_refused(model, change, "before making MasterWeights")
    assert list(masters.parameters())
