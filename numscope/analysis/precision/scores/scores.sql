WITH chosen AS (
    -- A head that runs in chunks has counted all of a micro-batch's tokens by its last one.
    SELECT * REPLACE (
        max(labelled_tokens) OVER (PARTITION BY step, rank, micro_batch, module) AS labelled_tokens
    )
    FROM sensitivity WHERE list_contains($1, step) AND NOT superseded(run, attempt, step)
),
on_rank AS (
    SELECT
        step, rank, module, module_type, layer, product, name, expert, shard, gemm, recipe,
        max(in_features) AS in_features,
        max(out_features) AS out_features,
        count(*) AS calls,
        sum(tokens) AS tokens,
        sum(labelled_tokens) FILTER (call = 0) AS own_tokens,
        sum(score) AS score,
        sum(signal) AS signal,
        avg(error_ratio) AS error_ratio
    FROM chosen GROUP BY ALL
),
-- Data-parallel ranks each give an estimate of the same thing. Shards of a weight add up.
on_step AS (
    SELECT
        step, module, module_type, layer, product, name, expert, shard, gemm, recipe,
        max(in_features) AS in_features,
        max(out_features) AS out_features,
        avg(calls) AS calls,
        avg(tokens) AS tokens,
        avg(own_tokens) AS own_tokens,
        avg(score) AS score,
        avg(signal) AS signal,
        avg(error_ratio) AS error_ratio
    FROM on_rank GROUP BY ALL
),
totals AS (
    SELECT
        step,
        -- Of pipeline stages, only the last can tell which tokens have a label.
        coalesce(min(own_tokens) FILTER (expert IS NULL), max(own_tokens), 1) AS loss_terms,
        nullif(sum(signal) FILTER (gemm = 'fprop'), 0) AS outputs,
        nullif(sum(signal) FILTER (gemm = 'wgrad'), 0) AS gradients
    FROM (
        SELECT
            step, module, name, expert, shard, gemm,
            max(own_tokens) AS own_tokens, max(signal) AS signal
        FROM on_step WHERE product = 'linear' GROUP BY ALL
    )
    GROUP BY step
),
-- A resumed job may score other recipes.
steps AS (
    SELECT recipe, count(DISTINCT step) AS steps FROM on_step SEMI JOIN totals USING (step)
    GROUP BY recipe
)
SELECT
    module, module_type, layer, product, name, expert, shard, gemm, recipe,
    max(in_features) AS in_features,
    max(out_features) AS out_features,
    sum(calls / steps) AS calls,
    sum(tokens / steps) AS tokens,
    sum(CASE WHEN gemm = 'fprop' THEN score * loss_terms / 2 ELSE 0 END / steps) AS loss_gap,
    sum(score / CASE WHEN gemm = 'fprop' THEN outputs ELSE gradients END / steps) AS relative,
    avg(error_ratio) AS error_ratio
FROM on_step JOIN totals USING (step) JOIN steps USING (recipe)
GROUP BY ALL
ORDER BY ALL
