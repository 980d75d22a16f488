"""Records how a library that already trains in low precision really rounds each GEMM's operands.

`te` and `torchao` read a library's own objects, and say what they found as a `Rounding`. `recorder`
measures that on the operand before rounding, and queues the rows.
"""
