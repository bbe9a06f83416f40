"""What makes a test repeat exactly: the same examples, the same seed, and one thread."""

import os

import pytest
from hypothesis import HealthCheck, Phase, is_hypothesis_test, seed, settings


def chosen_seed():
    """An instructor may choose other examples."""
    return int(os.environ.get("MINITRAIN_SEED", 0))


def use_profile():
    """The same examples every time, unless HYPOTHESIS_PROFILE=explore asks for many new ones."""
    settings.register_profile(
        "seeded",
        derandomize=True,
        max_examples=50,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
        report_multiple_bugs=False,
        phases=set(Phase) - {Phase.explain},
    )
    settings.register_profile(
        "explore", settings.get_profile("seeded"), derandomize=False, max_examples=500
    )
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def seed_examples(items):
    for item in items:
        if chosen_seed() and is_hypothesis_test(item.obj):
            seed(chosen_seed())(item.function)


@pytest.fixture(autouse=True)
def one_thread_and_a_seed():
    """The number of threads decides the order of sums, and so their last bits."""
    import torch  # late, so that the process that only hands out tests to others starts at once

    torch.set_num_threads(1)
    torch.manual_seed(chosen_seed())
