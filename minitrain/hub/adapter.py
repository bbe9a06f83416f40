"""A LoRA adapter as a folder that `peft` loads."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from minitrain.files import atomically
from minitrain.hub.conventions import MODEL
from minitrain.hub.tensor_files import write_tensors
from minitrain.hub.weights import Spelling, prefixed


def export_adapter(
    adapter: Mapping[str, Tensor],
    base: str,
    revision: str | None,
    spelling: Spelling,
    texts: dict[str, str],
    folder: Path,
) -> None:
    """`adapter` has each `lora_A` and `lora_B` by our names. `texts` are the other files."""
    tensors, layers = {}, set()
    for name, tensor in adapter.items():
        ours, _, kind = name.rpartition(".")
        theirs = prefixed(spelling.PREFIX, spelling.their_name(f"{ours}.")).removesuffix(".")
        tensors[f"base_model.model.{theirs}.{kind}.weight"] = tensor.float()
        layers.add(theirs.rpartition(".")[2])
    first = next(name for name in adapter if name.endswith("lora_A"))
    turned = spelling.turned(first.replace("lora_A", "weight"), torch.empty(1, 2))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": len(adapter[first]),
        "lora_alpha": len(adapter[first]),
        "target_modules": sorted(layers),
        "fan_in_fan_out": turned.shape == (2, 1),  # peft's word for a base that stores (in, out)
    }
    # With a config.json, the folder would pass for a whole model.
    texts = {name: text for name, text in texts.items() if name != MODEL}
    texts["adapter_config.json"] = json.dumps(config, indent=2) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    with atomically(folder / "adapter_model.safetensors") as draft:
        write_tensors(draft, tensors)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
