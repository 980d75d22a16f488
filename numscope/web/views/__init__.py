"""The data of the dashboard's views. Each is one function, and its answer has a bounded size."""

import functools
from dataclasses import dataclass
from typing import Any

from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.non_finite import bad_losses
from numscope.analysis.engine.skipped_steps import skipped_steps
from numscope.analysis.engine.tasks.cache import key_of
from numscope.analysis.registry import Analysis
from numscope.config.options import Option, options_of
from numscope.schema.records import Run
from numscope.store.processes import Processes
from numscope.store.read.store import Store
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
from numscope.web.views.versions import HEARTBEATS, OTHER_RUNS, version_of


@dataclass(frozen=True)
class View(Analysis):
    rows: str = ""
    # It is worked out again, and an open page refreshes, when one of these changes.
    reads: tuple[str, ...] = ("tensors",)
    # The fields of `Filter` that it heeds. Any other is refused, not passed over.
    filters: tuple[str, ...] = (
        "steps",
        "ranks",
        "micro_batches",
        "roles",
        "modules",
        "exclude",
        "attempt",
    )

    @functools.cached_property
    def options(self) -> dict[str, tuple[Option, Any]]:
        unheeded = options_of(Filter).keys() - self.filters - options_of(self.function).keys()
        return {name: own for name, own in super().options.items() if name not in unheeded}

    def version(self, store: Store, run: Run) -> str:
        """A digest that changes whenever the view's answer could."""
        found: list[object] = [version_of(store, run, self.reads)]
        if "tensors" in self.reads:
            # Of the scalars and heartbeats, which change all the time, these alone matter to it.
            unstored = Processes(store._files, run.run).unstored()
            found += [skipped_steps(store, run), bad_losses(store, run)]
            found += [own for own in unstored if own.cause != "running"]
        return key_of(*found)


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
        filters=("steps", "ranks", "modules", "exclude", "attempt"),
    ),
    View("plan", plan, reads=("tensors", "sensitivity"), filters=("steps", "modules")),
    View("plan-file", plan_file, reads=("tensors", "sensitivity"), filters=("steps",)),
    View("schema", schema, reads=()),
)
VIEWS = {view.name: view for view in _ALL}
