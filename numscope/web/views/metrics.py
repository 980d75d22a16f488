"""The figures of a tensor that a heat map can show."""

import statistics
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from numscope.analysis.engine.schemes import captured_recipes, scheme_of
from numscope.config.options import Option
from numscope.errors import InputError, did_you_mean
from numscope.formats import Scheme
from numscope.schema.records import Run
from numscope.store.read.store import Store
from numscope.web.views.versions import remembered


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    worst: Literal["largest", "smallest", "farthest from zero"] = "largest"
    logarithmic: bool = False
    table: Literal["tensors", "format_errors", "statistics"] = "tensors"


_BUILT_IN = {
    Metric("amax", "largest magnitude", logarithmic=True): "amax",
    Metric("rms", "RMS", logarithmic=True): "rms",
    Metric("crest", "largest magnitude / RMS", logarithmic=True): "amax / nullif(rms, 0)",
    Metric("amin_nonzero", "smallest magnitude", "smallest", True): "amin_nonzero",
    Metric("range", "range (binades)"): "log2(amax / nullif(amin_nonzero, 0))",
    Metric("zeros_pct", "zeros (%)"): "100 * zeros / nullif(numel, 0)",
    Metric("non_finite", "NaNs and infs (values)"): "nans + infs",
    Metric("mean", "mean", "farthest from zero"): "mean",
    Metric("std", "standard deviation", logarithmic=True): "std",
    Metric("min", "smallest value", "smallest"): "min",
    Metric("max", "largest value"): "max",
    Metric("l1", "L1 norm", logarithmic=True): "l1",
    Metric("l2", "L2 norm", logarithmic=True): "l2",
    Metric("skewness", "skewness", "farthest from zero"): "skewness",
    Metric("kurtosis", "kurtosis", logarithmic=True): "kurtosis",
    Metric("sqnr_db", "SQNR (dB)", "smallest", table="format_errors"): "sqnr_db",
    Metric("underflow_pct", "underflow (%)", table="format_errors"): "underflow_pct",
    Metric("overflow_pct", "overflow (%)", table="format_errors"): "overflow_pct",
    Metric("subnormal_pct", "subnormal (%)", table="format_errors"): (
        "100 * subnormals / nullif(nonzero, 0)"
    ),
}
_BADNESS = {"largest": "value", "smallest": "-value", "farthest from zero": "abs(value)"}
_OWN = "own:"

MetricName = Annotated[
    str, Option(f"One of {', '.join(m.name for m in _BUILT_IN)}; or own:NAME for a statistic")
]
RecipeName = Annotated[str | None, Option("One measured at capture. Default: the fewest bits")]


@remembered("tensors")
def metrics_of(store: Store, run: Run) -> tuple[Metric, ...]:
    own = store._sql("SELECT DISTINCT name FROM statistics ORDER BY 1 LIMIT 100", None, [run])
    named = (Metric(_OWN + n, n, table="statistics") for n in own["name"].to_pylist())
    return (*_BUILT_IN, *named)


def metric_named(store: Store, run: Run, name: str) -> Metric:
    known = {metric.name: metric for metric in metrics_of(store, run)}
    if name not in known:
        raise InputError(
            f"There is no metric {name[:80]!r}.{did_you_mean(name, known)} "
            f"Choose from {', '.join(known)}."
        )
    return known[name]


def recipe_named(run: Run, typed: str | None) -> str | None:
    """None if the run measured none."""
    if typed is not None:
        return scheme_of(run, typed).name
    names = captured_recipes(run)
    return min(names, key=lambda n: _bits(scheme_of(run, n)), default=None)


def _bits(scheme: Scheme) -> float:
    """Bits per value, as the mean over the six operands of a layer's GEMMs."""
    operands = [recipe for gemm in scheme.gemms for recipe in gemm.operands()]
    return statistics.fmean(recipe.bits_per_value for recipe in operands)


def measured(metric: Metric, recipe: str | None, kept: str) -> tuple[str, list[Any]]:
    """SQL on `chosen` for what `grids` takes, but for labels and columns; and its parameters."""
    place = (
        "tensor_id, module, name, expert, role, step, execution_order, nans + infs > 0 AS broken"
    )
    if metric.table == "tensors":
        rows, parameters = f"SELECT {place}, {_BUILT_IN[metric]} AS value FROM chosen", []
    else:
        own = metric.table == "statistics"
        value, key = ("value", "name") if own else (_BUILT_IN[metric], "recipe")
        joined = f"SELECT tensor_id, {value} AS value FROM {metric.table} WHERE {key} = $1"
        rows = f"SELECT {place}, value FROM chosen JOIN ({joined}) USING (tensor_id)"
        parameters = [metric.label if own else recipe]
    return f"SELECT *, {_BADNESS[metric.worst]} AS badness FROM ({rows} WHERE {kept})", parameters
