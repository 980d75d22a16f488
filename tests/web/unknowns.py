"""Small runs with something that is missing, zero or NaN."""

import math

import torch

from numscope.schema.records import Missed, Scalar
from tests.records import record_of, writer_for

X = torch.linspace(0.5, 1, 64).reshape(2, 32)
LAYERS = [f"layers.{n}.fc" for n in range(12)]
# It is last, so that a ranking which takes it for unchanged leaves it out.
ODD = LAYERS[-1]


def write(folder, run, change=lambda module, x: x, extra=()):
    records = [
        record_of(change(module, X * 2**-n), ["fp8"], module=module, layer=n, execution_order=n)
        for n, module in enumerate(LAYERS)
    ]
    writer_for(folder, run, config='{"recipes": ["fp8"]}').write([*records, *extra])


def fill_unknowns(folder):
    write(folder, "whole")
    write(folder, "zeros", lambda module, x: x * (0 if module == ODD else 1.5))
    write(folder, "one NaN", lambda module, x: x * math.nan if module == ODD else x)
    write(folder, "NaN loss", extra=[Scalar(0, 7, 0, "loss", math.nan)])
    why = "Convolutions are not captured."
    write(folder, "missed", extra=[Missed(0, 0, 0, "unsupported", why, "layers.3.conv")])
