"""What a user can ask of a run: each setting, with its flag."""

import shlex
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from minitrain.architectures import ARCHITECTURES, DEFAULT
from minitrain.architectures.interface import ModelConfig

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STOCHASTIC = "bf16-stochastic"
PRECISIONS = DTYPES | {STOCHASTIC: torch.bfloat16}
SHAPE = ("layers", "heads", "width")
SMALL: ModelConfig = ARCHITECTURES[DEFAULT].config()  # the model that no flag has changed


def flag(default: Any, kind: type, meaning: str, **options: Any) -> Any:
    """Declare a setting together with its command-line flag."""
    return field(default=default, metadata={"type": kind, "help": meaning, **options})


@dataclass(frozen=True)
class TrainConfig:
    """One field for each flag of `minitrain train`. `resolve` fills in those left as None."""

    data: str | None = flag(
        None,
        str,
        "a file or a folder of text, JSON, CSV or parquet (default: Python's standard library)",
        metavar="PATH",
    )
    out: str | None = flag(None, str, "a new folder for the run (default: runs/1, runs/2, ...)")
    steps: int = flag(1000, int, "optimizer steps; with --init-from, 3 epochs")
    seed: int = flag(0, int, "decides the initial weights, the batches and dropout")
    lr: float = flag(
        3e-3, float, "the peak learning rate; 0.0001 with --init-from, 0.001 with --lora"
    )
    clip: float = flag(1.0, float, "the largest gradient norm; 0 turns clipping off")
    dropout: float = flag(SMALL.dropout, float, "the share of activations dropped")
    layers: int = flag(SMALL.layers, int, "transformer blocks")
    heads: int = flag(SMALL.heads, int, "attention heads in a block")
    width: int = flag(SMALL.width, int, "the length of the vector that stands for a token")
    context: int = flag(
        SMALL.context,
        int,
        "the most tokens in a sequence; 512 from a trained Llama, or more if an example needs it",
    )
    batch_size: int = flag(12, int, "sequences per step, all ranks together")
    micro_batch: int | None = flag(
        None,
        int,
        "sequences per rank at once, for gradient accumulation (default: its share, or about "
        "1024 tokens from a trained Llama)",
    )
    precision: str = flag(
        "fp32", str, "the type that the model computes in", choices=list(PRECISIONS)
    )
    recompute: str | None = flag(
        None,
        str,
        "gradient checkpointing (default: none, or selective with a budget)",
        choices=["none", "selective", "full"],
    )
    activation_budget: str | None = flag(
        None,
        str,
        "activation memory per rank, such as 500MB: recompute just enough to fit",
        metavar="SIZE",
    )
    zero: int | None = flag(
        None, int, "ZeRO stage (default: 0, or 3 on several ranks with adamw)", choices=[0, 1, 2, 3]
    )
    nproc: int | None = flag(None, int, "ranks: the world size (default: 1, or torchrun's)")
    threads: int | None = flag(None, int, "threads per rank (default: the cores, shared out)")
    device: str | None = flag(None, str, "cpu, cuda, cuda:N or mps (default: cuda if there is one)")
    save_every: int = flag(100, int, "most steps between checkpoints; 0 saves at the end only")
    init_from: str | None = flag(
        None,
        str,
        "a GPT-2 or a Llama to start from: a name on the Hugging Face Hub, a folder or a run",
        metavar="NAME_OR_DIR",
    )
    # These are not flags. They come from the model that --init-from names.
    vocab_size: int = SMALL.vocab_size
    positions: int | None = None  # it may have more than a training sequence uses
    # Later fields are given by name, so the order of those above stays as programs know it.
    _: KW_ONLY
    architecture: str = flag(DEFAULT, str, "the kind of a new model", choices=ARCHITECTURES.keys())
    model_options: dict[str, Any] = field(default_factory=dict, hash=False)  # its further fields
    encoding: str | None = flag(
        None, str, "how the data was saved, such as cp1252 (default: Unicode)", metavar="NAME"
    )
    kv_heads: int | None = flag(None, int, "a Llama's heads of keys and values (default: --heads)")
    val_data: str | None = flag(
        None, str, "the data to validate on (default: the last tenth of --data)", metavar="PATH"
    )
    data_format: str = flag(
        "auto", str, "text takes even records as plain text", choices=["auto", "text"]
    )
    columns: str | None = flag(
        None,
        str,
        "the keys to read, as in prompt=KEY,reply=KEY (default: the usual ones)",
        metavar="PART=KEY,...",
    )
    epochs: float | None = flag(None, float, "passes over the data, in place of --steps")
    warmup: int | None = flag(None, int, "steps over which the rate climbs (default: a tenth)")
    weight_decay: float = flag(0.1, float, "AdamW's decay of the matrices")
    eval_every: int = flag(100, int, "most steps between validations; 0 for the two ends only")
    tensorboard: bool = flag(False, bool, "also write the metrics for TensorBoard")
    loss_chunk: int | None = flag(
        None, int, "make the logits of only this many tokens at once, such as 128", metavar="TOKENS"
    )
    step_in_backward: bool = flag(
        False, bool, "use and free each gradient once it is final; needs --clip 0"
    )
    offload: str | None = flag(
        None, str, "keep the weights, gradients and moments in files there", metavar="DIR"
    )
    max_memory: str | None = flag(
        None,
        str,
        "such as 2GB: choose the fastest micro-batch, recomputation and loss chunk that fit",
        metavar="SIZE",
    )
    optimizer: str = flag(
        "adamw", str, "adamw8bit keeps each moment in a byte", choices=["adamw", "adamw8bit"]
    )
    lora: int | None = flag(
        None, int, "freeze the model, and train adapters of this rank, such as 8", metavar="RANK"
    )
    quantize: str | None = flag(
        None, str, "with --lora, keep the blocks' frozen matrices in 4 bits", choices=["nf4"]
    )
    base_checksum: str | None = None  # with --lora: of the weights that --init-from had
    base_revision: str | None = None  # with --lora: the commit of a base on the Hub
    # A run resumes only on the same tokens, so one that has 1 here reads its data as it first did.
    rules: int = 1  # 2 for a new run with --init-from, --val-data or examples
    # These follow from the data, if it is examples.
    longest: int | None = None  # the most tokens in one
    today: str | None = None  # such as 2024-07-26, if the chat template tells the date

    @property
    def model(self) -> ModelConfig:
        return ARCHITECTURES[self.architecture].config(
            vocab_size=self.vocab_size,
            context=self.positions or self.context,
            layers=self.layers,
            heads=self.heads,
            width=self.width,
            dropout=self.dropout,
            **({"kv_heads": self.kv_heads} if self.kv_heads else {}) | self.model_options,
        )

    @property
    def length(self) -> int:
        """The most tokens that a sequence of this run really has."""
        return self.longest or self.context

    @property
    def is_stochastic(self) -> bool:
        return self.precision == STOCHASTIC

    @property
    def has_plain_adamw(self) -> bool:
        return self.optimizer == "adamw" and not self.is_stochastic

    @property
    def method(self) -> dict[str, Any]:
        """The settings that decide what a checkpoint holds, where they are not the usual ones."""
        names = ("optimizer", "lora", "quantize", "base_checksum")
        return {n: x for n in names if (x := getattr(self, n)) != getattr(TrainConfig, n)}

    @property
    def ranks_in_words(self) -> str:
        return f"{self.nproc} rank{'' if self.nproc == 1 else 's'} on {self.device}"


def spelled(name: str, value: Any) -> str:
    """Write a setting as the flag that gives it."""
    words = name.replace("_", "-")
    if value is None or value is False:
        return f"--no-{words}"
    return f"--{words}" if value is True else f"--{words} {shlex.quote(str(value))}"
