WITH latest AS (
    SELECT
        * EXCLUDE (row_norms),
        bool_or(whole_model) OVER everyone
            OR count(DISTINCT rank) OVER everyone >= world_size AS all_ranks
    FROM (FROM gradients WHERE NOT superseded(run, attempt, step))
    JOIN (SELECT run, world_size FROM runs) USING (run)
    WINDOW everyone AS (PARTITION BY run, step, level)
),
-- One of each set of copies. Experts that ranks hold under one name are told apart by value.
pieces AS (
    SELECT
        run, attempt, step, level, name, module, layer, all_ranks,
        max(shards) AS shards,
        max(numel) AS numel,
        max(grad_norm) AS grad_norm,
        max(zeros) AS zeros,
        max(weight_norm) AS weight_norm,
        max(update_norm) AS update_norm,
        bool_or(sampled) AS sampled,
        -- Copies that differ were never reduced, and terms of a sum have no norm of their own.
        min(grad_norm) >= max(grad_norm) * (1 - 1e-4)
            AND NOT bool_or(coalesce(contains(placement, 'partial'), false)) AS sound
    FROM latest
    GROUP BY
        run, attempt, step, level, name, module, layer, all_ranks,
        CASE WHEN placement = 'local' THEN grad_norm ELSE shard END
),
wholes AS (
    SELECT
        run, attempt, step, level, name, module, layer, all_ranks,
        bool_and(sound) AND coalesce(count(*) = max(shards), all_ranks) AS known,
        sum(numel) AS numel,
        sum(grad_norm ** 2) AS grad_squares,
        -- A step that only some ranks captured has these on those ranks alone.
        CASE WHEN count(zeros) = count(*) THEN sum(zeros) END AS zeros,
        CASE WHEN count(weight_norm) = count(*) THEN sum(weight_norm ** 2) END AS weight_squares,
        CASE WHEN count(update_norm) = count(*) THEN sum(update_norm ** 2) END AS update_squares,
        bool_or(sampled) AS sampled
    FROM pieces
    GROUP BY run, attempt, step, level, name, module, layer, all_ranks
),
levels AS (
    FROM wholes WHERE level = 'parameter'
    UNION ALL
    SELECT * REPLACE ('layer' AS level, NULL AS name, NULL AS module, known AND all_ranks AS known)
    FROM wholes WHERE level = 'parameter' AND layer IS NOT NULL
    UNION ALL
    SELECT * REPLACE (NULL AS name, known AND all_ranks AS known) FROM wholes WHERE level = 'model'
)
SELECT
    run, attempt, step, level, name, module, layer,
    CASE WHEN bool_and(known) THEN sum(numel)::BIGINT END AS numel,
    CASE WHEN bool_and(known) THEN sqrt(sum(grad_squares)) END AS grad_norm,
    CASE WHEN bool_and(known AND zeros IS NOT NULL) THEN sum(zeros)::BIGINT END AS zeros,
    CASE WHEN bool_and(known AND weight_squares IS NOT NULL) THEN sqrt(sum(weight_squares)) END
        AS weight_norm,
    CASE WHEN bool_and(known AND update_squares IS NOT NULL) THEN sqrt(sum(update_squares)) END
        AS update_norm,
    bool_or(sampled) AS sampled
FROM levels
GROUP BY run, attempt, step, level, name, module, layer
