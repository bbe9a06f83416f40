"""The chapter's first attempts work, and fail, as its text says."""

import copy

import pytest
import torch
from cells import definitions
from support import assert_same_bits
from torch import nn

import minitrain as mt

LOOPS = ["clipping", "accumulation", "loss_scale"]
lesson = definitions("15_offload", *LOOPS, "weight_after", "BlockInFile")


@pytest.mark.parametrize(
    ("loop", "plain", "hooked"),
    [(lesson.clipping, 0, -4), (lesson.accumulation, 0, 0.25), (lesson.loss_scale, 0, -65535)],
)
def test_a_step_in_a_hook_spoils_three_ordinary_loops(loop, plain, hooked):
    assert lesson.weight_after(loop, in_hooks=False) == pytest.approx(plain, abs=1e-6)
    assert lesson.weight_after(loop, in_hooks=True) == hooked


def test_a_block_in_a_file_learns_what_it_would_in_memory(tmp_path):
    block, path = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), tmp_path / "block.pt"
    stored, optimizer = copy.deepcopy(block), mt.AdamW(block.parameters())
    torch.save((stored, mt.AdamW(stored.parameters())), path)
    for x in torch.randn(3, 2, 3):
        lesson.BlockInFile.apply(x.clone().requires_grad_(), path).sum().backward()
        block(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_bits(torch.load(path, weights_only=False)[0].state_dict(), block.state_dict())
