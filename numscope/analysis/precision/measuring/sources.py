"""Gives one row of errors for each tensor of a segment and each cast of it."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine import fingerprints, raw
from numscope.analysis.engine.groups import is_padded, non_finite
from numscope.analysis.engine.schemes import MAX_MANTISSA_BITS, RecipeSchedule
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.analysis.engine.tasks.map_reduce import SegmentTask
from numscope.analysis.precision.measuring import history
from numscope.analysis.precision.measuring.caveats import MISSING, Caveat
from numscope.formats import OperandCast, Scaling, Scheme, casts_for_role
from numscope.formats.operand_casts import unrounded_in
from numscope.kernels import totals
from numscope.kernels.casts import lower
from numscope.schema.fingerprint import Encoding
from numscope.schema.records import KERNEL_FIGURES, QuantizationStats
from numscope.store.read.segments import Segment

FIGURES = [*KERNEL_FIGURES, "nonzero", "signal_energy"]
COLUMNS = [*fingerprints.COLUMNS, *raw.COLUMNS, "direction", "source", "micro_batch"]
COLUMNS += ["zeros", "nans", "infs", "min", "max", "amax", "l2"]
# What `with_absent` and `with_unrounded` read.
ABSENCE_COLUMNS = ["module", "dtype", "numel", "zeros", "l2"]

UNMEASURED = sum(MISSING)
_ENCODINGS = list(Encoding)


@dataclass(frozen=True)
class Measured:
    """Rows of errors. Each has a tensor's index, a cast's `recipe`, `gemm` and `delayed`."""

    tensors: np.ndarray
    casts: dict[str, Any]
    figures: np.ndarray
    caveats: np.ndarray


def as_captured(rows: pa.Table) -> Measured:
    errors = pc.list_flatten(rows["errors"]).combine_chunks()
    casts = {name: errors.field(name) for name in ("recipe", "gemm")}
    casts["delayed"] = pc.starts_with(errors.field("operand_recipe"), "fp8_delayed")
    reason = np.where(casts["delayed"], Caveat.SAMPLED, Caveat.AT_CAPTURE)
    return Measured(
        pc.list_parent_indices(rows["errors"]).to_numpy(),
        casts,
        np.stack(
            [errors.field(name).to_numpy(zero_copy_only=False).astype(float) for name in FIGURES], 1
        ),
        np.where(errors.field("exact"), 0, reason),
    )


def with_absent(found: Measured, rows: pa.Table, schedule: RecipeSchedule) -> Measured:
    """Add an unmeasured row for each operand that lacks a recipe which capture was to measure."""
    operands = rows["is_operand"].to_numpy() & raw.is_floating(rows)
    modules = rows["module"].combine_chunks().dictionary_encode()
    asked = [schedule.for_module(module) for module in modules.dictionary.to_pylist()]
    composed, roles = {own.name: own for own in schedule.composed}, _roles(rows)
    for name in sorted(set().union(*asked)):
        absent = operands & np.array([name in own for own in asked])[modules.indices.to_numpy()]
        if (scheme := composed.get(name)) is not None:
            rounded = [role for role in roles if casts_for_role(role, (scheme,))]
            absent &= _has_role(rows, rounded)
        absent[found.tensors[np.asarray(pc.equal(found.casts["recipe"], name), bool)]] = False
        if (tensors := np.flatnonzero(absent)).size:
            figures = np.zeros((len(tensors), len(FIGURES)))
            found = _extended(found, tensors, name, None, figures, Caveat.NOT_CAPTURED)
    return found


def with_unrounded(
    found: Measured, rows: pa.Table, schemes: Sequence[Scheme], schedule: RecipeSchedule | None
) -> Measured:
    """Add a row without errors for each operand that a scheme leaves in high precision.

    Verdicts need those rows to tell such an operand from a missed one, and to see a NaN in it.
    With a `schedule`, only the modules on which capture measured the scheme get any.
    """
    for scheme in schemes:
        if not (high := [(role, g) for role in _roles(rows) for g in unrounded_in(role, scheme)]):
            continue
        chosen = rows["is_operand"].to_numpy() & raw.is_floating(rows)
        if schedule:
            # A resumed job may measure a scheme that the run's first settings lack.
            seen = found.tensors[np.asarray(pc.equal(found.casts["recipe"], scheme.name), bool)]
            names = rows["module"].unique().to_pylist()
            asked = [name for name in names if scheme.name in schedule.for_module(name)]
            asked += rows["module"].take(seen).unique().to_pylist()
            chosen &= pc.is_in(rows["module"], pa.array(asked, pa.string())).to_numpy()
        figures = np.zeros((len(rows), len(FIGURES)))
        figures[:, -2:] = _sizes(rows)
        for role, gemm in high:
            tensors = np.flatnonzero(chosen & _has_role(rows, [role]))
            found = _extended(found, tensors, scheme.name, gemm, figures[tensors], 0)
    return found


def _roles(rows: pa.Table) -> list[str]:
    return sorted(rows["role"].unique().to_pylist())


def _has_role(rows: pa.Table, roles: list[str]) -> np.ndarray:
    return pc.is_in(rows["role"], pa.array(roles, pa.string())).to_numpy()


def _sizes(rows: pa.Table) -> np.ndarray:
    """Give each tensor's `nonzero` and `signal_energy`."""
    nonzero = rows["numel"].to_numpy() - rows["zeros"].to_numpy() - non_finite(rows)
    return np.column_stack([nonzero, rows["l2"].to_numpy() ** 2])


def _extended(
    found: Measured,
    tensors: np.ndarray,
    recipe: str,
    gemm: str | None,
    figures: np.ndarray,
    caveats: int,
) -> Measured:
    added = {"recipe": recipe, "gemm": gemm and str(gemm), "delayed": False}
    return Measured(
        np.concatenate([found.tensors, tensors]),
        {
            name: pa.concat_arrays([own, pa.repeat(pa.scalar(added[name], own.type), len(tensors))])
            for name, own in found.casts.items()
        },
        np.concatenate([found.figures, figures]),
        np.concatenate([found.caveats, np.full(len(tensors), caveats)]),
    )


def measure(
    task: SegmentTask, rows: pa.Table, schemes: tuple[Scheme, ...], exact: bool
) -> Measured:
    """Measure each cast from its best source: capture, a fingerprint or the raw tensor.

    `rows` have `COLUMNS`, any history's columns, and `errors` if those of capture may be used.
    """
    casts, tensors, which = _needed_casts(rows, schemes)
    figures, caveats = np.zeros((len(tensors), len(FIGURES))), np.zeros(len(tensors), np.int64)

    def by_recipe(test: Any) -> np.ndarray:
        return np.array([test(cast.recipe) for cast in casts], bool)[which]

    delayed = by_recipe(lambda recipe: recipe.scaling is Scaling.DELAYED)
    pending = np.ones(len(tensors), bool)
    if "errors" in rows.column_names:
        captured, found = as_captured(rows), _captured_rows(rows, casts)[tensors, which]
        pending = found < 0
        figures[~pending] = captured.figures[found[~pending]]
        caveats[~pending] = captured.caveats[found[~pending]]

    rounded = fingerprints.is_encoded(rows, Encoding.FP32_TOP16)[tensors]
    padded = is_padded(rows)[tensors]
    scaled = by_recipe(lambda recipe: recipe.scaling is not Scaling.NONE)
    doubts = rounded * Caveat.FLOAT32 | padded * Caveat.PADDED
    doubts |= (_is_merged(rows)[tensors] & scaled) * Caveat.MERGED
    obstacle = np.select(
        [
            by_recipe(lambda recipe: not recipe.order_free),
            rounded & by_recipe(lambda recipe: recipe.grid.mantissa_bits > MAX_MANTISSA_BITS),
        ],
        [Caveat.NEEDS_NEIGHBOURS, Caveat.TOO_FINE],
    )
    true_values = raw.has_true_values(rows)[tensors]
    by_raw = pending & true_values & ((obstacle > 0) | padded | (exact & rounded))
    by_fingerprint = pending & ~by_raw & (obstacle == 0)
    lost = pending & ~by_raw & ~by_fingerprint
    caveats[lost] = (obstacle | rows["has_raw"].to_numpy()[tensors] * Caveat.ROUNDED_RAW)[lost]
    caveats[by_fingerprint] = doubts[by_fingerprint]

    peaks = np.zeros(len(tensors))
    for index, cast in enumerate(casts):
        if cast.recipe.scaling is Scaling.DELAYED:
            own = pending & (which == index)
            peaks[own] = rows[history.amax_column(cast.recipe)].to_numpy()[tensors[own]]
            gaps = rows["gaps"].to_numpy()[tensors] * Caveat.SAMPLED | padded * Caveat.PADDED
            caveats[own] |= gaps[own]
    if (jobs := np.flatnonzero(by_fingerprint)).size:
        extents = _extents(rows, tensors[jobs], delayed[jobs], peaks[jobs])
        figures[jobs] = _by_fingerprint(task, rows, casts, tensors[jobs], which[jobs], extents)
    by_tensor = collections.defaultdict(list)
    for job in np.flatnonzero(by_raw):
        by_tensor[tensors[job]].append(job)
    for tensor, own_jobs in by_tensor.items():
        row = rows.select(raw.COLUMNS).slice(tensor, 1).to_pylist()[0]
        errors = _by_raw_tensor(task.segment, row, {casts[which[j]]: peaks[j] for j in own_jobs})
        figures[own_jobs] = [[getattr(error, name) for name in FIGURES] for error in errors]
        caveats[own_jobs] |= [0 if error.exact else Caveat.AT_CAPTURE for error in errors]
    if exact:
        caveats[(caveats > 0) & ~lost] = Caveat.NOT_EXACT
    figures[caveats & UNMEASURED > 0] = 0

    names = {"recipe": [u.scheme for u in casts], "gemm": [u.gemm and u.gemm.value for u in casts]}
    columns = {name: pa.array(values, pa.string()).take(which) for name, values in names.items()}
    return Measured(tensors, columns | {"delayed": pa.array(delayed)}, figures, caveats)


def _needed_casts(
    rows: pa.Table, schemes: tuple[Scheme, ...]
) -> tuple[list[OperandCast], np.ndarray, np.ndarray]:
    """List every cast, and the pairs of a tensor and a cast to measure, by rising tensor."""
    kinds = rows.select(["role", "is_operand"])
    groups, floating = Grouping(kinds, kinds.column_names), raw.is_floating(rows)
    casts: dict[OperandCast, int] = {}
    pairs = [np.zeros((0, 2), np.int64)]
    for group, kind in enumerate(pa.table(groups.keys).to_pylist()):
        own = groups.members(group)[floating[groups.members(group)]]
        for cast in casts_for_role(kind["role"], schemes, kind["is_operand"]):
            pairs.append(np.stack([own, np.full_like(own, casts.setdefault(cast, len(casts)))], 1))
    tensors, which = np.concatenate(pairs).T
    order = np.argsort(tensors, kind="stable")
    return list(casts), tensors[order], which[order]


def _captured_rows(rows: pa.Table, casts: list[OperandCast]) -> np.ndarray:
    """For each tensor and cast, find its row of `as_captured`, or -1.

    They are matched by the recipe applied, so a preset can use the errors of a plain recipe.
    """
    errors = pc.list_flatten(rows["errors"]).combine_chunks()
    parents = pc.list_parent_indices(rows["errors"]).to_numpy()
    applied = errors.field("operand_recipe").dictionary_encode()
    names, codes = applied.dictionary.to_pylist(), applied.indices.to_numpy()
    axes = errors.field("axis").fill_null(1).to_numpy()
    found = np.full((len(rows), len(casts)), -1)
    for index, cast in enumerate(casts):
        if cast.recipe.name in names:
            along = axes == cast.axis if cast.recipe.depends_on_axis else True
            same = np.flatnonzero((codes == names.index(cast.recipe.name)) & along)
            found[parents[same], index] = same
    return found


def _is_merged(rows: pa.Table) -> np.ndarray:
    """Find the rows that pool micro-batches. A weight or an import merely lacks their number."""
    unnumbered = rows["micro_batch"].is_null().to_numpy() & rows["source"].is_null().to_numpy()
    changing = pc.not_equal(rows["role"], "weight").to_numpy()
    return unnumbered & changing & rows["direction"].is_valid().to_numpy()


def _extents(
    rows: pa.Table, tensors: np.ndarray, delayed: np.ndarray, peaks: np.ndarray
) -> np.ndarray:
    """Take each job's extent from the statistics, which are exact even for float32."""
    extents = np.zeros((len(tensors), totals.MOMENT_SLOTS))
    slots = {totals.NANS: "nans", totals.INFS: "infs", totals.MAX: "max", totals.NEG_MIN: "min"}
    for slot, name in slots.items():
        extents[:, slot] = rows[name].fill_null(0).to_numpy()[tensors]
    extents[:, totals.NEG_MIN] *= -1
    extents[delayed] = 0
    extents[delayed, totals.MAX] = peaks[delayed]
    return extents


def _by_fingerprint(
    task: SegmentTask,
    rows: pa.Table,
    casts: list[OperandCast],
    tensors: np.ndarray,
    which: np.ndarray,
    extents: np.ndarray,
) -> np.ndarray:
    lowered = [lower(cast.recipe, -1, code) for cast in casts for code in _ENCODINGS]
    encodings = pc.index_in(rows["fingerprint_encoding"], pa.array([e.value for e in _ENCODINGS]))
    job_casts = which * len(_ENCODINGS) + encodings.to_numpy()[tensors]
    errors = fingerprints.errors(task.segment, rows, tensors, job_casts, extents, lowered)
    return np.column_stack([errors[:, : len(KERNEL_FIGURES)], _sizes(rows)[tensors]])


def _by_raw_tensor(
    segment: Segment, row: raw.Row, peaks: dict[OperandCast, float]
) -> tuple[QuantizationStats, ...]:
    """Measure a raw tensor as capture would have. A delayed cast scales by its peak."""
    from numscope.kernels.heads import reduce_heads
    from numscope.kernels.reduction import Reduction

    delayed = [cast for cast in peaks if cast.recipe.scaling is Scaling.DELAYED]
    histories = {cast: history.history_at(cast.recipe, peaks[cast]) for cast in delayed}
    reduce = reduce_heads if raw.has_heads(row) else Reduction
    return tuple(reduce(segment.tensor(row), tuple(peaks), histories).result()[1])
