"""A Sphinx extension: figures with sliders, where a chapter says `<!-- sliders: NAME -->`.

The package works out every setting's picture while the site is built. `static/book.js` only shows
the one that the sliders choose.
"""

import itertools
import json
import re

import numpy as np

from minitrain.cost.architectures import PRESETS
from minitrain.cost.job import Job
from minitrain.cost.memory import peak_memory
from minitrain.measure.plots import COLOURS
from minitrain.precision.formats import BF16, FP16, from_bits, to_bits

NUMBERS = [f"{digit}e{power}" for power in range(-9, 6) for digit in (1, 3)] + ["1.001", "65504"]
WHOLE_BAR = 170e9  # bytes: a little more than the largest setting takes


def bits(number):
    value, rows = np.float32(number), []
    patterns = {"fp32": (int(value.view(np.uint32)), 8, 23, value)}
    for name, format in {"bf16": BF16, "fp16": FP16}.items():
        pattern = int(to_bits(value, format))
        stored = from_bits(pattern, format)
        patterns[name] = pattern, format.exponent_bits, format.fraction_bits, stored
    for name, (pattern, exponent, fraction, stored) in patterns.items():
        digits = f"{pattern:0{1 + exponent + fraction}b}"
        fields = f"{digits[0]} <b>{digits[1 : 1 + exponent]}</b> {digits[1 + exponent :]}"
        error = abs(float(stored) / float(number) - 1)
        verdict = f"off by {error:.0e} of it" if error else "exact"
        verdict = {0: "lost to underflow", np.inf: "an overflow"}.get(float(stored), verdict)
        rows.append(f"<p>{name} holds {float(stored):.9g}, {verdict}<br><code>{fields}</code></p>")
    return "".join(rows)


def on_the_bar(size):
    return f"{size / WHOLE_BAR:.2%}"


def memory(precision, recompute, zero, devices):
    mix = {"precision": precision, "recompute": recompute, "zero": zero}
    job = Job(PRESETS["llama-2-7b"], batch_size=2 * devices, devices=devices, **mix)
    held = peak_memory(job)
    total, limit, card = sum(held.values()), job.usable_memory, job.hardware.memory
    bar, key = "", ""
    for kind, colour in COLOURS.items():
        bar += f'<i style="width:{on_the_bar(held[kind])};background:{colour}"></i>'
        key += f'<span><i style="background:{colour}"></i>{kind} {held[kind] / 1e9:.1f}</span> '
    bar += (
        f'<i class="reserve" style="left:{on_the_bar(limit)};width:{on_the_bar(card - limit)}"></i>'
        f'<small class="limit" style="left:{on_the_bar(limit)}">limit {limit / 1e9:.1f}</small>'
    )
    key += f'<span><i class="reserve"></i>reserve {(card - limit) / 1e9:.1f}</span>'
    verdict = "fits under" if total <= limit else "does not fit under"
    sentences = (
        f"<b>{total / 1e9:.1f} GB</b> per device, which {verdict} the limit of {limit / 1e9:.1f} "
        f"GB. An A100 sold as 80 GB has {card / 1e9:.1f} GB. The planner keeps {job.reserve:.0%} "
        "of that in reserve, for the driver and the allocator's gaps."
    )
    return f'<div class="bar">{bar}</div><p>{key}</p><p>{sentences}</p>'


FIGURES = {  # a caption, what draws it, and for each slider its values and the one to start at
    "bits": (
        "Move the number, and watch its sign, <b>exponent</b> and fraction in each format.",
        bits,
        {"number": (sorted(NUMBERS, key=float), "1e-1")},
    ),
    "memory": (
        "The planner's peak for Llama 2 7B, with two micro-batches of 4,096 tokens per device.",
        memory,
        {
            "precision": (["fp32", "bf16"], "fp32"),
            "recomputation": (["none", "selective", "full"], "none"),
            "ZeRO stage": ([0, 1, 2, 3], 0),
            "devices": ([1, 2, 4, 8, 16, 64], 8),
        },
    ),
}


def figure(name):
    caption, draw, sliders = FIGURES[name]
    settings = itertools.product(*(values for values, _ in sliders.values()))
    pictures = json.dumps([draw(*setting) for setting in settings]).replace("</", "<\\/")
    controls = "".join(
        f'<label><span>{label}</span><input type="range" max="{len(values) - 1}" '
        f'value="{values.index(first)}" data-values="{" ".join(map(str, values))}">'
        "<output></output></label>"
        for label, (values, first) in sliders.items()
    )
    return (
        f'<div class="sliders"><p>{caption}</p>{controls}<div aria-live="polite"></div>'
        f'<script type="application/json">{pictures}</script></div>'
    )


def add_figures(app, page, source):
    if page.startswith("chapters/"):
        source[0] = re.sub(r"<!-- sliders: (\w+) -->", lambda found: figure(found[1]), source[0])


def setup(app):
    app.connect("source-read", add_figures)
