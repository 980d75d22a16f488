"""The GEMMs that ran and have no score, or whose score capture lost on some step."""

from collections.abc import Sequence
from importlib import resources

from numscope.analysis.planning.scores import (
    GEMMS,
    Key,
    Shape,
    Unit,
    in_model_order,
    load_scores,
)
from numscope.config.values import Numbers
from numscope.schema.naming import describe
from numscope.schema.records import Run
from numscope.store.read.store import Store


def load_all_units(store: Store, run: Run, steps: Numbers | None = None) -> list[Unit]:
    """Every GEMM that is known to have run. `Unit.unscored` marks those that cannot be judged."""
    scored, chosen = load_scores(store, run, steps)
    units = {unit.key: unit for unit in scored}
    modules = {unit.key.module for unit in scored}
    gaps = {row["module"]: row for row in _rows(store, run, "gaps.sql", chosen)}
    for unit in scored:
        if gap := gaps.get(unit.key.module):
            unit.unscored = f"its score is missing on step {gap['step']}"
            # It ran on the steps without scores too, which its mean size took for zeros.
            factor = len(chosen) / (len(chosen) - gap["empty_steps"])
            unit.shapes = {
                weight: shape._replace(calls=shape.calls * factor, tokens=shape.tokens * factor)
                for weight, shape in unit.shapes.items()
            }
    sizes = _rows(store, run, "unscored_sizes.sql", chosen) if gaps.keys() - modules else []
    for module in gaps.keys() - modules:
        failed, backward = gaps[module]["missed"], gaps[module]["backward"]
        reason = "capture missed it" if failed else "it has no score"
        for gemm in GEMMS if failed or backward else GEMMS[:1]:
            key = Key(module, "linear", gemm)
            units[key] = Unit(key, "", describe(module).layer, unscored=reason)
    for row in sizes:
        for gemm in GEMMS if row["module"] not in modules else ():
            if found := units.get(Key(row["module"], "linear", gemm)):
                shape = Shape(*(row[name] for name in Shape._fields))
                found.shapes[row["name"], row["expert"], row["shard"]] = shape
    return in_model_order(units.values())


def _rows(store: Store, run: Run, file: str, steps: Sequence[int]) -> list[dict]:
    query = resources.files(__package__).joinpath(file).read_text()
    return store._sql(query, [list(steps)], [run]).to_pylist()
