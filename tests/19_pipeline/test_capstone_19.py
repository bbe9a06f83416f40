"""The stages of minitrain/simple/pipeline.py."""

import graphlib
import time
from contextlib import nullcontext
from itertools import pairwise
from unittest.mock import patch

import pipeline_runs as runs
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from capstones import assert_at_most, assert_own_work, given_runs
from hypothesis import example, given, settings
from hypothesis import strategies as st
from per_rank import PerRank
from stages import ROWS, WIDTH, accumulate, journey, parse, toy_batch, toy_stages, valid_schedules
from support import (
    assert_close,
    assert_same_bits,
    assert_same_in_float64,
    gradients,
    new_group,
    ones_layer,
)
from torch import nn

import minitrain as mt
from minitrain.simple import pipeline as page

stage_counts, micro_batch_counts = st.integers(1, 6), st.integers(1, 9)


def spelled(schedule):
    return [" ".join(f"{kind}{i}" for kind, i in actions) for actions in schedule]


def assert_schedule(schedule, *expected):
    assert spelled(schedule) == list(expected), "the actions of each stage, in order"


class TestPipeSchedules:
    @pytest.mark.parametrize("name", ["naive", "gpipe", "one_f_one_b"])
    def test_a_schedule_is_a_list_of_lists_of_pairs(self, name):
        expected = [[("F", 0), ("B", 0)]]
        assert getattr(page, name)(1, 1) == expected, (
            "the schedule of one stage and one micro-batch"
        )

    def test_naive_finishes_one_micro_batch_before_the_next(self):
        assert_schedule(page.naive(2, 3), *["F0 B0 F1 B1 F2 B2"] * 2)

    def test_gpipe_does_all_forwards_first(self):
        assert_schedule(page.gpipe(2, 3), *["F0 F1 F2 B0 B1 B2"] * 2)

    @given(stage_counts, micro_batch_counts)
    def test_naive_and_gpipe_give_every_stage_the_same_list(self, stages, count):
        in_turns = " ".join(f"F{i} B{i}" for i in range(count))
        forwards_first = " ".join(in_turns.split()[::2] + in_turns.split()[1::2])
        assert_schedule(page.naive(stages, count), *[in_turns] * stages)
        assert_schedule(page.gpipe(stages, count), *[forwards_first] * stages)

    def test_1f1b_on_three_stages(self):
        assert_schedule(
            page.one_f_one_b(3, 4),
            "F0 F1 F2 B0 F3 B1 B2 B3",
            "F0 F1 B0 F2 B1 F3 B2 B3",
            "F0 B0 F1 B1 F2 B2 F3 B3",
        )

    @given(stage_counts, micro_batch_counts)
    def test_1f1b_starts_a_micro_batch_for_each_stage_from_here_on(self, stages, count):
        expected = []
        for stage in range(stages):
            first = min(stages - stage, count)
            later = [f"B{i} F{i + first}" for i in range(count - first)]
            last = [f"B{i}" for i in range(count - first, count)]
            expected.append(" ".join([f"F{i}" for i in range(first)] + later + last))
        assert_schedule(page.one_f_one_b(stages, count), *expected)

    def test_a_first_small_use_works_with_torch_alone(self):
        assert_own_work(page, lambda: page.one_f_one_b(2, 2))


def comes_after(schedule):
    """Map each stage's actions to those that must have ended first."""
    chains = [[(stage, action) for action in actions] for stage, actions in enumerate(schedule)]
    chains += [journey(len(schedule), i) for i in range(len(schedule[0]) // 2)]
    graph = {node: [] for chain in chains for node in chain}
    for earlier, later in (pair for chain in chains for pair in pairwise(chain)):
        graph[later].append(earlier)
    return graph


@st.composite
def schedules_with_a_swap(draw):
    schedule = draw(valid_schedules(draw(st.integers(1, 4))))
    actions = draw(st.sampled_from(schedule))
    i, j = (draw(st.integers(0, len(actions) - 1)) for _ in range(2))
    actions[i], actions[j] = actions[j], actions[i]
    return schedule


class TestPipeTimetable:
    def test_one_micro_batch_goes_there_and_back(self):
        ticks = page.timetable(parse("F0 B0", "F0 B0"))
        found = [list(ticks[place]) for place in journey(2, 0)]
        expected = [[0], [1], [2, 3], [4, 5]]
        assert found == expected, "the ticks of F0 on stages 0 and 1, and of B0 on stages 1 and 0"

    def test_a_later_call_leaves_an_earlier_timetable_as_it_was(self):
        ticks = page.timetable(parse("F0 B0"))
        page.timetable(parse("F0 B0", "F0 B0"))
        expected = {(0, ("F", 0)): range(1), (0, ("B", 0)): range(1, 3)}
        assert ticks == expected, "the timetable of one stage, after a call for two stages"

    @given(stage_counts, micro_batch_counts)
    def test_the_bubble_is_the_formulas(self, stages, count):
        schedules = {"naive": page.naive, "GPipe": page.gpipe, "1F1B": page.one_f_one_b}
        tables = {name: page.timetable(make(stages, count)) for name, make in schedules.items()}
        filled = 3 * (count + stages - 1)
        assert_same_bits(
            {name: max(ticks.stop for ticks in table.values()) for name, table in tables.items()},
            {"naive": 3 * count * stages, "GPipe": filled, "1F1B": filled},
            what="the ticks that a step takes under each schedule, and the chapter's formulas",
        )

    def test_a_long_schedule_is_not_taken_for_a_deadlock(self):
        end = page.timetable(page.gpipe(2, 512))[0, ("B", 511)].stop
        assert end == 3 * 513, "the ticks that GPipe takes, for 512 micro-batches on two stages"

    @pytest.mark.parametrize(
        "lines",
        [
            ("B0 F0",),
            ("F0 B0 F1 B1", "F0 F1 B0 B1"),
            ("F0 F1 B0 B1", "F0 B0"),
            ("F0 B0 F0 B0",),
            ("F0 F1 B0",),
            ("F0 B0", "F0 B0 B0"),
            ("F1 B1",),
            ("F0 B0", "F0 B0 F1 B1"),
            ("F0 W0",),
            ("",),
            (),
        ],
        ids=lambda lines: " / ".join(lines) or "empty",
    )
    def test_a_wrong_schedule_is_refused(self, lines):
        with pytest.raises(ValueError):
            page.timetable(parse(*lines))

    @settings(max_examples=200)
    @given(schedules_with_a_swap())
    def test_actions_start_as_soon_as_they_can_unless_they_wait_in_a_circle(self, schedule):
        graph, written, expected = comes_after(schedule), spelled(schedule), {}
        try:
            order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError:
            with pytest.raises(ValueError):
                page.timetable(schedule)
            return
        for node in order:
            start = max((expected[earlier][-1] + 1 for earlier in graph[node]), default=0)
            expected[node] = [start] if node[1][0] == "F" else [start, start + 1]
        found = {at: list(ticks) for at, ticks in page.timetable(schedule).items()}
        what = "the ticks of each (stage, action), and the earliest that are possible"
        assert_same_bits(found, expected, what=what)
        assert spelled(schedule) == written, "the schedule after the call, and before it"


def outcome(loss, stage):
    found = gradients(stage).items()
    return loss, {name: None if each is None else each.clone() for name, each in found}


def two_steps(schedule, group=None):
    """Return a stage's outcome of each step: from the pipeline, and from one process."""
    rank, count, found, expected = dist.get_rank(group), len(schedule[0]) // 2, {}, {}
    ours, whole = toy_stages(len(schedule)), toy_stages(len(schedule))
    pipeline = page.Pipeline(ours[rank], schedule, F.mse_loss, torch.empty(ROWS, WIDTH), group)
    order = [i for kind, i in schedule[rank] if kind == "B"]
    for step in (1, 2):
        ours.zero_grad(), whole.zero_grad()
        batch = toy_batch(count, step)
        pipeline.run(*batch)
        found[f"step {step}"] = outcome(pipeline.finish(), ours[rank])
        expected[f"step {step}"] = outcome(accumulate(whole, *batch, order), whole[rank])
    return found, expected


def assert_like_one_process(results):
    for stage, (found, expected) in enumerate(results):
        for step, (loss, ours) in found.items():
            whole_loss, whole = expected[step]
            what = f"the gradients of stage {stage} after {step}, and those of one process"
            assert_same_bits(ours, whole, what=what)
            assert isinstance(loss, float), f"finish returned a {type(loss).__name__}, not a float"
            what = f"the loss on stage {stage} after {step}, and that of one process"
            assert_close(loss, whole_loss, rtol=1e-6, what=what)  # they are summed in another order


class TestPipeRun:
    @pytest.mark.parametrize("name", ["naive", "gpipe", "one_f_one_b"])
    @pytest.mark.parametrize(("stages", "count"), [(1, 2), (2, 6), (3, 2), (3, 5)])
    def test_gradients_have_the_bits_of_one_process(self, on_ranks, name, stages, count):
        assert_like_one_process(on_ranks(stages, two_steps, getattr(page, name)(stages, count)))

    def test_two_runs_with_gradients_1_2_3_and_6_give_3(self, on_ranks):
        def run():
            stage = ones_layer()
            pipeline = page.Pipeline(
                stage, page.gpipe(2, 2), lambda y, _: y.sum(), torch.ones(1, 1)
            )
            for inputs in torch.tensor([[[1.0], [2.0]], [[3.0], [6.0]]]):
                pipeline.run(inputs, inputs)
            return {"loss": pipeline.finish(), "gradient": stage.weight.grad.item()}

        what = "the means over two runs, whose micro-batches give 1, 2, 3 and 6"
        assert_same_bits(on_ranks(2, run), [{"loss": 3.0, "gradient": 3.0}] * 2, what=what)

    def test_two_pipelines_keep_their_own_sums_from_step_to_step(self, on_ranks):
        def run():
            stages, x, means = [ones_layer(), ones_layer()], torch.ones(1, 1), []
            first, second = (
                page.Pipeline(stage, page.gpipe(2, count), lambda y, _: y.sum(), x)
                for stage, count in zip(stages, (1, 2), strict=True)
            )
            for count in (2, 1, 3):
                for _ in range(count):
                    first.run(count * x, x)
                    second.run(*torch.full((2, 2, 1), 10.0 * count))
                for pipeline, stage in zip((first, second), stages, strict=True):
                    means.append({"loss": pipeline.finish(), "gradient": stage.weight.grad.item()})
                    stage.zero_grad()
            return means

        expected = [{"loss": x, "gradient": x} for x in (2.0, 20.0, 1.0, 10.0, 3.0, 30.0)]
        what = "the means of two pipelines that take turns, in steps of 2, 1 and 3 runs"
        assert_same_bits(on_ranks(2, run), [expected] * 2, what=what)

    def test_each_stage_follows_its_own_list(self, on_ranks):
        def run(schedule):
            stage, done = ones_layer(), []

            def note(_module, _inputs, y):
                number = round(y.item())
                done.append(f"F{number}")
                y.register_hook(lambda _: done.append(f"B{number}"))

            stage.register_forward_hook(note)
            pipeline = page.Pipeline(stage, schedule, lambda y, _: y.sum(), torch.ones(1, 1))
            pipeline.run(*[torch.arange(3.0)[:, None]] * 2)
            pipeline.finish()
            return " ".join(done)

        lines = ["F1 F0 B1 F2 B2 B0", "F0 F1 B1 B0 F2 B2"]
        assert on_ranks(2, run, parse(*lines)) == lines, "what a stage did, and its schedule"

    def test_the_first_stage_may_take_tokens(self, on_ranks):
        def run():
            ours, whole, rank = toy_stages(2), toy_stages(2), dist.get_rank()
            for model in (ours, whole):
                model[0] = nn.Embedding.from_pretrained(torch.eye(WIDTH), freeze=False)
            batch, boundary = torch.arange(4 * ROWS).view(2, -1) % WIDTH, torch.empty(ROWS, WIDTH)
            pipeline = page.Pipeline(ours[rank], page.gpipe(2, 2), F.cross_entropy, boundary)
            pipeline.run(*batch)
            loss = accumulate(whole, *batch, range(2), F.cross_entropy)
            return (
                {"a step": outcome(pipeline.finish(), ours[rank])},
                {"a step": outcome(loss, whole[rank])},
            )

        assert_like_one_process(on_ranks(2, run))

    @given(lines=st.integers(2, 3).flatmap(valid_schedules).map(spelled))
    def test_any_valid_schedule_ends_with_the_right_gradients(self, on_ranks, lines):
        assert_like_one_process(on_ranks(len(lines), two_steps, parse(*lines)))

    def test_a_stages_output_need_not_be_contiguous(self, on_ranks):
        def run():
            stage = nn.PReLU()
            stage.register_forward_hook(lambda _module, _inputs, y: y.T)
            pipeline = page.Pipeline(stage, page.naive(2, 1), lambda y, _: y[0, 1], torch.eye(2))
            pipeline.run(*torch.arange(8.0).view(2, 2, 2))
            return {"loss": pipeline.finish()}

        what = "element [0, 1] of the matrix [[0, 1], [2, 3]], after each stage has transposed it"
        assert_same_bits(on_ranks(2, run), [{"loss": 1.0}] * 2, what=what)

    def test_losses_are_not_added_up_in_a_half_type(self, on_ranks):
        def run():
            x, stage = torch.ones(2, 1, dtype=torch.float16), ones_layer().half()
            pipeline = page.Pipeline(stage, page.naive(2, 2), lambda y, t: (y + t).sum(), x[:1])
            pipeline.run(x, torch.tensor([[4096.0], [0.0]]))
            return pipeline.finish()

        what = "the mean of fp32 losses of 4,097 and 1, if the boundary is in fp16"
        assert_same_bits(on_ranks(2, run), [2049.0, 2049.0], what=what)

    def test_the_losses_themselves_may_be_in_a_half_type(self, on_ranks):
        def run():
            x, stage = torch.tensor([[256.0], [1.0]]).bfloat16(), ones_layer().bfloat16()
            pipeline = page.Pipeline(stage, page.naive(2, 2), lambda y, _: y.sum(), x[:1])
            pipeline.run(x, x)
            return pipeline.finish()

        assert on_ranks(2, run) == [128.5, 128.5], "the mean of bf16 losses of 256 and 1"

    @pytest.mark.parametrize("stages", [2, 1])
    def test_the_first_stage_may_be_frozen(self, on_ranks, stages):
        def run():
            stage, x = ones_layer().requires_grad_(dist.get_rank() > 0), torch.full((2, 1), 3.0)
            pipeline = page.Pipeline(stage, page.gpipe(stages, 2), lambda y, _: y.sum(), x[:1])
            found = []
            for _ in range(2):
                stage.zero_grad()
                pipeline.run(x, x)
                pipeline.finish()
                found.append(None if stage.weight.grad is None else stage.weight.grad.item())
                stage.requires_grad_()
            return found

        expected = [[None, 3], [3, 3]][:stages]
        assert on_ranks(stages, run) == expected, (
            "the gradient for inputs of 3 in two steps, if stage 0 is frozen in the first alone"
        )

    def test_a_run_adds_to_a_gradient_that_is_there_already(self, on_ranks):
        def run():
            stage, x = ones_layer(), torch.ones(1, 1)
            pipeline = page.Pipeline(stage, page.naive(2, 1), lambda y, _: y.sum(), x)
            stage.weight.grad = torch.full((1, 1), 10.0)
            pipeline.run(x, x)
            pipeline.finish()
            return stage.weight.grad.item()

        assert on_ranks(2, run) == [11, 11], "a gradient of 10, after a run whose own is 1"

    @pytest.mark.parametrize("middle", ["frozen", "an identity"])
    def test_a_stage_with_nothing_to_train_passes_the_gradient_on(self, on_ranks, middle):
        def run():
            idle = ones_layer().requires_grad_(False) if middle == "frozen" else nn.Identity()
            stage, x = idle if dist.get_rank() == 1 else ones_layer(), torch.tensor([[3.0]])
            pipeline = page.Pipeline(stage, page.naive(3, 1), lambda y, _: y.sum(), x)
            pipeline.run(x, x)
            pipeline.finish()
            return None if stage is idle else stage.weight.grad.item()

        assert on_ranks(3, run) == [3, None, 3], "the gradient of a weight of 1, for an input of 3"

    def test_a_group_numbers_its_own_ranks(self, on_ranks):
        def run():
            group = new_group([1, 2])
            return two_steps(page.one_f_one_b(2, 3), group=group) if dist.get_rank() else None

        assert_like_one_process(on_ranks(3, run)[1:])

    @pytest.mark.parametrize(
        ("lines", "rows"),
        [
            (["F0 B0"], 2),
            (["F0 B0"] * 3, 2),
            (["F0 B0 F1 B1", "F0 F1 B0 B1"], 4),
            (["F0 B0 F1 B1"] * 2, 3),
        ],
        ids=["too few stages", "too many stages", "a deadlock", "a batch that does not divide"],
    )
    def test_a_mistake_is_refused_before_anything_is_sent(self, on_ranks, lines, rows):
        def run():
            stage, boundary = toy_stages(1), torch.empty(ROWS, WIDTH)
            with mt.measure_traffic() as traffic, pytest.raises(ValueError):
                pipeline = page.Pipeline(stage, parse(*lines), F.mse_loss, boundary)
                pipeline.run(*torch.ones(2, rows, WIDTH))
            return traffic.sent

        assert on_ranks(2, run) == [0, 0], "the bytes that were sent before the error"

    def test_a_refused_batch_does_not_count_in_the_mean(self, on_ranks):
        def run():
            x = torch.ones(1, 1)
            pipeline = page.Pipeline(ones_layer(), page.gpipe(2, 2), lambda y, _: y.sum(), x)
            with pytest.raises(ValueError):
                pipeline.run(*torch.ones(2, 3, 1))
            pipeline.run(*torch.ones(2, 2, 1))
            return pipeline.finish()

        assert on_ranks(2, run) == [1, 1], "the mean of two losses of 1, after a refused batch"

    def test_a_later_batch_that_does_not_fit_the_boundary_is_refused_too(self, on_ranks):
        def run():
            stage, x = ones_layer(), torch.ones(2, 1)
            pipeline = page.Pipeline(stage, page.naive(2, 1), lambda y, _: y.sum(), x)
            pipeline.run(x, x)
            if dist.get_rank() == 0:  # stage 1 would wait for an output that never comes
                with pytest.raises(ValueError):
                    pipeline.run(x[:1], x[:1])
            return {"loss": pipeline.finish(), "gradient": stage.weight.grad.item()}

        what = "the means of one batch that gives 2, and of a smaller one that stage 0 refused"
        assert_same_bits(on_ranks(2, run), [{"loss": 2.0, "gradient": 2.0}] * 2, what=what)

    @pytest.mark.parametrize(
        ("shape", "dtype"), [((WIDTH, ROWS), torch.float32), ((ROWS, WIDTH), torch.float64)]
    )
    def test_an_output_that_is_unlike_the_boundary_is_refused(self, on_ranks, shape, dtype):
        def run():
            boundary = torch.empty(shape, dtype=dtype)
            pipeline = page.Pipeline(toy_stages(1), page.naive(2, 1), F.mse_loss, boundary)
            with nullcontext() if dist.get_rank() else pytest.raises(ValueError):
                dist.get_rank() or pipeline.run(*toy_batch(1))

        on_ranks(2, run)


def peak_of_a_second_step(name, count, depth):
    """Each of a stage's `depth` layers saves 40,000 bytes per micro-batch."""
    boundary, inputs = torch.empty(1, 10_000), torch.ones(1, 10_000).expand(count, -1)
    stage = nn.Sequential(nn.PReLU(), *(nn.Tanh() for _ in range(depth)))
    schedule = getattr(page, name)(dist.get_world_size(), count)
    pipeline = page.Pipeline(stage, schedule, lambda y, _: y.sum(), boundary)
    with mt.measure_memory() as memory:
        for _ in range(2):
            pipeline.run(inputs, inputs)
            pipeline.finish()
    return memory.at_peak.total


class TestPipeMemory:
    def test_1f1b_holds_p_micro_batches_where_gpipe_holds_m(self, on_ranks):
        held = {
            name: [round(peak / 2e6) for peak in on_ranks(3, peak_of_a_second_step, name, 6, 50)]
            for name in ("naive", "gpipe", "one_f_one_b")
        }
        expected = {"naive": [1, 1, 1], "gpipe": [6, 6, 6], "one_f_one_b": [3, 2, 1]}
        assert held == expected, "the peak memory of three stages, in micro-batches, out of 6"

    def test_a_neighbour_may_take_40_micro_batches_in_the_opposite_order(self, on_ranks):
        forward, backward = ([(kind, i) for i in range(40)] for kind in "FB")
        schedule = [forward + backward, (backward + forward)[::-1]]
        assert_like_one_process(on_ranks(2, two_steps, schedule))

    def test_what_has_been_sent_does_not_pile_up(self, on_ranks):
        few, many = (on_ranks(3, peak_of_a_second_step, "one_f_one_b", m, 1) for m in (8, 32))
        for with_few, with_many in zip(few, many, strict=True):
            assert_at_most(with_many, with_few + 40_000, "with 32 micro-batches", "those of 8")


class Tied(nn.Module):
    """Three stages, of which the first and the last use one weight."""

    def __init__(self):
        super().__init__()
        self.stages = toy_stages(3, torch.float64)
        self.stages[2][0].weight = self.stages[0][0].weight


def sum_of_squares(weights):
    return torch.tensor(sum(w.grad.item() ** 2 for w in weights if w.grad is not None) + 0.0)


class TestPipeTied:
    @pytest.mark.parametrize("measure", [None, sum_of_squares], ids=["by itself", "squared_norm"])
    def test_gradients_of_3_and_1_become_4_and_count_once_in_the_norm(self, on_ranks, measure):
        """Four ranks make two pipelines."""

        def run():
            group = [new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
            stage, rank = nn.Module(), dist.get_rank(group)
            stage.tied, stage.other = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
            stage.forward = lambda x: x + (stage.tied + 3 * stage.other if rank else 3 * stage.tied)
            schedule, boundary = page.naive(2, 1), torch.empty(1)
            pipeline = page.Pipeline(
                stage, schedule, lambda y, _: y.sum(), boundary, group, stage.tied
            )
            pipeline.run(torch.zeros(1), torch.zeros(1))
            pipeline.finish()
            norm = float(pipeline.clip_grad_norm_(100, measure))
            return {"norm": norm, "tied gradient": stage.tied.grad.item()}

        what = "the norm and the tied gradient, for parts of 3 and 1 and another gradient of 3"
        assert_same_bits(on_ranks(4, run), [{"norm": 5.0, "tied gradient": 4.0}] * 4, what=what)

    def test_clipped_training_with_two_runs_per_step_is_that_of_one_process(self, on_ranks):
        def run():
            ours, whole, rank = Tied().stages, Tied().stages, dist.get_rank()
            boundary, tied = torch.empty(ROWS, WIDTH).double(), ours[0][0].weight
            schedule = page.one_f_one_b(3, 2)
            pipeline = page.Pipeline(ours[rank], schedule, F.mse_loss, boundary, tied=tied)
            for step in range(3):
                inputs, targets = toy_batch(4, step, torch.float64)
                for half in zip(inputs.chunk(2), targets.chunk(2), strict=True):
                    pipeline.run(*half)
                pipeline.finish()
                accumulate(whole, inputs, targets, range(4))
                norm = pipeline.clip_grad_norm_(0.1)
                whole_norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
                for model in (ours[rank], whole):
                    torch.optim.SGD(model.parameters(), lr=1).step()
                    model.zero_grad()
            return (
                {"norm": float(norm), **ours[rank].state_dict()},
                {"norm": float(whole_norm), **whole[rank].state_dict()},
            )

        ours, whole = zip(*on_ranks(3, run), strict=True)
        what = "the third step's norm and the weights after it, and those of one process"
        assert_same_in_float64(PerRank(ours), list(whole), what=what)
        what = "the last stage's copy of the tied weight, and the first stage's"
        assert_same_bits(ours[2]["0.weight"], ours[0]["0.weight"], what=what)

    def test_the_copies_agree_though_some_stages_are_slow(self, on_ranks):
        """The last stage is in `finish` early, and the first is late to receive from it."""

        def run():
            stage, rank, x, receive = nn.Module(), dist.get_rank(), torch.zeros(1), dist.recv

            def receive_late(*args, **options):
                time.sleep(0.1)
                return receive(*args, **options)

            stage.weight = nn.Parameter(torch.zeros(1))
            stage.forward = lambda x: x + (rank + 1) * stage.weight
            if rank == 1:
                stage.weight.register_hook(lambda _: time.sleep(0.1))
            schedule = page.naive(3, 1)
            pipeline = page.Pipeline(stage, schedule, lambda y, _: y.sum(), x, tied=stage.weight)
            pipeline.run(x, x)
            with patch.object(dist, "recv", receive if rank else receive_late):
                pipeline.finish()
            return stage.weight.grad.item()

        assert on_ranks(3, run) == [4, 2, 4], "the gradient, which was 1, 2 and 3 before finish"

    def test_the_tied_weight_may_be_frozen(self, on_ranks):
        def run():
            stage, x = ones_layer().requires_grad_(False).double(), torch.ones(1, 1).double()
            if dist.get_rank():
                stage.bias = nn.Parameter(torch.zeros(1).double())
            pipeline = page.Pipeline(
                stage, page.naive(2, 1), lambda y, _: 3 * y.sum(), x, tied=stage.weight
            )
            pipeline.run(x, x)
            pipeline.finish()
            return [float(pipeline.clip_grad_norm_(2)) for _ in range(2)]

        what = "the norm of the only gradient, a 3 on the last stage, and again once clipped to 2"
        assert_same_in_float64(on_ranks(2, run), [[3.0, 3 * 2 / (3 + 1e-6)]] * 2, what=what)

    def test_half_gradients_are_squared_in_a_wider_type(self, on_ranks):
        def run():
            stage, x = ones_layer().half(), torch.tensor([[300.0]]).half()
            pipeline = page.Pipeline(stage, page.naive(1, 1), lambda y, _: y.sum(), x)
            pipeline.run(x, x)
            pipeline.finish()
            return float(pipeline.clip_grad_norm_(1))

        assert on_ranks(1, run) == [300], "the norm of an fp16 gradient of 300"

    @pytest.mark.parametrize(
        ("measure", "norm"), [(None, 3.0), (lambda w: 4 * sum_of_squares(w), 6.0)]
    )
    def test_a_single_stage_has_one_copy_and_squared_norm_decides(self, on_ranks, measure, norm):
        def run():
            stage, x = ones_layer(), torch.tensor([[3.0]])
            pipeline = page.Pipeline(
                stage, page.naive(1, 1), lambda y, _: y.sum(), x, tied=stage.weight
            )
            pipeline.run(x, x)
            pipeline.finish()
            return {"norm": float(pipeline.clip_grad_norm_(100, measure))}

        what = "the norm of a gradient of 3, which a squared_norm that is given makes 6"
        assert_same_bits(on_ranks(1, run), [{"norm": norm}], what=what)


pipeline_lengths = st.shared(st.integers(1, 4), key="stages")
PLAIN_RUN = {
    "schedule": "F0 F1 B0 B1 / F0 B0 F1 B1",
    "replicas": 1,
    "runs_per_step": 1,
    "blocks": 2,
    "tied": True,
    "frozen": "nothing",
    "max_norm": 0.1,
    "with_squared_norm": False,
    "fault": "none",
    "faulty_stages": [0],
}


def corner(**changes):
    return example(**PLAIN_RUN | changes)


class TestPipeTraining:
    @corner(tied=False)
    @corner(schedule="F0 B0 F1 B1", runs_per_step=2)
    @corner(schedule="F0 B0 / F0 B0 / F0 B0 / F0 B0", blocks=1, with_squared_norm=True)
    @corner(schedule="F0 B0 / F0 B0 / F0 B0", blocks=0, frozen="embedding")
    @corner(replicas=2)
    @corner(fault="nan in an output")
    @corner(fault="inf in a gradient")
    @corner(tied=False, fault="nan in a gradient", faulty_stages=[0, 1])
    @given_runs(
        20,
        schedule=pipeline_lengths.flatmap(valid_schedules).map(lambda x: " / ".join(spelled(x))),
        replicas=pipeline_lengths.flatmap(lambda stages: st.integers(1, 4 // stages)),
        runs_per_step=st.integers(1, 2),
        blocks=st.integers(0, 4),
        tied=st.booleans(),
        frozen=st.sampled_from(["nothing", "embedding", "block", "block_1", "head"]),
        max_norm=st.sampled_from([100.0, 0.1]),
        with_squared_norm=st.booleans(),
        fault=st.sampled_from(["none", *runs.FAULTS]),
        faulty_stages=pipeline_lengths.flatmap(
            lambda stages: st.sets(st.integers(0, stages - 1), min_size=1).map(sorted)
        ),
    )
    def test_a_language_model_in_stages_trains_as_the_whole_one_does(
        self,
        on_ranks,
        schedule,
        replicas,
        runs_per_step,
        max_norm,
        with_squared_norm,
        fault,
        faulty_stages,
        **shape,
    ):
        lists = parse(*schedule.split(" / "))
        stages, micro_batches = len(lists), replicas * runs_per_step * len(lists[0]) // 2
        measure = runs.squared_norm if with_squared_norm else None

        def on_a_rank(group, same_stage):
            index, replica = divmod(dist.get_rank(), replicas)
            model = runs.language_model(**shape)
            stage = runs.cut(model, stages)[index]
            tied = model.head.weight if shape["tied"] and index in (0, stages - 1) else None
            pipeline = page.Pipeline(stage, lists, runs.cross_entropy, runs.boundary(), group, tied)

            def find_gradients(inputs, targets, fault):
                shares = (
                    x.chunk(replicas)[replica].chunk(runs_per_step) for x in (inputs, targets)
                )
                with runs.striking(fault, [stage] if index in faulty_stages else []):
                    for batch in zip(*shares, strict=True):
                        pipeline.run(*batch)
                loss = torch.tensor(pipeline.finish(), dtype=torch.float64)
                if replicas > 1:
                    runs.average([loss, *gradients(stage).values()], same_stage)
                return loss, pipeline.clip_grad_norm_(max_norm, measure)

            return runs.training_run(stage, find_gradients, micro_batches, fault)

        def run():
            with runs.mesh(stages, replicas) as groups:
                return on_a_rank(*groups)

        by_stage = runs.in_one_process(
            runs.language_model(**shape), stages, micro_batches, max_norm, fault, faulty_stages
        )
        expected = [history for history in by_stage for _ in range(replicas)]
        what = "a training run, and this stage's part of one process's (nan stands for inf too)"
        # The tolerance is that of `assert_same_in_float64`, which has the reason.
        ours = on_ranks(stages * replicas, run)
        assert_close(ours, expected, 1e-10, 1e-10, equal_nan=True, what=what)
