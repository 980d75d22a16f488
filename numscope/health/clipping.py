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
        # FSDP1 clips by itself.
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            kind = fsdp.FullyShardedDataParallel
            undo.enter_context(patched(kind, "clip_grad_norm_", _telling(kind.clip_grad_norm_)))
        yield


CLIPPING = SharedPatch[Listener](_patch)
