WITH pieces AS (
    SELECT *, count(*) OVER (PARTITION BY run, step, name) AS found
    FROM (
        FROM gradients
        WHERE row_norms IS NOT NULL AND NOT superseded(run, attempt, step)
        QUALIFY 1 = row_number() OVER (PARTITION BY run, step, name, shard ORDER BY rank)
    )
)
-- Where the columns are sharded, a row's pieces add up.
SELECT run, attempt, step, name, token, sqrt(sum(norm::DOUBLE ** 2)) AS grad_norm
FROM (
    SELECT
        run, attempt, step, name,
        first_row + generate_subscripts(row_norms, 1) - 1 AS token,
        unnest(row_norms) AS norm
    FROM pieces
    WHERE found = shards
)
GROUP BY ALL
