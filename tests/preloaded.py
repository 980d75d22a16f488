"""What the server of `tests.ranks` loads before it forks: models, parallelism and numscope."""

import importlib
import os

import torch

import numscope

# A forked child could not use CUDA once a library had started it.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

MODULES = [
    *(f"torch.distributed.{name}" for name in ("fsdp", "pipelining", "tensor.parallel")),
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("auto", "llama", "gpt2", "deepseek_v2", "mixtral")
    ),
    *("numscope.capture", "numscope.simulation", "numscope.store.write.writer", "numscope.cli.app"),
    *("numscope.analysis", "numscope.simulation.handle", "duckdb", "pytest"),
]
for name in MODULES:
    importlib.import_module(name)
# Else each child would load the kernels.
numscope.measure(torch.ones(2, 32), ["mxfp8", "fp8", "nvfp4:hadamard=true"])
os.fsync = os.fstat
