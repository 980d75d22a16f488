"""Simulates a plan's key `optimizer` around the steps of the user's own, unchanged optimizer.

`updates` rounds the gradients before each step, and the moments and weights after it. `ranks`
rounds each rank's gradient before DDP reduces it.
"""
