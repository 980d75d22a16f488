"""SQL queries for a user to start from."""

from numscope.analysis.engine.schemes import shown_recipe
from numscope.store.read.run import RunReader
from numscope.store.sql.views import sql_text

_EXAMPLES = {
    "The tensors that a recipe hurts most": """\
select module, role, gemm, step, sqnr_db, underflow_pct, tensor_id
from format_errors
where run = {run} and recipe = {recipe}
order by sqnr_db
limit 20""",
    "How much each recipe shrinks values": """\
select recipe, role, avg(gain) as gain, 100 * (1 - avg(gain)) as shrinks_by_pct
from format_errors
where run = {run} and gain is not null
group by all
order by gain
limit 20""",
    "The most peaked inputs": """\
select module, max(amax / rms) as peak_over_rms, arg_max(tensor_id, amax / rms) as tensor_id
from tensors
where run = {run} and role = 'input' and rms > 0
group by module
order by peak_over_rms desc
limit 20""",
    "Each block's largest input, by step": """\
select step, layer, max(amax) as amax
from tensors
where run = {run} and role = 'input'
group by all
order by all""",
    "Tensors with a NaN or an inf": """\
select attempt, step, rank, module, role, nans, infs, tensor_id
from tensors
where run = {run} and nans + infs > 0
order by attempt, step, execution_order
limit 100""",
    "Events": """\
select attempt, step, rank, kind, alert, message
from events
where run = {run}
order by attempt, step, time""",
    "Runs": """\
select run, make_timestamp((created * 1e6)::bigint) as created_utc, world_size
from runs""",
}


def example_queries(run: RunReader) -> dict[str, str]:
    """Queries on this run, by their titles."""
    names = {"run": sql_text(run.name), "recipe": sql_text(shown_recipe(run, None) or "mxfp4")}
    return {title: query.format(**names) for title, query in _EXAMPLES.items()}
