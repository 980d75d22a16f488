"""What SQL finds out about a run's scores, from summaries that add up over steps."""

import re
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine.schemes import recipe_schedule
from numscope.analysis.engine.skipped_steps import skipped_steps
from numscope.analysis.engine.tasks.summaries import DISTINCT, step_summary
from numscope.analysis.precision.scores.effect import BIAS_WEIGHT, SWITCH_WEIGHT
from numscope.formats import Gemm
from numscope.schema.records import PROBE_MOVE
from numscope.store.attempts import CURRENT
from numscope.store.read.run import RunReader

# The fitted gains of fprop's estimate: through the loss's curvature, and through later layers'
# inputs. A loss that is no cross-entropy has an unknown scale, so its curvature is capped.
CURVATURE_GAIN, PASSED_ON_GAIN, MAX_CURVATURE = 0.45, 2.7, 300.0
# The gain of the head's dgrad is at most so many times the other layers' gradient energy over its
# own. The true gain is about that ratio in small models, and higher in pretrained ones.
MAX_HEAD_GAIN = 4.0
# For each GEMM, estimated and then not: by what factor its sum over a model may be too low.
# docs/reference/scores.md says what they cover.
MARGINS = {"fprop": (4.0, 4.0), "dgrad": (8.0, 3.0), "wgrad": (1.25, 1.25)}
# With ReLUs, fprop's damage may be 16 times its estimate, of which the `SWITCH_WEIGHT` leaves 5.
# Under an unknown loss, the excess cannot be told to be switches, and has been larger.
RELU_MARGIN, RELU_MARGIN_UNKNOWN_LOSS = 5.0, 32.0
# dgrad's estimate may be this much too low if its error comes from the gradient alone.
GRADIENT_MARGIN = 32.0
# A gradient is lost if rounding leaves less than this share of its energy.
LOST_BELOW = 0.25

# Weighted sums over steps, which become means.
_MEANS = "calls", "tokens", "loss_gap", "damage", "noise", "bias", "most"
_SUMS = *_MEANS, "error_ratio", "error_ratios", "recipe_weight"
_MERGED_SCORES = f"""
    SELECT has_gradients, matrix, gemm, recipe, bool_and(exact) AS exact,
        bool_or(unknown_loss) AS unknown_loss, bool_and(has_noise) AS has_noise,
        {", ".join(f'sum("{name}") AS "{name}"' for name in _SUMS)},
        min(least_kept) AS least_kept,
        arg_min(least_kept_step, (least_kept, least_kept_step)) FILTER (least_kept_step IS NOT NULL)
            AS least_kept_step
    FROM result GROUP BY ALL
"""
_MATRICES = """
    SELECT module, product, name, expert, shard, min(module_type) AS module_type,
        min(layer) AS layer, max(in_features) AS in_features, max(out_features) AS out_features
    FROM {} GROUP BY ALL
"""
_MERGED_GAPS = """
    SELECT module, min(step) AS step, bool_or(missed) AS missed, bool_or(backward) AS backward,
        sum(empty_steps) AS empty_steps
    FROM result GROUP BY module
"""
_MERGED_SIZES = """
    SELECT module, name, expert, shard, sum(calls) AS calls, sum(tokens) AS tokens,
        max(in_features) AS in_features, max(out_features) AS out_features
    FROM result GROUP BY ALL
"""
_ON_STEPS = f"sensitivity WHERE step IN (SELECT step FROM steps) AND {CURRENT}"
_MOST_GEMMS = f"""
    SELECT module, max(gemms) AS gemms FROM (
        SELECT step, module, sum(gemms) AS gemms FROM (
            SELECT step, module, count(*) / count(DISTINCT recipe) AS gemms FROM {_ON_STEPS}
            GROUP BY step, module, expert
        ) GROUP BY ALL
    ) GROUP BY ALL
"""
# scores.sql takes 2 KB a row, unless it has to work on disk. DuckDB misjudges its joins, and would
# build each hash table of the larger side.
_QUERY_ROWS = 2**18
_SETTINGS = {"memory_limit": "200MB", "disabled_optimizers": "join_order,build_side_probe_side"}


def scored_steps(run: RunReader) -> dict[int, bool]:
    """List the steps that have scores, each with whether they can be used."""
    query = f"""SELECT step, attempt, bool_and(isfinite(signal)) AS finite FROM sensitivity
        WHERE {CURRENT} GROUP BY ALL"""
    rows, skipped = step_summary(run, query).to_pydict(), set(skipped_steps(run))
    # A step whose gradients overflowed, even in a parameter without a score, says nothing.
    return {
        step: finite and (attempt, step) not in skipped
        for step, attempt, finite in sorted(zip(*rows.values(), strict=True))
    }


def stored_recipes(run: RunReader) -> list[str]:
    """List the recipes that have any score."""
    rows = step_summary(run, "SELECT DISTINCT recipe FROM sensitivity", DISTINCT)
    return sorted(rows["recipe"].to_pylist())


def score_rows(run: RunReader, weights: Mapping[int, int]) -> pa.Table:
    """Give a row for each weight, GEMM and recipe, with means over the steps of `weights`."""
    on_steps, has_relu = _on_steps(weights), _has_relu(run, max(weights))
    gains = CURVATURE_GAIN, PASSED_ON_GAIN, MAX_CURVATURE, BIAS_WEIGHT
    switches = has_relu, SWITCH_WEIGHT, PROBE_MOVE
    sums = step_summary(
        run,
        _read_sql("scores"),
        _MERGED_SCORES,
        [*gains, _margins(has_relu), LOST_BELOW, MAX_HEAD_GAIN, *switches],
        **on_steps,
        most_rows=_QUERY_ROWS,
        settings=_SETTINGS,
    )
    query = f"""SELECT *, hash(module, product, name, expert, shard) AS matrix
        FROM ({_MATRICES})"""
    matrices = step_summary(run, query.format(_ON_STEPS), query.format("result"), **on_steps)
    # A step on which no weight has a gradient, as with a head of zeros, counts only if all are so.
    counted = pc.field("has_gradients") == bool(pc.any(sums["has_gradients"]).as_py())
    recipes = sums.select(["has_gradients", "recipe", "recipe_weight"])
    recipes = recipes.filter(counted & pc.field("recipe_weight").is_valid())
    # Each batch is freed once it has been read.
    batches, found = (
        sums.to_batches() or [pa.record_batch([[]] * len(sums.schema), sums.schema)],
        [],
    )
    del sums
    names = {
        name: own.dictionary_encode() if own.type == pa.string() else own
        for name in matrices.column_names
        for own in [matrices[name].combine_chunks()]
    }
    coarse = pa.array(_coarser_in_gradients(run), pa.string())
    while batches:
        rows = pa.table(batches.pop()).filter(counted & pc.field("matrix").is_valid())
        found.append(_means(_widened(rows, coarse), names, recipes))
    rows = pa.concat_tables(found)
    switching = pc.and_(pc.equal(rows["gemm"], "fprop"), has_relu)
    return rows.append_column("switches_gradients", switching)


def _has_relu(run: RunReader, step: int) -> bool:
    """Return whether some product's input has many zeros, and otherwise only positive values.

    A squared ReLU has no jump in its gradient, and more unequal values. Of n, the least is about
    1/n² of their RMS, where a ReLU's is 1/n. float16 flushes such values, so there only the squared
    mean over the mean square can tell: for normal inputs it is 0.33, where a ReLU's is 0.64.
    """
    query = """
        SELECT 1 FROM tensors WHERE role = 'input' AND tokens > 0
        AND min = 0 AND amin_nonzero < max AND zeros > 0.2 * numel
        AND (
            (l1 / l2) ** 2 > 0.45 * (numel - zeros)
            OR dtype != 'float16' AND amin_nonzero * (numel - zeros) ** 2 > l2
        ) LIMIT 1
    """
    return bool(run.within((step, step)).rows(query))


def _coarser_in_gradients(run: RunReader) -> list[str]:
    """List the run's schemes whose dgrad has fewer bits for the gradient than for the weight."""
    return [
        scheme.name
        for scheme in recipe_schedule(run).composed
        for gradient, weight in [scheme.of(Gemm.DGRAD).operands()]
        if gradient and (weight is None or gradient.element.bits < weight.element.bits)
    ]


def _widened(sums: pa.Table, recipes: pa.Array) -> pa.Table:
    """Give these recipes' estimates of dgrad the `GRADIENT_MARGIN`."""
    if not len(recipes):
        return sums
    chosen = pc.and_not(pc.equal(sums["gemm"], "dgrad"), sums["exact"])
    chosen = pc.and_(chosen, pc.is_in(sums["recipe"], recipes))
    factors = pc.if_else(chosen, GRADIENT_MARGIN / MARGINS["dgrad"][0], 1.0)
    wider = pc.multiply(sums["most"], factors)
    return sums.set_column(sums.schema.get_field_index("most"), "most", wider)


def _means(sums: pa.Table, matrices: dict[str, pa.Array], recipes: pa.Table) -> pa.Table:
    matrix = pc.index_in(sums["matrix"], matrices["matrix"])
    weight = recipes["recipe_weight"].take(pc.index_in(sums["recipe"], recipes["recipe"]))
    columns = {name: own.take(matrix) for name, own in matrices.items() if name != "matrix"}
    kept = "gemm", "recipe", "exact", "unknown_loss", "has_noise", "least_kept", "least_kept_step"
    columns |= {name: sums[name] for name in kept}
    columns |= {name: pc.divide(sums[name], weight) for name in _MEANS}
    columns["error_ratio"] = pc.divide(sums["error_ratio"], sums["error_ratios"])
    return pa.table(columns)


def score_gaps(run: RunReader, steps: Collection[int]) -> pa.Table:
    """Find each module whose scores are not whole on these steps, and the first such step."""
    # Only misses are judged against other steps.
    most = _most_gemms(run, steps) if run.part_names("missed") else {}
    parameters = list(most), list(most.values())
    return step_summary(run, _read_sql("gaps"), _MERGED_GAPS, parameters, **_on_steps(steps))


def unscored_sizes(run: RunReader, steps: Collection[int], modules: Collection[str]) -> pa.Table:
    """Find the mean sizes of these modules' products, if their tensors show both sizes."""
    query = _read_sql("unscored_sizes")
    sizes = step_summary(run, query, _MERGED_SIZES, [sorted(modules)], **_on_steps(steps))
    for name in ("calls", "tokens"):
        mean = pc.divide(sizes[name], len(steps))
        sizes = sizes.set_column(sizes.schema.get_field_index(name), name, mean)
    return sizes


def layer_use(run: RunReader, steps: Collection[int]) -> pa.Table:
    """Tell of each linear layer and each expert's weight whether it was called, and got tokens."""
    query = f"""
        SELECT module, bool_or(role = 'weight' AND tokens = 0) AS called, bool_or(tokens > 0) AS fed
        FROM tensors WHERE step IN (SELECT step FROM steps) AND {CURRENT} AND training AND (
            role = 'weight' OR role = 'input' AND tokens > 0
            OR role = 'param' AND component = 'routed_expert' AND name LIKE '%weight'
        ) GROUP BY ALL"""
    merge = "SELECT module, bool_or(called) AS called, bool_or(fed) AS fed FROM result GROUP BY ALL"
    return step_summary(run, query, merge, **_on_steps(steps))


def _most_gemms(run: RunReader, steps: Collection[int]) -> dict[str, float]:
    merge = "SELECT module, max(gemms) AS gemms FROM result GROUP BY module"
    rows = step_summary(run, _MOST_GEMMS, merge, **_on_steps(steps))
    return dict(sorted(zip(*rows.to_pydict().values(), strict=True)))


def _on_steps(steps: Collection[int]) -> dict[str, Any]:
    """Make the keywords that give a summary the table `steps`, with any weights as `number`."""
    pairs = sorted((step, steps[step] if isinstance(steps, Mapping) else 1) for step in steps)
    return {"steps": [(pairs[0][0], pairs[-1][0])], "given": {"steps": pairs}}


def _margins(has_relu: bool) -> list[dict[str, Any]]:
    with_relu = {("fprop", False): (RELU_MARGIN, RELU_MARGIN_UNKNOWN_LOSS)} if has_relu else {}
    return [
        {"gemm": gemm, "exact": exact, "too_low": known, "too_low_if_unknown": unknown}
        for gemm, both in MARGINS.items()
        for exact, low in zip((False, True), both, strict=True)
        for known, unknown in [with_relu.get((gemm, exact), (low, low))]
    ]


def _read_sql(name: str) -> str:
    """Read a query without its comments, whose words may be the names of tables."""
    return re.sub(r"--.*", "", resources.files(__package__).joinpath(f"{name}.sql").read_text())
