"""From sensitivity scores to a precision plan, and from that to other tools' configs.

`scores` turns a run's rows into each GEMM's damage under each recipe. `unscored` adds the GEMMs
without one. `budgets` says what a recipe costs, and `targets` which choices a tool can express.
`solver` picks among the `options`, `planner` explains that, and `files` and `exports` write it.
`baselines` are the rules of thumb.
"""
