"""The check that a task was not handed to the very thing that it rebuilds."""

import sys

STOCK = (
    "torch.nn.modules.transformer.",
    "multi_head_attention_forward",
    "torch.optim.adam",
    "_fused_adam",
    "torch.nn.utils.clip_grad.",
    "torch.autograd.profiler.profile.",
    "torch.amp.grad_scaler.",
    "_amp_foreach_non_finite_check_and_unscale",
    "_amp_update_scale",
    "torch.utils.checkpoint.",
    "torch.nn.parallel.",
    "torch.distributed.optim.",
    "torch.distributed.fsdp.",
    "torch.distributed.tensor.",
    "torch.distributed.pipelining.",
)
COLLECTIVES = ("c10d.all_reduce", "c10d.reduce", "c10d.all_gather", "c10d.all_to_all")


def assert_from_scratch(work, *also_banned):
    """Run `work()` and see what it calls. No alias or late import hides a call from a profiler."""
    work()  # unwatched, since torch imports much of itself on first use
    called = {}

    def note(frame, event, builtin):
        if event == "call":
            called[f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"] = True
        elif event == "c_call":
            called[builtin.__name__] = True

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(before)
    # While a sharded model of an earlier test is alive, this module's hooks hear every step.
    names = [name for name in called if not name.startswith("minitrain.parallel.shard.")]
    if found := [name for name in names if any(x in name for x in STOCK + also_banned)]:
        name = min(found, key=lambda name: "._" in name or "<" in name)  # a public one, if any
        raise AssertionError(f"your code calls {name}, which is what this task rebuilds")
