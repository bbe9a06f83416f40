"""A step's arithmetic, and the time that it takes on one device."""

import math

from minitrain.cost.architectures import Sizes
from minitrain.measure.formulas import FP32, attention_flops, matmul_flops
from minitrain.planner.job import Job, Mix
from minitrain.planner.peak import saved_bytes

# How often each saved byte, or another in its stead, passes through the device's memory while the
# arithmetic units wait: in norms, additions, activation functions and the loss.
PASSES = 10.0


def flops_per_token(model: Sizes, recompute: str = "none", frozen: bool = False) -> int:
    """Backward does two products for each of forward's. Recomputation repeats all but the last."""
    layers, attention = model.config.layers, attention_flops(model.config, 1)
    matrices = matmul_flops(layers * model.matrices + model.head, 1)
    again = matmul_flops(model.matrices - model.hidden * model.config.width, 1)
    repeated = {"none": 0, "selective": (layers - 1) * again, "full": layers * (again + attention)}
    products = 2 if frozen else 3  # a frozen weight needs no gradient
    return products * matrices + 3 * layers * attention + repeated[recompute]


def computing_seconds(job: Job, mix: Mix) -> float:
    """Matrix products and attention each reach a share of the peak. The rest waits for memory."""
    card, config = job.hardware, job.stage.config
    tokens, peak = job.share * config.context / job.tensor_parallel, card.flops[mix.precision]
    flops = tokens * flops_per_token(job.stage, mix.recompute, bool(job.lora))
    if job.utilisation is not None:
        return flops / (peak * job.utilisation)
    attention = (
        config.layers * attention_flops(config, 1) * tokens * (3 + (mix.recompute == "full"))
    )
    multiplying = (flops - attention) / card.reach + attention / card.attention_reach
    return multiplying / peak + _bytes_moved(job, mix) / job.tensor_parallel / card.bandwidth


def _bytes_moved(job: Job, mix: Mix) -> float:
    model, size, trained = job.stage, mix.dtype.itemsize, job.census.trained
    tokens, forwards = mix.micro_batch * model.config.context, 1 + (mix.recompute != "none")
    # Backward counts as two forwards.
    blocks = model.config.layers * saved_bytes(job, mix).whole * (2 + forwards) / 3
    activations = PASSES * (blocks + tokens * model.config.vocab_size * size)
    # Few tokens do not make the weights any smaller. Each product reads them, and a gradient is
    # written, and added to the others. A chunked loss does that with the head for every chunk.
    chunks = math.ceil(tokens / mix.loss_chunk) if mix.loss_chunk else 0
    weights = (forwards + 1) * model.parameters * size * (3 if job.quantize else 1)
    gradients = (trained + chunks * model.head) * 2 * (size + FP32)
    step = 7 * FP32 * trained / (job.replicas if mix.zero else 1)  # it reads four, and writes three
    return job.share // mix.micro_batch * (activations + weights + gradients) + step
