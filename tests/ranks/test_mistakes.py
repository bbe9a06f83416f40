"""Simulated ranks are never kinder than real ones, and name the cause and the line."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import minitrain as mt

MISTAKES = {}


def said_as(*phrases):
    """The message must have these phrases, and each line of the function that says `# here`."""
    return lambda mistake: MISTAKES.setdefault(mistake, phrases)


@said_as("deadlock", "rank 0: all_reduce of 2 x float32", "rank 1: finished", "under an `if`")
def a_collective_on_one_rank(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(2))  # here


@said_as("deadlock", "Use isend")
def two_blocking_sends(rank):
    dist.send(torch.ones(1), 1 - rank)  # here
    dist.recv(torch.ones(1), 1 - rank)


@said_as("rank 0: all_reduce", "rank 1: broadcast", "same collectives")
def other_kinds(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(2))  # here
    else:
        dist.broadcast(torch.ones(2), 0)  # here


@said_as("3 x float32", "2 x float32", "pad it first")
def other_sizes(rank):
    dist.all_reduce(torch.ones(5).chunk(2)[rank])  # here


@said_as("2 x float32", "2 x float16")
def other_types(rank):
    dist.all_reduce(torch.ones(2, dtype=torch.float16 if rank else torch.float32))  # here


@said_as("(2,) of torch.float32", "pad it first")
def no_padding(rank):
    dist.all_gather(list(torch.empty(5).chunk(2)), torch.ones(3))  # here


@said_as("same size and type at both its ends")
def a_message_of_another_size(rank):
    (dist.recv if rank else dist.send)(torch.ones(2 + rank), 1 - rank)  # here


@said_as("even if it is no member")
def a_group_made_by_one_rank(rank):
    if rank == 0:
        dist.new_group([0, 1])  # here


@said_as("never waits", "call its wait()")
def a_dropped_handle(rank):
    dist.all_reduce(total := torch.ones(2), async_op=True)  # here
    return total / 2  # here


@said_as("never waits")
def a_handle_that_is_never_awaited(rank):
    handle = dist.all_reduce(total := torch.ones(2), async_op=True)  # here
    return total.tolist(), handle.__class__  # here


@said_as("never waits", "It returns the tensor")
def a_result_that_is_returned_before_it_has_come(rank):
    dist.all_reduce(total := torch.ones(2), async_op=True)  # here
    return total


@said_as("deadlock", "It waits for the call at")
def a_wait_for_a_call_of_one_rank(rank):
    if rank == 0:
        handle = dist.all_reduce(torch.ones(2), async_op=True)  # here
        handle.wait()  # here


@said_as("one tensor twice")
def one_tensor_for_every_result(rank):
    dist.all_gather([torch.empty(2)] * 2, torch.ones(2))  # here


@said_as("still in use")
def a_write_before_the_wait(rank):
    handle = dist.all_reduce(total := torch.ones(2), async_op=True)  # here
    total /= 2  # here
    handle.wait()


def emptied(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@said_as("has been freed", "Gather it first")
def reading_a_freed_tensor(rank):
    return emptied(torch.ones(3)).sum()  # here


@said_as("has been freed")
def printing_a_freed_tensor(rank):
    print(emptied(torch.ones(3)))  # here


@said_as("returns a tensor whose memory has been freed")
def returning_a_freed_tensor(rank):
    return [emptied(torch.ones(3))]


@said_as("during backward, at MulBackward0", "Gather it again")
def no_second_gather(rank):
    weight = torch.empty(3).copy_(torch.ones(3))  # here
    loss = (torch.ones(3, requires_grad=True) * weight).sum()
    emptied(weight)
    loss.backward()  # here


@said_as("rank 1 raised ZeroDivisionError")
def an_ordinary_error(rank):
    dist.all_reduce(torch.tensor(1 / (1 - rank)))  # here


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.__name__)
def test_a_mistake_is_named_with_its_lines(mistake):
    with pytest.raises(mt.RankError) as caught:
        mt.simulate(lambda: mistake(dist.get_rank()))
    lines, first = inspect.getsourcelines(mistake)
    places = [f"test_mistakes.py, line {n}:" for n, x in enumerate(lines, first) if "# here" in x]
    missing = [x for x in [*MISTAKES[mistake], *places] if x not in str(caught.value)]
    assert missing == [], str(caught.value)
    assert not re.search(r"(turns|watch|calls)\.py", str(caught.value))


def test_an_asynchronous_result_is_not_there_before_the_wait(capsys):
    def job():
        handle = dist.all_reduce(total := torch.ones(()), async_op=True)
        dist.barrier()  # by now every rank has made its call
        early = total.item()
        handle.wait()
        return early, total.item()

    assert mt.simulate(job) == [(1, 2)] * 2
    assert "reads old values, before the wait()" in capsys.readouterr().err


def test_a_model_that_ranks_share_is_noticed_and_shared_data_is_not():
    model, data = nn.Linear(2, 1), torch.ones(2)
    assert mt.simulate(lambda: data.sum().item()) == [2, 2]
    with pytest.raises(mt.RankError, match=r"shares a tensor with rank 0.*inside the function"):
        mt.simulate(lambda: model(data).sum().backward())


def test_memory_that_nobody_has_filled_is_not_zero_by_luck():
    assert mt.simulate(lambda: torch.empty(3).isnan().all().item()) == [True, True]


def test_after_a_failure_a_freed_tensor_can_be_looked_at():
    """A debugger prints the variables of each frame."""
    kept = []
    with pytest.raises(mt.RankError):
        mt.simulate(lambda: (kept.append(emptied(torch.ones(3))), 1 / 0))
    assert kept[0].untyped_storage().nbytes() == 12 and kept[0].isnan().all()
