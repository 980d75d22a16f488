-- Each recipe's damage in each GEMM with one weight, summed over `steps` with their weights.
-- $1 and $2 are the two gains of fprop's estimate, and $3 the most curvature of an unknown loss.
-- $4 is the weight of a bias, and $5 lists how far too low scores may be. Under $6 of its energy, a
-- gradient is lost. $7 bounds the head's dgrad. $8 tells whether the model has ReLUs, $9 is the
-- weight of what they switch, and $10 the size of a probe's move. See docs/reference/scores.md.
WITH chosen AS NOT MATERIALIZED (
    SELECT
        *,
        hash(module, product, name, expert, shard) AS matrix,
        probe_score IS NOT NULL OR gemm = 'wgrad' AS exact,
        CASE WHEN gemm = 'dgrad' AND NOT exact THEN 1 / greatest(alignment, 1) ELSE 1 END AS damping,
        coalesce(probe_score, score * damping) AS best
    FROM sensitivity
    WHERE step IN (SELECT step FROM steps) AND NOT superseded(run, attempt, step)
),
calls AS (
    SELECT
        step, matrix, module, layer, product, expert, shard, rank, micro_batch, call,
        max(tokens) AS tokens,
        max(labelled_tokens) AS labelled,
        max(token_weight) AS token_weight,
        max(closeness) AS closeness,
        bool_or(gemm = 'wgrad') AS trained,
        -- Rows of store format 1 have only wgrad's signal.
        coalesce(max(gradient_energy), max(signal) FILTER (gemm = 'wgrad'), 0) AS energy,
        max(gradient_noise) AS noise
    FROM chosen GROUP BY ALL
),
sums AS (
    SELECT
        step, matrix, module, layer, product, expert, shard,
        count(DISTINCT rank) AS ranks,
        count(*) AS calls,
        sum(tokens) AS tokens,
        sum(labelled) FILTER (call = 0) AS labelled,
        max(token_weight) AS token_weight,
        avg(closeness) AS closeness,
        bool_or(trained) AS trained,
        sum(energy) AS energy,
        sum(noise) AS noise
    FROM (
        -- A head that runs in chunks has counted all of a micro-batch's tokens by its last one.
        SELECT * REPLACE (max(labelled) OVER (PARTITION BY step, rank, micro_batch, module) AS labelled)
        FROM calls
    )
    GROUP BY ALL
),
-- The energy of a sum over calls, over the sum of their energies: 1 for pure noise, or one call.
coherences AS (
    SELECT step, matrix, of_what, sum(total ** 2) / nullif(sum(squares), 0) AS coherence
    FROM (
        SELECT step, matrix, of_what, slot, sum(value) AS total, sum(value::DOUBLE ** 2) AS squares
        FROM (
            SELECT step, matrix, of_what, unnest(sketch) AS value, generate_subscripts(sketch, 1) AS slot
            FROM (
                SELECT step, matrix, 'gradient' AS of_what, gradient_sketch AS sketch FROM chosen
                UNION ALL
                SELECT step, matrix, gemm, probe_sketch FROM chosen
            )
            SEMI JOIN (FROM sums WHERE calls > 1) USING (step, matrix)
            WHERE sketch IS NOT NULL
        )
        GROUP BY ALL
    )
    GROUP BY ALL
),
-- Data-parallel ranks average their gradients. Beyond them, tensor parallelism runs copies of the
-- layers that it does not split, unless it gives its ranks other heads or other tokens there.
replicas AS (
    SELECT
        step,
        coalesce(max(ranks) FILTER (split), max(ranks)) AS replicas,
        max(tokens) FILTER (split) AS all_tokens,
        bool_or(split AND regexp_matches(module, 'attn|attention')) AS splits_heads,
        list_contains(list(tokens) FILTER (expert IS NULL AND ranks > most_ranks), all_tokens)
            AS splits_sequences
    FROM (
        SELECT
            *,
            expert IS NULL AND shard > 0 AS split,
            max(ranks) FILTER (expert IS NULL AND shard > 0) OVER (PARTITION BY step) AS most_ranks
        FROM sums WHERE product = 'linear'
    )
    GROUP BY step
),
matrices AS (
    SELECT
        sums.* EXCLUDE (energy, noise),
        replicas,
        closeness IS NOT NULL AND token_weight IS NOT NULL AS is_head,
        CASE
            WHEN product != 'linear' AND splits_heads THEN 1
            WHEN splits_sequences AND (expert IS NOT NULL OR tokens = all_tokens) THEN 1
            ELSE greatest(1, ranks / replicas)
        END AS copies,
        (replicas * copies) ** -2 AS averaged,
        coalesce(found.coherence, 1) AS together,
        averaged * together * sums.energy AS whole,
        CASE WHEN noise IS NOT NULL THEN least(whole, averaged * copies * noise) END AS its_noise
    FROM sums JOIN replicas USING (step)
    LEFT JOIN (FROM coherences WHERE of_what = 'gradient') AS found USING (step, matrix)
),
totals AS (
    SELECT
        step,
        nullif(sum(whole) FILTER (trained), 0) AS of_trained,
        -- An estimate takes frozen layers to stand for the trained ones around them.
        CASE WHEN of_trained IS NOT NULL OR NOT bool_or(trained) THEN nullif(sum(whole), 0) END AS of_all,
        sum(whole) FILTER (is_head) AS of_head,
        greatest(
            0.001, coalesce(sum(its_noise) FILTER (trained) / of_trained, sum(its_noise) / of_all)
        ) AS noise_share,
        -- Of pipeline stages, only the last can tell which tokens have a label.
        coalesce(min(labelled / ranks) FILTER (expert IS NULL), max(labelled / ranks), 1) AS terms,
        -- 1 over the sum of the tokens' squared weights in the loss, which is taken to be a mean.
        max(replicas) / terms / greatest(1 / terms, max(token_weight)) ** 2 AS loss_terms,
        least(
            loss_terms * sum(coalesce(its_noise, whole)), CASE WHEN max(token_weight) IS NULL THEN $3 END
        ) AS curvature,
        -- Near a good fit, another loss's gradient is a small residual, which any error swamps.
        CASE WHEN max(token_weight) IS NULL THEN coalesce(max(closeness) / terms ** 2, 0) END AS swamping,
        coalesce(max(layer) + 2, 1) AS last_depth
    FROM matrices WHERE product = 'linear' GROUP BY step
),
errors AS (
    SELECT
        step, matrix, gemm, recipe, exact,
        sum(score) AS score,
        avg(damping) AS damping,
        sum(best * (1 - coalesce(weight_share + bias_share, 0))) AS from_activations,
        sum(best * coalesce(weight_share, 0)) AS from_weight,
        sum(best * coalesce(bias_share, 0)) AS from_bias,
        sum(sqrt(best * coalesce(bias_share, 0))) ** 2 AS if_all_agree,
        -- A bias that at least half of the calls find adds up over them.
        CASE WHEN avg((outlier_score > 0)::INT) >= 0.5 THEN sum(sqrt(outlier_score)) ** 2
            ELSE sum(outlier_score)
        END AS on_outliers,
        sum(error_ratio * alignment * gradient_energy) AS passed_on,
        sum(tokens) / sum(sampled_tokens) AS stands_for,
        avg(error_ratio) AS error_ratio,
        -- A move of the weights by this share would change the result as much.
        sqrt(avg(error_ratio * alignment)) AS as_move,
        sum(kept_ratio * tokens) / sum(tokens) FILTER (kept_ratio IS NOT NULL) AS kept_ratio
    FROM chosen GROUP BY step, matrix, gemm, recipe, exact
),
-- The energy of the calls' errors when they are added up, and when they are not.
shared_errors AS (
    SELECT
        step, matrix, gemm, recipe, exact,
        sum(total ** 2) AS of_sum,
        sum(squares) AS of_each
    FROM (
        SELECT
            step, matrix, gemm, recipe, exact, slot,
            sum(value * sqrt(damping)) AS total, sum(value::DOUBLE ** 2 * damping) AS squares
        FROM (
            SELECT *, unnest(error_sketch) AS value, generate_subscripts(error_sketch, 1) AS slot
            FROM chosen SEMI JOIN (FROM sums WHERE calls > 1) USING (step, matrix)
        )
        GROUP BY ALL
    )
    GROUP BY step, matrix, gemm, recipe, exact
),
on_step AS (
    SELECT
        *,
        $1 * curvature / of_all AS by_curvature,
        $2 * coalesce(averaged * together * passed_on, error_ratio * whole) / of_all AS by_inputs,
        averaged * CASE
            WHEN exact THEN 1 / of_trained
            WHEN gemm = 'fprop' THEN by_curvature
            WHEN of_trained IS NOT NULL THEN least(
                coalesce(layer + 1, last_depth),
                -- The head's dgrad reaches only the other layers, which may have little gradient.
                CASE WHEN is_head THEN $7 * nullif(of_all - of_head, 0) / nullif(of_head, 0) / damping END
            ) / of_all
        END AS gain,
        gain * copies * from_activations AS averaging,
        gain * from_weight * CASE
            WHEN exact THEN coalesce(probed.coherence, 1) WHEN gemm = 'dgrad' THEN together
            ELSE copies
        END + CASE WHEN exact OR gemm = 'dgrad' THEN 0 ELSE by_inputs END AS staying,
        -- With ReLUs, what a probe finds beyond the estimate is taken to be switched gradients.
        -- Their number grows with the error and not with its square, as a router's score knows.
        CASE
            WHEN $8 AND exact AND gemm = 'fprop' AND swamping IS NULL AND as_move > 0
                AND NOT regexp_matches(module, '(router|gate)$')
            THEN least(1, (averaged * by_curvature * copies * score + by_inputs) / (averaging + staying))
            ELSE 1
        END AS smooth,
        CASE WHEN smooth < 1 THEN (1 - smooth) * $10 / as_move ELSE 0 END AS switched,
        (averaging / noise_share + staying) * (smooth + $9 * switched) AS against_noise,
        coalesce(of_sum - copies * of_each, 0) AS in_common,
        -- Some of that is chance. A false find costs more where few tokens stand for many.
        CASE WHEN gemm = 'wgrad' THEN 1 ELSE least(8, stands_for) END AS doubt,
        in_common - 0.5 * doubt * copies * of_each AS evident,
        greatest(0, evident, least(in_common, if_all_agree - copies * from_bias)) AS across_calls,
        -- One probe can all but miss a bias in a single direction, so this holds with a probe too.
        greatest(gain * (copies * from_bias + across_calls), averaged * on_outliers / of_all) AS bias,
        against_noise + $4 * bias AS weighed,
        NOT exact AND gemm = 'fprop' AND swamping IS NOT NULL AS unknown_loss,
        CASE WHEN unknown_loss THEN 4 * swamping * error_ratio * whole / of_all ELSE 0 END AS at_worst,
        steps.number AS weight,
        -- Calls with a probe and calls without are two rows, of one size.
        if(has_probed_calls AND NOT exact, 0, weight) AS size_weight
    FROM errors JOIN matrices USING (step, matrix) JOIN totals USING (step) JOIN steps USING (step)
    JOIN (SELECT unnest($5, recursive := true)) USING (gemm, exact)
    LEFT JOIN (
        SELECT DISTINCT step, matrix, gemm, recipe, true AS has_probed_calls FROM chosen
        WHERE probe_score IS NOT NULL
    ) USING (step, matrix, gemm, recipe)
    LEFT JOIN shared_errors USING (step, matrix, gemm, recipe, exact)
    LEFT JOIN (SELECT * RENAME (of_what AS gemm) FROM coherences) AS probed USING (step, matrix, gemm)
)
SELECT
    of_trained IS NOT NULL AS has_gradients, matrix, gemm, recipe,
    bool_and(exact) AS exact,
    bool_or(unknown_loss) AS unknown_loss,
    bool_and(its_noise IS NOT NULL) AS has_noise,
    sum(size_weight * calls / ranks) AS calls,
    -- Under expert parallelism, an expert has the tokens of several replicas.
    sum(size_weight * tokens / replicas / copies) AS tokens,
    sum(CASE WHEN gemm = 'fprop' THEN weight * averaged * copies * score * loss_terms / 2 ELSE 0 END) AS loss_gap,
    sum(weight * ((averaging + staying) * (smooth + switched) + bias)) AS damage,
    sum(weight * against_noise) AS noise,
    sum(weight * bias) AS bias,
    sum(weight * (weighed + at_worst) * if(unknown_loss, too_low_if_unknown, too_low)) AS most,
    sum(error_ratio) AS error_ratio,
    count(error_ratio)::DOUBLE AS error_ratios,
    min(kept_ratio) AS least_kept,
    arg_min(step, (kept_ratio, step)) FILTER (kept_ratio < $6) AS least_kept_step
FROM on_step GROUP BY ALL
-- A resumed job may score other recipes, so each has a row with the weight of its own steps.
UNION ALL BY NAME
SELECT of_trained IS NOT NULL AS has_gradients, recipe, sum(number)::DOUBLE AS recipe_weight
FROM (SELECT DISTINCT step, recipe FROM chosen) JOIN totals USING (step) JOIN steps USING (step)
GROUP BY ALL
