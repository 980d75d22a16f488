"""Makes a probe's pass choose the same experts as the real one, so that their tokens line up."""

import collections
from typing import Any

import torch
from torch import Tensor

_NAMES = ("topk", "sort", "max", "argmax", "argsort")
CHOOSERS = {getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES}
# Where `dim` is among the positional arguments.
_DIM_AT = {"topk": 2, "sort": 1, "max": 1}


class Choices:
    """The indices that each module has chosen by floating-point values, in order."""

    def __init__(self) -> None:
        self._indices: dict[int, list[Tensor]] = collections.defaultdict(list)
        self._turns = collections.Counter[int]()

    def note(self, module: object, op: Any, args: Any, result: Any) -> None:
        if (indices := _indices(op, args, result)) is not None:
            self._indices[id(module)].append(indices.clone())

    def repeat(self, module: object, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Return what the op would have, had it chosen as in the real pass."""
        noted = self._indices.get(id(module))
        if not noted or _indices(op, args, result) is None:
            return result
        # A checkpoint runs the module again, and so goes through its choices again.
        indices = noted[self._turns[id(module)] % len(noted)].clone()
        self._turns[id(module)] += 1
        if isinstance(result, Tensor):
            return indices
        x, at = args[0], _DIM_AT[op.__name__]
        dim = args[at] if len(args) > at else kwargs.get("dim", -1)
        kept = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
        return type(result)((x.gather(dim, kept).view_as(indices), indices))


class Router:
    """Follows the ops on a router's logits, and adds to `kept` what `find_ties` needs."""

    def __init__(self, kept: dict[str, Tensor], experts: int) -> None:
        self._kept, self._tokens, self._experts = kept, len(kept["input"]), experts

    def note(self, op: Any, args: Any, result: Any) -> None:
        if not (args and (op in CHOOSERS or op in (torch.sigmoid, Tensor.sigmoid))):
            return
        rows, kept = args[0].shape[:-1], self._kept
        if args[0].shape[-1:] != (self._experts,) or rows.numel() != self._tokens:
            return
        if op not in CHOOSERS:
            kept["sigmoid"] = result.detach().reshape(self._tokens, -1).clone()
        elif (found := _indices(op, args, result)) is not None and found.shape[: len(rows)] == rows:
            # The widest choice counts, as a `max` may only shift the logits.
            widest = kept["chosen"].numel() if "chosen" in kept else 0
            if widest < found.numel() < args[0].numel():
                kept["chosen"] = found.reshape(self._tokens, -1).clone()


def _indices(op: Any, args: Any, result: Any) -> Tensor | None:
    if not (args and args[0].is_floating_point()):
        return None
    if op.__name__.startswith("arg"):
        return result
    return None if isinstance(result, Tensor) else result.indices
