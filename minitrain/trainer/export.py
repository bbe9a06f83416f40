"""A trained model as a folder that `transformers` loads."""

import json
from pathlib import Path

from minitrain.errors import UserError
from minitrain.files import atomically, is_vacant
from minitrain.hub import gpt2
from minitrain.hub.tensor_files import write_tensors
from minitrain.hub.tokenizer import END_OF_TEXT
from minitrain.trainer.run_folder import RunFolder


def export_run(run: RunFolder, folder: Path) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} is not an empty folder: choose another, or remove it")
    model, tokenizer = run.load_model(), run.tokenizer().to_json()
    special = {token["content"]: token["id"] for token in json.loads(tokenizer)["added_tokens"]}
    end = END_OF_TEXT if END_OF_TEXT in special else None
    texts = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": _json(
            tokenizer_class="PreTrainedTokenizerFast",
            model_max_length=model.config.context,
            model_input_names=["input_ids", "attention_mask"],
            **dict.fromkeys(["bos_token", "eos_token", "unk_token"], end),
        ),
        "config.json": _json(**gpt2.their_config(model.config, special.get(END_OF_TEXT))),
    }
    tensors = {
        f"transformer.{gpt2.their_name(name)}": gpt2.turned(name, tensor).contiguous()
        for name, tensor in model.state_dict().items()
    }

    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / "model.safetensors") as draft:
        write_tensors(draft, tensors)
    for name, text in texts.items():  # config.json comes last, as nothing loads without it
        (folder / name).write_bytes(text.encode())


def _json(**record: object) -> str:
    return json.dumps(record, indent=2) + "\n"
