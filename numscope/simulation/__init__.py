"""Trains with GEMM operands rounded as low-precision hardware would round them.

The `simulator` listens to the module stack and the step clock. Its torch function `mode` finds each
GEMM as capture does, and puts one of the `replacements` in its place. `calls` hold each one's
recipes, seeds and scales, and `replays` hands the same calls to a checkpoint's second pass.
`adaptive` rolls a diverging run back and raises its precision.
"""
