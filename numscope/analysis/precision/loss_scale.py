"""The fp16 loss scale that a run's gradients call for."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa

from numscope.analysis.engine import Result, Scope, pooling, public_analysis
from numscope.analysis.engine.skipped_steps import IS_DISCARDED_OVERFLOW
from numscope.config.options import Option
from numscope.config.values import integer
from numscope.errors import InputError
from numscope.formats.roles import is_backward_sql

# fp16 rounds this and more to inf; 2^-25 and less to zero; and under this to a subnormal.
OVERFLOWS_FROM, ZERO_UP_TO, NORMAL_FROM = 65520.0, 2.0**-25, 2.0**-14 - 2.0**-25
_OVERFLOWED = f"{IS_DISCARDED_OVERFLOW} AND loss_scale > 0"


@dataclass(frozen=True)
class LossScale:
    """What fp16 would do to all gradients under this scale. Shares are of non-zero values."""

    exponent: int
    scale: float
    overflow_pct: float
    underflow_pct: float
    subnormal_pct: float


@dataclass(frozen=True, kw_only=True)
class LossScaleResult(Result):
    # The largest power of two under which no gradient overflows, and that less the margin.
    largest: LossScale
    recommended: LossScale
    # The largest gradient, without its loss scale.
    amax: float
    tensor_id: int
    step: int
    # Of the shares. The two scales are always from the true maximum.
    exact: bool
    rows: tuple[LossScale, ...]


@public_analysis
def loss_scale(
    scope: Scope,
    *,
    margin: Annotated[
        int,
        Option("Binades to leave for steps that were not seen", integer(ge=0, le=32)),
    ] = 2,
) -> LossScaleResult:
    """Recommend an fp16 loss scale, and show what each other would lose."""
    scope = scope.narrowed(is_backward_sql())
    job = pooling.Pooling((), "values", unscale=True, skip_discarded=True, also_by=("dtype",))
    found = scope.map_reduce(job)
    # Each rank holds its own partial sum in fp16, so here those count like any other tensor.
    pool = next(pooling.pools(found, []), None)
    if found is None or pool is None or not pool[0]["amax"]:
        raise InputError(
            f"Nothing that is covered in run {scope.run.name!r} is a finite gradient above zero. "
            "Capture or choose a finite backward pass, with roles such as grad_output and "
            "grad_weight. param_grad does not count."
        )
    figures, values, counts = pool
    amax, notes = figures["amax"], pooling.notes_for(found, unscaled=True)
    magnitudes, counts = np.abs(values[values != 0]), counts[values != 0]
    magnitudes[magnitudes == magnitudes.max()] = amax
    magnitudes = magnitudes.clip(max=amax)
    top = 16 - math.frexp(amax)[1]
    top -= math.ldexp(amax, top) >= OVERFLOWS_FROM
    # An overflow hides the maximum that caused it, but tells that its scale was too large.
    failed = scope.query(f"SELECT min(loss_scale) FROM chosen WHERE {_OVERFLOWED}")[0][0].as_py()
    if failed and (ceiling := math.ceil(math.log2(failed)) - 1) < top:
        top = ceiling
        notes.append(f"Gradients were not finite under a scale of {failed:g}, so it must be less.")
    notes += _doubts(found, figures["nans"] + figures["infs"], scope.steps)

    def under(exponent: int) -> LossScale:
        scaled, percent = np.ldexp(magnitudes, exponent), 100 / int(counts.sum())
        shares = [scaled >= OVERFLOWS_FROM, scaled <= ZERO_UP_TO]
        shares.append((scaled < NORMAL_FROM) & ~shares[1])
        return LossScale(exponent, 2.0**exponent, *(percent * int(counts[s].sum()) for s in shares))

    return LossScaleResult(
        **scope.header(*notes),
        largest=under(top),
        recommended=under(top - margin),
        amax=amax,
        tensor_id=figures["amax_id"],
        step=figures["amax_step"],
        exact=not figures["rounded"],
        rows=tuple(map(under, range(min(0, top - margin - 2), max(0, top + 4) + 1))),
    )


def _doubts(found: pa.Table, non_finite: int, steps: tuple[int, ...]) -> list[str]:
    halves = found.filter(found["half"])
    notes = {
        "Some gradients were captured in fp16, so what it had already lost is not counted as "
        "underflow.": len(halves),
        "Some fp16 gradients have no loss_scale recorded. If the framework scaled them, multiply "
        "these scales by its own.": (halves["most_scale"].to_numpy() == 1).any(),
        "Some gradients hold NaN or inf without any loss scale. No scale cures that.": non_finite,
        "Steps were sampled, and those between may have larger gradients.": len(steps)
        <= steps[-1] - steps[0],
    }
    return [note for note, applies in notes.items() if applies]
