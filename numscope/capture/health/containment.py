"""Tells a NaN or inf that harms training from one that the model slices or masks away.

The spare rows of an experts' buffer are the common case: they hold whatever was in memory.
"""

import numpy as np

from numscope.capture.health.figures import BACKWARD, RESULT, Figures, Place, Places, is_within


def spreading(figures: Figures, places: Places) -> np.ndarray:
    """Marks the figures that are not finite, leaving out those before the first that did harm."""
    bad = figures.bad
    for micro_batch in np.unique(figures.micro_batch[bad]):
        own = np.flatnonzero(figures.micro_batch == micro_batch)
        first = _first_harmful(figures, places, own, bad)
        bad[own if first is None else own[own < first]] = False
        if first is not None:
            break
    return bad


def _first_harmful(
    figures: Figures, places: Places, own: np.ndarray, bad: np.ndarray
) -> int | None:
    """Among the figures `own`, which are one micro-batch's."""
    where = {int(at): places.all[figures.place[at]] for at in own}
    backward, results = figures.marked(BACKWARD), figures.marked(RESULT)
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


def _is_spare(place: Place, places: Places, idle: list[str]) -> bool:
    return places.may_hold_padding(place) or (bool(places.padded) and place.module in idle)


def _is_cut_off(at: int, where: dict[int, Place], places: Places, bad: np.ndarray) -> bool:
    """Whether the next activation outside the experts is finite, or was on an earlier step."""
    for later in range(at + 1, max(where) + 1):
        place = where.get(later)
        if place and place.role in ("input", "output") and not places.may_hold_padding(place):
            return not bad[later] or where[at] in places.contained
    # Experts that end the model give their spare rows to a caller that is not watched.
    return True


def _ends_finite(at: int, where: dict[int, Place], bad: np.ndarray) -> bool:
    """Whether a module inside the model, and around this figure, then gave a finite output."""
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
