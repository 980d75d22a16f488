"""Builds the launches that the back end would make for sm_90, and prints facts about them.

It runs in a process of its own, as Triton cannot compile once its interpreter is on.
"""

import json

import torch
import triton

from numscope.formats import DEFAULT_RECIPES, RECIPES, casts_for_role, parse_recipe, parse_scheme
from numscope.kernels.backend import ENCODINGS, Work
from numscope.kernels.casts import lower
from numscope.kernels.extremes.gpu import BLOCK, piece_extremes
from numscope.kernels.gpu.backend import TritonBackend
from numscope.kernels.gpu.cast_table import fits_table
from numscope.kernels.reduction import Reduction
from numscope.kernels.totals import MOMENT_SLOTS
from tests.kernels.sm_90 import Builder, facts

builder, totals = Builder(), {}
backend, dtypes = TritonBackend(launch=builder), list(ENCODINGS)


def matrix(dtype, shape=(4096, 4096)):
    return torch.empty(shape, dtype=dtype, device="meta")


def apply(name, dtype, axis, shape=(4096, 4096)):
    x, cast = matrix(dtype, shape), lower(parse_recipe(name), axis, ENCODINGS[dtype])
    [found] = backend.reduce([x], Work((cast,)), None)
    backend.errors(x, found.stats, (cast,), found.stats.moments)
    backend.quantize(x, cast, found.stats.moments)


TritonBackend().build_ahead(torch.device("cpu"))
waited = []
triton.knobs.runtime.jit_cache_hook = lambda *, fn, **_: waited.append(fn.name)
schemes = tuple(map(parse_scheme, DEFAULT_RECIPES))
for dtype in (torch.bfloat16, torch.float32, torch.float16):
    totals["not built ahead"] = len(waited)
    for role in ("input", "weight", "grad_output", "output"):
        Reduction(torch.empty(256, 512, dtype=dtype), casts_for_role(role, schemes), None, backend)
    apply("mxfp8", dtype, -1)
    rotated = lower(parse_recipe("nvfp4:hadamard=true"), -1, ENCODINGS[dtype])
    extents = torch.empty(3, MOMENT_SLOTS, dtype=torch.float64)
    backend.quantize_stack(torch.empty(3, 64, 512, dtype=dtype), (rotated,), extents)
    backend.draw(torch.empty(4096), torch.empty(4096), 64, None, ())
    x = torch.empty(256, 512, dtype=dtype)
    backend.draw(torch.empty(256), torch.empty(256), 64, torch.empty(256), (x, x[:, 1:257].mT))
    backend.sum_lines(x.mT, x[:0], 0, None, 0)
    backend.sum_lines(x[1:], torch.empty(70, 255), 1, torch.empty(255), 8)
triton.knobs.runtime.jit_cache_hook = None
totals["default recipes"] = len(builder.built)

names = [*RECIPES, "fp8_block2d:variant=deepseek", "int8:compute=dtype", "mxfp4:block=7"]
names += ["nvfp4:variant=torchao", "nvfp4:square=true", "nvfp4:rounding=stochastic"]
names += ["int4:group=24:symmetric=true:compute=dtype", "fp8:variant=torchao:pow2=true"]
names += ["nvfp4:block=24:rounding=stochastic:clip=false"]
fused = [name for name in names if fits_table(lower(parse_recipe(name), 0, ENCODINGS[dtypes[0]]))]
for name in fused:
    for dtype in dtypes:
        apply(name, dtype, -1, (1, 2**32))
        apply(name, dtype, 0, (2**17 + 1, 2**17))
backend.reduce([matrix(dtypes[0], (rows, 64)) for rows in (1, 7, 300)], Work(), None)
totals["more recipes and shapes"] = len(builder.built)

for shape in ((1, 1), (1, 77), (77, 1)):
    apply("mxfp8", torch.bfloat16, 0, shape)
for turn, name in enumerate(name for name in names if name not in fused):
    apply(name, dtypes[turn % 3], -(turn % 2))
apply("nvfp4:search=4over6:square=true", torch.bfloat16, -1)
apply("nvfp4:search=4over6:outer=row", torch.bfloat16, -1)
apply("nvfp4:outer=row", torch.float32, 0)
for axis, inverse, size in ((-1, False, 16), (0, False, 32), (-1, True, 128), (0, True, 16)):
    backend.hadamard(matrix(torch.float32 if inverse else torch.bfloat16), axis, inverse, size)
builder(piece_extremes, (1,), torch.empty(3).long(), torch.empty(2).int(), BLOCK=BLOCK)
print(json.dumps({"totals": totals, "kernels": [facts(*b) for b in builder.built.values()]}))
