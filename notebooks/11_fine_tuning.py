# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 11. Real work: checkpoints, and somebody else's weights
#
# A real training run lasts for days, and something is sure to stop it. So it saves its state now and
# then. A saved state from which the run can go on is called a *checkpoint*.
#
# In this notebook you build one, starting with a single weight. In the end a run that was stopped
# gives the same weights as one that was not, to the last bit, even on another number of processes.
# Then you load weights that somebody else has trained, which downloads 350 MB.
# [Chapter 11](../chapters/11_fine_tuning/README.md) goes on to fine-tune them.
#
# Run the cells in order. At **Predict**, guess before you run. At **Your turn**, fill in a blank and
# run its cell, which checks your code. You may skip those: all the other cells run the book's code.
# Names in capitals are knobs to turn. An `assert` states what the text claims, so a knob may trip it.

# %%
import hashlib
import json
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

# These keep progress bars and notices out of the downloads' output.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_HUB_VERBOSITY"] = "error"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
warnings.filterwarnings("ignore", "IProgress not found")

import matplotlib.pyplot as plt
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import Tensor

import minitrain as mt
from minitrain.corpus import standard_library
from minitrain.data import encode, training_batch
from minitrain.loss import accumulate_gradients
from minitrain.measure.plots import use_book_style
from minitrain.optim import learning_rate

use_book_style()  # the colours and sizes of the book's figures

# %% [markdown]
# ## The weights are not enough
#
# Here is one weight, which starts at 0. We need no model, because we make its gradients up: three
# large ones, and then three small ones of the other sign. `mt.AdamW` is chapter 1's optimizer, and
# works as PyTorch's does.
#
# We train twice. The second time we stop half-way, keep only the weight, and make a new optimizer.
#
# **Predict.** Do the two runs end at the same value?
#
# <details><summary>Show the answer</summary>
#
# No, they even go opposite ways. The unbroken run ends at −0.51, and the other is back at 0.
#
# </details>

# %%
BEFORE, AFTER = [4.0, 4.0, 4.0], [-0.1, -0.1, -0.1]


def adam_for(weight):
    return mt.AdamW([weight], lr=0.1, weight_decay=0)


def follow(weight, optimizer, gradients):
    """Take a step for each gradient, and return the weight's value after each."""
    values = []
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        values.append(round(weight.item(), 2))
    return values


weight = torch.zeros(())
print("unbroken:", follow(weight, adam_for(weight), BEFORE + AFTER))

weight = torch.zeros(())
first_half = follow(weight, adam_for(weight), BEFORE)
print("resumed: ", first_half + follow(weight, adam_for(weight), AFTER))

# %% [markdown]
# ## Step 1: save the optimizer's state
#
# Adam does not step along the gradient itself. It steps along a running mean of the gradients so far.
# So it has a memory, and the new optimizer lacked that. The memory is in `optimizer.state`, which has
# a dictionary for each weight.

# %%
weight = torch.zeros(())
optimizer = adam_for(weight)
follow(weight, optimizer, BEFORE)
optimizer.state[weight]

# %% [markdown]
# | key | what it is |
# |---|---|
# | `exp_avg` | the running mean of the gradients |
# | `exp_avg_sq` | the running mean of their squares |
# | `step` | the number of updates so far. Both means start at zero, and Adam uses this to correct for that. |
#
# The two means are called Adam's *moments*. Each has the shape of its weight.
#
# **Your turn.** Return a new optimizer for `weight` that carries on from `saved`, a dictionary like
# the one above. Adam changes its moments in place, and the check resumes twice from the same `saved`.


# %%
def resumed_adam(weight, saved):
    raise NotImplementedError


with mt.your_turn() as expect:
    saved = {"step": 3, "exp_avg": torch.tensor(1.084), "exp_avg_sq": torch.tensor(0.048)}
    for attempt in ("first", "second"):
        weight = torch.tensor(-0.3)
        values = follow(weight, resumed_adam(weight, saved), AFTER)
        expect(values, [-0.38, -0.45, -0.51], f"the last three values, at the {attempt} attempt")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def resumed_adam(weight, saved):
#     optimizer = adam_for(weight)
#     optimizer.state[weight] = {
#         "step": saved["step"],
#         "exp_avg": saved["exp_avg"].clone(),
#         "exp_avg_sq": saved["exp_avg_sq"].clone(),
#     }
#     return optimizer
# ```
#
# Without `clone`, the first attempt would change the saved moments.
#
# </details>
#
# For a whole model we do that for every weight. Our checkpoint is one flat dictionary of tensors,
# with keys such as `exp_avg/final_norm.bias`. It also notes the number of the last step. Every step of
# ours makes an update, so that number is Adam's count too.

# %%
MOMENTS = ("exp_avg", "exp_avg_sq")


def checkpoint_of(model, optimizer, step):
    """Return a copy of the run's state after `step`, as tensors by name."""
    tensors = {"step": torch.tensor(step)}
    for name, weight in model.named_parameters():
        tensors[f"weight/{name}"] = weight.detach().clone()
        for kind in MOMENTS:
            tensors[f"{kind}/{name}"] = optimizer.state[weight][kind].clone()
    return tensors


def restore(model, optimizer, tensors):
    """Put a checkpoint into a new model and optimizer. Return the last step that was done."""
    step = tensors["step"].item()
    for name, weight in model.named_parameters():
        weight.detach().copy_(tensors[f"weight/{name}"])
        optimizer.state[weight] = {"step": step}
        for kind in MOMENTS:
            optimizer.state[weight][kind] = tensors[f"{kind}/{name}"].clone()
    return step


# %% [markdown]
# Let us try it on a small language model. Its parts come from chapter 1:
#
# - `mt.GPT` is the model. It has *dropout*, which sets a random tenth of its activations to zero.
# - `training_batch` picks a step's sequences from a text, here Python's standard library.
# - `learning_rate` is the schedule. The rate climbs at first, and falls towards the end.
# - `accumulate_gradients` runs forward and backward, and returns the loss.

# %%
SEED, STEPS = 0, 80
CONFIG = mt.GPTConfig(context=16, layers=1, heads=2, width=32, dropout=0.1)
corpus = encode(standard_library()[:100_000])


def new_run():
    torch.manual_seed(SEED)
    model = mt.GPT(CONFIG)
    return model, mt.AdamW(model.parameters())


def unseeded_step(model, optimizer, step):
    batch = training_batch(corpus, 12, CONFIG.context, SEED, step)
    loss = accumulate_gradients(model, batch, micro_batch_size=12)
    optimizer.param_groups[0]["lr"] = learning_rate(step, STEPS, peak=0.01)
    optimizer.step()
    optimizer.zero_grad()
    return loss


# %% [markdown]
# The trial is simple. One run goes from start to finish, and leaves a checkpoint half-way. A second
# run starts from that checkpoint. At the end we count the weights that differ.
#
# **Predict.** We have saved the weights, the moments and the step. Are the two runs the same now?
#
# <details><summary>Show the answer</summary>
#
# No, every weight differs. Dropout draws random numbers, and we have not saved those.
#
# </details>


# %% name="unseeded"
def stop_and_resume(take_step):
    model, optimizer = new_run()
    for step in range(1, STEPS + 1):
        take_step(model, optimizer, step)
        if step == STEPS // 2:
            checkpoint = checkpoint_of(model, optimizer, step)

    twin, optimizer = new_run()
    last_step = restore(twin, optimizer, checkpoint)
    for step in range(last_step + 1, STEPS + 1):
        take_step(twin, optimizer, step)

    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    differing = sum((ours != theirs).sum().item() for ours, theirs in pairs)
    print(f"{differing:,} of {CONFIG.parameter_count:,} weights differ")
    return differing


differing = stop_and_resume(unseeded_step)

assert differing > 0, "the two runs should drop other activations, if CONFIG has any dropout"

# %% [markdown]
# ## Step 2: make chance depend on the step
#
# Random numbers come from a *generator*, which moves on with every number that it gives. By step 41,
# the unbroken run's generator has moved a long way. The resumed run's is back near its start.
#
# We could save the generator too. But there is a way that needs no saving. `torch.manual_seed(n)` puts
# the generator in a place that depends only on `n`. So we call it at every step, with a number made
# from the step's own. Then it does not matter what ran before.
#
# `training_batch` already works like that, which is why it takes the seed and the step.


# %% name="seeded"
def seeded_step(model, optimizer, step):
    torch.manual_seed(1_000_000 * SEED + step)
    return unseeded_step(model, optimizer, step)


differing = stop_and_resume(seeded_step)

assert differing == 0, (
    "with the weights, the moments and a seed for each step, no bit should differ"
)

# %% [markdown]
# Not one bit differs. Bits are worth the trouble, because they make a sharp test. "The loss looks
# about the same" would have passed the run that forgot its generator.
#
# ## Step 3: notice a damaged file
#
# So far the checkpoint is in memory, where it would die with the run. It has to go to a file.
#
# We use the *safetensors* format. `save` turns a dictionary of tensors into bytes, and `load` turns
# them back. The bytes are a short description, followed by the raw numbers.

# %%
safetensors.torch.save({"w": torch.tensor([1.5])})

# %% [markdown]
# The last four bytes are the number 1.5. Disks and networks do sometimes change a bit. So let us flip
# one in the last byte, with the operator `^`, and load the result.


# %% name="flipped"
def after_a_flipped_bit(to_bytes, from_bytes):
    data = bytearray(to_bytes({"w": torch.tensor([1.5])}))
    data[-1] ^= 0b10000000
    try:
        return f"1.5 loads as {from_bytes(bytes(data))['w'].item()}"
    except ValueError as error:
        return f"refused: {error}"


print(after_a_flipped_bit(safetensors.torch.save, safetensors.torch.load))

# %% [markdown]
# It loads without a word, and is wrong. The cure is a *checksum*: a short value that is computed from
# all of the bytes. If any bit changes, so does the checksum. We use SHA-256, whose checksums have 32
# bytes. We store it in front of the data, and compute it again before we load.


# %%
def pack(tensors):
    data = safetensors.torch.save(tensors)
    return hashlib.sha256(data).digest() + data


def unpack(packed):
    checksum, data = packed[:32], packed[32:]
    if hashlib.sha256(data).digest() != checksum:
        raise ValueError("the checkpoint is damaged")
    return safetensors.torch.load(data)


print(after_a_flipped_bit(pack, unpack))

# %% [markdown]
# ## Step 4: survive a crash while saving
#
# A large checkpoint takes minutes to write, piece after piece. The power may fail in the middle.
#
# Below, a file holds a good checkpoint, in which `w` is 1.5. We start to write a newer one to the same
# path. `cut_short` hands over the first half of its bytes, and then raises an error, which stands for
# the power cut.
#
# **Predict.** Which value of `w` can we load afterwards: the old or the new?
#
# <details><summary>Show the answer</summary>
#
# Neither. Opening a file for writing empties it, so the old checkpoint was gone before the first
# byte of the new one arrived.
#
# </details>


# %%
def write_plainly(path, pieces):
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)


class PowerCut(Exception):
    pass


def cut_short(data):
    yield data[: len(data) // 2]
    raise PowerCut


def after_saving(write, power_fails):
    old, new = pack({"w": torch.tensor([1.5])}), pack({"w": torch.tensor([2.5])})
    with TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint")
        path.write_bytes(old)
        with suppress(PowerCut):
            write(path, cut_short(new) if power_fails else [new])
        try:
            return f"w is {unpack(path.read_bytes())['w'].item()}"
        except (ValueError, FileNotFoundError):
            return "nothing loads"


# %% name="crash"
print("all goes well:  ", after_saving(write_plainly, power_fails=False))
print("the power fails:", after_saving(write_plainly, power_fails=True))

# %% [markdown]
# We must not touch the old file until the new one is complete. One operation of the file system helps
# here. `draft.replace(path)` renames the file `draft` to `path`, in the place of any file of that name.
# It is *atomic*: after a crash it has either happened or not, and there is no state in between.
#
# **Your turn.** Write the pieces so that a crash at any moment leaves a good checkpoint at `path`.
# `path.with_name("draft")` gives another path in the same folder.


# %%
def write_safely(path, pieces):
    raise NotImplementedError


with mt.your_turn() as expect:
    expect(after_saving(write_safely, power_fails=False), "w is 2.5", "when all goes well")
    expect(after_saving(write_safely, power_fails=True), "w is 1.5", "after a power cut")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def write_safely(path, pieces):
#     draft = path.with_name("draft")
#     write_plainly(draft, pieces)
#     draft.replace(path)
# ```
#
# </details>
#
# A real power cut needs two more lines. `write` only puts the bytes in a queue in memory, so the rename
# could reach the disk before they do. `flush` hands Python's queue to the operating system. `os.fsync`
# waits until the operating system has put it on the disk.


# %%
def write_atomically(path, pieces):
    draft = path.with_name(f"{path.name}.partial")
    with draft.open("wb") as file:
        for piece in pieces:
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


print("the power fails:", after_saving(write_atomically, power_fails=True))

# %% [markdown]
# ## The checkpoint, whole
#
# Here are the four steps in one training loop. It resumes if there is a checkpoint, and otherwise
# starts afresh. So after a crash, you just run it again.

# %%
SAVE_EVERY = 20


def train(path, dies_after=STEPS):
    """Train, with a checkpoint at `path`. Return the loss of each step that this call did."""
    model, optimizer = new_run()
    last_step = 0
    if path.exists():
        last_step = restore(model, optimizer, unpack(path.read_bytes()))

    losses = {}
    for step in range(last_step + 1, dies_after + 1):
        losses[step] = seeded_step(model, optimizer, step)
        if step % SAVE_EVERY == 0 or step == STEPS:
            write_atomically(path, [pack(checkpoint_of(model, optimizer, step))])
    return losses


# %% [markdown]
# We let one run die after step 50, and start it again. For comparison, another run is given only the
# weights of that checkpoint, and starts its count of steps anew.
#
# **Predict.** At which step does the resumed run begin? Is the run from the weights alone a disaster?
#
# <details><summary>Show the answer</summary>
#
# It begins at step 41, because the last checkpoint is from step 40. The run from the weights alone is
# no disaster, which is why this mistake goes unnoticed. But it is another run. It has new moments,
# goes through the schedule's start again, and sees the first 40 batches for a second time.
#
# </details>

# %% figure="resume" alt="Loss against step. The resumed run's points lie exactly on the unbroken run's line, and a new run from the same weights goes its own way."
DIES_AFTER = 50
with TemporaryDirectory() as folder:
    unbroken_path, broken_path = Path(folder, "unbroken"), Path(folder, "broken")
    unbroken = train(unbroken_path)
    train(broken_path, DIES_AFTER)
    checkpoint = unpack(broken_path.read_bytes())
    resumed = train(broken_path)
    same_file = broken_path.read_bytes() == unbroken_path.read_bytes()

model, optimizer = new_run()
model.load_state_dict({name: checkpoint[f"weight/{name}"] for name in model.state_dict()})
restarted = [seeded_step(model, optimizer, step) for step in range(1, len(resumed) + 1)]

plt.plot(list(unbroken), list(unbroken.values()), label="unbroken")
label = f"resumed at step {min(resumed)}"
plt.plot(list(resumed), list(resumed.values()), "o", markersize=3, label=label)
plt.plot(list(resumed), restarted, color="C3", label="a new run from the weights")
plt.gca().set(xlabel="step", ylabel="loss")
plt.ylim(top=4)
plt.legend()
plt.show()
print("the two last checkpoints are the same, byte for byte:", same_file)

assert same_file, "the resumed run should end in the very state of the unbroken one"

# %% [markdown]
# ## Step 5: come back on another number of ranks
#
# Large models are trained by several processes, called *ranks*. Their number is the *world size*.
# Under ZeRO, the subject of chapters 8 and 9, each rank holds only a piece of every weight and of its
# moments. That piece is its *shard*.
#
# `shard_of` cuts one out. It flattens the tensor, pads it with zeros until it divides evenly, and
# takes this rank's part. `mt.simulate(fn, *args)` runs a function as several ranks, and returns a list
# of their results. Inside the function, `dist.get_rank()` tells each rank its number.


# %% name="cuts"
def shard_of(whole):
    ranks = dist.get_world_size()
    padding = -whole.numel() % ranks  # how many are missing to the next multiple of `ranks`
    rows = F.pad(whole.flatten(), (0, padding)).view(ranks, -1)
    return rows[dist.get_rank()].clone()


SIX = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
for ranks in (2, 3, 4):
    shards = mt.simulate(shard_of, SIX, world_size=ranks)
    print(f"{ranks} ranks:", *(shard.tolist() for shard in shards))

# %% [markdown]
# The obvious checkpoint is a file for each rank, with its own shards. But after a crash we may get
# more machines, or fewer. Here two ranks save, and three try to load.


# %%
def load_own_file(files):
    shard = shard_of(torch.zeros(2, 3))
    return shard.copy_(files[dist.get_rank()])


files = list(mt.simulate(shard_of, SIX, world_size=2))
try:
    mt.simulate(load_own_file, files, world_size=3)
except mt.RankError as error:
    print(error.original)

# %% [markdown]
# The cuts have moved. The middle rank of three needs the numbers 3 and 4, which are in two different
# files. Cutting a state anew for another world size is called *resharding*.
#
# It is easy if the checkpoint has no cuts at all. So before we save, we put each tensor together again.
# That takes an *all-gather*. `dist.all_gather(pieces, shard)` fills the list `pieces` with every rank's
# shard, in the order of the ranks. Every rank must call it, and every rank gets the whole list.


# %%
def all_shards(shard):
    pieces = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, shard)
    return pieces


mt.simulate(lambda: all_shards(shard_of(SIX))).trace

# %% [markdown]
# That table is the *trace*. It shows what each rank gave to the call, what it got, and all the tensors
# that it then holds.
#
# **Your turn.** Undo `shard_of`. Given this rank's shard, return the whole tensor in its `shape`. You
# may use `all_shards`. `shape.numel()` is the number of elements that the whole has.


# %%
def put_together(shard, shape):
    raise NotImplementedError


with mt.your_turn() as expect:
    for ranks in (2, 3, 4):
        wholes = mt.simulate(lambda: put_together(shard_of(SIX), SIX.shape), world_size=ranks)
        expect(wholes, [SIX] * ranks, f"what each of {ranks} ranks gets")

# %% [markdown]
# <details class="solution"><summary>Show the answer</summary>
#
# ```python
# def put_together(shard, shape):
#     flat = torch.cat(all_shards(shard))
#     return flat[: shape.numel()].view(shape)
# ```
#
# On four ranks, the slice drops the two zeros of padding.
#
# </details>
#
# Adam treats each element by itself. So a shard's moments are simply the shards of the whole moments,
# and the same two functions serve for all three tensors.


# %%
def whole_of(shard, shape):
    flat = torch.cat(all_shards(shard))
    return flat[: shape.numel()].view(shape)


def gather_checkpoint(shard, optimizer, shape):
    state = optimizer.state[shard]
    tensors = {"step": torch.tensor(state["step"]), "weight": whole_of(shard, shape)}
    for kind in MOMENTS:
        tensors[kind] = whole_of(state[kind], shape)
    return tensors


def restore_shard(shard, optimizer, tensors):
    shard.copy_(shard_of(tensors["weight"]))
    optimizer.state[shard] = {"step": tensors["step"].item()}
    for kind in MOMENTS:
        optimizer.state[shard][kind] = shard_of(tensors[kind])


# %% [markdown]
# To try them, we train our six numbers as a sharded weight. Its gradients are made up again, at random
# but from the step's number. Each rank uses its own shard of them. One run does all six steps alone.
# The other does two steps on two ranks, two on three ranks, and the last two on four.


# %% name="resharded"
def train_shard(steps, checkpoint):
    shard = shard_of(SIX)
    optimizer = adam_for(shard)
    if checkpoint is not None:
        restore_shard(shard, optimizer, checkpoint)
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        shard.grad = shard_of(torch.randn(SIX.shape, generator=generator))
        optimizer.step()
    return gather_checkpoint(shard, optimizer, SIX.shape)


def in_legs(*legs):
    """Each leg is a world size and its steps. It starts from the checkpoint of the leg before."""
    checkpoint = None
    for ranks, steps in legs:
        checkpoint = mt.simulate(train_shard, steps, checkpoint, world_size=ranks)[0]
    return checkpoint


alone = in_legs((1, [1, 2, 3, 4, 5, 6]))
moved = in_legs((2, [1, 2]), (3, [3, 4]), (4, [5, 6]))
for name, checkpoint in [("on 1 rank", alone), ("on 2, 3 and 4", moved)]:
    print(f"{name:14}", *(f"{number:.6f}" for number in checkpoint["weight"].flatten()))

assert pack(alone) == pack(moved), "the world size should change no bit of the checkpoint"

# %% [markdown]
# ### Beside the trainer
#
# The command `minitrain train` saves its checkpoints in the same way. We run it for 80 steps on one
# rank. Then we delete its last checkpoint from a copy of its folder, as if that copy had died. We
# resume the copy on three real processes, among which the trainer shards everything.
#
# This time the gradients are real, and the ranks add them up. A sum's last bit depends on the order of
# its terms. Three flags keep that order the same on any number of ranks. They give a fixed number of
# sequences per forward pass, one thread, and no clipping of the gradients.

# %%
SAME_SUMS = "--micro-batch 4 --threads 1 --clip 0"
RUN = "--layers 1 --width 32 --context 16 --dropout 0.1 --steps 80 --save-every 40 --data text.txt"


def run_trainer(folder, name, flags):
    """Run `minitrain train` with the output folder `name`, and return the weights at its end."""
    command = [sys.executable, "-m", "minitrain", "train", "--out", name, "--device", "cpu"]
    subprocess.run([*command, *flags.split()], cwd=folder, check=True, capture_output=True)
    return safetensors.torch.load(Path(folder, name, "model.safetensors").read_bytes())


with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    Path(folder, "text.txt").write_text(standard_library()[:30_000], encoding="utf-8")
    unbroken = run_trainer(folder, "unbroken", f"{RUN} {SAME_SUMS}")

    shutil.copytree(Path(folder, "unbroken"), Path(folder, "resumed"))
    shutil.rmtree(Path(folder, "resumed/checkpoints/step-000080"))
    left = Path(folder, "resumed/checkpoints/step-000040")
    print(
        len(list(left.glob("*.safetensors"))), "files of tensors, and a manifest with these keys:"
    )
    print(*json.loads((left / "manifest.json").read_bytes()))
    resumed = run_trainer(folder, "resumed", "--resume --nproc 3")

same = pack(resumed) == pack(unbroken)
print("the same weights, to the last bit:", same)

assert same, "the resumed run should match the unbroken one, but only with the flags of SAME_SUMS"

# %% [markdown]
# Its checkpoint is a folder. The tensors are in several files, so that no rank has to hold all of them
# at once. The *manifest* has the rest: the step, Adam's count, and the checksum of each file.
#
# ## Somebody else's weights
#
# *Fine-tuning* is training that starts from a trained model. To do it, we load a file that another
# program wrote. We take distilgpt2, a small version of GPT-2, from the Hugging Face Hub, a site where
# people publish models. `hf_hub_download` fetches one file, and returns its path.
#
# ### Its tokens
#
# Our own models read one byte at a time. GPT-2 reads *tokens*, which are common runs of bytes. It has
# 50,257 of them. Its *tokenizer* cuts a text into tokens, and gives the number, or *id*, of each.
#
# **Predict.** Each line below is one greeting. Which takes the fewest tokens for its length? And can a
# token be *less* than a character?
#
# <details><summary>Show the answer</summary>
#
# The tokenizer was made from English, so it has whole English words. Japanese falls back on bytes. A
# token that is only a part of a character shows as �. So decode whole sequences, and not single tokens.
#
# </details>

# %%
MODEL = "distilbert/distilgpt2"
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))

for greeting in ["Good morning, everyone", "Guten Morgen, allerseits", "皆さん、おはよう"]:
    ids = tokenizer.encode(greeting).ids
    pieces = [tokenizer.decode([token]) for token in ids]
    print(f"{len(greeting):2} characters, {len(ids):2} tokens: {'|'.join(pieces)}")

assert "\ufffd" in pieces and tokenizer.decode(ids) == greeting, (
    "the last greeting should have tokens that are only part of a character, "
    "and must still decode as a whole"
)

# %% [markdown]
# ### Its names
#
# `mt.GPT` has exactly GPT-2's architecture, so every weight of ours has a partner in the file. Only the
# names differ. A table translates them, part by part. In the file, each also begins with `transformer.`.

# %% same_as="minitrain/hub/gpt2.py"
NAMES = {
    "token_embedding.": "wte.",
    "position_embedding.": "wpe.",
    "final_norm.": "ln_f.",
    "blocks.": "h.",
    "attention_norm.": "ln_1.",
    "attention.qkv.": "attn.c_attn.",
    "attention.out.": "attn.c_proj.",
    "mlp_norm.": "ln_2.",
    "mlp.up.": "mlp.c_fc.",
    "mlp.down.": "mlp.c_proj.",
}


def their_name(name: str) -> str:
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    return name


# %% [markdown]
# `safe_open` opens the file without reading all of it, and `get_tensor` reads one tensor. Let us
# compare the shapes of the first block's four matrices.

# %% name="shapes"
stored = safetensors.safe_open(hf_hub_download(MODEL, "model.safetensors"), framework="pt")
gpt2 = mt.GPT(mt.GPTConfig(vocab_size=50_257, context=1024, layers=6, heads=12, width=768))


def read(name):
    return stored.get_tensor("transformer." + their_name(name))


for name, weight in gpt2.named_parameters():
    if name.startswith("blocks.0.") and weight.dim() == 2:
        print(f"{name:30} ours {list(weight.shape)!s:12} theirs {list(read(name).shape)}")

# %% [markdown]
# Three of the shapes are the wrong way round. GPT-2 stores its matrices *transposed*, with rows and
# columns exchanged. The tempting cure is to transpose whatever does not fit.
#
# To judge the result, we measure the loss on one sentence, and ask for guesses at its last word.
#
# **Predict.** A blind guess among all the tokens has a loss of 10.8, and this model should have about
# 3. What does it get?
#
# <details><summary>Show the answer</summary>
#
# Nearly 10. The matrix `out` is square, so it fits either way, and we have left it untransposed.
#
# </details>

# %% name="square"
SENTENCE = "The library opens at nine in the morning and closes at five in the afternoon."


@torch.no_grad()
def load_and_try(fill):
    """Have `fill(name, weight)` write each of the model's weights. Then test the model."""
    for name, weight in gpt2.named_parameters():
        fill(name, weight)
    tokens = torch.tensor(tokenizer.encode(SENTENCE).ids)
    logits = gpt2(tokens[None])[0]  # for each position, a score for every possible next token
    loss = F.cross_entropy(logits[:-1], tokens[1:]).item()
    guesses = [tokenizer.decode([token]) for token in logits[-3].topk(3).indices.tolist()]
    print(f"loss {loss:.2f}; its guesses for the last word are {guesses}")
    return loss


def fill_by_shape(name, weight):
    tensor = read(name)
    weight.copy_(tensor if tensor.shape == weight.shape else tensor.T)


loss = load_and_try(fill_by_shape)

assert loss > 6, "six matrices the wrong way round should ruin the model, on any SENTENCE"

# %% [markdown]
# No error was raised, and the model has forgotten nearly everything. Fine-tuning would make this loss
# fall too, and hide the bug for good.
#
# So we go by what a tensor is, and not by its shape. Every matrix inside a block is transposed. The two
# embeddings, which are outside the blocks, are not.


# %% same_as="minitrain/hub/gpt2.py"
def transposed(name: str, tensor: Tensor) -> Tensor:
    """Convert our parameter `name` either way. GPT-2 stores a linear layer's matrix transposed."""
    return tensor.T if name.startswith("blocks.") and tensor.dim() == 2 else tensor


# %% name="transposed"
def fill_by_name(name, weight):
    weight.copy_(transposed(name, read(name)))


loss = load_and_try(fill_by_name)

assert loss < 4, "with the right weights the loss should be under 4, unless the SENTENCE is hard"

# %% [markdown]
# ## A model that is never whole
#
# We have just built a whole model, and then filled it in. Suppose that the model is sharded because it
# is too large for one rank. Then no rank can build it whole, even for a moment.
#
# PyTorch has a device called `meta` for this. A tensor there has a shape and a type, but no memory.
# Here is a model of 175 billion parameters, on your laptop.

# %%
with torch.device("meta"):
    giant = mt.GPT(mt.GPTConfig(vocab_size=50_257, context=2048, layers=96, heads=96, width=12_288))

print(f"{sum(weight.numel() for weight in giant.parameters()):,} parameters, such as")
print(giant.blocks[0].mlp.up.weight.detach())

# %% [markdown]
# The names and shapes are all that we need. We take the weights one at a time. We give a weight real
# memory, have a function fill it in, and keep only our shard. Then we free the whole weight, and go on
# to the next.
#
# `fill_by_name` is such a function. Here only the memory matters, so we fill in ones.
# `mt.measure_memory` is chapter 2's meter. Its `timeline` has the bytes that were alive after each
# operation.
#
# **Predict.** We shard a model of 16 blocks over two ranks, once built whole and once on the meta
# device. Both end with half of the weights. How high does each go on the way?
#
# <details><summary>Show the answer</summary>
#
# The first needs room for the whole model, which defeats the purpose. The second never holds more than
# its shards and one whole weight, with the padded copy of it that `shard_of` makes.
#
# </details>

# %% figure="creation" alt="Memory while a model is created. Built whole, it climbs to the model's full size and then falls by half, and built on the meta device, it climbs in small stairs to half."
DEEP = mt.GPTConfig(layers=16, width=192)


def fill_with_ones(name, weight):
    weight.fill_(1)


def shard_afterwards():
    wholes = dict(mt.GPT(DEEP).state_dict())
    return {name: shard_of(wholes.pop(name)) for name in list(wholes)}


def shard_as_we_go(fill=fill_with_ones):
    with torch.device("meta"):
        model = mt.GPT(DEEP)
    shards = {}
    for name, weight in model.named_parameters():
        whole = torch.empty(weight.shape)
        fill(name, whole)
        shards[name] = shard_of(whole)
    return shards


def megabytes_during(create):
    with mt.measure_memory() as memory:
        _shards = create()  # held until the meter has stopped
    return torch.tensor([moment.total for moment in memory.timeline]) / 1e6


peaks = []
for label, create in [
    ("whole, then sharded", shard_afterwards),
    ("on the meta device", shard_as_we_go),
]:
    curve = mt.simulate(megabytes_during, create)[0]
    plt.plot(torch.linspace(0, 100, len(curve)), curve, label=label)
    peaks.append(curve.max().item() / (4 * DEEP.parameter_count / 1e6))
    print(f"{label:20} peaks at {peaks[-1]:.0%} of the model's size")
plt.gca().set(xlabel="progress (% of operations)", ylabel="memory on rank 0 (MB)")
plt.legend()
plt.show()

assert peaks[0] >= 1 and peaks[1] < 0.6, (
    "only the model that is built whole should need its full size, but with few "
    "layers in DEEP one weight is a large part of that"
)

# %% [markdown]
# `mt.Sharded`, the package's version of ZeRO, does this a block at a time if you give it such a function
# as `init`. The chapter's script fine-tunes distilgpt2 in that way, on two ranks.
#
# You can now start a run from any weights, stop it, and go on elsewhere.
# [Notebook 12](12_cost.ipynb) works out beforehand whether it will fit, and what it will cost.
