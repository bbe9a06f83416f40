"""Sampling: the key-value cache changes only the time, and top-k and top-p are transformers'."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llamas import SMALL, llama_configs, scrambled
from support import Spy, assert_same_bits, assert_same_in_float64, gpt_configs, seeds
from torch import nn

import minitrain as mt
from minitrain.hub.architectures import architecture_of
from minitrain.kv_cache import cache_for
from minitrain.loss import evaluating
from minitrain.sampling import draw, generate, likeliest
from minitrain.simple.zero3 import Zero3

configs = gpt_configs(dropout=(0.0, 0.5)) | llama_configs(dropout=(0.0, 0.5))
PROMPT = torch.tensor([1, 0, 1])


def build(config, seed=0):
    torch.manual_seed(seed)
    return scrambled(architecture_of(config).build(config)).double()


def without_cache(model):
    model.register_forward_hook(lambda *_: None)
    return model


@given(configs, st.integers(1, 30), seeds)
def test_the_logits_are_the_models_also_once_the_window_slides(config, prompt_length, seed):
    model, text = build(config, seed), torch.randint(config.vocab_size, (prompt_length + 8,))
    cache = cache_for(model)
    with evaluating(model):
        for end in range(prompt_length, len(text)):
            window = text[:end][-config.context :]
            assert_same_in_float64(cache.next_logits(window.tolist()), model(window[None])[0, -1])


@given(configs, st.sampled_from([0, 1.0]), seeds)
def test_the_same_tokens_are_drawn(config, temperature, seed):
    cached, plain = build(config, seed), without_cache(build(config, seed))
    assert_same_bits(*(generate(model, PROMPT, 12, temperature, seed) for model in (cached, plain)))
    assert cached.training


@pytest.mark.parametrize("config", [mt.GPTConfig(width=16), replace(SMALL, context=10**9)])
def test_each_token_is_read_once_and_only_the_last_predicts(config):
    model = build(config)
    tokens = draw(model, PROMPT, 4, temperature=0, seed=0)
    next(tokens)
    with Spy() as spy:
        list(tokens)
    attention = [args for name, args in spy.calls if "attention" in name][:: config.layers]
    assert [(q.shape[2], k.shape[2]) for q, k, *_ in attention] == [(1, 4), (1, 5), (1, 6)]
    products = [args for name, args in spy.calls if name == "mm.default"]
    assert [len(x) for x, weight in products if weight.shape[1] == config.vocab_size] == [1] * 3


def without_its_last_norm(model):
    del model.final_norm
    model.forward = lambda tokens: model.token_embedding(tokens) @ model.token_embedding.weight.T


CHANGES = {
    "hook": lambda model: model.blocks[0].register_forward_hook(lambda _, __, y: -y),
    "pre-hook": lambda model: model.register_forward_pre_hook(lambda _, args: args[0].flip(1)),
    "method": lambda model: setattr(model.blocks[0], "forward", lambda x, *_: x),
    "layer": without_its_last_norm,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("config", [mt.GPTConfig(width=16), SMALL])
def test_a_changed_model_is_run_as_it_is(config, change):
    model = build(config)
    assert cache_for(model)
    CHANGES[change](model)
    assert not cache_for(model)
    text = generate(model, PROMPT, 1, temperature=0)
    assert text[-1] == model(PROMPT[None])[0, -1].argmax()


def test_so_is_one_whose_source_was_edited_or_that_is_under_a_global_hook(monkeypatch):
    monkeypatch.setattr(mt.model.Block, "forward", lambda self, x: x + self.mlp(self.mlp_norm(x)))
    assert not cache_for(mt.GPT(mt.GPTConfig()))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not cache_for(mt.Llama(SMALL))


def test_wrapped_and_sharded_models_write_the_same(on_ranks):
    def texts():
        models = [mt.DataParallel(build(SMALL)).module]
        for stage in (1, 2, 3):
            module = build(SMALL)
            models.append(mt.Sharded(module, module.blocks, stage).module)
        models.append(module := build(SMALL))
        Zero3(module, module.blocks)
        return [generate(model, PROMPT, 4) for model in models]

    assert_same_bits(on_ranks(2, texts), [[generate(build(SMALL), PROMPT, 4)] * 5] * 2)


@given(
    st.lists(st.floats(-5, 5) | st.sampled_from([0.0, 1.0, -torch.inf]), max_size=12),
    st.none() | st.integers(1, 15),
    st.floats(0, 1) | st.sampled_from([0.25, 0.5]),
)
def test_top_k_and_top_p_keep_what_transformers_keeps(values, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.tensor([0.0, *values], dtype=torch.float64)
    stock = TopKLogitsWarper(top_k)(None, logits[None]) if top_k else logits[None]
    stock = TopPLogitsWarper(top_p)(None, stock) if top_p < 1 else stock
    assert_same_bits(likeliest(logits, top_k, top_p), stock[0])


def test_they_come_after_the_temperature_and_the_forbidden_tokens():
    model, logits = build(replace(SMALL, vocab_size=4)), torch.tensor([[[8.0, 4, 2, 1]]]).log()
    model.register_forward_hook(lambda *_: logits.clone())
    drawn = partial(draw, model, PROMPT, 60, seed=0)
    assert set(drawn(temperature=1, top_p=0.7)) == {0, 1}
    assert set(drawn(temperature=0.5, top_p=0.7)) == {0}  # whose chance is now 64 in 85
    assert set(drawn(temperature=1, top_k=2, forbidden=torch.tensor([0]))) == {1, 2}


@pytest.mark.parametrize(
    "bad", [{"top_k": 0}, {"top_k": 1.5}, {"top_p": -0.1}, {"top_p": 2}, {"top_p": torch.nan}]
)
def test_a_bad_value_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        next(draw(build(SMALL), PROMPT, 1, 1.0, 0, **bad))
