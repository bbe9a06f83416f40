"""The GPUs whose memory and speed we know."""

from dataclasses import dataclass

from minitrain.measure.kernels import Kernels


@dataclass(frozen=True)
class Hardware:
    """One device. Rates are per second."""

    memory: int  # bytes
    flops: dict[str, float]  # the most it can do, for each precision that it has
    emulates_half: bool = False  # with chapter 3's temporaries in fp32
    bandwidth: float = 1e12  # bytes, to and from its own memory
    node_link: float = 32e9  # bytes that it can send to the others in its machine
    # The shares of `flops` that large matrix products reach, and that attention does. These are
    # an A100's, and stand in for those of cards with no published runs to fit them to.
    reach: float = 0.77
    attention_reach: float = 0.53
    kernels: Kernels = "cpu"


def _gpu(
    gib: float, bandwidth: int, link: int, teraflops: tuple[float, ...], **more: float
) -> Hardware:
    flops = {
        name: rate * 1e12 for name, rate in zip(("fp32", "fp16", "bf16"), teraflops, strict=False)
    }
    kernels: Kernels = "cuda" if "bf16" in flops else "old cuda"  # both came with capability 8.0
    rates = bandwidth * 1e9, link * 1e9
    return Hardware(int(gib * 2**30), flops, False, *rates, **more, kernels=kernels)


# GiB of memory; GB/s of memory and of the link; TFLOP/s in fp32, fp16 and bf16. These are the
# makers' peaks, for dense products that add up in fp32. fp32 is without TF32, as in torch.
HARDWARE = {
    "t4": _gpu(15, 320, 16, (8.1, 65)),  # here and on an L4, error correction takes a sixteenth
    "l4": _gpu(22.5, 300, 32, (30.3, 121, 121)),
    "rtx-4090": _gpu(24, 1008, 32, (82.6, 165, 165)),
    "v100-32gb": _gpu(32, 900, 150, (15.7, 125)),
    "a100-40gb": _gpu(40, 1555, 300, (19.5, 312, 312)),
    "a100-80gb": _gpu(80, 2039, 300, (19.5, 312, 312)),
    "h100": _gpu(80, 3350, 450, (67, 989, 989), reach=0.59, attention_reach=0.33),
}
