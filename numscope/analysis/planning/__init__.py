"""Turns sensitivity scores into a precision plan, and a plan into other tools' configs.

`budgets` says what a recipe costs, by the cost model, and `targets` what a tool can express.
`solver` picks among the `alternatives`, `planner` explains its choice, and `files` and `exports`
write it, with its `instructions`. `curve` serves the dashboard's view,
and `baselines` are the rules of thumb.
"""
