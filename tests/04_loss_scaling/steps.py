"""One whole step of a scaler, with a gradient that the test chooses."""

import torch


def step_with(gradient, scaler, weight, optimizer):
    weight.grad = torch.tensor(gradient)
    stepped = scaler.step(optimizer)
    scaler.update()
    return stepped
