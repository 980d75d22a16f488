"""Decides after each step: go on, roll back and raise the precision, or return to the low one."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from numscope.errors import InputError, NumscopeError
from numscope.formats import parse_scheme
from numscope.simulation.adaptive.losses import LossWatch
from numscope.simulation.adaptive.options import Options
from numscope.simulation.adaptive.ranks import Ranks
from numscope.simulation.adaptive.shelves import FolderShelf, MemoryShelf
from numscope.simulation.adaptive.snapshots import Snapshots
from numscope.simulation.adaptive.state import TrainingState
from numscope.simulation.adaptive.worst import WorstLayers
from numscope.simulation.checks import some_of

if TYPE_CHECKING:
    from numscope.simulation.handle import Simulation

log = logging.getLogger("numscope")


@dataclass(frozen=True)
class Switch:
    """`kind` is precision_fallback, precision_return, or rollback if the precision stays."""

    kind: str
    step: int
    next_step: int
    # The layers that are raised from now on; None for all.
    layers: tuple[str, ...] | None
    message: str


@dataclass
class _Course:
    """What a rollback must not undo, or it would make the same mistake again."""

    hold: int
    raised: list[str] | None = dataclasses.field(default_factory=list)
    until: int = 0
    # From a return to low precision, for as long as the stay was. A failure there is a relapse.
    probation: tuple[int, int] = (0, 0)
    restored: int | None = None
    non_finite: int = 0


class Controller:
    """Made by `Simulation.adaptive`. `step` is the next step to run; `events` are its switches."""

    def __init__(
        self, simulation: "Simulation", optimizer: Any, scheduler: Any, options: Options
    ) -> None:
        self._simulation, self._options = simulation, options
        self._ranks, self._losses = Ranks(options.group), LossWatch(options)
        self._course = _Course(options.hold)
        self.events: list[Switch] = []
        if options.folder is not None and options.keep < 2 <= self._ranks.count:
            raise InputError(
                "With several ranks, a folder needs keep=2 or more: a kill may catch one rank a "
                "snapshot ahead of another."
            )
        optimizers = [_unwrapped(one) for one in _listed(optimizer)]
        if not optimizers:
            raise InputError("adaptive needs the optimizer, to roll it back with the model.")
        others = [simulation, self._losses, *_listed(scheduler), *options.also]
        self._state = TrainingState(simulation._chunks, optimizers, others)
        folder = options.folder
        shelf = MemoryShelf() if folder is None else FolderShelf(folder, self._ranks.rank)
        self._snapshots = Snapshots(shelf, options.keep, optimizers)
        self._worst = WorstLayers(simulation._passes.ledger, self._ranks, bool(options.worst))
        self._was_by_hand, simulation._clock.by_hand = simulation._clock.by_hand, True
        simulation._choices.fallback = parse_scheme(options.fallback)
        self._closed = False
        try:
            self._begin()
        except BaseException:
            self.close()
            raise

    @property
    def step(self) -> int:
        return self._simulation._clock.step

    def update(self, loss: Any) -> int:
        """Call it last in each step, on every rank. It returns the step to run next.

        After a rollback that is an earlier one, and everything is as it was before that step.
        """
        if self._closed:
            raise InputError("The controller is closed, as is one whose simulation was removed.")
        if self._snapshots.has_one_on_trial:
            # Before ranks meet, so that none gets two snapshots ahead of another.
            self._snapshots.wait()
        value, course = self._ranks.mean(loss), self._course
        verdict, finite = self._losses.observe(value), math.isfinite(value)
        course.non_finite = 0 if finite else course.non_finite + 1
        returned = course.probation[0]
        too_soon = course.raised == [] and 0 < returned < self.step <= returned + self._options.hold
        # Just after a return, the snapshot from then stays the one to go back to. With every layer
        # raised, a high loss is not the precision's doing.
        good = (verdict.good and not too_soon) or (finite and course.raised is None)
        self._snapshots.judge(good)
        self._worst.end_step(verdict.good)
        if verdict.alarm and course.raised is not None:
            self._fall_back(verdict.alarm)
        elif finite or not self._retry(value):
            if course.raised != [] and verdict.calm and self.step + 1 >= course.until:
                self._return()
            self._simulation._clock.go_to(self.step + 1)
            if self.step % self._options.snapshot_every == 0 or self.step == course.probation[0]:
                self._take_snapshot()
        return self.step

    def wait(self) -> None:
        """Return once no snapshot is being copied or written."""
        self._snapshots.wait()

    def close(self) -> None:
        """Finish writing, and leave every layer to the plan. Calling it again does nothing."""
        if not self._closed:
            self._closed, self._simulation._clock.by_hand = True, self._was_by_hand
            self._raise([])
            self._worst.close()
            self._snapshots.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that keeps its controller can still be copied and saved, without it."""
        return type(None), ()

    def _begin(self) -> None:
        held = self._ranks.gather(self._snapshots.steps())
        shared = set.intersection(*map(set, held))
        if any(held) and not self._options.resume:
            raise InputError(
                f"{self._options.folder} holds the snapshots of another run. Pass resume=True to "
                "go on from them, or choose another folder."
            )
        if shared:
            tree = self._snapshots.go_back_to(max(shared))
            if tree["ranks"] != self._ranks.count:
                raise InputError(
                    f"The snapshots in {self._options.folder} are of {tree['ranks']} ranks, and "
                    f"this job has {self._ranks.count}. Resume with as many."
                )
            self._state.restore(tree)
            self._course = _Course(**tree["course"])
            self._raise(self._course.raised)
            for capture in self._simulation._captures():
                capture._go_to_step(self.step, repeated=False)
        elif any(step > self.step for steps in held for step in steps):
            raise InputError(
                f"No step in {self._options.folder} has a snapshot of every rank. Resume with the "
                "same ranks and folders, or choose another folder."
            )
        else:
            self._take_snapshot()
            self._snapshots.judge(good=True)
            self._snapshots.wait()

    def _take_snapshot(self) -> None:
        about = {"ranks": self._ranks.count, "course": dataclasses.asdict(self._course)}
        self._snapshots.take(self.step, self._state.gather() | about)

    def _fall_back(self, alarm: str) -> None:
        course, options = self._course, self._options
        if course.raised == []:
            course.hold = 2 * course.hold if self.step < course.probation[1] else options.hold
        course.until = max(course.until, self.step + 1 + course.hold)
        self._raise(self._worst.widen(course.raised or [], options.worst))
        which = "every layer" if course.raised is None else some_of(course.raised)
        self._roll_back(
            "precision_fallback",
            self._snapshots.steps()[-1],
            f"{alarm}. {options.fallback} takes over in {which} until step {course.until} at least",
        )

    def _retry(self, loss: float) -> bool:
        """After a non-finite loss with every layer raised: the snapshot may have been spoiled."""
        course, steps = self._course, self._snapshots.steps()
        if older := [step for step in steps if course.restored and step < course.restored]:
            self._roll_back("rollback", older[-1], f"the loss is {loss} in the fallback too")
            return True
        if course.non_finite >= self._options.window:
            raise NumscopeError(
                f"On step {self.step} the loss has been {loss} for {course.non_finite} steps in "
                f"{self._options.fallback} too, so precision is not the cause, or the harm is "
                "older than the snapshots. Check the data and learning rate, or raise keep."
            )
        return False

    def _roll_back(self, kind: str, step: int, why: str) -> None:
        self._announce(kind, step, f"{why}. Rolling back to step {step}.")
        self._state.restore(self._snapshots.go_back_to(step))
        self._course.restored, self._course.non_finite = step, 0
        for capture in self._simulation._captures():
            capture._go_to_step(step, repeated=True)

    def _return(self) -> None:
        self._course.probation = self.step + 1, self.step + 1 + self._course.hold
        self._raise([])
        self._announce(
            "precision_return", self.step + 1, "the loss is calm. Low precision returns."
        )

    def _raise(self, layers: list[str] | None) -> None:
        choices, self._course.raised = self._simulation._choices, layers
        choices.all_raised, choices.raised = layers is None, frozenset(layers or ())

    def _announce(self, kind: str, next_step: int, what: str) -> None:
        raised, message = self._course.raised, f"On step {self.step} {what}"
        layers = None if raised is None else tuple(raised)
        self.events.append(Switch(kind, self.step, next_step, layers, message))
        if self._ranks.rank == 0:
            log.warning("numscope: %s", message)
        for capture in self._simulation._captures():
            capture._event(kind, message)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _unwrapped(optimizer: Any) -> Optimizer:
    """Accelerate's and Lightning's wrappers are optimizers with no state of their own."""
    if not isinstance(optimizer, Optimizer) or hasattr(optimizer, "consolidate_state_dict"):
        raise InputError(
            f"Cannot roll a {type(optimizer).__name__} back. adaptive takes a torch.optim "
            "optimizer that holds its own state, or a list of them."
        )
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer
