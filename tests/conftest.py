"""Settings and fixtures for all the tests."""

import gc
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
from per_rank import PerRank
from seeded import one_thread_and_a_seed, seed_examples, use_profile  # noqa: F401

use_profile()
pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """In a course's workspace, an installed minitrain would pass every test for the learner."""
    own, found = Path(__file__).resolve().parents[1] / "minitrain", find_spec("minitrain")
    if not (found and found.origin and Path(found.origin).resolve().parent == own):
        raise pytest.UsageError(f"these tests are for {own}, which is missing or not imported")

    # Ranks, and the checks of a course, then start without importing torch again.
    from minitrain.ranks.forks import fork_server

    stack = ExitStack()
    stack.enter_context(fork_server())
    config.add_cleanup(stack.close)


def pytest_collection_modifyitems(items):
    seed_examples(items)
    gc.freeze()  # so that no later collection goes through all that torch has imported


@pytest.fixture
def no_collector():
    """Turn the garbage collector off, so that memory held by a cycle shows as a leak."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(nproc, fn, *args)` is `mt.launch`, with the processes reused."""
    from support import PATIENCE

    from minitrain import Ranks  # late, so that an error in the package is reported as a test's

    pools = {}

    def run(nproc, fn, *args):
        if nproc not in pools or pools[nproc].closed:
            pools[nproc] = Ranks(nproc, timeout=PATIENCE)
        return PerRank(pools[nproc].run(fn, *args))

    yield run
    for ranks in pools.values():
        ranks.close()


@pytest.fixture(scope="session")
def simulated():
    """Like `on_ranks`, but in this process. Watching would add nothing to a test of right code."""
    import cloudpickle

    from minitrain.ranks.simulation import Simulation

    def run_own_copy(call):
        fn, args = cloudpickle.loads(call)  # as a real rank does, so that no closure is shared
        return fn(*args)

    def run(world_size, fn, *args):
        simulation = Simulation(world_size, watched=False)
        return PerRank(simulation.run(run_own_copy, cloudpickle.dumps((fn, args))))

    return run
