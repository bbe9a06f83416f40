"""Budget for 7 billion parameters and 140 billion tokens, on eight A100s at 2 per hour each."""

from minitrain.cost.architectures import PRESETS
from minitrain.cost.job import Job
from minitrain.cost.search import cheapest, estimate, estimate_all

job = Job(PRESETS["llama-2-7b"], batch_size=128, tokens=140 * 10**9, precision="bf16", devices=8)
plain, best = estimate(job), cheapest(estimate_all(job))
ideal_hours = 6 * job.model.parameters * job.tokens / (8 * 312e12) / 3600
for name, (gigabytes, hours, cost) in {
    "the envelope": (2 * job.model.parameters / 1e9, ideal_hours, ideal_hours * 8 * 2),
    "plain bf16": (plain.peak / 1e9, plain.hours, plain.cost),
    "the best that fits": (best.peak / 1e9, best.hours, best.cost),
}.items():
    print(f"{name:18} {gigabytes:4.0f} GB of 86, {hours / 24:3.0f} days, cost {cost:6,.0f}")
