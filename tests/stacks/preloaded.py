"""What the server of `tests.stacks.processes` loads before it forks."""

import importlib
import warnings

from tests import te_on_cpu

# The real libraries start CUDA as they load, and a forked child could not use it then.
if not te_on_cpu.IS_REAL:
    # Megatron warns of each GPU library that it does not find.
    with warnings.catch_warnings(action="ignore"):
        te_on_cpu.load()
        for name in ("models.gpt.gpt_layer_specs", "optimizer"):
            importlib.import_module(f"megatron.core.{name}")
