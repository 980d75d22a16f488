WITH pieces AS (
    SELECT
        * REPLACE (CASE WHEN contains(placement, 'partial') THEN rank END AS rank),
        numel - nans - infs AS finite,
        std * std AS m2,
        coalesce(skewness * pow(std, 3), 0) AS m3,
        coalesce(kurtosis * pow(std, 4), 0) AS m4
    FROM distinct_tensors
),
totals AS (
    SELECT
        run, step, module, role, name, call, expert, training, rank,
        max(attempt) AS attempt,
        min(layer) AS layer,
        min(component) AS component,
        count(*) AS pieces,
        max(loss_scale) AS loss_scale,
        min(dtype) AS dtype,
        $merged_summary,
        sqrt(sum(l2 * l2)) AS l2,
        nullif(sum(finite), 0) AS n,
        sum(finite * mean) / n AS center,
        list({'n': finite, 'mean': mean, 'm2': m2, 'm3': m3}) AS moments,
        sum(finite * m4) AS own4
    FROM pieces
    GROUP BY run, step, module, role, name, call, expert, training, rank
),
-- Moments are moved to the common mean. Sums of raw powers would cancel when it is large.
shifted AS (
    SELECT *, [{'n': p.n, 'd': p.mean - center, 'm2': p.m2, 'm3': p.m3} FOR p IN moments] AS parts
    FROM totals
)
SELECT
    *,
    center AS mean,
    l2 / sqrt(n) AS rms,
    CASE WHEN max = min THEN 0 ELSE sqrt(list_sum([p.n * (p.m2 + p.d * p.d) FOR p IN parts]) / n)
    END AS std,
    list_sum([p.n * (p.m3 + p.d * (3 * p.m2 + p.d * p.d)) FOR p IN parts])
        / n / nullif(pow(std, 3), 0) AS skewness,
    (own4 + list_sum([p.n * p.d * (4 * p.m3 + p.d * (6 * p.m2 + p.d * p.d)) FOR p IN parts]))
        / n / nullif(pow(std, 4), 0) AS kurtosis
FROM shifted
