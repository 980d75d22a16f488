"""Finds where a step's first NaN or inf arose, and tells it from one that is masked away.

The spare rows of an experts' buffer are the common harmless case: they hold whatever was in memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch.nn.parameter import is_lazy

from numscope.health.extremes import Extremes, ExtremesLog, Mark, Places, TensorPlace, is_within
from numscope.schema.naming import in_sentence
from numscope.schema.records import GradientPiece
from numscope.tracing.layers import Layers
from numscope.tracing.parameters import list_parameters, stored_values


@dataclass(frozen=True)
class Origin:
    place: TensorPlace
    description: str
    micro_batch: int | None = None
    execution_order: int | None = None
    inherited: bool = False
    backward: bool = True
    half: bool = False


def first_origin(extremes: Extremes, places: Places, chosen: np.ndarray) -> Origin | None:
    if not chosen.any():
        return None
    at = int(chosen.argmax())
    # An argument is to blame if the first thing to be computed after it was bad too.
    given = extremes.marked(Mark.UNUSED) & extremes.not_finite & (extremes.order < at)
    given &= extremes.micro_batch == extremes.micro_batch[at]
    if given.any() and not _any_computed(extremes, places, int(given.argmax()), at):
        at = int(given.argmax())
    place, marks = places.all[extremes.place[at]], int(extremes.marks[at])
    high, micro_batch = extremes.high[at], int(extremes.micro_batch[at])
    what = "NaN" if math.isnan(high) else "inf" if high == math.inf else "-inf"
    kind = "float16 " if marks & Mark.HALF else ""
    before = places.all[extremes.place[at - 1]] if at else None
    description = (
        f"{what} in the {kind}{place.role} of {_name(place)}, in micro-batch {micro_batch}."
        + _source(place, before, bool(marks & Mark.INHERITED))
    )
    if marks & Mark.AFTER_UNREAD:
        description += " An earlier tensor of this step was not read, so it may have begun there."
    flags = (bool(marks & mark) for mark in (Mark.INHERITED, Mark.BACKWARD, Mark.HALF))
    return Origin(place, description, micro_batch, at, *flags)


def origin_in_gradients(pieces: Sequence[GradientPiece]) -> Origin | None:
    """Return the last layer whose gradient norm is not finite, as backward reaches it first."""
    for piece in reversed(pieces):
        if piece.module is not None and not math.isfinite(piece.grad_norm):
            description = (
                f"a gradient norm of {piece.grad_norm} in {piece.name}. All that this rank watched "
                "was finite, so it came from another rank, or from adding gradients up."
            )
            return Origin(TensorPlace(piece.module, "param_grad", piece.name), description)
    return None


def first_bad_weight(layers: Layers) -> str | None:
    """Name the first trained parameter that is not finite. This waits for the device."""
    log, parameters = ExtremesLog(), [*list_parameters(x for x in layers if x.selected).values()]
    for index, parameter in enumerate(parameters):
        if parameter.tensor.requires_grad and not is_lazy(parameter.tensor):
            log.add(stored_values(parameter.tensor), index, 0, Mark.STRICT)
    extremes = log.extremes()
    return next((parameters[index].name for index in extremes.place[extremes.bad]), None)


def _any_computed(extremes: Extremes, places: Places, start: int, stop: int) -> bool:
    """Return whether a module gave an output between two entries, or the second is a weight."""
    roles = [places.all[place].role for place in extremes.place[start : stop + 1]]
    return "output" in roles[:-1] or roles[-1] in ("weight", "param")


def _name(place: TensorPlace) -> str:
    if place.name and place.name != f"{place.module}.weight":
        return place.name
    return in_sentence(place.module)


def _source(place: TensorPlace, before: TensorPlace | None, inherited: bool) -> str:
    if inherited and place.role == "input":
        return " It came into the model: from the data, or an earlier pipeline stage."
    if inherited:
        return " It came into the model: from the loss, or a later pipeline stage."
    if place.role in ("input", "grad_output") and before:
        return f" It arose after the {before.role} of {_name(before)}, in code that is not watched."
    return ""


def mark_harmful(extremes: Extremes, places: Places) -> np.ndarray:
    """Mark the entries that are not finite, leaving out those before the first that did harm."""
    bad = extremes.bad
    for micro_batch in np.unique(extremes.micro_batch[bad]):
        own = np.flatnonzero(extremes.micro_batch == micro_batch)
        first = _first_harmful(extremes, places, own, bad)
        bad[own if first is None else own[own < first]] = False
        if first is not None:
            break
    return bad


def _first_harmful(
    extremes: Extremes, places: Places, own: np.ndarray, bad: np.ndarray
) -> int | None:
    """Find the first harmful entry among `own`, which are one micro-batch's."""
    where = {int(at): places.all[extremes.place[at]] for at in own}
    backward, results = extremes.marked(Mark.BACKWARD), extremes.marked(Mark.RESULT)
    result_is_finite = results[own].any() and not (bad & results)[own].any()
    contained: list[int] = []
    for at in (at for at in where if bad[at] and not backward[at]):
        if where[at].role in ("weight", "param"):
            return at
        spare = places.may_hold_padding(where[at]) and _is_cut_off(at, where, places, bad)
        if not (result_is_finite or spare or _ends_finite(at, where, bad)):
            return at
        contained.append(at)

    gradients = [at for at in where if bad[at] and backward[at]]
    harm = next((at for at in gradients if where[at].role == "grad_weight"), None)
    if harm is None:
        # Not every weight need be watched, so only a gradient of spare rows is known to be idle.
        idle = [where[at].module for at in contained]
        return next((at for at in gradients if not _is_spare(where[at], places, idle)), None)
    # A masked NaN still spoils gradients, as NaN times 0 is NaN.
    cause = next((at for at in contained if is_within(where[at].module, where[harm].module)), None)
    first = next(at for at in gradients if not places.may_hold_padding(where[at]))
    return first if cause is None or where[first].module != where[harm].module else cause


def _is_spare(place: TensorPlace, places: Places, idle: list[str]) -> bool:
    return places.may_hold_padding(place) or (bool(places.padded) and place.module in idle)


def _is_cut_off(at: int, where: dict[int, TensorPlace], places: Places, bad: np.ndarray) -> bool:
    """Return whether the next activation outside the experts is finite, now or on a past step."""
    for later in range(at + 1, max(where) + 1):
        place = where.get(later)
        if place and place.role in ("input", "output") and not places.may_hold_padding(place):
            return not bad[later] or where[at] in places.contained
    # Experts that end the model give their spare rows to a caller that is not watched.
    return True


def _ends_finite(at: int, where: dict[int, TensorPlace], bad: np.ndarray) -> bool:
    """Return whether an inner module around this entry then gave a finite output."""
    module, decided = where[at].module, {""}
    if where[at].role != "input":
        decided.add(module)
    for later in range(at + 1, max(where) + 1):
        place = where.get(later)
        if place and place.role == "output" and is_within(module, place.module):
            if place.module not in decided and not bad[later]:
                return True
            decided.add(place.module)
    return False
