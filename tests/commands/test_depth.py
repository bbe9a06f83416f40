"""The work of setting up a run grows no faster than its layers."""

from dataclasses import replace
from functools import reduce

import pytest

import minitrain as mt
from minitrain.activations.plan import Option, Plan, cheapest_plan, least_budget
from minitrain.cost import activations
from minitrain.cost.activations import plan_activations, priced_options
from minitrain.cost.architectures import sizes_of
from minitrain.cost.job import Job
from minitrain.errors import UserError
from minitrain.hub import weights
from minitrain.trainer.pretrained import Pretrained


def test_a_models_header_is_not_parsed_again_for_each_tensor(minitrain, tiny, monkeypatch):
    minitrain(f"train {tiny} --out run")
    opened, safe_open = [], weights.safe_open
    monkeypatch.setattr(weights, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    Pretrained("run").load_model()
    assert len(opened) == 1


@pytest.mark.parametrize("share", [0, 0.3, 0.7, 1])
def test_blocks_that_share_a_choice_keep_to_the_budget_and_use_it(monkeypatch, share):
    monkeypatch.setattr(activations, "MOST_CHOICES", 6)
    job = Job(sizes_of(mt.GPTConfig(layers=17)), 2, recompute="selective", micro_batch=2)
    blocks, ends = priced_options(job), plan_activations(job)
    first = Option("before", ends.batch + ends.before, ends.batch + ends.before, 0)
    last = Option("after", ends.after, ends.after, 0)
    stages = [[first], *[list(blocks.values())] * 17, [last]]
    least, most = least_budget(stages), cheapest_plan(stages, 1e12).peak
    budget = round(least + share * (most - least))

    plan = plan_activations(replace(job, activation_budget=str(budget)))

    true = reduce(Plan.then, [first, *map(blocks.get, plan.names), last], Plan())
    assert plan.names == [name for name in plan.names[::3] for _ in range(3)][:17]
    assert budget - 3 * blocks["none"].stored < plan.peak == true.peak <= budget
    with pytest.raises(UserError):
        plan_activations(replace(job, activation_budget=str(least - 1)))
