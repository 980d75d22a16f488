"""`simulate`, and the handle that it returns."""

import gc
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from numscope.config.options import read_keywords
from numscope.config.plan import Plan
from numscope.config.plan_file import load_plan
from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.formats import Recipe, Scheme
from numscope.simulation.adaptive.controller import Controller, Options
from numscope.simulation.coverage import Rounded
from numscope.simulation.simulator import Simulator
from numscope.tracing.layers import model_chunks


def simulate(
    model: nn.Module | Sequence[nn.Module],
    plan: str | os.PathLike[str] | Recipe | Scheme | Mapping[str, Any] | Plan | None = None,
    *,
    start_step: int = 0,
    first_layer: int | Sequence[int] | None = None,
    **keys: Any,
) -> "Simulation":
    """Round the operands of the model's GEMMs from now on, as low-precision hardware would.

    `model` is a module or a list of pipeline chunks. `plan` is a recipe, a preset, a scheme, a
    plan file, a DeepSpeed config, or a dict of either. `keys` are a plan's, and override it:
    `default`, `layers`, `exclude`, `products`, `steps`, `weights`, `optimizer` and the others in
    docs/reference/simulation.md.
    `first_layer` says that the model is a pipeline stage, and numbers its layers as in `attach`.
    """
    chunks = model_chunks(model, "simulate")
    naming = read_keywords(Settings, {"start_step": start_step, "first_layer": first_layer})
    # A rule for each expert makes millions of objects, which the collector would keep scanning.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return Simulation(chunks, load_plan(plan, keys), naming)
    finally:
        if was_collecting:
            gc.enable()


class Simulation:
    """Made by `simulate`. It lasts until `remove`, or the end of a `with` block."""

    def __init__(self, chunks: Sequence[nn.Module], plan: Plan, naming: Settings) -> None:
        self._simulator = Simulator(chunks, plan, naming)
        self._controller: Controller | None = None

    def step(self) -> None:
        """End the current step. Once it is called, steps are no longer detected."""
        self._simulator.clock.advance_by_hand()

    def coverage(self) -> list[Rounded]:
        """List each product that has run, with what its latest call was rounded by."""
        return self._simulator.coverage.listing()

    def state_dict(self) -> dict[str, Any]:
        """Return the step, which seeds stochastic rounding, and this rank's amax histories."""
        return self._simulator.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._simulator.load_state_dict(state)

    def adaptive(
        self, optimizer: Optimizer | Sequence[Optimizer], scheduler: Any = None, **options: Any
    ) -> Controller:
        """Roll back and raise the precision when the loss rises. Call its `update` on every step.

        `options` are `window`, `threshold`, `fallback`, `snapshot_every`, `keep`, `folder` and the
        others in docs/reference/simulation.md.
        """
        if not (self._simulator.stack.is_following and self._simulator.choices.plan.rounds_layers):
            raise InputError("There is no precision to raise: this simulation rounds no layer.")
        if self._controller and not self._controller.closed:
            raise InputError("This simulation has a controller. Close it before making another.")
        self._controller = Controller(self._simulator, optimizer, scheduler, Options.read(options))
        return self._controller

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        self._simulator.remove()
        if self._controller:
            self._controller.close()

    def __enter__(self) -> "Simulation":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that keeps its handle can still be copied and saved. The copy does nothing."""
        return _removed, ()


def _removed() -> Simulation:
    simulation = Simulation([], Plan(), Settings())
    simulation.remove()
    return simulation
