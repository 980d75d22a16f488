"""Follows a PyTorch training loop without changing it, for health, capture and simulation.

The `clock` counts steps and micro-batches, and the module `stack` knows which layer is running.
Each tells its listeners. `gemms` finds the matrix products among torch's ops, and `adapters`
describe layers that hide theirs. Private torch APIs are used only in `torch_private`.
"""
