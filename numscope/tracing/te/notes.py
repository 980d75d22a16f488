"""Notes what TransformerEngine does to a tensor just before a GEMM and just after it.

Before it, an operand may be quantized and gathered. After it, a partial sum may be reduced.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from numscope.tracing import torch_private
from numscope.tracing.runtime import patched

# These round their first argument, and do nothing else to it.
_CASTS = (
    *("quantize", "bgrad_quantize", "split_quantize", "group_quantize", "bgrad_group_quantize"),
    *("nvfp4_quantize_with_amax", "nvfp4_group_quantize_with_amax"),
)
_NORMS = ("layernorm_fwd", "rmsnorm_fwd")
_GATHERS = {"gather_along_first_dim": 0, "fill_userbuffers_buffer_for_all_gather": 1}
# With the placement of each one's result.
_REDUCTIONS = {
    "allreduce": "replicate",
    "symmetric_all_reduce": "replicate",
    "reduce_scatter_along_first_dim": "local",
}


def is_quantized(tensor: Any) -> bool:
    return any(kind.__name__ == "QuantizedTensorStorage" for kind in type(tensor).__mro__)


class Notes:
    """The notes of one call of a module. Each holds its tensor, so that no other gets its key."""

    def __init__(self) -> None:
        self._unrounded: dict[int, tuple[Any, torch.Tensor]] = {}
        self._reduced: dict[int, tuple[Any, torch.Tensor, str]] = {}
        # A quantizer's method calls a kernel, whose result need not be noted twice.
        self.is_in_kernel = False

    def unrounded(self, operand: Any) -> torch.Tensor | None:
        """Return an operand as it was before rounding, or the part of it that this rank rounded."""
        if not is_quantized(operand) and getattr(operand, "quantizer", None) is None:
            return operand
        found = (self._unrounded.get(key) for key in _keys(operand))
        return next((note[1] for note in found if note), None)

    def reduced(self, partial: torch.Tensor) -> tuple[torch.Tensor, str]:
        """Return the sum over the ranks and its placement, or else the partial sum."""
        return self._reduced.pop(id(partial), (None, partial, "partial"))[1:]

    def forget_operands(self) -> None:
        self._unrounded.clear()

    def note_rounding(self, rounded: Any, source: Any) -> None:
        if (values := self.unrounded(source)) is not None:
            # TransformerEngine empties the tensors that it is done with, but not their aliases.
            self._unrounded |= dict.fromkeys(_keys(rounded), (rounded, values.detach()))

    def note_reduction(self, partial: Any, total: torch.Tensor, placement: str) -> None:
        self._reduced[id(partial)] = partial, total.detach(), placement


def _keys(rounded: Any) -> list[int]:
    """A reshaped tensor is another object with the same bytes."""
    parts = rounded.get_data_tensors() if hasattr(rounded, "get_data_tensors") else ()
    parts = parts[:2] if isinstance(parts, tuple | list) else ()
    return [id(rounded), *(part.data_ptr() for part in parts if part is not None and part.numel())]


def _note_cast(notes: Notes, result: Any, args: Any, **_: Any) -> None:
    if isinstance(result, list) and isinstance(args[1], list | tuple):
        for rounded, source in zip(result, args[0].split(list(args[1])), strict=True):
            notes.note_rounding(rounded, source)
    else:
        # A bias's gradient may come first.
        notes.note_rounding(result[1] if isinstance(result, tuple | list) else result, args[0])


def _note_fused(kernel: Any, place: int, notes: Notes, result: Any, args: Any, **more: Any) -> None:
    """A norm or an activation has quantized its result. Run it again without the quantizer."""
    if is_quantized(rounded := result[place] if isinstance(result, tuple | list) else result):
        plain = kernel(*(None if hasattr(arg, "set_usage") else arg for arg in args), **more)
        notes.note_rounding(rounded, plain[0] if isinstance(plain, tuple | list) else plain)


def _note_gather(place: int, notes: Notes, result: Any, args: Any, **_: Any) -> None:
    if notes.unrounded(result[0]) is None:
        notes.note_rounding(result[0], args[place])


def _note_method(notes: Notes, result: Any, args: Any, **_: Any) -> None:
    notes.note_rounding(result, args[1])


def _note_reduction(placement: str, notes: Notes, result: Any, args: Any, **_: Any) -> None:
    notes.note_reduction(args[0], result[0], placement)


def _find_note(name: str, members: dict[str, Any]) -> Callable[..., None] | None:
    if name in _CASTS:
        return _note_cast
    if name in _NORMS or (name.endswith("lu") and callable(members[name])):
        # The kernel that also sums a bias's gradient cannot run without a quantizer.
        plain = members.get(name.removeprefix("dbias_"))
        return functools.partial(_note_fused, plain, name.startswith("dbias_"))
    if name in _GATHERS:
        return functools.partial(_note_gather, _GATHERS[name])
    return functools.partial(_note_reduction, _REDUCTIONS[name]) if name in _REDUCTIONS else None


def _noting(function: Any, note: Any, running: Callable[[], list[Notes]], is_kernel: bool) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        taking = [notes for notes in running() if not notes.is_in_kernel]
        if not taking:
            return function(*args, **kwargs)
        try:
            for notes in taking:
                notes.is_in_kernel = is_kernel
            result = function(*args, **kwargs)
            # Without its note an operand is reported as missed, and a sum as partial.
            with contextlib.suppress(Exception), torch_private.Isolated():
                for notes in taking:
                    note(notes, result, args, **kwargs)
            return result
        finally:
            for notes in taking:
                notes.is_in_kernel = False

    return call


@contextlib.contextmanager
def taking_notes(modules: list[Any], running: Callable[[], list[Notes]]) -> Iterator[None]:
    """Wrap the functions where these modules hold them. `running` gives the notes to add to."""
    with contextlib.ExitStack() as undo:
        for module in modules:
            members = dict(vars(module))
            for name, function in members.items():
                if note := _find_note(name, members):
                    is_kernel = name not in (*_GATHERS, *_REDUCTIONS)
                    wrapped = _noting(function, note, running, is_kernel)
                    undo.enter_context(patched(module, name, wrapped))
        # Custom and debug quantizers round in Python.
        home = sys.modules.get("transformer_engine.pytorch.quantized_tensor")
        kinds = [home.Quantizer] if home else []
        for kind in kinds:
            kinds += kind.__subclasses__()
            if method := vars(kind).get("quantize"):
                wrapped = _noting(method, _note_method, running, True)
                undo.enter_context(patched(kind, "quantize", wrapped))
        yield
