"""The notebook's steps and the chapter's examples are as the text says."""

import json
import re
import runpy

import pytest
import torch
from cells import definitions
from hypothesis import given
from hypothesis import strategies as st
from pythons import run_python
from support import ROOT, assert_close, assert_same_bits, chapter_script, gradients, seeds

import minitrain as mt
from minitrain import llama
from minitrain.chat import Example, examples_of_step, padded_batch
from minitrain.loss import accumulate_gradients

steps = definitions(
    "13_llama", "rotate_with_a_loop", "mask_by_length", "changes", "saved_per_token", "TOKENS"
)
examples = chapter_script("13_llama", "examples")


@pytest.mark.slow
def test_the_opening_model_stops_once_padding_has_an_id_of_its_own(tmp_path):
    broken, mended = ROOT / "chapters/13_llama/failure.py", tmp_path / "mended.py"
    mended.write_text(broken.read_text().replace('END = PAD = "$"', 'END, PAD = "$", "_"'))
    assert re.search(r"(?s)reply: Yes\..{36}", run_python(broken, folder=ROOT).stdout)
    assert run_python(mended, folder=ROOT).stdout.endswith("reply: Yes.\n")


@given(st.integers(1, 8), st.integers(0, 20))
def test_the_loop_is_the_rotation(pairs, position):
    vector = torch.rand(2 * pairs)
    frequencies = llama.rotary_frequencies(mt.LlamaConfig(head_width=2 * pairs))
    rotation = llama.rotation_at(torch.tensor([position]), frequencies, torch.float32)
    # In fp32 an angle of up to 20 errs by a few times 20 * 2**-24, and so do its cosine and sine.
    loop = steps.rotate_with_a_loop(vector, position)
    assert_close(loop, llama.rotate(vector[None], rotation)[0], rtol=0, atol=8 * 20 * 2**-24)


def test_the_mask_by_length_loses_a_token_that_spans_the_join():
    def tokenize(text):  # as in GPT-2, a word takes the space before it
        return re.findall(r" ?\w+|.", text)

    assert steps.mask_by_length(tokenize, "A:", " yes") == [False, False, True]
    assert steps.mask_by_length(tokenize, "A: ", "yes") == [False, False, False]


def test_the_four_changes_end_at_llamas_block():
    config = mt.LlamaConfig(heads=4, kv_heads=2, width=16)
    *_, (_, changed) = steps.changes(config)
    block, x = llama.Block(config), torch.randn(2, steps.TOKENS, config.width)
    block.load_state_dict(changed.state_dict())
    positions, frequencies = torch.arange(steps.TOKENS), llama.rotary_frequencies(config)
    assert_same_bits(changed(x), block(x, llama.rotation_at(positions, frequencies, x.dtype)))


def test_each_change_saves_what_the_text_derives():
    config = mt.LlamaConfig(heads=9, kv_heads=3, width=72, mlp_width=192)
    saved = [steps.saved_per_token(block, config.width) for _, block in steps.changes(config)]
    widths = [16, 18, 18 + 8 / 3, 18 + 8 / 3, 18 + 4 / 3]
    # Attention keeps a number for each head. A layer norm keeps two, and an RMSNorm one.
    extras = [9 + 4, *[9 + 2] * 4]
    assert saved == [round(72 * w) + extra for w, extra in zip(widths, extras, strict=True)]


def test_no_unseen_item_or_city_is_in_the_training_examples():
    training = json.dumps(examples.CHATS)
    for _, reply in examples.UNSEEN:
        city, item = re.fullmatch(
            r"to: (\w+) \| item: (\w+) \| count: \d", reply["content"]
        ).groups()
        assert city not in training and item not in training


def test_the_script_writes_the_examples_as_records_of_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "chapters/13_llama/examples.py"), run_name="__main__")
    for name, conversations in {"chats": examples.CHATS, "unseen": examples.UNSEEN}.items():
        lines = (tmp_path / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
        assert [json.loads(line)["messages"] for line in lines] == conversations


def test_a_micro_batch_with_no_target_adds_nothing_to_the_loss_or_the_gradients():
    model = mt.Llama(mt.LlamaConfig(layers=1, width=8))
    taught, idle = Example([1, 2, 3], [False, True, True]), Example([4, 5, 6, 7], [False] * 4)

    def outcome(batch):
        model.zero_grad()
        return accumulate_gradients(model, padded_batch(batch), 1), gradients(model)

    assert_close(outcome([taught, idle]), outcome([taught]), rtol=0)


@given(st.integers(1, 30), st.integers(1, 8), seeds, st.integers(0, 3))
def test_each_example_comes_once_per_epoch_and_only_the_last_batch_is_short(
    count, batch_size, seed, epoch
):
    per_epoch = len(range(0, count, batch_size))
    own_steps = range(epoch * per_epoch + 1, (epoch + 1) * per_epoch + 1)
    batches = [examples_of_step(count, batch_size, seed, step) for step in own_steps]
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    assert all(len(batch) == batch_size for batch in batches[:-1])


def test_the_order_depends_on_the_seed_and_the_epoch_and_on_nothing_that_ran_before():
    cases = [(seed, step) for seed in (0, 1) for step in (1, 2)]
    orders = [examples_of_step(20, 20, *case) for case in cases]
    assert len(set(map(tuple, orders))) == 4
    assert [examples_of_step(20, 20, *case) for case in reversed(cases)] == orders[::-1]
