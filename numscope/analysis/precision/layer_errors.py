"""The rounding figures that verdicts are made from, in columns: `overflow` by module and role."""

import collections
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from numscope.analysis.engine import Result, Scope
from numscope.analysis.engine.groups import DEFAULT_BY, execution_order
from numscope.analysis.engine.schemes import Recipes
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.analysis.engine.tasks.map_reduce import FAN_IN, MapReduce, SegmentTask
from numscope.analysis.precision.columns import decibels, empty_rows, numbered, positions
from numscope.analysis.precision.measuring.caveats import APPROXIMATE
from numscope.analysis.precision.measuring.totals import ErrorTotals
from numscope.analysis.precision.overflow import Gap, review, split_by_recipe, totals_job
from numscope.errors import InputError
from numscope.formats import Gemm, Scheme, casts_for_role
from numscope.formats.roles import ROLES, role_named

ATTENTION = "attention_core"
ENERGIES = ("signal_energy", "overflow_energy", "underflow_energy", "rounding_energy")
# Totals that are larger than this are merged a recipe at a time, and not in one table.
PIECE_BYTES = 2**22

_WORD = pa.dictionary(pa.int32(), pa.string())
_KEYS = dict.fromkeys(["module", "component", "role", "name", "recipe", "gemm"], _WORD)
_KEYS["rank"] = pa.int32()
# Of most sums it matters only whether they are zero.
_SUMS = dict.fromkeys(["tensors", "unmeasured", "discarded"], pa.int32())
_SUMS |= dict.fromkeys(["cold", "nonzero", "underflows", "overflows"], pa.bool_())
_SUMS |= dict.fromkeys(["signal_energy", "bias_energy"], pa.float64())
_WORST = {"noise": "sqnr", "underflow": "underflow", "overflow": "overflow"}
_WORST["any_non_finite"] = "non_finite"


class Operand(NamedTuple):
    """A role of a layer, as one GEMM reads it, or as all do if `gemm` is None."""

    role: str
    gemm: str | None

    @property
    def gemms(self) -> Collection[str]:
        """The GEMMs that it is about. One scale for a whole tensor serves all that read it."""
        return [self.gemm] if self.gemm else role_named(self.role).gemms

    def __str__(self) -> str:
        return f"{self.role} ({self.gemm})" if self.gemm else self.role


class ErrorRow(NamedTuple):
    """One recipe on one operand of one module. `Overflow` says what the fields mean."""

    # Its places in `modules` and `operands`.
    module: np.int32
    operand: np.int32
    in_attention: bool
    tensors: np.int32
    unmeasured: np.int32
    discarded: np.int32
    exact: bool
    nonzero: bool
    only_underflows: bool
    # Whether it is cast to a 16-bit dtype, whose overflows hardware turns into inf.
    gives_inf: bool
    # Its gain, less 1. It is NaN if that is not known.
    stretch: np.float32
    # The worst of each over single tensors, and that tensor. They are NaN without `tensors`.
    sqnr: float
    sqnr_id: int
    sqnr_step: int
    underflow: float
    underflow_id: int
    underflow_step: int
    overflow: float
    overflow_id: int
    overflow_step: int
    # Whether a tensor had a NaN or an inf, and the earliest that did.
    non_finite: bool
    non_finite_id: int
    non_finite_step: int


@dataclass(frozen=True, kw_only=True)
class LayerErrors(Result):
    gaps: tuple[Gap, ...]
    modules: list[str]
    operands: list[Operand]
    # For each recipe, its `ErrorRow`s: by module, and then in the order of a pass.
    rows: dict[str, np.ndarray]
    # If they were asked for: the `ENERGIES` of each of those rows.
    energies: dict[str, np.ndarray]

    @property
    def has_rows(self) -> bool:
        return any(map(len, self.rows.values()))

    def narrowed(self, modules: Collection[str], roles: Collection[str]) -> "LayerErrors":
        """Keep only these modules, and these roles if any is named."""
        by_module = np.array([module in modules for module in self.modules], bool)
        by_role = np.array([not roles or own.role in roles for own in self.operands], bool)
        if by_module.all() and by_role.all():
            return self
        kept = {
            n: by_module[own["module"]] & by_role[own["operand"]] for n, own in self.rows.items()
        }
        return replace(
            self,
            rows={name: own[kept[name]] for name, own in self.rows.items()},
            energies={name: own[kept[name]] for name, own in self.energies.items()},
        )


@dataclass(frozen=True)
class _CompactTotals(MapReduce):
    """The columns of `totals` that verdicts need, in a third of the memory."""

    totals: ErrorTotals
    with_energies: bool

    @property
    def _sums(self) -> dict[str, pa.DataType]:
        return _SUMS | dict.fromkeys(ENERGIES * self.with_energies, pa.float64())

    def map(self, task: SegmentTask) -> pa.Table:
        rows = self.totals.map(task)
        return self._table(dict(zip(rows.column_names, rows.columns, strict=True)))

    def merge(self, rows: pa.Table) -> pa.Table:
        merged = Grouping(rows, list(_KEYS))
        if len(merged) == len(rows):
            return rows
        columns = merged.keys | merged.reduce(np.add, *self._sums)
        columns |= merged.reduce(np.bitwise_or, "caveats", "non_finite")
        for name in _WORST:
            columns |= merged.largest(name)
        return self._table(columns)

    def _table(self, columns: dict[str, Any]) -> pa.Table:
        types = _KEYS | self._sums | {"caveats": pa.int16(), "non_finite": pa.bool_()}
        for name in _WORST:
            kind = pa.int8() if name == "any_non_finite" else pa.float64()
            types |= {name: kind, f"{name}_step": pa.int64(), f"{name}_id": pa.int64()}
        # The largest count is -1 where every tensor was thrown away.
        columns["non_finite"] = np.asarray(columns["non_finite"]) > 0
        return pa.table({name: columns[name] for name in types}).cast(pa.schema(types))


def mean_gain(rows: np.ndarray) -> float | None:
    """Average the gains of the `ErrorRow`s that rounding changes, each counting alike."""
    rows = rows[(rows["tensors"] > 0) & rows["nonzero"]]
    changed = rows["stretch"][rows["sqnr"] < math.inf]
    gain = 1 + float(changed.sum(dtype=float)) / max(1, len(changed))
    return gain if len(rows) and math.isfinite(gain) else None


def layer_errors(
    scope: Scope,
    recipes: Recipes,
    exact: bool,
    scored: Collection[str] = (),
    with_energies: bool = False,
) -> LayerErrors:
    """Measure what verdicts are made from, also the rows that have no measurement.

    It is refused only if no recipe can be measured, none is among the `scored`, and no miss
    explains that. Its notes leave out what capture missed.
    """
    job = replace(totals_job(scope, recipes, DEFAULT_BY, exact), unrounded=True)
    tables = _totals_by_recipe(scope, _CompactTotals(job, with_energies))
    found = review(scope, job, tables)
    hopeless = len(found.refusals) == len(found.recipes) and not set(scored) & set(found.recipes)
    if found.refusals and hopeless and not scope.completeness.misses:
        raise InputError(found.refusals[0])

    def distinct(name: str) -> set[str]:
        return {value for own in tables.values() for value in own[name].unique().to_pylist()}

    modules, seen = sorted(distinct("module"), key=execution_order(scope.run)), distinct("role")
    roles = [*(role for role in ROLES if role in seen), *sorted(seen.difference(ROLES))]
    operands = [Operand(role, gemm) for role in roles for gemm in (None, *map(str, Gemm))]
    rows, energies = {}, {}
    for recipe in found.recipes:
        rows[recipe], energies[recipe] = empty_rows(ErrorRow, 0), np.zeros((0, len(ENERGIES)))
        if table := tables.pop(recipe, None):
            rows[recipe], order = _error_rows(table, modules, roles)
            schemes = [s for s in job.schemes or job.schedule.composed if s.name == recipe]
            gives_inf = np.array([_gives_inf(recipe, schemes, own) for own in operands])
            rows[recipe]["gives_inf"] = gives_inf[rows[recipe]["operand"]]
            if with_energies:
                energies[recipe] = np.stack([table[name].to_numpy() for name in ENERGIES], 1)[order]
        del table
        pa.default_memory_pool().release_unused()
    return LayerErrors(
        run=scope.run.name,
        steps=scope.steps,
        notes=(*scope.notes, *found.notes, *found.refusals),
        gaps=found.gaps,
        modules=modules,
        operands=operands,
        rows=rows,
        energies=energies if with_energies else {},
    )


def _gives_inf(name: str, schemes: list[Scheme], operand: Operand) -> bool:
    casts = casts_for_role(operand.role, tuple(schemes))
    names = [name, *(cast.recipe.name for cast in casts if cast.gemm == operand.gemm)]
    return any(own.partition(":")[0] in ("fp16", "bf16") for own in names)


def _totals_by_recipe(scope: Scope, job: _CompactTotals) -> dict[str, pa.Table]:
    """Run the job on pieces of the run, each as long as leaves its totals small.

    One merge of all would hold several copies of a table that has millions of rows.
    """
    tasks, size = job.totals.tasks(scope), FAN_IN
    # A piece is a whole branch of the tree of merges, so the next one finds it in the cache.
    while size < len(tasks) and (first := scope.map_reduce(job, tasks[:size])) is not None:
        if first.nbytes > PIECE_BYTES:
            break
        size *= FAN_IN
    pieces: dict[str, list[pa.Table]] = collections.defaultdict(list)

    def merged(tables: list[pa.Table]) -> pa.Table:
        return job.merge(pa.concat_tables(tables).combine_chunks()) if tables[1:] else tables[0]

    for start in range(0, len(tasks), size):
        totals = scope.map_reduce(job, tasks[start : start + size])
        for recipe, table in split_by_recipe(totals).items() if totals else ():
            (own := pieces[recipe]).append(table)
            if 4 * sum(map(len, own[1:])) > len(own[0]):
                own[:] = [merged(own)]
    return {recipe: merged(pieces.pop(recipe)) for recipe in list(pieces)}


def _error_rows(
    table: pa.Table, modules: list[str], roles: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Turn one recipe's totals into sorted `ErrorRow`s. Also return where each came from."""
    module, role = positions(table["module"], modules), positions(table["role"], roles)
    gemm = positions(table["gemm"], [None, *Gemm])
    components, component = numbered(table["component"])
    name, rank = numbered(table["name"])[1], numbered(table["rank"])[1]
    order = np.lexsort((gemm, rank, name, role, component, module))

    def column(name: str) -> np.ndarray:
        return table[name].to_numpy()[order]

    rows = empty_rows(ErrorRow, len(table))
    rows["module"], rows["operand"] = module[order], (role * (1 + len(Gemm)) + gemm)[order]
    rows["in_attention"] = np.array([own == ATTENTION for own in components])[component[order]]
    for count in ("tensors", "unmeasured", "discarded", "nonzero"):
        rows[count] = column(count)
    rows["exact"] = column("caveats") & sum(APPROXIMATE) == 0
    rows["only_underflows"] = column("underflows") & ~column("overflows")
    for stored, own in _WORST.items():
        for trace in ("_id", "_step"):
            rows[own + trace] = column(stored + trace)
    rows["non_finite"] = column("any_non_finite") > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        rows["stretch"] = column("bias_energy") / column("signal_energy")
        figures = {"sqnr": decibels(column("noise"))}
    # Tensors that hold nothing but NaN, inf and zero have no SQNR.
    is_empty = column("non_finite") & (column(ENERGIES[0]) == 0) & (column("noise") == 0)
    figures["sqnr"][is_empty] = math.nan
    for own, values in (figures | {own: column(own) for own in ("underflow", "overflow")}).items():
        rows[own] = np.where(rows["tensors"] > 0, values, math.nan)
    return rows, order
