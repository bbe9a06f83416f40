import pytest
import torch
from commands.conftest import TEXT, chat_model, minitrain, tiny, workspace  # noqa: F401


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """A folder that transformers has saved, with a small model and a tokenizer to match."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel

    folder, tokenizer = tmp_path_factory.mktemp("gpt2"), ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [TEXT], 280, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"n_positions": 24, "n_layer": 2, "n_head": 2, "n_embd": 12}
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    config = GPT2Config(
        vocab_size=tokenizer.get_vocab_size(), bos_token_id=0, eos_token_id=0, **sizes, **dropouts
    )
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config)
    for parameter in model.parameters():  # or biases and norms could be mixed up unnoticed
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return folder
