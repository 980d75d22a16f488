"""Builds the launches that the back end would make for sm_90, and prints facts about their PTX.

It runs in a process of its own, as Triton cannot compile once its interpreter is on.
"""

import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget

from numscope.formats import RECIPES, parse_recipe
from numscope.kernels.backend import ENCODINGS
from numscope.kernels.casts import lower
from numscope.kernels.gpu.backend import TritonBackend

built = []


class H100:
    """All that Triton asks of a driver when it builds a kernel without launching it."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


triton.runtime.driver.set_active(H100())


def build(kernel, programs, *args, **constants):
    compiled = kernel.warmup(*args, grid=(programs,), **constants, enable_fp_fusion=False)
    opcodes = re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.:]+)\s", compiled.asm["ptx"], re.M)
    built.append(
        {
            "case": case,
            "kernel": kernel.__name__,
            "opcodes": sorted(set(opcodes)),
            "shared_bytes": compiled.metadata.shared,
            "cubin_bytes": len(compiled.asm["cubin"]),
        }
    )


def matrix(dtype, shape=(4096, 4096)):
    return torch.empty(shape, dtype=dtype, device="meta")


backend = TritonBackend(launch=build)
dtypes = list(ENCODINGS)
for dtype in dtypes:
    case = f"stats {dtype}"
    backend.read_stats(matrix(dtype))
    case = f"atomics {dtype}"
    TritonBackend(launch=build, shared_histogram=False).fingerprint(matrix(dtype))
for axis, inverse in ((-1, False), (0, False), (-1, True), (0, True)):
    case = "hadamard"
    backend.hadamard(matrix(torch.float32 if inverse else torch.bfloat16), axis, inverse)

options = [
    "fp8_block2d:variant=deepseek",
    "nvfp4:variant=torchao",
    "nvfp4:square=true",
    "nvfp4:rounding=stochastic",
    "int8:compute=dtype",
    "int4:group=24:symmetric=true:compute=dtype",
]
cases = [
    (name, dtypes[turn % 3], -(turn % 2), (4096, 4096))
    for turn, name in enumerate([*RECIPES, *options])
]
edges = [(1, 1), (1, 77), (77, 1), (2**17, 2**17), (1, 2**32)]
cases += [("mxfp8", torch.bfloat16, axis, shape) for shape in edges for axis in (-1, 0)]
cases += [("mxfp8", torch.bfloat16, axis, (4096, 4096)) for axis in (-1, 0)]
for name, dtype, axis, shape in cases:
    case = f"{name} {dtype} {axis} {shape}"
    x = matrix(dtype, shape)
    stats = (
        backend.read_stats(x)
        if shape in edges
        else TritonBackend(lambda *_, **__: None).read_stats(x)
    )
    cast = lower(parse_recipe(name), axis, ENCODINGS[dtype])
    backend.errors(x, stats, (cast,), stats.moments)
    backend.quantize(x, cast, stats.moments)
print(json.dumps(built))
