"""TRANSITIONAL: import from numscope.config.specs."""

from numscope.config.specs import ListOf

__all__ = ["ListOf"]
