"""The stages of minitrain/simple/tensor_parallel.py."""

import copy
import gc
import weakref
from functools import partial
from itertools import combinations, product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from capstones import assert_own_work, given_runs
from hypothesis import example
from hypothesis import strategies as st
from llama_runs import FAULTS, partly_frozen_llama, training_run, whole_cross_entropy
from per_rank import PerRank
from slices import batch, even_and_odd_ranks, llama, own, own_slices, unsplit_loss
from support import assert_close, assert_same_bits, assert_same_in_float64, gradients
from torch import nn

import minitrain as mt
from minitrain.simple import tensor_parallel as page

on_2_and_3_ranks = pytest.mark.parametrize("world_size", [2, 3])


def assert_pairs_agree(pairs, what):
    """Each rank has returned its own result, and what it should be."""
    ours, unsplit = zip(*pairs, strict=True)
    assert_same_in_float64(PerRank(ours), list(unsplit), what=what)


def still_in_memory(module, split):
    """Call `split()`, and name the module's former matrices that something keeps alive."""
    former = {
        name: (weakref.ref(weight.untyped_storage()), weight.nbytes)
        for name, weight in module.named_parameters()
        if weight.dim() == 2
    }
    split()
    gc.collect(1)  # a cycle that `split` has left behind is young, and no leak
    return [name for name, (memory, size) in former.items() if memory() and memory().size() == size]


def there_and_back(function, group=None, rows=2):
    """Rank r has the input 10^r, and its result the gradient 2 x 10^r. One row is contiguous."""
    x = torch.full((rows, 3), 10.0 ** dist.get_rank()).T.requires_grad_()
    upstream = 2 * x.detach()
    y = function.apply(x, group)
    y.backward(upstream)
    found = {"result": y, "gradient": x.grad, "input": x, "upstream": upstream}
    return {name: tensor.unique().tolist() for name, tensor in found.items()}


class TestTpFunctions:
    @pytest.mark.parametrize("rows", [1, 2])
    def test_a_copy_changes_nothing_and_sums_the_gradients(self, on_ranks, rows):
        assert_same_bits(
            on_ranks(2, there_and_back, page.CopyToRanks, None, rows),
            [
                {"result": [x], "gradient": [22.0], "input": [x], "upstream": [2 * x]}
                for x in (1.0, 10.0)
            ],
            what="the values after CopyToRanks, for inputs of 1 and 10 and gradients of 2 and 20",
        )

    @pytest.mark.parametrize("rows", [1, 2])
    def test_a_sum_passes_the_gradient_on_as_it_is(self, on_ranks, rows):
        assert_same_bits(
            on_ranks(2, there_and_back, page.SumOverRanks, None, rows),
            [
                {"result": [11.0], "gradient": [2 * x], "input": [x], "upstream": [2 * x]}
                for x in (1.0, 10.0)
            ],
            what="the values after SumOverRanks, for inputs of 1 and 10 and gradients of 2 and 20",
        )

    def test_a_tensor_may_be_contiguous_on_one_rank_and_not_on_the_other(self, on_ranks):
        def run():
            x = torch.arange(6.0).view(2, 3)
            x = (x.T.contiguous().T if dist.get_rank() else x).requires_grad_()
            [gradient] = torch.autograd.grad(page.CopyToRanks.apply(x, None), x, x.detach())
            return {"sum": page.SumOverRanks.apply(x.detach(), None), "gradient": gradient}

        twice = 2 * torch.arange(6.0).view(2, 3)
        what = "the sum of two equal matrices, of which rank 1's is stored column by column"
        assert_same_bits(on_ranks(2, run), [{"sum": twice, "gradient": twice}] * 2, what=what)

    def test_only_the_group_takes_part(self, on_ranks):
        def run():
            with even_and_odd_ranks() as group:
                return {
                    "sum": there_and_back(page.SumOverRanks, group)["result"],
                    "gradient": there_and_back(page.CopyToRanks, group)["gradient"],
                }

        expected = [{"sum": [total], "gradient": [2 * total]} for total in (101.0, 1010.0)] * 2
        what = "the sums among the even and the odd ranks, if rank r has 10^r and twice that"
        assert_same_bits(on_ranks(4, run), expected, what=what)

    def test_each_call_keeps_its_own_group_and_its_own_result(self, on_ranks):
        def run():
            xs, found = [torch.ones((), requires_grad=True) for _ in range(2)], {}
            with even_and_odd_ranks() as group:
                calls = list(zip(xs, [group, None], strict=True))
                found["sums"] = [page.SumOverRanks.apply(x.detach(), g) for x, g in calls]
                sum(page.CopyToRanks.apply(x, g) for x, g in calls).backward()
            return found | {"gradients": [x.grad for x in xs]}

        expected = {name: list(torch.tensor([2.0, 4.0])) for name in ("sums", "gradients")}
        what = "ones summed over two ranks and then over four, with backward after both calls"
        assert_same_bits(on_ranks(4, run), [expected] * 4, what=what)

    def test_a_first_small_use_works_with_torch_alone(self, on_ranks):
        on_ranks(2, lambda: assert_own_work(page, lambda: there_and_back(page.SumOverRanks)))


class Gated(nn.Module):
    def __init__(self, bias, hidden=7):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up = (nn.Linear(4, hidden, bias, dtype=torch.float64) for _ in range(2))
        self.down = nn.Linear(hidden, 4, bias, dtype=torch.float64)

    def forward(self, x, gain=1):
        return self.down(F.silu(self.gate(x)) * self.up(x) * gain)


def split_gated(bias, hidden=7, group=None):
    mlp = Gated(bias, hidden)
    page.split_layers(mlp, [mlp.gate, mlp.up], mlp.down, group)
    return mlp


def three_steps(mlp):
    optimizer = torch.optim.SGD(mlp.parameters(), lr=0.5)
    for step in range(3):
        x = torch.randn(2, 3, 4, generator=torch.manual_seed(step)).double().requires_grad_()
        optimizer.zero_grad()
        y = x + mlp(x, 3)
        y.square().mean().backward()
        optimizer.step()
    return {"output": y.detach(), "gradient of the input": x.grad, **mlp.state_dict()}


class TestTpLayers:
    def test_the_rows_bias_is_added_once(self, on_ranks):
        def run():
            pair = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
            nn.init.zeros_(pair[1].weight), nn.init.ones_(pair[1].bias)
            page.split_layers(pair, [pair[0]], pair[1])
            return pair(torch.ones(2)).item()

        what = "the output of a row layer whose weights are 0 and whose bias is 1"
        assert_same_bits(on_ranks(2, run), [1.0, 1.0], what=what)

    def test_of_a_fused_layer_each_rank_gets_its_share_of_every_part(self, on_ranks):
        def run():
            pair = nn.Sequential(nn.Linear(1, 6), nn.Linear(2, 1))
            pair[0].weight.data, pair[0].bias.data = torch.arange(6.0)[:, None], torch.arange(6.0)
            page.split_layers(pair, [pair[0]], pair[1], parts=3)
            return [parameter.flatten().tolist() for parameter in pair[0].parameters()]

        expected = [[[0.0, 2.0, 4.0]] * 2, [[1.0, 3.0, 5.0]] * 2]
        what = "the rows that a rank keeps of the weight and of the bias, out of rows 0 to 5"
        assert_same_bits(on_ranks(2, run), expected, what=what)

    @on_2_and_3_ranks
    @pytest.mark.parametrize("bias", [False, True])
    def test_a_split_mlp_learns_what_the_whole_one_does(self, on_ranks, world_size, bias):
        def run():
            whole = three_steps(Gated(bias))
            dims = {
                "gate.weight": 0,
                "gate.bias": 0,
                "up.weight": 0,
                "up.bias": 0,
                "down.weight": 1,
            }
            sliced = {name: own(whole[name], dim) for name, dim in dims.items() if name in whole}
            return three_steps(split_gated(bias)), whole | sliced

        what = "the results of the third step, and this rank's share of the unsplit MLP's"
        assert_pairs_agree(on_ranks(world_size, run), what)

    def test_each_part_may_leave_some_over(self, on_ranks):
        def run():
            pair = nn.Sequential(nn.Linear(1, 6), nn.Linear(3, 1))
            pair[0].bias.data = torch.arange(6.0)
            page.split_layers(pair, [pair[0]], pair[1], parts=2)
            return pair[0].bias.tolist()

        what = "the rows that a rank keeps of two parts, which are rows 0 to 2 and 3 to 5"
        assert_same_bits(on_ranks(2, run), [[0.0, 1.0, 3.0, 4.0], [2.0, 5.0]], what=what)

    def test_the_rows_inputs_are_not_cut_into_parts(self, on_ranks):
        def run():
            torch.manual_seed(0)
            mlp = nn.Sequential(nn.Linear(3, 8), nn.GLU(), nn.Linear(4, 3)).double()
            whole = mlp(x := torch.ones(3).double()).detach()
            page.split_layers(mlp, [mlp[0]], mlp[2], parts=2)
            return mlp(x).detach(), whole

        what = "the result of an MLP whose gate and up are one layer of 2 parts, split and unsplit"
        assert_pairs_agree(on_ranks(2, run), what)

    def test_nothing_keeps_the_unsplit_weights_alive(self, on_ranks):
        def run():
            mlp = Gated(bias=False)
            split = partial(page.split_layers, mlp, [mlp.gate, mlp.up], mlp.down)
            return still_in_memory(mlp, split)

        assert on_ranks(2, run) == [[], []], "the whole weights that are still in memory"

    def test_the_module_still_takes_keyword_arguments(self, on_ranks):
        def run():
            x = torch.ones(4, dtype=torch.float64)
            return [mlp(x, gain=3).detach() for mlp in (split_gated(True), Gated(True))]

        assert_pairs_agree(on_ranks(2, run), "the result of mlp(x, gain=3), split and unsplit")

    def test_two_modules_with_groups_of_their_own_may_be_called_in_turns(self, on_ranks):
        def in_turns(first, second):
            xs = [torch.linspace(-1, 1, 4 * n).view(n, 4).double() for n in (2, 3)]
            ys = [second(first(x.requires_grad_())) for x in xs]
            for y in ys:
                y.square().sum().backward()
            return {"outputs": [y.detach() for y in ys], "input gradients": [x.grad for x in xs]}

        def run():
            with even_and_odd_ranks() as group:
                ours = in_turns(split_gated(True, 5, group), split_gated(False, 7))
            return ours, in_turns(Gated(True, 5), Gated(False, 7))

        what = "two forwards and then two backwards through two split MLPs, and unsplit ones"
        assert_pairs_agree(on_ranks(4, run), what)

    def test_two_column_layers_share_one_all_reduce_and_no_whole_weight_is_kept(self, on_ranks):
        def run():
            mlp = split_gated(bias=False)
            with mt.measure_traffic() as traffic:
                three_steps(mlp)
            held = sum(weight.untyped_storage().nbytes() for weight in mlp.parameters())
            return {"collectives in three steps": traffic.calls.total(), "bytes of weights": held}

        expected = [{"collectives in three steps": 6, "bytes of weights": 96 * n} for n in (4, 3)]
        what = "what a rank sends and holds, for an MLP with 7 hidden numbers on two ranks"
        assert_same_bits(on_ranks(2, run), expected, what=what)


def both_losses(logits, targets):
    """Return the losses and the gradient of this rank's logits: split, and from the whole."""
    ours, whole = own(logits, -1).clone().requires_grad_(), logits.double().requires_grad_()
    split = page.split_cross_entropy(ours, targets, logits.shape[-1])
    unsplit = F.cross_entropy(whole.movedim(-1, 1), targets, reduction="none")
    weights = torch.arange(targets.numel()).view_as(targets)
    (weights * split).sum().backward()
    (weights * unsplit).sum().backward()
    return (
        {"losses": split.detach(), "gradient": ours.grad},
        {"losses": unsplit.detach(), "gradient": own(whole.grad, -1)},
    )


class TestTpVocabulary:
    @on_2_and_3_ranks
    @pytest.mark.parametrize("padding", [None, 0, 5])
    def test_a_split_embedding_gives_the_same_vectors(self, on_ranks, world_size, padding):
        def run():
            torch.manual_seed(0)
            whole, tokens = nn.Embedding(7, 3, padding).double(), torch.arange(14).view(2, 7) % 7
            ours, upstream = copy.deepcopy(whole), torch.randn(2, 7, 3).double()
            kept = still_in_memory(ours, partial(page.split_embedding, ours))
            assert not kept, "the whole table is still in memory, through a view or a variable"
            for embedding in (ours, whole):
                embedding(tokens).backward(upstream)
            return (
                {"vectors": ours(tokens).detach(), "gradient": ours.weight.grad},
                {"vectors": whole(tokens).detach(), "gradient": own(whole.weight.grad, 0)},
            )

        what = "the vectors and the gradient of this rank's rows, and the unsplit embedding's"
        assert_pairs_agree(on_ranks(world_size, run), what)

    def test_the_vectors_have_the_type_of_the_weight(self, on_ranks):
        def run():
            page.split_embedding(embedding := nn.Embedding(4, 3).bfloat16())
            return embedding(torch.tensor([0, 3])).dtype

        assert on_ranks(2, run) == [torch.bfloat16] * 2, "the type of a bf16 embedding's vectors"

    def test_two_embeddings_may_look_up_twice_before_one_backward(self, on_ranks):
        def in_turns(embeddings):
            lookups = [torch.tensor([0, 4, 4]), torch.tensor([[3, 1], [2, 0]])]
            vectors = [embedding(tokens) for tokens in lookups for embedding in embeddings]
            sum(each.square().sum() for each in vectors).backward()
            return [each.detach() for each in vectors], [e.weight.grad for e in embeddings]

        def run():
            torch.manual_seed(0)
            whole = [nn.Embedding(rows, 3).double() for rows in (5, 8)]
            with even_and_odd_ranks() as group:
                ours, groups = copy.deepcopy(whole), [group, None]
                for embedding, each in zip(ours, groups, strict=True):
                    page.split_embedding(embedding, each)
                (vectors, found), (expected, tables) = in_turns(ours), in_turns(whole)
                shares = [own(table, 0, each) for table, each in zip(tables, groups, strict=True)]
            return {"vectors": vectors, "gradients": found}, {
                "vectors": expected,
                "gradients": shares,
            }

        what = "the lookups of embeddings split over two ranks and over four, and unsplit ones'"
        assert_pairs_agree(on_ranks(4, run), what)

    @on_2_and_3_ranks
    @pytest.mark.parametrize("size", [1, 1000], ids=["small logits", "logits in the thousands"])
    def test_the_loss_is_that_of_the_whole_logits(self, on_ranks, world_size, size):
        logits, targets = size * torch.randn(2, 4, 7).double(), torch.arange(8).view(2, 4)
        targets[1, 3] = -100
        what = "the losses and the gradient of this rank's logits, and F.cross_entropy's"
        assert_pairs_agree(on_ranks(world_size, both_losses, logits, targets), what)

    @pytest.mark.parametrize(
        "logits",
        [[-1001, -1002, -1003, -1000], [1, 2, -torch.inf, 0], [1, 2, -torch.inf, -torch.inf]],
        ids=str,
    )
    def test_logits_may_be_far_below_zero(self, on_ranks, logits):
        logits, targets = torch.tensor([logits]).double(), torch.tensor([1])
        what = "the loss for target 1 and the gradient of this rank's logits, and F.cross_entropy's"
        assert_pairs_agree(on_ranks(2, both_losses, logits, targets), what)

    def test_two_losses_of_other_sizes_may_wait_for_one_backward(self, on_ranks):
        def run(logits, targets):
            ours, losses = [own(x, -1).clone().requires_grad_() for x in logits], []
            for x, whole, y in zip(ours, logits, targets, strict=True):
                F.cross_entropy(whole.requires_grad_(), y, reduction="sum").backward()
                losses.append(page.split_cross_entropy(x, y, whole.shape[-1]).sum())
            sum(losses).backward()
            return [x.grad for x in ours], [own(whole.grad, -1) for whole in logits]

        logits = [torch.randn(3, 5).double(), torch.randn(2, 8).double()]
        targets = [torch.tensor([4, -100, 2]), torch.tensor([3, 7])]
        what = "the gradients of this rank's logits in each of two calls, and F.cross_entropy's"
        assert_pairs_agree(on_ranks(2, run, logits, targets), what)

    def test_only_the_group_takes_part(self, on_ranks):
        def run():
            size = 1000.0 * (dist.get_rank() % 2)  # so that the other group's largest would do harm
            logits = torch.full((1, 2), size).double()
            with even_and_odd_ranks() as group:
                loss = page.split_cross_entropy(logits, torch.tensor([3]), 4, group)
            return loss, torch.tensor([4.0]).double().log()

        what = "the loss of 4 equal logits, in a group of two of the four ranks, and log 4"
        assert_pairs_agree(on_ranks(4, run), what)

    def test_logits_may_be_a_part_of_a_larger_tensor_and_stay_as_they_are(self, on_ranks):
        def run(logits, targets):
            given = own(logits, -1).clone()
            losses = page.split_cross_entropy(given[:, 1:], targets, 7)
            assert torch.equal(given, own(logits, -1)), "you changed the logits that you were given"
            return losses, whole_cross_entropy(logits[:, 1:], targets)

        for length in (2, 1):
            logits, targets = torch.randn(3, 1 + length, 7).double(), torch.randint(7, (3, length))
            what = f"the losses of logits[:, 1:] for 3 x {length} targets, and F.cross_entropy's"
            assert_pairs_agree(on_ranks(2, run, logits, targets), what)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_half_logits_are_summed_in_fp32(self, on_ranks, dtype):
        logits, targets = torch.zeros(1, 2 * 70_000, dtype=dtype), torch.tensor([3])
        for ours, _ in on_ranks(2, both_losses, logits, targets):
            what = "the loss of 140,000 equal 16-bit logits, and log 140,000 in fp32"
            assert_same_bits(ours["losses"], torch.tensor([140_000.0]).log(), what=what)

    def test_the_logits_do_not_travel(self, on_ranks):
        def run():
            with mt.measure_traffic() as traffic:
                both_losses(torch.zeros(10, 1000), torch.arange(10))
            return traffic.sent

        sent = max(on_ranks(2, run))
        assert sent <= 10 * 4 * 4, "the bytes sent for 10 tokens, where 3 fp32 numbers each will do"

    @pytest.mark.parametrize("token", [7, -1])
    def test_a_token_that_no_rank_has_is_refused(self, on_ranks, token):
        def run():
            page.split_embedding(embedding := nn.Embedding(7, 3))
            with pytest.raises(IndexError):
                embedding(torch.tensor([token]))
            with pytest.raises(IndexError):
                page.split_cross_entropy(own(torch.ones(1, 7), 1), torch.tensor([token]), 7)

        on_ranks(2, run)

    def test_minus_100_is_no_token_to_look_up(self, on_ranks):
        def run():
            page.split_embedding(embedding := nn.Embedding(7, 3))
            with pytest.raises(IndexError):
                embedding(torch.tensor([-100]))

        on_ranks(2, run)


def split_loss(model, inputs, targets, group=None):
    return page.split_cross_entropy(model(inputs), targets, model.config.vocab_size, group).mean()


def trained(model, loss_of, before_step=tuple, steps=3):
    """Return the last loss and the weights. Unlike Adam, SGD shows a wrong factor."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step in range(steps):
        loss = loss_of(model, *batch(model.config, step))
        loss.backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()
    return {"loss": loss.item(), "weights": dict(model.state_dict())}


def own_share(result, group):
    return result | {"weights": own_slices(result["weights"], group)}


AFTER_TRAINING = (
    "the loss and weights after three steps, and this rank's share of the unsplit model's"
)


def both_llamas(group=None, **shape):
    """Each rank starts from other weights, and must end with slices of the first rank's model."""
    first = dist.get_process_group_ranks(group or dist.group.WORLD)[0]
    whole = trained(llama(first, **shape), unsplit_loss)
    page.split_llama(model := llama(dist.get_rank(), **shape), group)
    return trained(model, partial(split_loss, group=group)), own_share(whole, group)


class TestTpLlama:
    @on_2_and_3_ranks
    @pytest.mark.parametrize("tied", [True, False])
    def test_a_split_llama_learns_what_the_whole_one_does(self, on_ranks, world_size, tied):
        assert_pairs_agree(on_ranks(world_size, lambda: both_llamas(tied=tied)), AFTER_TRAINING)

    def test_gradients_add_up_over_batches_of_other_shapes_around_an_evaluation(self, on_ranks):
        def accumulated(model, loss_of):
            first = loss_of(model, *batch(model.config, 0))
            with torch.no_grad():
                evaluated = loss_of(model.eval(), *batch(model.config, 1)[:, :1])
            second = loss_of(model.train(), *batch(model.config, 2)[:, :2, :3])
            first.backward()
            second.backward()
            return evaluated, gradients(model)

        def run():
            page.split_llama(model := llama(layers=1))
            loss, found = accumulated(model, split_loss)
            whole_loss, whole = accumulated(llama(layers=1), unsplit_loss)
            return (
                {"evaluation": loss, "gradients": found},
                {"evaluation": whole_loss, "gradients": own_slices(whole)},
            )

        what = "two forwards around an evaluation and then two backwards, and the unsplit model's"
        assert_pairs_agree(on_ranks(2, run), what)

    def test_two_groups_split_a_model_each(self, on_ranks):
        def run():
            with even_and_odd_ranks() as group:
                return both_llamas(group, tied=dist.get_rank() % 2 == 0)

        assert_pairs_agree(on_ranks(4, run), AFTER_TRAINING)

    def test_the_slice_of_the_head_has_memory_of_its_own(self, on_ranks):
        def run():
            page.split_llama(model := llama(layers=1, tied=False))
            return model.head.weight.untyped_storage().nbytes() - model.head.weight.nbytes

        assert on_ranks(2, run) == [0, 0], "the bytes that the head keeps alive beyond its slice"

    def test_a_block_takes_four_all_reduces(self, on_ranks):
        def collectives(layers):
            page.split_llama(model := llama(layers=layers))
            with mt.measure_traffic() as traffic:
                split_loss(model, *batch(model.config)).backward()
            return traffic.calls.total()

        more = on_ranks(2, lambda: collectives(3) - collectives(2))
        assert more == [4, 4], "the collectives that one more block adds to forward and backward"

    def test_9_key_value_heads_on_2_ranks_are_refused_with_the_counts_that_would_do(self, on_ranks):
        def run():
            with pytest.raises(ValueError, match=r"\b1\D+3\D+9\b"):
                page.split_llama(llama(heads=18, kv_heads=9, width=36))

        on_ranks(2, run)


def attention_with_equal_heads(model, calls):
    """Return what reaches each row layer in each call. Only the masks can make those differ."""
    seen = []
    for block in model.blocks:
        attention = block.attention
        block.attention_norm.register_forward_hook(lambda _, __, x: torch.ones_like(x))
        for layer in (attention.query, attention.key, attention.value):
            nn.init.constant_(layer.weight, 0.1)
        attention.out.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    for _ in range(calls):
        model(batch(model.config)[0])
    return dict(zip(product(range(calls), range(len(model.blocks))), seen, strict=True))


class TestTpDropout:
    @pytest.mark.parametrize(("split_in", "calls"), [("train mode", 8), ("eval mode", 1)])
    def test_heads_get_other_masks_on_each_rank_and_in_each_call(self, on_ranks, split_in, calls):
        def run():
            page.split_llama(model := llama(dropout=0.5).train(split_in == "train mode"))
            return attention_with_equal_heads(model.train(), calls), torch.rand(4)

        seen, drawn = zip(*on_ranks(2, run), strict=True)
        places = {
            f"rank {rank} in block {block} of call {call}": x
            for rank in range(2)
            for (call, block), x in seen[rank].items()
        }
        for a, b in combinations(places, 2):
            assert not torch.equal(places[a], places[b]), f"{a} had the same masks as {b}"
        assert torch.equal(*drawn), "the ranks' global generators are now out of step"

    def test_the_masks_do_not_depend_on_whether_autograd_is_on(self, on_ranks):
        """PyTorch's reentrant checkpoint turns it off for the first run, and on for the second."""

        def run(is_on):
            page.split_llama(model := llama(layers=1, dropout=0.5))
            with torch.set_grad_enabled(is_on):
                return model(batch(model.config)[0]).detach()

        what = "the logits in train mode under no_grad, and yours from the same seed without it"
        assert_same_in_float64(on_ranks(2, run, False), on_ranks(2, run, True), what=what)

    def test_an_evaluation_drops_nothing(self, on_ranks):
        def run():
            page.split_llama(model := llama(layers=1, dropout=0.5))
            inputs, _ = batch(model.config)
            model(inputs)
            with torch.no_grad():
                return model.eval()(inputs), own(llama(layers=1)(inputs), -1)

        what = "this rank's logits in eval mode, and those of an unsplit model without dropout"
        assert_pairs_agree(on_ranks(2, run), what)

    def test_a_recomputation_draws_the_same_masks(self, on_ranks):
        def two_forwards(model, inputs, targets):
            halves = [slice(0, 1), slice(1, None)]
            return sum(split_loss(model, inputs[rows], targets[rows]) for rows in halves) / 2

        def run(recompute):
            page.split_llama(model := llama(dropout=0.5))
            for block in model.blocks if recompute else ():
                block.forward = partial(mt.recompute, block.forward)
            return trained(model, two_forwards, steps=2)

        recomputed, plain = on_ranks(2, run, True), on_ranks(2, run, False)
        what = "two steps of two forwards each with recomputation, and yours without"
        assert_same_bits(recomputed, plain, what=what)


class TestTpClip:
    def test_slices_count_on_every_rank_and_a_whole_weight_once(self, on_ranks):
        def run():
            pair, rank = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)), dist.get_rank()
            page.split_layers(pair, [pair[0]], pair[1])
            pair[0].weight.grad = torch.tensor([[[2.0], [0.0]][rank]])
            pair[0].bias.grad = torch.tensor([[0.0, 3.0][rank]])
            pair[1].bias.grad = torch.tensor([6.0])
            squared = page.squared_norm(list(pair.parameters()))
            norm = float(page.clip_grad_norm_(pair.parameters(), 100))
            return {"squared": squared, "norm": norm, "unclipped": gradients(pair)["1.bias"].item()}

        expected = {"squared": torch.tensor(49.0).double(), "norm": 7.0, "unclipped": 6.0}
        what = "the norm of gradients of 2 and 3 in two slices and of 6 in a whole weight"
        assert_same_bits(on_ranks(2, run), [expected] * 2, what=what)

    def test_without_any_gradient_the_norm_is_0(self, on_ranks):
        def run():
            weights = [nn.Parameter(torch.ones(1))]
            return [float(page.squared_norm(weights)), float(page.clip_grad_norm_(weights, 1))]

        assert on_ranks(2, run) == [[0, 0]] * 2, "the squared norm and the norm, if no .grad is set"

    def test_a_later_call_sees_the_gradients_that_there_are_then(self, on_ranks):
        def run():
            pair, norms = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)).double(), []
            page.split_layers(pair, [pair[0]], pair[1])
            for weight, limit in [(pair[0].bias, 100), (pair[1].bias, 1)]:
                pair.zero_grad()
                weight.grad = torch.full_like(weight, 3)
                norms.append(float(page.clip_grad_norm_(pair.parameters(), limit)))
            return {"norms": norms, "clipped to 1": pair[1].bias.grad.item()}

        expected = {"norms": [18**0.5, 3.0], "clipped to 1": 3 / (3 + 1e-6)}
        what = "a gradient of 3 in each rank's slice alone, and then in a whole weight alone"
        assert_same_in_float64(on_ranks(2, run), [expected] * 2, what=what)

    @pytest.mark.parametrize(
        ("world_size", "dtype"), [(3, torch.float32), (1, torch.float32), (2, torch.float16)]
    )
    def test_a_whole_weight_counts_once_and_cannot_overflow(self, on_ranks, world_size, dtype):
        def run():
            weight = nn.Parameter(torch.ones(1, dtype=dtype))
            weight.grad = torch.full_like(weight, 300)
            return page.squared_norm([weight])

        expected = [torch.tensor(90_000.0).double()] * world_size
        what = "the squared norm of one gradient of 300, which every rank has"
        assert_same_bits(on_ranks(world_size, run), expected, what=what)

    @pytest.mark.parametrize("value", [torch.inf, torch.nan])
    def test_an_overflow_in_one_slice_shows_on_every_rank(self, on_ranks, value):
        def run():
            pair = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
            page.split_layers(pair, [pair[0]], pair[1])
            pair[0].bias.grad = torch.tensor([value if dist.get_rank() else 1.0])
            return float(page.clip_grad_norm_(pair.parameters(), 1))

        what = f"the norm, if rank 1's slice has a gradient of {value}"
        assert_close(on_ranks(2, run), [value] * 2, rtol=0, equal_nan=True, what=what)

    @pytest.mark.parametrize("tied", [True, False])
    def test_clipped_training_is_that_of_the_whole_model(self, on_ranks, tied):
        def run():
            whole, ours = llama(tied=tied), llama(tied=tied)
            clip = torch.nn.utils.clip_grad_norm_
            expected = trained(whole, unsplit_loss, lambda: clip(whole.parameters(), 0.1))
            with even_and_odd_ranks() as group:
                page.split_llama(ours, group)
                loss_of = partial(split_loss, group=group)
                found = trained(
                    ours, loss_of, lambda: page.clip_grad_norm_(ours.parameters(), 0.1, group)
                )
                return found, own_share(expected, group)

        assert_pairs_agree(on_ranks(4, run), AFTER_TRAINING)


world_sizes = st.shared(st.integers(1, 4), key="world size")
PLAIN_RUN = {
    "world_size": 2,
    "kv_heads": 2,
    "vocab_size": 7,
    "mlp_width": 5,
    "tied": False,
    "pad_token": None,
    "frozen": "nothing",
    "ignored": 0,
    "max_norm": 0.1,
    "fault": "none",
    "faulty_ranks": [0],
}


def corner(**changes):
    return example(**PLAIN_RUN | changes)


class TestTpRun:
    @corner(world_size=1, ignored=2)
    @corner(tied=True, pad_token=5)
    @corner(frozen="embedding", ignored=3)
    @corner(world_size=4, kv_heads=4, vocab_size=4, mlp_width=2)
    @corner(fault="nan in the logits", faulty_ranks=[1])
    @corner(world_size=3, kv_heads=3, fault="inf in a gradient", faulty_ranks=[0, 1, 2])
    @given_runs(
        6,
        world_size=world_sizes,
        kv_heads=world_sizes.flatmap(lambda size: st.sampled_from([size, 2 * size])),
        vocab_size=st.integers(4, 13),
        mlp_width=st.integers(1, 9),
        tied=st.booleans(),
        pad_token=st.sampled_from([None, 0, 3]),
        frozen=st.sampled_from(["nothing", "embedding", "norm", "mlp", "key", "head"]),
        ignored=st.integers(0, 4),
        max_norm=st.sampled_from([100.0, 0.1]),
        fault=st.sampled_from(["none", *FAULTS]),
        faulty_ranks=world_sizes.flatmap(
            lambda size: st.sets(st.integers(0, size - 1), min_size=1).map(sorted)
        ),
    )
    def test_a_split_llama_trains_as_the_whole_one_does(
        self, on_ranks, world_size, ignored, max_norm, fault, faulty_ranks, **model
    ):
        clip = partial(nn.utils.clip_grad_norm_, max_norm=max_norm)
        whole = training_run(
            partly_frozen_llama(0, **model), whole_cross_entropy, clip, ignored, fault
        )

        def run():
            page.split_llama(split := partly_frozen_llama(dist.get_rank(), **model))
            found = training_run(
                split,
                lambda logits, y: page.split_cross_entropy(logits, y, model["vocab_size"]),
                lambda weights: page.clip_grad_norm_(weights, max_norm),
                ignored,
                fault if dist.get_rank() in faulty_ranks else "none",
            )
            steps = {step: own_share(x, None) for step, x in whole.items() if "weights" in x}
            return found, whole | steps

        ours, expected = zip(*on_ranks(world_size, run), strict=True)
        what = "a training run, and this rank's share of the unsplit one (nan stands for inf too)"
        # The tolerance is that of `assert_same_in_float64`, which has the reason.
        assert_close(PerRank(ours), list(expected), 1e-10, 1e-10, equal_nan=True, what=what)
