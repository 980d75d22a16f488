"""Capture under torch.compile.

Compiled code runs untouched. On a captured step, the graph that Dynamo gave the back end is also
replayed op by op, on copies of its inputs, where the taps can see it: once in the forward pass, and
once more with gradients when the real ones reach it. Its records are marked `recomputed`.
"""
