"""Runs a script unchanged, and traces the first model that it calls, for `numscope run --trace`."""

import collections
import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from numscope.capture.agent import is_disabled
from numscope.capture.integrations.scripts import check_script, find_model, run_as_main
from numscope.capture.tracer import trace
from numscope.errors import InputError
from numscope.store import layout
from numscope.tracing import torch_private
from numscope.tracing.layers import unwrapped_model
from numscope.tracing.runtime import patched
from numscope.tracing.trainers.megatron import chunks_in_call


def trace_script(
    script: str, arguments: Sequence[str], steps: int, store: str, run: str, **settings: Any
) -> str | None:
    """Trace a script until it ends, or has made the gradients of so many steps.

    Return the name of the model's class. `settings` are those of `trace`.
    """
    check_script(script)
    layout.run_folder(run)
    if steps < 1:
        raise InputError(f"--exit-after takes 1 or more steps, not {steps}.")
    if is_disabled():
        run_as_main(script, arguments)
        return None
    models: list[nn.Module] = []
    updates, original = collections.Counter[int](), nn.Module.__call__

    # A hook would come too late for the first call, whose arguments hold the tokens.
    def first_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if models or torch.compiler.is_compiling() or torch_private.compiler_callback() is not None:
            return original(module, *args, **kwargs)
        weights = {id(p) for p in module.parameters() if nn.parameter.is_lazy(p) or p.dim() > 1}
        if not weights or (model := find_model(weights)) is None:
            return original(module, *args, **kwargs)
        models.append(model)
        stack.enter_context(trace(chunks_in_call() or model, store, run, **settings))
        return nn.Module.__call__(module, *args, **kwargs)

    def before_update(optimizer: Optimizer, *_: Any) -> None:
        updates[id(optimizer)] += bool(models)
        if updates[id(optimizer)] >= steps:
            sys.exit(0)

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            patched(nn.Module, "__call__", torch_private.never_compiled(first_call))
        )
        stack.enter_context(register_optimizer_step_pre_hook(before_update))
        try:
            run_as_main(script, arguments)
        except SystemExit as ending:
            if ending.code:
                raise
    if not models:
        raise InputError("The script called no model in this process, so NOTHING IS TRACED.")
    return type(unwrapped_model(models[0])).__name__
