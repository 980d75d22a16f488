"""The error of a GEMM's output, when both of its operands are rounded."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from numscope.analysis.engine import groups, pairs, raw
from numscope.analysis.engine.filters import Filter, items
from numscope.analysis.engine.groups import By, Group, Result
from numscope.analysis.engine.schemes import Recipes, captured_recipes, schemes_of
from numscope.analysis.engine.scope import Scope
from numscope.analysis.engine.tasks.grouping import Grouping, traced
from numscope.analysis.engine.tasks.map_reduce import reduce_pieces
from numscope.analysis.engine.tasks.segment_task import SegmentTask
from numscope.analysis.precision.overflow import Worst
from numscope.analysis.precision.products import PRODUCTS, Product, energies
from numscope.config.options import RunName, checked
from numscope.errors import InputError
from numscope.formats import Scaling, Scheme
from numscope.schema.records import Run, sqnr_db
from numscope.store.read.store import Store

_CALL = ["attempt", "step", "micro_batch", "rank", "module", "call", "expert", "training"]
_COLUMNS = [*_CALL, *groups.FIELDS, "shape", "loss_scale", "nans", "infs"]


@dataclass(frozen=True, kw_only=True)
class GemmError(Group):
    """Against the product of the unrounded operands, both in float64. `role` is the result's."""

    recipe: str
    gemm: str
    products: int
    sqnr_db: float | None
    # The norm of the error over that of the output.
    relative_error: float | None
    # The worst single product, by its left operand.
    lowest_sqnr_db: Worst


@dataclass(frozen=True, kw_only=True)
class GemmErrorResult(Result):
    recipes: tuple[str, ...]
    rows: tuple[GemmError, ...]


@checked
def gemm_error(
    store: Store,
    run: RunName = None,
    *,
    recipes: Recipes = None,
    where: Filter | None = None,
    by: By = groups.DEFAULT_BY,
) -> GemmErrorResult:
    """The error of the output of fprop, dgrad and wgrad, from raw operands."""
    named = Scope(store, run, where, copies=True)
    # Roles and ids choose products, which need their other operand too.
    whole = replace(named.where, roles=None, tensor_ids=None)
    if ids := items(named.where, "tensor_ids"):
        first = store._find(ids[0])[1]
        whole = replace(
            whole, steps=named.steps, attempt=first["attempt"], training=first["training"]
        )
    scope = raw.raw_scope(raw.operand_scope(store, named.run.run, whole, copies=True))
    schemes, notes = _schemes(scope.run, recipes), [*named.notes, *scope.notes]
    kept, roles, skipped = [], items(named.where, "roles"), collections.Counter[str]()
    columns = [*_COLUMNS, f"{scope.discarded} AS discarded"]
    for product, left, right in _products(pairs.located_rows(scope, columns)):
        if (roles and not {product.left, product.right, product.result} & {*roles}) or (
            ids and not {left["tensor_id"], right["tensor_id"]} & {*ids}
        ):
            continue
        if any(row["nans"] or row["infs"] for row in (left, right)):
            skipped["an operand holds NaN or inf"] += 1
        elif left["discarded"] or right["discarded"]:
            skipped["the GradScaler skipped their step"] += 1
        elif not product.fits(left["shape"], right["shape"]):
            skipped["the shapes of their operands do not fit"] += 1
        else:
            kept.append(({**left, "product": PRODUCTS.index(product)}, right))
    notes += [f"{count:,} products are left out: {why}." for why, count in skipped.items()]
    if not kept:
        raise InputError(_why_none(roles, skipped, notes))
    found = reduce_pieces(scope.run, pairs.pieces_of(scope, kept), _Errors(tuple(by), schemes))
    names = [scheme.name for scheme in schemes]
    rows = sorted(
        map(_finished, found.to_pylist() if found else []), key=lambda r: names.index(r.recipe)
    )
    return GemmErrorResult(
        run=scope.run.run,
        steps=tuple(sorted({left["step"] for left, _ in kept})),
        notes=tuple(dict.fromkeys(notes)),
        recipes=tuple(names),
        rows=groups.in_order(rows),
    )


def _why_none(roles: Sequence[str], skipped: Mapping[str, int], notes: list[str]) -> str:
    known = {role for product in PRODUCTS for role in (product.left, product.right, product.result)}
    if roles and not known & {*roles}:
        return f"No GEMM reads or gives {', '.join(roles)}. Choose roles such as input or output."
    if skipped:
        return " ".join(
            ["No product is left to measure.", *notes, "Choose other steps or modules."]
        )
    return " ".join(
        ["No GEMM that is covered has both of its operands stored.", *notes, raw.ADVICE]
    )


def _schemes(run: Run, typed: Recipes) -> tuple[Scheme, ...]:
    schemes = schemes_of(run, captured_recipes(run) if typed is None else typed)
    if typed is None:
        schemes = tuple(s for s in schemes if s.recipes[0].scaling is not Scaling.DELAYED)
    if not schemes:
        raise InputError("Name the recipes to multiply in, such as recipes=mxfp8,mxfp4.")
    raw.refuse_delayed(recipe for scheme in schemes for recipe in scheme.recipes)
    return schemes


def _products(rows: list[dict[str, Any]]) -> Iterator[tuple[Product, raw.Row, raw.Row]]:
    calls: dict[tuple[Any, ...], dict[str, raw.Row]] = collections.defaultdict(dict)
    for row in rows:
        # Only the weight of a plain linear layer has a name that its other roles lack.
        own = row["name"] in (None, f"{row['module']}.weight".lstrip("."))
        kind = row["component"] == "attention_core", None if own else row["name"]
        calls[(*(row[name] for name in _CALL), *kind)][row["role"]] = row
    for call in calls.values():
        for product in PRODUCTS:
            if product.left in call and product.right in call:
                yield product, call[product.left], call[product.right]


@dataclass(frozen=True)
class _Errors:
    by: tuple[str, ...]
    schemes: tuple[Scheme, ...]

    def of_piece(self, piece: SegmentTask) -> pa.Table:
        places, figures = [], []
        for left, right, x, y in pairs.read(piece):
            product = PRODUCTS[left["product"]]
            scale = left["loss_scale"] or right["loss_scale"] or 1
            signal, noises = energies(product, x, y, self.schemes, raw.has_heads(left))
            place = {**left, "role": product.result, "gemm": product.gemm.value}
            place["name"] = left["name"] and right["name"]
            # Each rank's product is judged on its own, so none is a term to keep apart.
            place["rank"] = left["rank"] if "rank" in self.by else None
            for scheme, noise in zip(self.schemes, noises, strict=True):
                places.append(place | {"recipe": scheme.name})
                figures.append((signal / scale**2, noise / scale**2, noise / (signal or math.inf)))
        texts = ("module", "role", "name", "component", "recipe", "gemm")
        names = dict.fromkeys([*self._keys, "step", "tensor_id"])
        schema = pa.schema({name: pa.string() if name in texts else pa.int64() for name in names})
        rows, (signals, errors, ratios) = pa.Table.from_pylist(places, schema), np.array(figures).T
        columns = {name: rows[name] for name in self._keys}
        columns |= {"products": np.ones(len(rows), np.int64), "signal": signals, "noise": errors}
        return self.merge(
            pa.table(columns | traced("ratio", ratios, rows["step"], rows["tensor_id"]))
        )

    def merge(self, rows: pa.Table) -> pa.Table:
        merged = Grouping(rows, self._keys)
        sums = merged.reduce(np.add, "products", "signal", "noise")
        return pa.table(merged.keys | sums | merged.largest("ratio"))

    @property
    def _keys(self) -> list[str]:
        return [*groups.keys_of(self.by), "recipe", "gemm"]


def _finished(row: dict[str, Any]) -> GemmError:
    lowest = -10 * math.log10(row["ratio"]) + 0.0 if row["ratio"] else math.inf
    return GemmError(
        **groups.group_of(row),
        **{name: row[name] for name in ("recipe", "gemm", "products")},
        sqnr_db=sqnr_db(row["signal"], row["noise"]),
        relative_error=math.sqrt(row["noise"] / row["signal"]) if row["signal"] else None,
        lowest_sqnr_db=Worst(lowest, row["ratio_id"], row["ratio_step"]),
    )
