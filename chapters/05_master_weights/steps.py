"""Chapter 5's steps from two copies to `MasterWeights`. Usage: python steps.py 1|2|3|4|5"""

import sys

import torch
from torch import nn

from minitrain.simple.mixed_precision import MasterWeights


class TwoCopies:
    def __init__(self, model, dtype):
        self.master_of = {}
        for weight in model.parameters():
            self.master_of[weight] = nn.Parameter(weight.data.clone())
        model.to(dtype)  # only now, or the masters would start from rounded values

    def parameters(self):
        return iter(self.master_of.values())

    def move_gradients(self):
        """Call this before the optimizer's step."""
        for weight, master in self.master_of.items():
            if weight.grad is not None:
                master.grad = weight.grad.float()
                weight.grad = None

    @torch.no_grad()
    def copy_to_model(self):
        """Call this after it."""
        for weight, master in self.master_of.items():
            weight.copy_(master)


class AddsInFp32(TwoCopies):
    def move_gradients(self):
        """Call this after every backward pass."""
        for weight in self.master_of:
            if weight.grad is not None:
                self.move_gradient(weight)

    def move_gradient(self, weight):
        master = self.master_of[weight]
        if master.grad is None:
            master.grad = weight.grad.float()
        else:
            master.grad += weight.grad
        weight.grad = None


class Hooked(AddsInFp32):
    def __init__(self, model, dtype):
        super().__init__(model, dtype)
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(self.move_gradient)


class Selective(AddsInFp32):
    def __init__(self, model, dtype):
        self.master_of = {}
        for weight in model.parameters():
            if weight.requires_grad:
                self.master_of[weight] = nn.Parameter(weight.data.clone())
                weight.register_post_accumulate_grad_hook(self.move_gradient)
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)


def fp16_weights_after(kind, optimizer_for, gradients, steps):
    """Train weights that start at 1 and always have these gradients, and return them as text."""
    model = nn.ParameterList([torch.ones(len(gradients))])
    masters = kind(model, torch.float16)
    optimizer = optimizer_for(masters.parameters())
    for _ in range(steps):
        (model[0].float() @ torch.tensor(gradients)).backward()
        masters.move_gradients()
        optimizer.step()
        masters.copy_to_model()
        optimizer.zero_grad()
    return " ".join(f"{weight:.3f}" for weight in model[0].tolist())


def repeat_the_examples(kind):
    weight = fp16_weights_after(kind, lambda p: torch.optim.SGD(p, lr=0.0003), [-1.0], steps=5)
    print("five updates of 0.0003:", weight)
    weights = fp16_weights_after(kind, torch.optim.Adam, [0, 0.001, 1], steps=1)
    print("Adam on the gradients 0, 0.001 and 1:", weights)


def accumulate(kind, move_every):
    model = nn.ParameterList([torch.zeros(())])
    masters = kind(model, torch.bfloat16)
    for micro_batch in range(1, 301):
        model[0].backward()
        if micro_batch % move_every == 0:
            masters.move_gradients()
    [master] = masters.parameters()
    print(f"300 micro-batches with a gradient of 1, in bf16: {master.grad:.0f}")


def weigh_gradients(kind):
    """Add up the bytes of all gradients, half and fp32, each time that backward finishes one."""
    model, sizes = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(20))), []

    def weigh(_):
        both = [*model.parameters(), *masters.parameters()]
        sizes.append(sum(p.grad.nbytes for p in both if p.grad is not None))

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(weigh)  # first, so it runs before any move
    masters = kind(model, torch.bfloat16)
    for _ in range(2):
        model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
        masters.move_gradients()  # finds none if hooks have moved them
    count = sum(weight.numel() for weight in model.parameters())
    print(f"gradients of 20 layers at their peak: {max(sizes) / count:.1f} bytes per parameter")


def convert_other_models(kind):
    model = nn.Linear(1, 1)
    model.register_buffer("position", torch.tensor(1001.0))
    kind(model, torch.bfloat16)
    print(f"a buffer that held 1001: {model.position:.0f}")

    model = nn.Linear(1, 1)
    model.bias.requires_grad = False
    try:
        masters = list(kind(model, torch.bfloat16).parameters())
        print(
            f"a weight and a frozen bias: {len(masters)} master, and a bias in {model.bias.dtype}"
        )
    except RuntimeError:
        print("a weight and a frozen bias: RuntimeError")


def use_the_model(kind):
    """Clip and clear as a loop without masters does, and see what the optimizer would get."""
    model = nn.ParameterList([torch.zeros(())])
    [master] = kind(model, torch.bfloat16).parameters()
    (5 * model[0]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    print(f"a gradient of 5, after the model's parameters are clipped to 1: {master.grad:.0f}")
    model.zero_grad()
    (2 * model[0]).backward()
    print(f"after model.zero_grad(), and a new gradient of 2: {master.grad:.0f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["1"]:
            repeat_the_examples(TwoCopies)
            accumulate(TwoCopies, move_every=300)
        case ["2"]:
            accumulate(AddsInFp32, move_every=1)
            weigh_gradients(AddsInFp32)
        case ["3"]:
            weigh_gradients(Hooked)
            convert_other_models(Hooked)
        case ["4"]:
            convert_other_models(Selective)
            use_the_model(Selective)
        case ["5"]:
            use_the_model(MasterWeights)
        case _:
            sys.exit(__doc__)
