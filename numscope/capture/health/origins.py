"""Where a step's first NaN or inf arose, in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch.nn.parameter import is_lazy

from numscope.capture import torch_private
from numscope.capture.health.figures import (
    BACKWARD,
    HALF,
    INHERITED,
    STRICT,
    UNTAKEN,
    FigureLog,
    Figures,
    Place,
    Places,
)
from numscope.capture.layers import Layers
from numscope.schema.records import GradientPiece


@dataclass(frozen=True)
class Origin:
    place: Place
    description: str
    micro_batch: int | None = None
    execution_order: int | None = None
    inherited: bool = False
    backward: bool = True
    half: bool = False


def first_of(figures: Figures, places: Places, chosen: np.ndarray) -> Origin | None:
    if not chosen.any():
        return None
    at = int(chosen.argmax())
    # An argument is to blame if the first thing to be computed after it was bad too.
    given = figures.marked(UNTAKEN) & figures.not_finite & (figures.order < at)
    given &= figures.micro_batch == figures.micro_batch[at]
    if given.any() and not _any_computed(figures, places, int(given.argmax()), at):
        at = int(given.argmax())
    place, marks = places.all[figures.place[at]], int(figures.marks[at])
    high, micro_batch = figures.high[at], int(figures.micro_batch[at])
    what = "NaN" if math.isnan(high) else "inf" if high == math.inf else "-inf"
    kind = "float16 " if marks & HALF else ""
    before = places.all[figures.place[at - 1]] if at else None
    description = (
        f"{what} in the {kind}{place.role} of {_name(place)}, in micro-batch {micro_batch}."
        + _source(place, before, bool(marks & INHERITED))
    )
    flags = (bool(marks & mark) for mark in (INHERITED, BACKWARD, HALF))
    return Origin(place, description, micro_batch, at, *flags)


def among_gradients(pieces: Sequence[GradientPiece]) -> Origin | None:
    """The last layer's, as backward reaches it first."""
    for piece in reversed(pieces):
        if piece.module is not None and not math.isfinite(piece.grad_norm):
            description = (
                f"a gradient norm of {piece.grad_norm} in {piece.name}. All that this rank watched "
                "was finite, so it came from another rank, or from adding gradients up."
            )
            return Origin(Place(piece.module, "param_grad", piece.name), description)
    return None


def first_bad_weight(layers: Layers) -> str | None:
    """The name of the first trained parameter that is not finite. It waits for the device."""
    log, names = FigureLog(), list[str]()
    for layer in layers:
        for name, parameter in torch_private.own_parameters(layer.module).items():
            trains = parameter is not None and parameter.requires_grad and layer.selected
            if trains and not is_lazy(parameter):
                # ZeRO-3 leaves the parameter empty, and keeps this rank's slice beside it.
                log.add(getattr(parameter, "ds_tensor", parameter), len(names), 0, STRICT)
                names.append(layer.full_name(name))
    figures = log.figures()
    return next((names[place] for place in figures.place[figures.bad]), None)


def _any_computed(figures: Figures, places: Places, start: int, stop: int) -> bool:
    """Whether a module gave a finite output between two figures, or the second is a weight."""
    roles = [places.all[place].role for place in figures.place[start : stop + 1]]
    return "output" in roles[:-1] or roles[-1] in ("weight", "param")


def _name(place: Place) -> str:
    if place.name and place.name != f"{place.module}.weight":
        return place.name
    return place.module or "the model"


def _source(place: Place, before: Place | None, inherited: bool) -> str:
    if inherited and place.role == "input":
        return " It came into the model: from the data, or an earlier pipeline stage."
    if inherited:
        return " It came into the model: from the loss, or a later pipeline stage."
    if place.role in ("input", "grad_output") and before:
        return f" It arose after the {before.role} of {_name(before)}, in code that is not watched."
    return ""
