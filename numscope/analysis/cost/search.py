"""TRANSITIONAL: import from numscope.analysis.cost.estimate."""

from numscope.analysis.cost.estimate import search_layouts

__all__ = ["search_layouts"]
