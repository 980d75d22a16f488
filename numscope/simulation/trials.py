"""TRANSITIONAL: `kl_between` is in `validation`."""

from numscope.simulation.validation import kl_between  # noqa: F401
