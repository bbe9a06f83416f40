"""A unit gathers its whole weights when its shards have changed, and only then."""

import pytest
import torch
import torch.distributed as dist
from by_hand import lone_unit
from support import assert_same_bits

import minitrain as mt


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
