"""Train a small GPT at a low rate with a full-size Adam, and with two plainly smaller ones."""

import torch
from trials import new_model, train

import minitrain as mt

SHOWN = [1, 25, 50, 75, 100]


def through_a_byte(x, top):
    """Return what is left of `x` if each number is kept as an integer no larger than `top`."""
    unit = x.abs().max().clamp(min=1e-30) / top
    return (x / unit).round() * unit


class LinearAdamW(mt.AdamW):
    """It only pretends to save memory: the moments stay fp32, with the values that bytes allow."""

    def step(self):
        super().step()
        for state in self.state.values():
            state["exp_avg"] = through_a_byte(state["exp_avg"], top=127)  # one bit is the sign
            state["exp_avg_sq"] = through_a_byte(state["exp_avg_sq"], top=255)


print(f"{'loss at step':20}" + "".join(f"{step:9}" for step in SHOWN))
for name, optimizer, dtype in [
    ("everything in fp32", mt.AdamW, torch.float32),
    ("everything in bf16", mt.AdamW, torch.bfloat16),
    ("moments in one byte", LinearAdamW, torch.float32),
]:
    _, losses, _ = train(new_model(seed=0), optimizer, dtype, peak_lr=5e-5, steps=100)
    print(f"{name:20}" + "".join(f"{losses[step - 1]:#9.3g}" for step in SHOWN))
