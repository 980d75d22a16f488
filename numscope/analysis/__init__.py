"""Answers from a store. Each analysis is one function, which Python, the CLI and the API share.

Dask runs one task for each segment, and workers read the store themselves: on this machine's
threads, or on the cluster of an open `distributed.Client`. `engine` says how. On it stand
`precision`, `distributions`, `comparison`, `monitoring` and `cost`, and on top `planning`.
"""

from numscope.analysis.comparison.compare import compare
from numscope.analysis.comparison.diff.answer import diff
from numscope.analysis.comparison.odd_rank import odd_rank
from numscope.analysis.cost.estimate import estimate_cost, search_layouts
from numscope.analysis.displays import to_pandas
from numscope.analysis.distributions.distribution import distribution
from numscope.analysis.distributions.drift import drift
from numscope.analysis.distributions.outliers import outliers
from numscope.analysis.engine.filters import Filter
from numscope.analysis.monitoring.health import health
from numscope.analysis.planning.exports import export_plan
from numscope.analysis.planning.planner import plan
from numscope.analysis.precision.block_loss import block_loss
from numscope.analysis.precision.check import check
from numscope.analysis.precision.choices import delayed_scaling, mx_scaling
from numscope.analysis.precision.gemm_error import gemm_error
from numscope.analysis.precision.grading.results import Thresholds
from numscope.analysis.precision.loss_scale import loss_scale
from numscope.analysis.precision.optimizer import optimizer
from numscope.analysis.precision.overflow import overflow
from numscope.analysis.precision.real_scales.answer import real_scales
from numscope.analysis.precision.scaling import scaling
from numscope.analysis.precision.verdicts import verdicts

__all__ = [
    "Filter",
    "Thresholds",
    "block_loss",
    "check",
    "compare",
    "delayed_scaling",
    "diff",
    "distribution",
    "drift",
    "estimate_cost",
    "export_plan",
    "gemm_error",
    "health",
    "loss_scale",
    "mx_scaling",
    "odd_rank",
    "optimizer",
    "outliers",
    "overflow",
    "plan",
    "real_scales",
    "scaling",
    "search_layouts",
    "to_pandas",
    "verdicts",
]
