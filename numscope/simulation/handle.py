"""`simulate`, and the handle that it returns."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from numscope.capture.agent import Capture, captures_of
from numscope.capture.layers import chunks_of
from numscope.config.plan import Plan
from numscope.config.plan_file import load_plan
from numscope.config.settings import Settings
from numscope.config.validation import settings_from
from numscope.errors import InputError
from numscope.formats import Recipe
from numscope.simulation.adaptive.controller import Controller
from numscope.simulation.adaptive.options import Options
from numscope.simulation.checks import check_model, check_patterns
from numscope.simulation.choices import Choices
from numscope.simulation.clock import Clock
from numscope.simulation.coverage import Rounded
from numscope.simulation.passes import Passes

_installed: list["Simulation"] = []


def simulate(
    model: nn.Module | Sequence[nn.Module],
    plan: str | os.PathLike[str] | Recipe | Mapping[str, Any] | Plan | None = None,
    *,
    start_step: int = 0,
    first_layer: int | Sequence[int] | None = None,
    **keys: Any,
) -> "Simulation":
    """Round the operands of the model's GEMMs from now on, as low-precision hardware would.

    `model` is a module or a list of pipeline chunks. `plan` is a recipe, a preset, a plan file, a
    DeepSpeed config, or a dict of either. `keys` are a plan's, and override it: `default`,
    `layers`, `exclude`, `products`, `steps`, `weights` and the others in docs/simulation.md.
    `first_layer` says that the model is a pipeline stage, and numbers its layers as in `attach`.
    """
    chunks = chunks_of(model, "simulate")
    naming = settings_from({"start_step": start_step, "first_layer": first_layer})
    return Simulation(chunks, load_plan(plan, keys), naming)


class Simulation:
    """Made by `simulate`. It lasts until `remove`, or the end of a `with` block."""

    def __init__(self, chunks: Sequence[nn.Module], plan: Plan, naming: Settings) -> None:
        self._chunks, self._choices = chunks, Choices(plan)
        self._controller: Controller | None = None
        self._told: weakref.WeakSet[Capture] = weakref.WeakSet()
        self._clock = Clock(chunks, naming.start_step or 0, plan.has_step_ranges)
        try:
            self._passes = Passes(chunks, naming, self._choices, self._clock)
            self._check(is_stage=naming.first_layer is not None)
        except BaseException:
            self._clock.close()
            raise
        # With no hook at all, `none` cannot change a bit.
        if not plan.is_empty:
            self._passes.on_pass = self._tell_captures
            self._passes.install()
        _installed.append(self)

    def step(self) -> None:
        """End the current step. Once it is called, steps are no longer detected."""
        self._clock.by_hand = True
        self._clock.go_to(self._clock.step + 1)

    def coverage(self) -> list[Rounded]:
        """Each product that has run, with what its latest call was rounded by."""
        return self._passes.coverage.listing()

    def state_dict(self) -> dict[str, Any]:
        """The step, which seeds stochastic rounding, and this rank's delayed-scaling histories."""
        return {"step": self._clock.step, "histories": self._passes.ledger.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        step, histories = (
            state.get(key) if isinstance(state, Mapping) else None for key in ("step", "histories")
        )
        if type(step) is not int or step < 0 or not isinstance(histories, Mapping):
            raise InputError("load_state_dict takes what a simulation's state_dict() returned.")
        self._passes.ledger.load_state_dict(histories)
        self._clock.go_to(step)

    def adaptive(
        self, optimizer: Optimizer | Sequence[Optimizer], scheduler: Any = None, **options: Any
    ) -> Controller:
        """Roll back and raise the precision when the loss rises. Call its `update` on every step.

        `options` are `window`, `threshold`, `fallback`, `snapshot_every`, `keep`, `folder` and the
        others in docs/simulation.md.
        """
        if self not in _installed or self._choices.plan.is_empty:
            raise InputError("There is no precision to raise: this simulation rounds nothing.")
        if self._controller and not self._controller._closed:
            raise InputError("This simulation has a controller. Close it before making another.")
        self._controller = Controller(self, optimizer, scheduler, Options.read(options))
        return self._controller

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        if self in _installed:
            _installed.remove(self)
            self._passes.remove()
            self._clock.close()
            if self._controller:
                self._controller.close()

    def __enter__(self) -> "Simulation":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that keeps its handle can still be copied and saved. The copy does nothing."""
        return _removed, ()

    def _check(self, is_stage: bool) -> None:
        layers = self._passes.layers
        for other in _installed:
            if shared := [x for x in layers if id(x.module) in other._passes.layers.by_module]:
                raise InputError(
                    f"{shared[0].name or 'This model'} is already simulated. Call remove() on "
                    "that simulation first, or put both in one plan."
                )
        check_patterns(layers, self._choices, is_stage)
        if not self._choices.plan.is_empty:
            check_model(self._chunks, layers, self._choices, is_stage)

    def _captures(self) -> list[Capture]:
        return captures_of(self._passes.layers.by_module)

    def _tell_captures(self) -> None:
        """Else nothing in the store would tell a simulated run from a plain one."""
        for capture in self._captures():
            if capture not in self._told:
                self._told.add(capture)
                capture._event("simulation", f"Training is simulated. {self._choices.plan}")


def _removed() -> Simulation:
    simulation = Simulation([], Plan(), Settings())
    simulation.remove()
    return simulation
