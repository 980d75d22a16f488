"""One row of errors for each tensor of a segment and each use of a recipe on it."""

import collections
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine import fingerprints, raw
from numscope.analysis.engine.groups import is_padded, non_finite
from numscope.analysis.engine.schemes import MAX_MANTISSA_BITS, RecipeSchedule
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.analysis.precision.measuring import history
from numscope.analysis.precision.measuring.caveats import MISSING, Caveat
from numscope.formats import OperandCast, Scaling, Scheme, casts_for_role
from numscope.formats.roles import RoleKind, role_names
from numscope.kernels import totals
from numscope.kernels.casts import Cast, lower
from numscope.schema.fingerprint import Encoding
from numscope.schema.records import KERNEL_FIGURES

FIGURES = [*KERNEL_FIGURES, "nonzero", "signal_energy"]
COLUMNS = [*fingerprints.COLUMNS, *raw.COLUMNS, "direction", "tokens", "source", "micro_batch"]
COLUMNS += ["zeros", "nans", "infs", "min", "max", "amax", "l2"]
# What `with_absent` reads.
KINDS = ["module", "component", "dtype", "direction", "tokens", "source"]

UNMEASURED = sum(MISSING)
_ENCODINGS = list(Encoding)


@dataclass(frozen=True)
class Measured:
    """For each row: its tensor, as an index, and the use's `recipe`, `gemm` and whether delayed."""

    tensors: np.ndarray
    uses: dict[str, Any]
    figures: np.ndarray
    caveats: np.ndarray


def as_captured(rows: pa.Table) -> Measured:
    errors = pc.list_flatten(rows["errors"]).combine_chunks()
    uses = {name: errors.field(name) for name in ("recipe", "gemm")}
    uses["delayed"] = pc.starts_with(errors.field("operand_recipe"), "fp8_delayed")
    reason = np.where(uses["delayed"], Caveat.SAMPLED, Caveat.AT_CAPTURE)
    return Measured(
        pc.list_parent_indices(rows["errors"]).to_numpy(),
        uses,
        np.stack(
            [errors.field(name).to_numpy(zero_copy_only=False).astype(float) for name in FIGURES], 1
        ),
        np.where(errors.field("exact"), 0, reason),
    )


def with_absent(found: Measured, rows: pa.Table, schedule: RecipeSchedule) -> Measured:
    """Adds an unmeasured row for each operand that lacks a recipe which capture was to measure."""
    others = pc.is_in(
        rows["role"], pa.array(role_names(RoleKind.RESULT, RoleKind.PARAMETER))
    ).to_numpy()
    operands = ~others & raw.is_multiplied(rows) & raw.is_floating(rows)
    modules = rows["module"].combine_chunks().dictionary_encode()
    asked = [schedule.of_module(module) for module in modules.dictionary.to_pylist()]
    tensors, recipes = [], []
    for name in sorted(set().union(*asked)):
        absent = operands & np.array([name in own for own in asked])[modules.indices.to_numpy()]
        absent[found.tensors[np.asarray(pc.equal(found.uses["recipe"], name), bool)]] = False
        tensors += np.flatnonzero(absent).tolist()
        recipes += [name] * int(absent.sum())
    if not (count := len(tensors)):
        return found
    added = {"recipe": recipes, "gemm": [None] * count, "delayed": [False] * count}
    return Measured(
        np.concatenate([found.tensors, tensors]),
        {k: pa.concat_arrays([own, pa.array(added[k], own.type)]) for k, own in found.uses.items()},
        np.concatenate([found.figures, np.zeros((count, len(FIGURES)))]),
        np.concatenate([found.caveats, np.full(count, Caveat.NOT_CAPTURED)]),
    )


def measure(
    piece: SegmentTask, rows: pa.Table, schemes: tuple[Scheme, ...], exact: bool
) -> Measured:
    """`rows` have `COLUMNS`; `errors`, if those of capture may be used; and any history."""
    uses, tensors, which = _wanted(rows, schemes)
    figures, caveats = np.zeros((len(tensors), len(FIGURES))), np.zeros(len(tensors), np.int64)

    def of_uses(test: Any) -> np.ndarray:
        return np.array([test(use.recipe) for use in uses], bool)[which]

    delayed = of_uses(lambda recipe: recipe.scaling is Scaling.DELAYED)
    open_ = np.ones(len(tensors), bool)
    if "errors" in rows.column_names:
        captured, found = as_captured(rows), _captured_rows(rows, uses)[tensors, which]
        open_ = found < 0
        figures[~open_] = captured.figures[found[~open_]]
        caveats[~open_] = captured.caveats[found[~open_]]

    rounded = fingerprints.is_encoded(rows, Encoding.FP32_TOP16)[tensors]
    padded = is_padded(rows)[tensors]
    scaled = of_uses(lambda recipe: recipe.scaling is not Scaling.NONE)
    doubts = rounded * Caveat.FLOAT32 | padded * Caveat.PADDED
    doubts |= (_is_merged(rows)[tensors] & scaled) * Caveat.MERGED
    obstacle = np.select(
        [
            of_uses(lambda recipe: not recipe.order_free),
            rounded & of_uses(lambda recipe: recipe.grid.mantissa_bits > MAX_MANTISSA_BITS),
        ],
        [Caveat.NEEDS_NEIGHBOURS, Caveat.TOO_FINE],
    )
    true_values = raw.has_true_values(rows)[tensors]
    by_raw = open_ & true_values & ((obstacle > 0) | padded | (exact & rounded))
    by_fingerprint = open_ & ~by_raw & (obstacle == 0)
    lost = open_ & ~by_raw & ~by_fingerprint
    caveats[lost] = (obstacle | rows["has_raw"].to_numpy()[tensors] * Caveat.ROUNDED_RAW)[lost]
    caveats[by_fingerprint] = doubts[by_fingerprint]

    peaks = np.zeros(len(tensors))
    for index, use in enumerate(uses):
        if use.recipe.scaling is Scaling.DELAYED:
            own = open_ & (which == index)
            peaks[own] = rows[history.column_of(use.recipe)].to_numpy()[tensors[own]]
            gaps = rows["gaps"].to_numpy()[tensors] * Caveat.SAMPLED | padded * Caveat.PADDED
            caveats[own] |= gaps[own]
    if (jobs := np.flatnonzero(by_fingerprint)).size:
        extents = _extents(rows, tensors[jobs], delayed[jobs], peaks[jobs])
        figures[jobs] = _by_fingerprint(piece, rows, uses, tensors[jobs], which[jobs], extents)
    by_tensor = collections.defaultdict(list)
    for job in np.flatnonzero(by_raw):
        by_tensor[tensors[job]].append(job)
    for tensor, own_jobs in by_tensor.items():
        row = rows.select(raw.COLUMNS).slice(tensor, 1).to_pylist()[0]
        errors = raw.errors_of(piece.segment, row, {uses[which[j]]: peaks[j] for j in own_jobs})
        figures[own_jobs] = [[getattr(error, name) for name in FIGURES] for error in errors]
        caveats[own_jobs] |= [0 if error.exact else Caveat.AT_CAPTURE for error in errors]
    if exact:
        caveats[(caveats > 0) & ~lost] = Caveat.NOT_EXACT
    figures[caveats & UNMEASURED > 0] = 0

    names = {"recipe": [u.scheme for u in uses], "gemm": [u.gemm and u.gemm.value for u in uses]}
    columns = {name: pa.array(values, pa.string()).take(which) for name, values in names.items()}
    return Measured(tensors, columns | {"delayed": pa.array(delayed)}, figures, caveats)


def _wanted(
    rows: pa.Table, schemes: tuple[Scheme, ...]
) -> tuple[list[OperandCast], np.ndarray, np.ndarray]:
    """Every use; and pairs of a tensor and a use, by rising tensor."""
    kinds = pa.table({"role": rows["role"], "multiplied": raw.is_multiplied(rows)})
    groups, floating = Grouping(kinds, kinds.column_names), raw.is_floating(rows)
    uses: dict[OperandCast, int] = {}
    pairs = [np.zeros((0, 2), np.int64)]
    for group, kind in enumerate(pa.table(groups.keys).to_pylist()):
        own = groups.members(group)[floating[groups.members(group)]]
        for use in casts_for_role(kind["role"], schemes, kind["multiplied"]):
            pairs.append(np.stack([own, np.full_like(own, uses.setdefault(use, len(uses)))], 1))
    tensors, which = np.concatenate(pairs).T
    order = np.argsort(tensors, kind="stable")
    return list(uses), tensors[order], which[order]


def _captured_rows(rows: pa.Table, uses: list[OperandCast]) -> np.ndarray:
    """Tensors × uses: its row of `as_captured`, or -1. A preset can use a plain recipe's."""
    errors = pc.list_flatten(rows["errors"]).combine_chunks()
    parents = pc.list_parent_indices(rows["errors"]).to_numpy()
    applied = errors.field("operand_recipe").dictionary_encode()
    names, codes = applied.dictionary.to_pylist(), applied.indices.to_numpy()
    axes = errors.field("axis").fill_null(1).to_numpy()
    found = np.full((len(rows), len(uses)), -1)
    for index, use in enumerate(uses):
        if use.recipe.name in names:
            axis = 1 if use.axis is None else use.axis
            same = np.flatnonzero((codes == names.index(use.recipe.name)) & (axes == axis))
            found[parents[same], index] = same
    return found


def _is_merged(rows: pa.Table) -> np.ndarray:
    """An unchanged weight is stored once, and an import may just not know its micro-batch."""
    unnumbered = rows["micro_batch"].is_null().to_numpy() & rows["source"].is_null().to_numpy()
    changing = pc.not_equal(rows["role"], "weight").to_numpy()
    return unnumbered & changing & rows["direction"].is_valid().to_numpy()


def _extents(
    rows: pa.Table, tensors: np.ndarray, delayed: np.ndarray, peaks: np.ndarray
) -> np.ndarray:
    """From the rows' statistics, which are of the true values even for float32."""
    extents = np.zeros((len(tensors), totals.MOMENT_SLOTS))
    slots = {totals.NANS: "nans", totals.INFS: "infs", totals.MAX: "max", totals.NEG_MIN: "min"}
    for slot, name in slots.items():
        extents[:, slot] = rows[name].fill_null(0).to_numpy()[tensors]
    extents[:, totals.NEG_MIN] *= -1
    extents[delayed] = 0
    extents[delayed, totals.MAX] = peaks[delayed]
    return extents


def _by_fingerprint(
    piece: SegmentTask,
    rows: pa.Table,
    uses: list[OperandCast],
    tensors: np.ndarray,
    which: np.ndarray,
    extents: np.ndarray,
) -> np.ndarray:
    casts: list[Cast] = [lower(use.recipe, -1, code) for use in uses for code in _ENCODINGS]
    encodings = pc.index_in(rows["fingerprint_encoding"], pa.array([e.value for e in _ENCODINGS]))
    job_casts = which * len(_ENCODINGS) + encodings.to_numpy()[tensors]
    errors = fingerprints.errors(piece.segment, rows, tensors, job_casts, extents, casts)
    nonzero = rows["numel"].to_numpy() - rows["zeros"].to_numpy() - non_finite(rows)
    signal = rows["l2"].to_numpy() ** 2
    return np.column_stack([errors[:, : len(KERNEL_FIGURES)], nonzero[tensors], signal[tensors]])
