"""Quantized checkpoints, whose weights are stored as codes beside their scales.

`config` reads what a model's folder says of its quantization, `matching` finds each weight's
tensors by their names, and `decoding` applies the scales. Any other layout is refused by name.
"""
