"""The shapes that one step of a run recorded, if they are those of a whole model."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from numscope.errors import InputError
from numscope.schema.naming import describe
from numscope.schema.records import Run
from numscope.store.read.store import Store

Row = dict[str, Any]
_OR_A_CONFIG = "or give the model's config.json."
_NARROWING = ("include", "exclude", "ranks", "roles", "skip_padding", "merge_micro_batches")

# The first step that has parameters, and of that each rank's first micro-batch.
_QUERY = """
    WITH chosen AS (
        SELECT step, attempt FROM tensors WHERE role = 'param' ORDER BY step, attempt DESC LIMIT 1
    )
    SELECT rank, module, role, name, call, expert, placement, shard, tokens, dtype, shape, numel,
           min, max, l1
    FROM tensors JOIN chosen USING (step, attempt)
    WHERE role IN ('param', 'param_grad')
       OR (role IN ('weight', 'input', 'query', 'key', 'value') AND training)
    QUALIFY role LIKE 'param%' OR micro_batch = min(
        CASE WHEN role = 'weight' THEN micro_batch END) OVER (PARTITION BY rank)
    ORDER BY rank, execution_order
"""


@dataclass(frozen=True)
class Records:
    # By name; `numel` is that of the whole parameter.
    parameters: dict[str, Row]
    # Of the first rank that ran each layer, in the order in which they ran.
    operands: list[Row]


def refusal(run: Run, problem: str, fix: str) -> InputError:
    return InputError(f"Cannot model run {run.run!r}: {problem}. {fix}, {_OR_A_CONFIG}")


def records_of(store: Store, run: Run) -> Records:
    settings = json.loads(run.config)
    narrowed = [key for key in _NARROWING if settings.get(key)]
    for section in (settings.get("layers") or {}).values():
        narrowed += [f"layers: {key}" for key in ("steps", "roles") if section.get(key)]
    if narrowed:
        problem = f"it was captured with `{narrowed[0]}`, so its shapes may not be the model's"
        raise refusal(run, problem, "Capture one step without that")
    rows = store._sql(_QUERY, None, [run]).to_pylist()
    if not any(row["role"] == "weight" for row in rows):
        problem = "no step has both its parameters and its products"
        raise refusal(run, problem, "Capture a whole training step")
    if len({row["rank"] for row in rows}) < run.world_size:
        problem = f"some of its {run.world_size} ranks did not record its first step"
        raise refusal(run, problem, "Capture every rank into one store")
    for row in rows:
        if row["role"] == "weight" and set((row["placement"] or "replicate").split(",")) != {
            "replicate"
        }:
            problem = f"{row['name']} is cut by tensor or expert parallelism"
            raise refusal(run, problem, "Capture one step with DDP, FSDP or one process")
    _refuse_frozen(run, rows)
    ranks: dict[str, int] = {}
    operands = [
        row
        for row in rows
        if not row["role"].startswith("param")
        and ranks.setdefault(layer_of(row["module"]), row["rank"]) == row["rank"]
    ]
    return Records(_whole_parameters(run, rows), operands)


def layer_of(module: str) -> str:
    """The name as far as its first number."""
    found = re.match(r"(.*?\.)??\d+(?=\.|$)", module)
    return found[0] if found else module


def _whole_parameters(run: Run, rows: list[Row]) -> dict[str, Row]:
    pieces: dict[str, dict[int | None, Row]] = defaultdict(dict)
    for row in rows:
        if row["role"] == "param":
            first = pieces[row["name"]].setdefault(row["shard"], row)
            if any(first[key] != row[key] for key in ("numel", "min", "max")):
                problem = f"ranks hold different values of {row['name']}, as pipeline stages do"
                raise refusal(run, problem, "Capture each stage with `first_layer`")
    return {
        name: next(iter(found.values())) | {"numel": sum(row["numel"] for row in found.values())}
        for name, found in pieces.items()
    }


def _refuse_frozen(run: Run, rows: list[Row]) -> None:
    trained = {row["name"] for row in rows if row["role"] == "param_grad"}
    for row in rows:
        # An expert may have got no token. DeepSpeed shows no gradient at all.
        idle = describe(row["module"]).expert is not None or not trained
        if row["role"] == "param" and row["name"] not in trained and not idle:
            problem = f"{row['name']} got no gradient, and only full training is modelled"
            raise refusal(run, problem, "Capture a step that trains every parameter")
