"""The work of setting up a run grows no faster than its layers."""

from functools import reduce

import pytest
import torch

import minitrain as mt
from minitrain.activations.plan import Plan, cheapest_plan, least_budget
from minitrain.errors import UserError
from minitrain.hub import weights
from minitrain.trainer import recomputation
from minitrain.trainer.pretrained import Pretrained
from minitrain.trainer.recomputation import gpt_options, plan_within


def test_a_models_header_is_not_parsed_again_for_each_tensor(minitrain, tiny, monkeypatch):
    minitrain(f"train {tiny} --out run")
    opened, safe_open = [], weights.safe_open
    monkeypatch.setattr(weights, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    Pretrained("run").load_model()
    assert len(opened) == 1


@pytest.mark.parametrize("share", [0, 0.3, 0.7, 1])
def test_blocks_that_share_a_choice_keep_to_the_budget_and_use_it(monkeypatch, share):
    monkeypatch.setattr(recomputation, "MOST_CHOICES", 6)
    stages = gpt_options(mt.GPTConfig(layers=17), 2, torch.float32, 2)
    least, most = least_budget(stages), cheapest_plan(stages, 1e12).peak
    budget = round(least + share * (most - least))

    names, peak, _ = plan_within(stages, str(budget))

    blocks = {option.name: option for option in stages[1]}
    true = reduce(Plan.then, [*stages[0], *map(blocks.get, names), *stages[-1]], Plan())
    assert names == [name for name in names[::3] for _ in range(3)][:17]
    assert budget - 3 * blocks["none"].stored < peak == true.peak <= budget
    with pytest.raises(UserError):
        plan_within(stages, str(least - 1))
