"""The data of the dashboard's views. Each is one function, and its answer has a bounded size."""

import functools
from dataclasses import dataclass
from typing import Any

from numscope.analysis.filters import Filter
from numscope.analysis.options import Option, options_of
from numscope.analysis.registry import Analysis
from numscope.web.views.compare import compare
from numscope.web.views.experts import experts
from numscope.web.views.formats import formats
from numscope.web.views.health import health
from numscope.web.views.losses import losses
from numscope.web.views.outliers import heads, outliers
from numscope.web.views.overview import overview
from numscope.web.views.plan import plan, plan_file
from numscope.web.views.schema import schema
from numscope.web.views.tensor import tensor
from numscope.web.views.timeline import timeline
from numscope.web.views.verdicts import verdicts
from numscope.web.views.versions import HEARTBEATS, OTHER_RUNS


@dataclass(frozen=True)
class View(Analysis):
    rows: str = ""
    # It is worked out again, and an open page refreshes, when one of these changes.
    reads: tuple[str, ...] = ("tensors",)
    # The fields of `Filter` that it heeds. Any other is refused, not passed over.
    filters: tuple[str, ...] = ("steps", "ranks", "micro_batches", "roles", "modules", "attempt")

    @functools.cached_property
    def options(self) -> dict[str, tuple[Option, Any]]:
        unheeded = options_of(Filter).keys() - self.filters
        return {name: own for name, own in super().options.items() if name not in unheeded}


_ALL = (
    View("overview", overview, reads=("tensors", "events", "sensitivity")),
    View("verdicts", verdicts),
    View("tensor", tensor, reads=("tensors", "events", "watched")),
    View("formats", formats),
    View("timeline", timeline, reads=("tensors", "events", "scalars")),
    View("outliers", outliers),
    View("heads", heads),
    View("experts", experts),
    View("compare", compare),
    View("losses", losses, reads=("scalars", "events", OTHER_RUNS), filters=("steps",)),
    View(
        "health",
        health,
        reads=("tensors", "events", "scalars", "gradients", HEARTBEATS),
        filters=("steps", "ranks", "modules", "attempt"),
    ),
    View("plan", plan, reads=("tensors", "sensitivity"), filters=("steps", "modules")),
    View("plan-file", plan_file, reads=("tensors", "sensitivity"), filters=("steps",)),
    View("schema", schema, reads=()),
)
VIEWS = {view.name: view for view in _ALL}
