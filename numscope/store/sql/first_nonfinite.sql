FROM events
WHERE kind = 'first_nonfinite'
-- The order of `schema.live.earliness`.
QUALIFY 1 = row_number() OVER (
    PARTITION BY run, attempt
    ORDER BY
        step, micro_batch NULLS LAST, $is_backward, inherited, execution_order, rank
)
