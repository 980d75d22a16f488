"""Tells when gradients are about to be clipped: after that, their norm says nothing."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from numscope.tracing import torch_private
from numscope.tracing.runtime import SharedPatch, patched

# A listener gets the gradients, or None for all.
Listener = Callable[[Sequence[torch.Tensor] | None], None]

# Libraries that clip by themselves, if they are loaded: the module, the class and the function.
_CLIPPERS = (
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "clip_grad_norm_"),
    ("megatron.core.optimizer.optimizer", None, "clip_grad_by_total_norm_fp32"),
    ("deepspeed.runtime.engine", None, "clip_grad_norm_"),
)


def _tell(gradients: Sequence[torch.Tensor] | None) -> None:
    for listener in () if torch.compiler.is_compiling() else CLIPPING.members:
        listener(gradients)


def _telling(clip: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clip)
    def call(*args: Any, **kwargs: Any) -> Any:
        _tell(None)
        return clip(*args, **kwargs)

    return call


@contextlib.contextmanager
def _patch() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch_private.before_clipping(_tell))
        for module, kind, name in _CLIPPERS:
            owner = (
                getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
            )
            if clip := getattr(owner, name, None):
                undo.enter_context(patched(owner, name, _telling(clip)))
        yield


CLIPPING = SharedPatch[Listener](_patch)
