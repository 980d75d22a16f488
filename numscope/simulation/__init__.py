"""Trains with GEMM operands rounded as low-precision hardware would round them.

Module hooks keep a stack of the modules being run (`passes`). A torch function `mode` finds each
GEMM as capture does, and puts one of `gemms` in its place. Each gets a `Call` that fixes its
recipes, noise and scales, and `replays` hands the same calls to a checkpoint's second pass.
`adaptive` rolls a diverging run back and raises its precision.
"""

from numscope.simulation.handle import simulate

__all__ = ["simulate"]
