"""One unit by itself, with no hooks: each test says what happens when."""

import itertools

import pytest
import torch
import torch.distributed as dist
from by_hand import by_rank, lone_unit, shard_gradients
from support import assert_close, assert_same_bits
from torch import nn

import minitrain as mt

# Reducing leaves each rank with its own shard of the ranks' summed gradients.


def reduced(micro_batches, dtype=torch.float32, mean=False):
    """Reduce this rank's gradients of a weight with three elements: one for each rank."""
    _, unit = lone_unit(2, dtype, mean, a=[0.0] * 3)
    for gradient in micro_batches:
        unit.reduce([gradient and torch.tensor(gradient, dtype=dtype)], dtype)
    return unit.shards[0].grad


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("mean", [False, True])
def test_rank_r_of_three_gets_element_r_of_the_sum_or_the_mean(on_ranks, mean, micro_batches):
    values = 3.0 * torch.randint(10, (3, micro_batches, 3))
    ours = on_ranks(3, lambda: reduced(by_rank(*values.tolist()), mean=mean))
    # Small multiples of three: only a product with a rounded 1/3 could round at all.
    expected = values.sum(dim=(0, 1)) / (3 if mean else 1)
    what = "the three ranks' shards of the gradient, and the sum or mean of the whole gradients"
    assert_close(torch.cat(ours), expected, rtol=8 * 2**-24, what=what)


def test_several_parameters_each_get_their_own_shard(on_ranks):
    a, b = torch.randint(10, (3, 20)).float(), torch.randint(10, (3, 2, 9)).float()

    def job():
        _, unit = lone_unit(2, a=a[0].tolist(), b=b[0].tolist())
        unit.reduce([by_rank(*a), by_rank(*b)], torch.float32)
        return shard_gradients(unit.shards)

    ours_a, ours_b = zip(*on_ranks(3, job), strict=True)
    ours, sums = list(itertools.chain(*ours_a, *ours_b)), torch.cat([a, b.flatten(1)], 1).sum(0)
    assert ours == sums.tolist(), "all the shards' gradients end to end, and the whole sums"


@pytest.mark.parametrize("mean", [False, True])
def test_a_gradient_that_has_been_cleared_starts_afresh(on_ranks, mean):
    def job():
        (_, unit), seen = lone_unit(2, mean=mean, a=[0.0] * 3), []
        for value in (1.0, 10.0):
            unit.reduce([torch.full((3,), value)], torch.float32)
            seen.append(round(unit.shards[0].grad.item(), 3))
            unit.shards[0].grad = None
        return seen

    expected = [1, 10] if mean else [3, 30]
    assert on_ranks(3, job) == [expected] * 3, "the shard's gradient in each of two steps"


def test_a_gradient_that_only_one_rank_has_reaches_every_shard(on_ranks):
    ours = on_ranks(3, lambda: reduced([by_rank(None, [1.0, 2.0, 3.0], None)]))
    what = "the shard's gradient, and its piece of the only whole one"
    assert_same_bits(ours, list(torch.tensor([[1.0], [2.0], [3.0]])), what=what)


def test_a_weight_that_nobody_used_gets_no_gradient_and_the_others_get_theirs(on_ranks):
    def job():
        (_, unit), seen = lone_unit(2, a=[0.0] * 20, b=[0.0] * 20), []
        for gradients in ([torch.ones(20), None], [None, torch.ones(20)]):
            unit.reduce(gradients, torch.float32)
            seen.append([None if s.grad is None else s.grad.sum().item() for s in unit.shards])
            for shard in unit.shards:
                shard.grad = None
        return seen

    # With padding there are 52 elements, in chunks of 18. So a is cut 18, 2, 0, and b 0, 4, 16.
    expected = [[[3 * a, None], [None, 3 * b]] for a, b in [(18, 0), (2, 4), (0, 16)]]
    assert on_ranks(3, job) == expected, "each shard's total, if only a is used and then only b"


def test_a_weight_that_nobody_used_this_time_keeps_its_gradient(on_ranks):
    ours = on_ranks(3, lambda: reduced([[1.0] * 3, None]))
    what = "the shard's gradient, and what it was before"
    assert_same_bits(ours, [torch.tensor([3.0])] * 3, what=what)


def test_a_gradient_of_zeros_is_a_gradient(on_ranks):
    ours = on_ranks(3, lambda: reduced([[0.0] * 3]))
    assert_same_bits(ours, [torch.zeros(1)] * 3, what="the shard's gradient, and zero")


def test_bf16_gradients_of_256_and_1_and_1_are_added_in_fp32(on_ranks):
    def job(mean):
        return reduced([[by_rank(256.0, 1.0, 1.0)] * 3], torch.bfloat16, mean)

    assert_same_bits(on_ranks(3, job, False), [torch.tensor([258.0])] * 3, what="the shard's sum")
    means = on_ranks(3, job, True)
    assert_close(means, [torch.tensor([86.0])] * 3, rtol=8 * 2**-24, what="the shard's mean")


def test_a_sum_adds_one_term_at_a_time_to_grad_in_rank_order(on_ranks):
    terms = [2.0**24, 1.0, -1.0, 1.0, 1.0, -(2.0**24) + 2]  # in fp32, 2**24 + 1 is 2**24
    ours = on_ranks(3, lambda: reduced([[term] * 3 for term in terms[dist.get_rank() :: 3]]))
    what = "the shard's gradient after two micro-batches, and a lone process's sum"
    assert_same_bits(ours, [sum(torch.tensor(terms)[:, None])] * 3, what=what)


def test_both_buffers_come_from_new_flat(on_ranks):
    def job():
        (_, unit), counts = lone_unit(2, a=[0.0] * 3), []
        new_flat = unit.new_flat
        unit.new_flat = lambda count, dtype: counts.append(count) or new_flat(count, dtype)
        unit.reduce([torch.ones(3)], torch.float32)
        return sorted(counts)

    assert on_ranks(3, job) == [[2, 3]] * 3, "the numbers of chunks that each rank asked for"


def test_a_rank_sends_two_thirds_of_a_gradient_and_keeps_memory_for_one_third(on_ranks):
    def job():
        _, unit = lone_unit(2, a=[0.0] * 30_000)
        with mt.measure_traffic() as traffic:
            unit.reduce([torch.ones(30_000)], torch.float32)
        kept = unit.shards[0].grad.untyped_storage().nbytes()
        return {"kB sent": traffic.sent // 1000, "kB kept": kept / 1000}  # labels add under 1 kB

    what = "the traffic for a gradient of 120 kB, and the storage behind the shard's .grad"
    assert on_ranks(3, job) == [{"kB sent": 80, "kB kept": 40}] * 3, what


def test_a_second_reduction_may_start_before_the_first_is_finished(on_ranks):
    def job():
        (_, unit), seen = lone_unit(2, a=[0.0] * 3), []
        started = [unit.start_reduce([torch.full((3,), x)], torch.float32) for x in (1.0, 10.0)]
        for reduce_scatter in started:
            unit.finish_reduce(reduce_scatter)
            seen += shard_gradients(unit.shards)
        return seen, started[0].transfer.what

    what = "the shard's gradient after each finish_reduce, and the name of the transfer"
    assert on_ranks(3, job) == [([[3], [33]], "reducing the unit")] * 3, what


@pytest.mark.parametrize(("stage", "accumulating"), [(2, False), (2, True), (3, False), (1, False)])
def test_below_stage_3_the_weights_count_as_stale_once_a_step_is_due(on_ranks, stage, accumulating):
    def job():
        _, unit = lone_unit(stage, a=[0.0] * 3)
        unit.gathered, unit.policy.accumulating = unit.version, accumulating
        unit.reduce([torch.ones(3)], torch.float32)
        return unit.is_stale

    assert on_ranks(3, job) == [stage < 3 and not accumulating] * 3, "is_stale after a reduction"


# Under `no_sync`, stage 1 adds gradients up at home, and stage 2 sends each at once.


def taken(stage, micro_batches, dtype=torch.float32):
    """Return the shards' gradients after each micro-batch. All but the last are under `no_sync`."""
    (_, unit), seen = lone_unit(stage, dtype, a=[0.0, 0.0], b=[0.0, 0.0]), []
    for index, values in enumerate(micro_batches):
        unit.policy.accumulating = index < len(micro_batches) - 1
        unit.take_gradients([x and torch.full((2,), x, dtype=dtype) for x in values])
        gradients = [shard.grad for shard in unit.shards]
        seen.append([g.sum() if isinstance(g, torch.Tensor) else None for g in gradients])
    return seen


def totals(on_ranks, *arguments):
    """Add up the two ranks' shards: a gradient of x in both elements on both ranks gives 4x."""
    first, second = on_ranks(2, taken, *arguments)
    return [
        [None if x is None else (x + y).item() / 4 for x, y in zip(xs, ys, strict=True)]
        for xs, ys in zip(first, second, strict=True)
    ]


SO_FAR = "the mean gradients of two weights after each micro-batch"


@pytest.mark.parametrize(
    ("stage", "micro_batches", "gradients"),
    [
        (1, [[1, 2]], [[1, 2]]),
        *((stage, [[1, 2], [10, 20]], [[1, 2], [11, 22]]) for stage in (2, 3)),
    ],
    ids=str,
)
def test_the_gradients_of_two_weights_after_each_micro_batch(
    on_ranks, stage, micro_batches, gradients
):
    assert totals(on_ranks, stage, micro_batches) == gradients, SO_FAR


@pytest.mark.parametrize("stage", [1, 2])
def test_a_lone_bf16_gradient_travels_as_bf16(on_ranks, stage):
    def job():
        _, unit = lone_unit(stage, torch.bfloat16, a=[0.0] * 20_000)
        with mt.measure_traffic() as traffic:
            unit.take_gradients([torch.ones(20_000, dtype=torch.bfloat16)])
        return round(traffic.sent, -3)  # without the labels

    assert on_ranks(2, job) == [20_000] * 2, "the bytes sent for half of 20,000 elements"


def test_stage_1_waits_for_the_first_micro_batch_after_no_sync(on_ranks):
    assert totals(on_ranks, 1, [[1, 2], [10, 20]]) == [[None, None], [11, 22]], SO_FAR


def test_each_step_of_stage_1_sends_nothing_under_no_sync_and_starts_from_zero(on_ranks):
    def job():
        (_, unit), seen = lone_unit(1, a=[0.0, 0.0]), []
        for value in (1.0, 10.0):
            unit.policy.accumulating = True
            with mt.measure_traffic() as traffic:
                for _ in range(2):
                    unit.take_gradients([torch.full((2,), value)])
            unit.policy.accumulating = False
            unit.take_gradients([torch.full((2,), value)])
            seen.append((traffic.sent, *shard_gradients(unit.shards), unit.has_unreduced))
            unit.shards[0].grad = None
        return seen

    what = "for each step: the bytes sent under no_sync, the gradient, and has_unreduced after it"
    assert on_ranks(2, job) == [[(0, [6], False), (0, [60], False)]] * 2, what


def test_stage_1_adds_up_bf16_gradients_of_256_and_1_in_fp32(on_ranks):
    last = totals(on_ranks, 1, [[256, 1], [1, 256]], torch.bfloat16)[-1]
    assert last == [257, 257], "the mean gradients of two weights after both micro-batches"


def test_what_stage_1_has_kept_cannot_be_taken_for_a_gradient_until_it_is_reduced(on_ranks):
    def job():
        _, unit = lone_unit(1, a=[0.0, 0.0])
        unit.accumulate([torch.ones(2)])
        with pytest.raises(AttributeError, match="last backward outside no_sync"):
            unit.shards[0].grad.sum()
        unit.reduce_unreduced()
        return shard_gradients(unit.shards), unit.has_unreduced

    assert on_ranks(2, job) == [([[2]], False)] * 2


@pytest.mark.parametrize(
    ("micro_batches", "gradients"),
    [
        ([[1, None], [None, None], [None, 20]], [[None, None], [None, None], [1, 20]]),
        ([[1, None], [10, None]], [[None, None], [11, None]]),
    ],
    ids=str,
)
def test_a_micro_batch_may_have_no_gradient_for_a_weight(on_ranks, micro_batches, gradients):
    assert totals(on_ranks, 1, micro_batches) == gradients, SO_FAR


def test_two_weights_may_be_given_the_same_tensor_as_the_backward_of_a_sum_does(on_ranks):
    def job():
        _, unit = lone_unit(1, a=[0.0] * 16, b=[0.0] * 16)  # one for each rank
        for accumulating in (True, True, False):
            unit.policy.accumulating = accumulating
            unit.take_gradients([torch.ones(16)] * 2)
        return by_rank(*shard_gradients(unit.shards))

    assert on_ranks(2, job) == [[6] * 16] * 2, "the sum of three gradients of 1 from each rank"


# A unit gathers its whole weights when its shards have changed, and only then.


def gathered(unit):
    unit.gather()
    return [whole.clone() for whole in unit.layout.unflatten(unit.flat)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [[2], [1], [3, 40]], ids=str)
def test_on_two_ranks_the_full_weights_follow_each_change_of_the_shards(on_ranks, sizes, dtype):
    values = {f"w{index}": torch.randn(size) for index, size in enumerate(sizes)}

    def job():
        _, unit = lone_unit(2, dtype, **{name: x.tolist() for name, x in values.items()})
        before = gathered(unit)
        for shard in unit.shards:
            shard.detach().mul_(3)
        return {"at first": before, "after tripling": gathered(unit)}

    stock = {
        "at first": [x.to(dtype) for x in values.values()],
        "after tripling": [(3 * x).to(dtype) for x in values.values()],
    }
    what = "the gathered weights, and the whole weights in the buffer's type"
    assert_same_bits(on_ranks(2, job), [stock] * 2, what=what)


@pytest.mark.parametrize(("dtype", "row_bytes"), [(torch.float32, 40_000), (torch.float16, 20_000)])
def test_a_rank_sends_its_row_in_the_buffers_type_and_nothing_the_second_time(
    on_ranks, dtype, row_bytes
):
    def job():
        (_, unit), sent = lone_unit(2, dtype, a=[1.0] * 20_000), []
        for _ in range(2):
            with mt.measure_traffic() as traffic:
                unit.gather()
            sent.append(round(traffic.sent, -3))  # without the labels
        return sent

    assert on_ranks(2, job) == [[row_bytes, 0]] * 2, "the bytes sent by a gather, and by a second"


def test_gather_goes_through_start_gather(on_ranks):
    def job():
        (_, unit), calls = lone_unit(2, a=[1.0, 2.0]), []
        start = unit.start_gather
        unit.start_gather = lambda: calls.append("start_gather") or start()
        unit.gather()
        return calls

    assert on_ranks(2, job) == [["start_gather"]] * 2, "what one gather called"


def test_gather_into_returns_before_the_other_rank_has_begun(on_ranks):
    def job():
        _, unit = lone_unit(2, a=[1.0, 2.0])
        flat = torch.zeros(2, 1)
        for turn in range(2):
            if turn == dist.get_rank():
                transfer = unit.gather_into(flat, "gathering")
            dist.barrier()
        transfer.wait()
        return flat.tolist(), flat.requires_grad

    what = "the buffer after the wait, and whether it requires a gradient"
    assert on_ranks(2, job) == [([[1], [2]], False)] * 2, what


def test_two_gathers_into_other_buffers_may_be_under_way_each_with_its_own_name(on_ranks):
    def job():
        _, unit = lone_unit(2, a=[1.0, 2.0])
        flats = {"first": torch.zeros(2, 1), "second": torch.zeros(2, 1, dtype=torch.float16)}
        transfers = [unit.gather_into(flat, name) for name, flat in flats.items()]
        for transfer in transfers:
            transfer.wait()
        return [(t.what, flat.tolist()) for t, flat in zip(transfers, flats.values(), strict=True)]

    expected = [("first", [[1], [2]]), ("second", [[1], [2]])]
    assert on_ranks(2, job) == [expected] * 2, "each transfer's name, and its buffer"


# It lends its modules whole weights, and at stage 3 takes the memory back.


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
