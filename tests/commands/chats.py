"""Conversations, and a tiny chat model that is saved as SmolLM2 is."""

import json
from pathlib import Path

import torch

START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


def counting(numbers):
    """Records of many lengths, of which some have two replies."""
    return [
        {"messages": turns(*[f"count {n}", "yes " * (n % 5) + str(n)] * (1 if n % 3 else 2))}
        for n in numbers
    ]


def save_lines(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def save_chat_model(folder):
    """Its pad token is its end of turn, and it has no token for the byte 0x04."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        show_progress=False,
        special_tokens=["<|endoftext|>", START, END],
        initial_alphabet=sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {chr(256 + 4)}),
    )
    tokenizer.train_from_iterator(
        ["system\nuser\nassistant\ncount yes yes\nBe brief\nyes"], trainer
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=START,
        eos_token=END,
        pad_token=END,
        chat_template=CHATML,
    ).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.3,
        tie_word_embeddings=True,
        **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2},
    )
    torch.manual_seed(0)
    LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def stock_loss(folder, records):
    """Return the mean loss on the replies of ChatML conversations, and their count of tokens."""
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, total, count = PreTrainedTokenizerFast.from_pretrained(folder), 0.0, 0
    for messages in (record["messages"] for record in records):
        tokens = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
        labels = torch.full_like(tokens, -100)
        for index in range(1, len(messages), 2):
            opened = {"add_generation_prompt": True, "return_dict": False}
            start = len(tokenizer.apply_chat_template(messages[:index], **opened))
            end = tokens.tolist().index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = tokens[start:end]
        targets = int((labels != -100).sum())
        total += model(tokens[None], labels=labels[None]).loss.item() * targets
        count += targets
    return total / count, count
