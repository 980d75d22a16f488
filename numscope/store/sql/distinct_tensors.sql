WITH latest AS NOT MATERIALIZED (
    SELECT
        *,
        role <> 'weight' AND (shard IS NULL OR placement IS NOT DISTINCT FROM 'local') AS alone
    FROM tensors
    WHERE NOT superseded(run, attempt, step)
)
-- Rows that cannot be copies are spared the sort.
SELECT * FROM latest WHERE alone
UNION ALL
SELECT * FROM latest WHERE NOT alone
QUALIFY 1 = rank() OVER (
    PARTITION BY
        run, step, module, role, name, call, expert, training, shard,
        -- Every micro-batch sees the same weight.
        CASE WHEN role <> 'weight' THEN micro_batch END,
        CASE WHEN shard IS NULL OR contains(placement, 'partial') THEN rank END,
        -- Copies hold equal values. Sums are rounded, as a GPU adds in no fixed order.
        hash(
            numel, zeros, nans, infs, min, max, amin_nonzero,
            TRY_CAST(l1 AS FLOAT), TRY_CAST(l2 AS FLOAT), round(mean / nullif(rms, 0), 7)
        )
    -- Of a weight's copies, one whose values were kept can answer more.
    ORDER BY role = 'weight' AND NOT has_raw, rank, CASE WHEN role = 'weight' THEN tensor_id END
)
