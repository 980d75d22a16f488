"""Sends a run's main figures to the loggers that a training loop already has.

`finding` looks for those that `log_to` names, `libraries` and `tensorboard` write to them, and
`publisher` has the figures worked out by another process, as training loads no analysis.
"""
