FROM events
WHERE kind = 'first_nonfinite'
QUALIFY 1 = row_number() OVER (PARTITION BY run, attempt ORDER BY $earliness)
