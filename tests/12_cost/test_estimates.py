"""The planner agrees with our meters, with stock's count of FLOPs, and with published tables."""

import json
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from cells import definitions
from hypothesis import given
from hypothesis import strategies as st
from support import gpt_configs, needs_the_pool, random_tokens
from torch.utils.flop_counter import FlopCounterMode

import minitrain as mt
from minitrain.measure.formulas import state_bytes
from minitrain.planner.architecture import PRESETS, find_architecture, gpt, of_size
from minitrain.planner.estimate import cheapest, estimate, estimate_all, flops_per_token
from minitrain.planner.evidence import LLAMA_2_HOURS, estimate_here, llama_2_hours, measure_step
from minitrain.planner.job import Mix
from minitrain.planner.question import Question
from minitrain.trainer.config import TrainConfig, resolve
from minitrain.trainer.learner import Learner

WORKLOADS = {
    "mostly activations": TrainConfig(layers=3, width=64, context=64, batch_size=8),
    "mostly state, accumulating": TrainConfig(
        layers=3, width=128, context=8, batch_size=4, micro_batch=1
    ),
}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    "precision", ["fp32", *(pytest.param(p, marks=pytest.mark.slow) for p in ("fp16", "bf16"))]
)
@needs_the_pool
def test_every_mix_is_within_a_tenth_of_the_measured_peak(on_ranks, workload, precision):
    base = replace(WORKLOADS[workload], precision=precision, nproc=2, device="cpu")
    for recompute, zero in product(["none", "selective", "full"], range(4)):
        config = resolve(replace(base, recompute=recompute, zero=zero))
        peak, sent = map(max, zip(*on_ranks(2, measure_step, config), strict=True))
        planned = estimate_here(config)
        assert planned.peak == pytest.approx(peak, rel=0.1), planned.mix
        assert planned.sent == pytest.approx(sent, rel=0.02), planned.mix  # labels and padding


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {"loss_chunk": 32},
        {"optimizer": "adamw8bit", "zero": 0},
        {"lora": 4},
        {"lora": 4, "quantize": "nf4", "zero": 0},
        {"lora": 4, "quantize": "nf4"},
        {"offload": "."},
    ],
    ids=lambda method: " ".join(method),
)
@needs_the_pool
def test_so_are_the_methods_of_later_chapters(on_ranks, tmp_path, method):
    shape = {"layers": 6, "width": 256, "context": 64, "vocab_size": 2000, "batch_size": 4}
    method = method | ({"offload": str(tmp_path)} if "offload" in method else {})
    config = resolve(
        TrainConfig(**shape, **method, recompute="full", init_from="any", nproc=2, device="cpu")
    )
    peak, sent = map(max, zip(*on_ranks(2, measure_step, config), strict=True))
    planned = estimate_here(config)
    assert planned.peak == pytest.approx(peak, rel=0.1)
    assert planned.sent == pytest.approx(sent, rel=0.02)


@given(gpt_configs(), st.sampled_from(["none", "full"]))
def test_the_flops_are_those_that_stock_counts(config, recompute):
    config = replace(config, fused_attention=False)  # stock counts the fused kernel as nothing
    model, tokens = mt.GPT(config), random_tokens(config)
    for block in model.blocks if recompute == "full" else ():
        block.forward = partial(mt.recompute, block.forward)
    with FlopCounterMode(display=False) as counter:
        model(tokens).sum().backward()
    assert flops_per_token(gpt(config), recompute) * tokens.numel() == counter.get_total_flops()


def test_frozen_weights_take_two_products_in_place_of_three():
    config = mt.GPTConfig(layers=2, width=16, fused_attention=False)
    model = mt.GPT(config).requires_grad_(False)
    model.position_embedding.requires_grad_()
    with FlopCounterMode(display=False) as counter:
        model(random_tokens(config, 1)).sum().backward()
    assert 64 * flops_per_token(gpt(config), frozen=True) == counter.get_total_flops()


def test_selective_recomputation_repeats_what_stock_counts():
    def counted(recompute):
        learner = Learner(
            resolve(TrainConfig(layers=3, width=16, recompute=recompute, device="cpu"))
        )
        with FlopCounterMode(display=False) as counter:
            learner.model(torch.zeros(1, 64, dtype=torch.long)).sum().backward()
        return counter.get_total_flops(), 64 * flops_per_token(gpt(learner.config.model), recompute)

    (stock, ours), (more_stock, more_ours) = counted("none"), counted("selective")
    assert more_ours - ours == more_stock - stock > 0


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("GPT-2", 124_439_808),
        ("gpt2-medium", 354_823_168),
        ("gpt2-large", 774_030_080),
        ("gpt2-xl", 1_557_611_200),
        ("Llama 2 7B", 6_738_415_616),
        ("llama2-13b", 13_015_864_320),
        ("llama-2-34b", 33_743_970_304),
        ("llama-2-70b", 68_976_648_192),
        ("llama-3-8b", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("llama-3-405b", 405_853_388_800),
    ],
)
def test_the_presets_have_the_published_sizes(name, count):
    assert find_architecture(name).parameters == count


@pytest.mark.parametrize(
    ("kind", "tied"),
    [("gpt2", True), ("llama", True), ("llama", False), ("mistral", False), ("qwen2", True)],
)
def test_a_config_has_the_parameters_and_flops_that_transformers_builds(tmp_path, kind, tied):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 6, "vocab_size": 50}
    others = {} if kind == "gpt2" else {"num_key_value_heads": 2, "intermediate_size": 70}
    config = AutoConfig.for_model(kind, tie_word_embeddings=tied, **sizes, **others)
    config.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 10, dtype=torch.long)).logits.sum().backward()

    ours = find_architecture(str(tmp_path)).with_context(10)
    assert ours.parameters == sum(p.numel() for p in model.parameters())
    assert 10 * flops_per_token(ours) == pytest.approx(
        counter.get_total_flops(), rel=0.001
    )  # rotations

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(ValueError, match="mamba"):
        find_architecture(str(tmp_path))


@given(st.floats(6, 13))
def test_a_bare_count_gets_a_shape_of_that_size(exponent):
    model = of_size(round(10**exponent))
    assert model.parameters == round(10**exponent)
    # The number of blocks is rounded, which can change each by half a block's share.
    assert model.matrices == pytest.approx(
        12 * model.config.width**2, rel=0.5 / model.config.layers
    )
    assert 6 <= flops_per_token(model.with_context(1)) / model.parameters + 0.01 < 6.1


ZERO_PAPER = {  # GB per device at stages 1, 2 and 3
    (7.5e9, 4): "52.5 41.3 30",
    (7.5e9, 64): "31.4 16.6 1.88",
    (7.5e9, 1024): "30.1 15.1 0.12",
    (128e9, 4): "896 704 512",
    (128e9, 64): "536 284 32",
    (128e9, 1024): "513 257 2",
    (1e12, 4): "7000 5500 4000",
    (1e12, 64): "4187 2218 250",
    (1e12, 1024): "4011 2013 15.6",
}


@pytest.mark.parametrize(("parameters", "devices"), ZERO_PAPER)
def test_the_zero_papers_table(parameters, devices):
    job = Question(f"{parameters:g}", devices=devices, accounting="paper").job()
    for stage, printed in enumerate(ZERO_PAPER[parameters, devices].split(), start=1):
        last_digit = 10.0 ** -len(printed.partition(".")[2])
        state = state_bytes(int(parameters), torch.float16, stage, devices, paper=True)
        assert abs(sum(state.values()) / 1e9 - float(printed)) <= last_digit
        planned = estimate(job, Mix("fp16", "none", stage, 1)).memory
        assert {kind: planned[kind] for kind in state} == state


def test_one_utilisation_gives_llama_2s_hours_to_about_a_tenth():
    errors = [llama_2_hours(size) / hours - 1 for size, hours in LLAMA_2_HOURS.items()]
    assert [round(100 * error) for error in errors] == [6, 0, -10, 10]


def test_the_rule_of_thumb_leaves_out_attention():
    model = PRESETS["llama-2-70b"]
    thumb = definitions("12_cost", "flops").flops(model.parameters, tokens=1)
    assert flops_per_token(model.with_context(1)) == pytest.approx(thumb, rel=0.005)
    assert flops_per_token(model) == pytest.approx(1.075 * thumb, rel=0.005)


def test_time_and_money_by_hand():
    question = Question(
        "gpt2", "1B", batch_size="8", devices=2, tflops=100, utilisation=0.5, price=3
    )
    flops, sent = 1e9 * flops_per_token(PRESETS["gpt2"]), 4 * PRESETS["gpt2"].parameters
    computing, sending = flops / (2 * 50e12), 1e9 / (8 * 1024) * sent / 1e9
    for overlap, seconds in [(0, computing + sending), (1, max(computing, sending))]:
        job = replace(question, link="1GB/s", overlap=overlap).job()
        planned = estimate(job, Mix("bf16", "none", 0, 4))
        assert (planned.hours, planned.cost) == pytest.approx((seconds / 3600, 6 * seconds / 3600))


@given(st.sampled_from(list(PRESETS)), st.sampled_from([1, 8, 64]), st.integers(8, 200))
def test_the_advice_is_the_cheapest_that_fits(name, devices, gigabytes):
    job = Question(
        name, devices=devices, memory=f"{gigabytes}GB", batch_size=str(4 * devices)
    ).job()
    costs = []
    for mix in product(["fp32", "fp16", "bf16"], ["none", "selective", "full"], range(4)):
        plain, chunked = (
            [estimate(job, Mix(*mix, n, chunk)) for n in (1, 2, 4)] for chunk in (None, 2048)
        )
        fitting = [
            [e.cost for e in some if e.peak <= 0.9 * gigabytes * 1e9] for some in (plain, chunked)
        ]
        costs += fitting[0] or fitting[1]
    best = cheapest(estimate_all(job))
    assert (best and best.cost) == min(costs, default=None)
