SELECT
    t.run, t.step, t.module, t.role, t.name, t.call, t.expert, t.training,
    CASE WHEN contains(t.placement, 'partial') THEN t.rank END AS rank,
    e.recipe, e.operand_recipe, e.axis, e.gemm,
    max(t.attempt) AS attempt,
    min(t.layer) AS layer,
    min(t.component) AS component,
    count(*) AS pieces,
    $merged_errors
FROM distinct_tensors AS t
-- The run and the step let a filter on them reach both sides.
JOIN format_errors AS e ON e.tensor_id = t.tensor_id AND e.run = t.run AND e.step = t.step
GROUP BY ALL
