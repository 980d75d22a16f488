"""Answers from a store. Each analysis is one function, which Python, the CLI and the API share.

Dask runs one task for each segment, and workers read the store themselves: on this machine's
threads, or on the cluster of an open `distributed.Client`. `engine` says how.
"""

from numscope.analysis.block_loss import block_loss
from numscope.analysis.check import check
from numscope.analysis.choices import delayed_scaling, mx_scaling
from numscope.analysis.compare import compare
from numscope.analysis.cost.estimate import estimate_cost
from numscope.analysis.cost.search import search_layouts
from numscope.analysis.distribution import distribution
from numscope.analysis.drift import drift
from numscope.analysis.filters import Filter
from numscope.analysis.gemm_error import gemm_error
from numscope.analysis.health import health
from numscope.analysis.loss_scale import loss_scale
from numscope.analysis.odd_rank import odd_rank
from numscope.analysis.outliers import outliers
from numscope.analysis.overflow import overflow
from numscope.analysis.planning.exports import export_plan
from numscope.analysis.planning.planner import plan
from numscope.analysis.scaling import scaling
from numscope.analysis.verdicts import Thresholds, verdicts

__all__ = [
    "Filter",
    "Thresholds",
    "block_loss",
    "check",
    "compare",
    "delayed_scaling",
    "distribution",
    "drift",
    "estimate_cost",
    "export_plan",
    "gemm_error",
    "health",
    "loss_scale",
    "mx_scaling",
    "odd_rank",
    "outliers",
    "overflow",
    "plan",
    "scaling",
    "search_layouts",
    "verdicts",
]
