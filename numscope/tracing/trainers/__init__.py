"""Follows trainers that wrap the optimizer: Megatron and DeepSpeed.

They scale the loss, skip updates and spread the reduced gradients over ranks, all where torch's
optimizer hooks cannot see it. A trainer is looked for only if the script has imported it.
"""
