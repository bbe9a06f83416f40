"""A unit lends its modules whole weights, and at stage 3 takes the memory back."""

import pytest
import torch
from by_hand import lone_unit
from torch import nn


def held(tensor):
    return tensor.untyped_storage().nbytes()


def assert_lent_and_taken_back(on_ranks, stage, bytes_after_release):
    def job():
        module, unit = lone_unit(stage, a=[1.0, 2.0, 3.0, 4.0])
        shard, seen = module.a, []
        for _ in range(2):
            unit.gather()
            unit.install(unit.layout.unflatten(unit.flat))
            view = module.a[1:]
            seen.append({"installed": module.a.tolist(), "bytes": held(view)})
            unit.release()
            seen.append({"has its shard": module.a is shard, "bytes": held(view)})
        return seen

    installed = {"installed": [1, 2, 3, 4], "bytes": 16}
    released = {"has its shard": True, "bytes": bytes_after_release}
    for seen in on_ranks(2, job):
        assert seen[:2] == [installed, released], "the module's weight after install and release"
        assert seen[2:] == [installed, released], "its weight after a second install and release"


def test_a_module_has_the_whole_weight_and_then_its_shard(on_ranks):
    assert_lent_and_taken_back(on_ranks, stage=2, bytes_after_release=16)


def test_each_install_puts_its_own_tensors_in_the_places_of_their_parameters(on_ranks):
    def job():
        (module, unit), seen = lone_unit(2, a=0.0, b=0.0), []
        for values in ([1.0, 2.0], [3.0, 4.0]):
            unit.install([torch.tensor(value) for value in values])
            seen.append([module.a.item(), module.b.item()])
        return seen

    assert on_ranks(2, job) == [[[1, 2], [3, 4]]] * 2, "the weights a and b after each install"


def test_a_tied_weight_is_installed_in_all_its_places_and_stays_a_parameter(on_ranks):
    def job():
        first, unit = lone_unit(2, a=[1.0, 2.0])
        second = nn.ParameterDict({"b": first.a})
        unit.places[0].append((second, "b"))
        unit.install([whole := torch.ones(2, requires_grad=True) * 2])
        installed = [first.a is whole, second["b"] is whole]
        unit.release()
        return installed, [next(m.parameters()) is unit.shards[0] for m in (first, second)]

    what = "whether each place has the very tensor after install, and the shard after release"
    assert on_ranks(2, job) == [([True, True], [True, True])] * 2, what


def test_a_module_has_the_whole_weight_and_then_its_shard_and_stage_3_frees_the_whole(on_ranks):
    assert_lent_and_taken_back(on_ranks, stage=3, bytes_after_release=0)


def test_free_and_allocate_work_alone_and_release_goes_through_free(on_ranks):
    def job():
        (_, unit), calls = lone_unit(3, a=[1.0, 2.0]), []
        unit.gather()
        unit.free()
        freed = held(unit.flat), unit.is_stale
        unit.allocate()
        unit.free = lambda: calls.append("free")  # as chapter 10 overrides it
        allocated = held(unit.flat)
        unit.release()
        return freed, allocated, calls

    for freed, allocated, calls in on_ranks(2, job):
        assert freed == (0, True), "the bytes after free, and whether the unit is stale"
        assert allocated == 8, "the bytes after allocate"
        assert calls == ["free"], "what release called"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_autograd_has_saved_comes_back_with_the_next_gather(on_ranks, dtype):
    def job():
        _, unit = lone_unit(3, dtype, a=[1.0, 2.0])
        x = torch.ones(2, requires_grad=True)
        unit.gather()
        loss = (x * unit.layout.unflatten(unit.flat)[0]).sum()
        unit.release()
        unit.gather()
        loss.backward()
        return x.grad.tolist(), held(unit.flat)

    what = "the gradient that backward finds from the saved weight, and the buffer's bytes"
    assert on_ranks(2, job) == [([1, 2], 2 * dtype.itemsize)] * 2, what


def test_a_unit_may_be_released_twice_in_a_row(on_ranks):
    def job():
        module, unit = lone_unit(3, a=[1.0, 2.0])
        unit.gather()
        for _ in range(2):
            unit.release()
        unit.gather()
        return module.a is unit.shards[0], unit.flat.flatten().tolist()

    what = "whether the module has its shard, and the buffer after the next gather"
    assert on_ranks(2, job) == [(True, [1, 2])] * 2, what
