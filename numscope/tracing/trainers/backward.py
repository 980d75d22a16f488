"""Tells of each backward pass that a script or its trainer begins."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from numscope.tracing import torch_private
from numscope.tracing.runtime import patched

SCHEDULES = "megatron.core.pipeline_parallel.schedules"


@contextlib.contextmanager
def before_backward(tell: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `tell` with the tensors that a pass begins at, and the gradients that they are given."""

    def wrap(backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward)
        def tell_and_go_back(tensors: Any, *args: Any, **kwargs: Any) -> None:
            # A reentrant checkpoint calls it again, inside.
            if not torch_private.in_backward():
                tell(tensors, args[0] if args else kwargs.get("grad_tensors"))
            backward(tensors, *args, **kwargs)

        return tell_and_go_back

    with contextlib.ExitStack() as undo:
        undo.enter_context(patched(torch.autograd, "backward", wrap(torch.autograd.backward)))
        # With pretrain_gpt.py's `deallocate_pipeline_outputs`, Megatron calls the engine itself.
        if own := getattr(sys.modules.get(SCHEDULES), "custom_backward", None):
            undo.enter_context(patched(sys.modules[SCHEDULES], "custom_backward", wrap(own)))
        yield
