"""Sends a run's main figures to the loggers that a training loop already has.

`libraries` finds those that `log_to` names, and writes to them, with `tensorboard` for its files.
`publisher` has the figures worked out by another process, as training loads no analysis.
"""
