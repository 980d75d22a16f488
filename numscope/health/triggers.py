"""Asks for captures outside the schedule: after an alert, or on a user's request."""

import dataclasses
import glob
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from numscope.schema.naming import enclosing_block
from numscope.tracing.layers import Layers, matches


@dataclass
class Trigger:
    include: tuple[str, ...]
    raw: bool
    steps: int
    first_step: int = 0


class Triggers:
    def __init__(self) -> None:
        self._waiting: list[Trigger] = []
        # Requests come in on another thread.
        self._lock = threading.Lock()

    def add(self, trigger: Trigger) -> None:
        with self._lock:
            self._waiting.append(trigger)

    def take(self, step: int) -> list[Trigger]:
        with self._lock:
            due = [trigger for trigger in self._waiting if trigger.first_step <= step]
            for trigger in due:
                trigger.steps -= 1
            self._waiting = [trigger for trigger in self._waiting if trigger.steps > 0]
        return due


def widen_selection(layers: Layers, triggers: list[Trigger], scheduled: bool) -> frozenset[str]:
    """Select the triggers' layers, with every role. Return the names of those to keep raw."""
    raw = set()
    for layer in layers:
        concerning = [trigger for trigger in triggers if matches(layer.name, trigger.include)]
        if not concerning:
            layer.selected &= scheduled
            continue
        layer.selected = True
        layer.policy = dataclasses.replace(layer.policy, roles=None, steps=None)
        if any(trigger.raw for trigger in concerning):
            raw.add(layer.name)
            # Norms and activations too, as trouble often begins there.
            layer.boundaries |= not layer.children and not layer.has_matrix
    return frozenset(raw)


def blocks_around(modules: Iterable[str]) -> tuple[str, ...]:
    """Return globs for the numbered block around each module, or else for the module itself."""
    patterns = []
    for module in modules:
        name = glob.escape(enclosing_block(module))
        patterns += [name, f"{name}.*"] if name else ["*"]
    return tuple(dict.fromkeys(patterns))
