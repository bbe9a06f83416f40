"""What goes with what: every cell of the table in docs/memory.md works, or is refused at once."""

import re
from pathlib import Path

import pytest
from commands.saved_runs import cut_short, result
from support import ROOT, assert_same_bits

from minitrain.cli import main

SHAPE = "--layers 2 --heads 2 --width 64 --context 8"  # its matrices are large enough for 8 bits
RUN = "--data text.txt --steps 4 --save-every 2 --batch-size 4 --threads 1 --device cpu --clip 0"
METHODS = {
    "adamw8bit": "--optimizer adamw8bit",
    "bf16-stochastic": "--precision bf16-stochastic",
    "--lora": "--lora 2",
    "--quantize": "--lora 2 --quantize nf4",
}
# By the table's first column: the flags of both runs, and those that must change no bit.
PARTNERS = {
    "--recompute": ("--dropout 0.1", "--recompute selective"),
    "--activation-budget": ("", "--activation-budget 300kB"),
    "--loss-chunk": ("--loss-chunk 5", ""),
    "--micro-batch": ("--micro-batch 2", ""),
    "--precision bf16": ("--precision bf16", ""),
    "--precision fp16": ("--precision fp16", ""),
    "--step-in-backward": ("", "--step-in-backward"),
    "--max-memory": ("--micro-batch 4", "--max-memory 20GB --no-loss-chunk"),
    "--offload": ("", "--offload disk"),
    "--zero 0": ("--micro-batch 2", "--nproc 2 --zero 0"),
    "--zero 1": ("--micro-batch 2", "--nproc 2 --zero 1"),
    "--zero 2": ("--micro-batch 1", "--nproc 2 --zero 2"),
    "--zero 3": ("--micro-batch 1", "--nproc 2 --zero 3"),
    "--optimizer adamw8bit": ("--optimizer adamw8bit", ""),
    "--precision bf16-stochastic": ("--precision bf16-stochastic", ""),
}


def cells():
    text = (ROOT / "docs/memory.md").read_text(encoding="utf-8")
    section = text.partition("## What goes with what")[2].partition("\n## ")[0]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    (_, *columns), _, *rows = ([cell.strip(" `") for cell in line] for line in lines)
    assert columns == list(METHODS)
    for names, *verdicts in rows:
        for partner in re.split(r"`, `", names):
            yield from ((partner, *cell) for cell in zip(columns, verdicts, strict=True) if cell[1])


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    (folder / "text.txt").write_text("To be, or not to be: that is the question.\n" * 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("minitrain.cli.train.show_results", lambda *_: None)
        for name in "gpt2", "llama":
            assert main(f"train {RUN} {SHAPE} --architecture {name} --out {name}".split()) == 0
    return folder


def test_the_table_has_every_row():
    assert {partner for partner, _, _ in cells()} == set(PARTNERS)


@pytest.mark.slow
@pytest.mark.parametrize(("partner", "method", "verdict"), list(cells()))
def test_a_cell_of_the_table(minitrain, bases, partner, method, verdict):
    # The two architectures take turns, as the squares of a chessboard do.
    turn = list(PARTNERS).index(partner) + list(METHODS).index(method)
    shared, exact = PARTNERS[partner]
    flags = f"train {RUN} --init-from {bases / ('gpt2', 'llama')[turn % 2]} {METHODS[method]}"
    outcome = minitrain(f"{flags} {shared} {exact} --out run")
    if verdict == "no":
        assert outcome.status == 2 and method in outcome.err and not Path("run").exists()
        return
    assert verdict == "yes" and outcome.status == 0, outcome.err
    weights, metrics = result("run")
    assert metrics[-1]["val_loss"] < metrics[0]["val_loss_before"]
    if exact:
        minitrain(f"{flags} {shared} --out without")
        assert_same_bits(weights, result("without")[0])
    cut_short("run")
    alone = "--nproc 1" if "--nproc" in exact and "--micro-batch 1" in shared else ""
    assert minitrain(f"train --resume --out run {alone}").status == 0
    assert_same_bits(result("run")[0], weights)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora 2", "add --init-from"),
        ("--quantize nf4", "add --lora"),
        ("--lora 0", "use 1 or more"),
        ("--lora 65 --init-from {base}", "from 1 to 64"),
    ],
)
def test_what_makes_no_sense_is_refused(minitrain, bases, flags, cause):
    outcome = minitrain(f"train {RUN} {flags.format(base=bases / 'gpt2')}")
    assert outcome.status == 2 and cause in outcome.err and not Path("runs").exists()
