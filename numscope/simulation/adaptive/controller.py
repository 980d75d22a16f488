"""Decides after each step: go on, roll back and raise the precision, or return to the low one."""

import dataclasses
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

from numscope.config.options import read_keywords, setting
from numscope.display.text import list_some
from numscope.errors import InputError, NumscopeError
from numscope.formats import parse_scheme
from numscope.simulation.adaptive.ranks import Ranks, WorstLayers
from numscope.simulation.adaptive.snapshot_storage import SnapshotFolder
from numscope.simulation.adaptive.snapshots import Snapshots
from numscope.simulation.adaptive.state import TrainingState
from numscope.simulation.simulator import Simulator
from numscope.tracing.error_log import log

# The recent loss is the lowest mean over so many windows, so that a slow rise is seen too.
RECENT_WINDOWS = 10
# Low precision returns only below this share of the limit that it was left at.
HYSTERESIS = 0.8
# Past this share of the limit a rise is under way, and the weights may be harmed already.
SUSPECT = 0.5


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


@dataclass(frozen=True)
class Options:
    window: int = setting(5, "The loss is the mean of so many steps", ge=1)
    threshold: float = setting(0.1, "Fall back when it is this much above the recent loss", gt=0)
    level: float | None = setting(None, "Instead, fall back when it is above this level")
    fallback: Literal["bf16", "fp16"] = setting("bf16", "The precision to fall back to")
    hold: int = setting(20, "Stay there for at least so many steps past the failed one", ge=1)
    worst: int | None = setting(
        None, "Raise only so many layers, those with the largest errors. Default: all", ge=1
    )
    snapshot_every: int = setting(1, "Steps between snapshots", ge=1)
    keep: int = setting(2, "Good snapshots to keep", ge=1)
    folder: Any = setting(None, "Keep them in this folder. Default: in the host's memory")
    resume: bool = setting(False, "Begin from the folder's latest snapshot, if it has one")
    also: tuple[Any, ...] = setting(
        (), "More to roll back: a `torch.Generator`, or anything with a `state_dict`", _as_tuple
    )
    group: Any = setting(None, "The process group that decides together. Default: all ranks")

    @staticmethod
    def read(values: Mapping[str, Any]) -> "Options":
        options = read_keywords(Options, values)
        if options.level is not None and values.get("threshold") is not None:
            raise InputError("level takes the place of threshold. Give only one of them.")
        if not isinstance(options.folder, str | os.PathLike | None) or "://" in str(options.folder):
            raise InputError(f"folder must be a path on a disk, not {options.folder!r}.")
        if options.resume and options.folder is None:
            raise InputError("resume needs the folder that holds the snapshots.")
        return options


@dataclass(frozen=True)
class LossCheck:
    # Whether the state that the step began from is sound.
    good: bool
    # Whether the window's mean is well within the limit.
    calm: bool
    # Why the run counts as diverging, if it does.
    alarm: str | None = None


class LossChecker:
    """Tells from each step's loss whether the run is diverging."""

    def __init__(self, options: Options) -> None:
        self._window, self._threshold = options.window, options.threshold
        self._level = options.level
        self._losses: list[float] = []

    def observe(self, loss: float) -> LossCheck:
        if not math.isfinite(loss):
            return LossCheck(False, False, f"the loss is {loss}")
        earlier, window, level = self._losses, self._window, self._level
        self._losses = [*earlier, loss][-RECENT_WINDOWS * window :]
        mean = statistics.fmean(self._losses[-window:])
        if level is not None:
            alarm = f"the mean loss is {mean:.4g}, above the level of {level:.4g}"
            calm = mean <= level - (1 - HYSTERESIS) * abs(level)
            return LossCheck(max(loss, mean) <= level, calm, alarm if mean > level else None)
        if not earlier:
            return LossCheck(True, True)
        starts = range(max(1, len(earlier) - window + 1))
        recent = min(statistics.fmean(earlier[start : start + window]) for start in starts)
        rise, limit = mean - recent, self._threshold * abs(recent)
        return LossCheck(
            good=loss - recent <= limit and rise <= SUSPECT * limit,
            calm=rise <= HYSTERESIS * limit,
            alarm=f"the mean loss has risen from {recent:.4g} to {mean:.4g}"
            if rise > limit
            else None,
        )

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = list(state["losses"])


@dataclass(frozen=True)
class Switch:
    """A change of course: precision_fallback, precision_return, or a plain rollback."""

    kind: str
    step: int
    next_step: int
    # The layers that are raised from now on; None for all.
    layers: tuple[str, ...] | None
    message: str


@dataclass
class _Status:
    """The controller's own state, which a rollback must not undo. Snapshots keep its fields."""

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
        self, simulator: Simulator, optimizer: Any, scheduler: Any, options: Options
    ) -> None:
        self._simulator, self._options = simulator, options
        self._ranks, self._losses = Ranks(options.group), LossChecker(options)
        self._status = _Status(options.hold)
        self.events: list[Switch] = []
        if options.folder is not None and options.keep < 2 <= self._ranks.count:
            raise InputError(
                "With several ranks, a folder needs keep=2 or more: a kill may catch one rank a "
                "snapshot ahead of another."
            )
        optimizers = [_unwrapped(one) for one in _listed(optimizer)]
        if not optimizers:
            raise InputError("adaptive needs the optimizer, to roll it back with the model.")
        others = [simulator, self._losses, *_listed(scheduler), *options.also]
        self._state = TrainingState(simulator.stack.layers.chunks, optimizers, others)
        folder = options.folder
        storage = dict[int, Any]() if folder is None else SnapshotFolder(folder, self._ranks.rank)
        self._snapshots = Snapshots(storage, options.keep, optimizers)
        self._worst = WorstLayers(simulator.state, self._ranks, bool(options.worst))
        self._was_by_hand, simulator.clock.by_hand = simulator.clock.by_hand, True
        simulator.choices.fallback = parse_scheme(options.fallback)
        self.closed = False
        try:
            self._begin()
        except BaseException:
            self.close()
            raise

    @property
    def step(self) -> int:
        return self._simulator.clock.step.number

    def update(self, loss: Any) -> int:
        """Call it last in each step, on every rank. It returns the step to run next.

        After a rollback that is an earlier one, and everything is as it was before that step.
        """
        if self.closed:
            raise InputError("The controller is closed, as is one whose simulation was removed.")
        if self._snapshots.has_pending:
            # Before ranks meet, so that none gets two snapshots ahead of another.
            self._snapshots.wait()
        value, status = self._ranks.mean(loss), self._status
        check, finite = self._losses.observe(value), math.isfinite(value)
        status.non_finite = 0 if finite else status.non_finite + 1
        returned = status.probation[0]
        too_soon = status.raised == [] and 0 < returned < self.step <= returned + self._options.hold
        # Just after a return, the snapshot from then stays the one to go back to. With every layer
        # raised, a high loss is not the precision's doing.
        good = (check.good and not too_soon) or (finite and status.raised is None)
        self._snapshots.keep_if(good)
        self._worst.end_step(check.good)
        if check.alarm and status.raised is not None:
            self._fall_back(check.alarm)
        elif finite or not self._retry(value):
            if status.raised != [] and check.calm and self.step + 1 >= status.until:
                self._return()
            self._simulator.clock.go_to(self.step + 1)
            if self.step % self._options.snapshot_every == 0 or self.step == status.probation[0]:
                self._take_snapshot()
        return self.step

    def wait(self) -> None:
        """Return once no snapshot is being copied or written."""
        self._snapshots.wait()

    def close(self) -> None:
        """Finish writing, and leave every layer to the plan. Calling it again does nothing."""
        if not self.closed:
            self.closed, self._simulator.clock.by_hand = True, self._was_by_hand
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
            self._status = _Status(**tree["course"])
            self._raise(self._status.raised)
            for session in self._simulator.sessions():
                session.go_to_step(self.step, repeated=False)
        elif any(step > self.step for steps in held for step in steps):
            raise InputError(
                f"No step in {self._options.folder} has a snapshot of every rank. Resume with the "
                "same ranks and folders, or choose another folder."
            )
        else:
            self._take_snapshot()
            self._snapshots.keep_if(good=True)
            self._snapshots.wait()

    def _take_snapshot(self) -> None:
        about = {"ranks": self._ranks.count, "course": dataclasses.asdict(self._status)}
        self._snapshots.take(self.step, self._state.gather() | about)

    def _fall_back(self, alarm: str) -> None:
        status, options = self._status, self._options
        if status.raised == []:
            status.hold = 2 * status.hold if self.step < status.probation[1] else options.hold
        status.until = max(status.until, self.step + 1 + status.hold)
        self._raise(self._worst.widen(status.raised or [], options.worst))
        which = "every layer" if status.raised is None else list_some(status.raised)
        self._roll_back(
            "precision_fallback",
            self._snapshots.steps()[-1],
            f"{alarm}. {options.fallback} takes over in {which} until step {status.until} at least",
        )

    def _retry(self, loss: float) -> bool:
        """Roll further back if the fallback's loss is not finite: a snapshot may be spoiled."""
        status, steps = self._status, self._snapshots.steps()
        if older := [step for step in steps if status.restored and step < status.restored]:
            self._roll_back("rollback", older[-1], f"the loss is {loss} in the fallback too")
            return True
        if status.non_finite >= self._options.window:
            raise NumscopeError(
                f"On step {self.step} the loss has been {loss} for {status.non_finite} steps in "
                f"{self._options.fallback} too, so precision is not the cause, or the harm is "
                "older than the snapshots. Check the data and learning rate, or raise keep."
            )
        return False

    def _roll_back(self, kind: str, step: int, why: str) -> None:
        self._announce(kind, step, f"{why}. Rolling back to step {step}.")
        self._state.restore(self._snapshots.go_back_to(step))
        self._status.restored, self._status.non_finite = step, 0
        for session in self._simulator.sessions():
            session.go_to_step(step, repeated=True)

    def _return(self) -> None:
        self._status.probation = self.step + 1, self.step + 1 + self._status.hold
        self._raise([])
        self._announce(
            "precision_return", self.step + 1, "the loss is calm. Low precision returns."
        )

    def _raise(self, layers: list[str] | None) -> None:
        choices, self._status.raised = self._simulator.choices, layers
        choices.all_raised, choices.raised = layers is None, frozenset(layers or ())

    def _announce(self, kind: str, next_step: int, what: str) -> None:
        raised, message = self._status.raised, f"On step {self.step} {what}"
        layers = None if raised is None else tuple(raised)
        self.events.append(Switch(kind, self.step, next_step, layers, message))
        if self._ranks.rank == 0:
            log.warning("numscope: %s", message)
        for session in self._simulator.sessions():
            session.record_event(kind, message)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _unwrapped(optimizer: Any) -> Optimizer:
    """Return the optimizer inside Accelerate's or Lightning's wrapper, which has no state."""
    if not isinstance(optimizer, Optimizer) or hasattr(optimizer, "consolidate_state_dict"):
        raise InputError(
            f"Cannot roll a {type(optimizer).__name__} back. adaptive takes a torch.optim "
            "optimizer that holds its own state, or a list of them."
        )
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer
