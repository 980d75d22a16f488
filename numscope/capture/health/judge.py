"""Turns a step's report into scalars, gradients, events and triggers."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from numscope.capture.health import origins
from numscope.capture.health.alarm import Alarm
from numscope.capture.health.containment import spreading
from numscope.capture.health.figures import BACKWARD, Figures, Places
from numscope.capture.health.gradients import total_norm
from numscope.capture.health.origins import Origin
from numscope.capture.health.report import Report
from numscope.capture.health.rules import Peaks, Spikes
from numscope.capture.health.triggers import Trigger, Triggers, blocks_around
from numscope.capture.identity import Identity
from numscope.capture.outbox import Outbox
from numscope.config.settings import Settings
from numscope.schema.records import Event, GradientPiece, Record, Scalar, Watched

# An alert that names no layer captures those of so many tensors, which grew the most.
SUSPECTS = 3
# After one of these alerts, weights that are not finite are no news.
DIVERGED = ("nonfinite_loss", "nonfinite_weights")


class Judge:
    """Of one attempt: a rollback starts the rules afresh."""

    def __init__(
        self,
        attempt: int,
        settings: Settings,
        identity: Identity,
        outbox: Outbox,
        alarm: Alarm,
        triggers: Triggers,
        places: Places,
        holds_whole_model: Callable[[], bool],
    ) -> None:
        self.attempt = attempt
        self._settings, self._rules, self._identity = settings, settings.alerts, identity
        self._outbox, self._alarm, self._triggers, self._places = outbox, alarm, triggers, places
        self._holds_whole_model = holds_whole_model
        self._losses = {logged: Spikes(self._rules.loss_spike) for logged in (False, True)}
        self._norms, self._peaks = Spikes(self._rules.gradient_blowup - 1), Peaks()
        self._flight = deque[tuple[int, Figures]](maxlen=settings.watch_history + 1)
        self._suspects: list[str] = []
        self._broken = self._has_stepped = self._alerted = False
        self._skips, self._updates = 0, 0.0
        # Without `watch`, these are the same on every rank, or nearly so.
        first_rank = min(low for low, _ in settings.ranks.spans) if settings.ranks else 0
        self._stores_scalars = bool(settings.watch) or identity.rank == first_rank

    def look_ahead(self, report: Report) -> None:
        """In the middle of a step, only a fault in the forward pass is certain to be one."""
        self._report, self._alerted = report, False
        if report.log and not self._broken:
            figures = report.log.figures()
            forward = spreading(figures, self._places) & ~figures.marked(BACKWARD)
            if origin := origins.first_of(figures, self._places, forward):
                self._flight.append((report.step, figures.worst_of_each_place()))
                self._first_nonfinite(origin)

    def judge(self, report: Report) -> None:
        self._report, values = report, report.readings.values()
        scalars = report.scalars_from(values)
        pieces = self._gradients(values, scalars)
        figures = report.log.figures() if report.log else None
        jump, self._alerted = self._remember(figures) if figures else None, False
        if figures or report.updated:
            self._check_finite(figures, pieces, scalars)
        losses = {False: scalars.get("loss"), True: report.logged_loss(values)}
        for logged, loss in losses.items():
            if loss is not None:
                self._check_loss(loss, self._losses[logged])
        if report.weight_sample is not None and not math.isfinite(values[report.weight_sample]):
            self._note_bad_weights()
        for name in scalars.keys() & {"grad_norm", "local_grad_norm"}:
            self._check_norm(name, scalars[name])
        if jump:
            self._alert(jump)

        self._updates = max([self._updates, *values[report.optimizer_steps]])
        if report.optimizer_steps and self._updates != report.step + 1:
            # A resume finds its step from the count in its checkpoint.
            scalars["optimizer_steps"] = float(self._updates)
        if report.logs_loss and "loss" in scalars:
            # The two may be on different scales, so they never share a series.
            scalars["model_loss"] = scalars.pop("loss")
        where = report.attempt, report.step, self._identity.rank
        records: list[Record] = [
            Scalar(*where, name, value)
            for name, value in scalars.items()
            if name not in report.logged and self._stores_scalars
        ]
        records += [piece for piece in pieces if report.captured or piece.level == "model"]
        self._outbox.put_small(records)

    def _gradients(self, values: np.ndarray, scalars: dict[str, float]) -> list[GradientPiece]:
        report = self._report
        if report.gradients is None:
            return []
        whole, scale = self._holds_whole_model(), scalars.get("loss_scale", 1.0)
        pieces = report.gradients.pieces(values, scale, report.attempt, report.step, whole)
        if pieces:
            norm = total_norm([piece.grad_norm for piece in pieces if piece.level == "model"])
            scalars["grad_norm" if whole else "local_grad_norm"] = norm
        return pieces

    def _remember(self, figures: Figures) -> Event | None:
        """The result is the first jump in a maximum, if there is one."""
        worst = figures.worst_of_each_place()
        self._flight.append((self._report.step, worst))
        # Gradients move with the batch and the loss scale, and have a rule of their own.
        growth = self._peaks.growth(worst.place, worst.amax) * ~worst.marked(BACKWARD)
        largest = np.argsort(-growth, kind="stable")[:SUSPECTS]
        self._suspects = [self._places.all[worst.place[i]].module for i in largest if growth[i]]
        jumped = growth > (self._rules.amax_jump or math.inf)
        # Spare rows jump at will. A jump of real rows shows outside the experts too.
        places = (self._places.all[place] for place in worst.place[jumped])
        is_real = not all(map(self._places.may_hold_padding, places))
        if is_real and not self._broken and not spreading(figures, self._places).any():
            at = int(jumped.argmax())
            module, role, _ = self._places.all[worst.place[at]]
            message = (
                f"the largest magnitude in the {role} of {module or 'the model'} is "
                f"{worst.amax[at]:.4g}, {growth[at]:.3g} times its recent peak."
            )
            where = {"micro_batch": int(worst.micro_batch[at]), "module": module, "role": role}
            self._suspects = [module]
            return self._event("amax_jump", message, execution_order=int(worst.order[at]), **where)
        return None

    def _check_finite(
        self, figures: Figures | None, pieces: list[GradientPiece], scalars: dict[str, float]
    ) -> None:
        forward = first = None
        if figures and figures.bad.any():
            bad = spreading(figures, self._places)
            self._note_contained(figures, bad)
            forward = origins.first_of(figures, self._places, bad & ~figures.marked(BACKWARD))
            first = origins.first_of(figures, self._places, bad)
        in_norms = origins.among_gradients(pieces)
        first = first or in_norms
        if "loss_scale" in scalars and scalars.get("skipped", 1):
            # A scaler expects gradients to overflow, and throws them away.
            lasting = "skipped" in scalars and self._skipped(scalars["loss_scale"], first)
            first = forward or (first if lasting else None)
        elif (
            figures and first and not (forward or in_norms) and self._looks_skipped(figures, first)
        ):
            message = f"gradients overflowed, and seem to have been dropped: {first.description}"
            self._alarm.store(self._event("skipped_step", message, first))
            first = None
        else:
            self._skips, self._has_stepped = 0, True
        if first is None:
            self._broken = False
        elif not self._broken:
            self._first_nonfinite(first)

    def _note_contained(self, figures: Figures, spread: np.ndarray) -> None:
        """Once for each place, as a model that masks a NaN does so on every step."""
        places = self._places
        origin = None if spread.any() else origins.first_of(figures, places, figures.bad)
        if origin is None:
            return
        if origin.place not in places.contained and not places.padded:
            message = f"{origin.description} It reached no result and no weight's gradient."
            self._alarm.store(self._event("contained_nonfinite", message, origin))
        places.contained.update(places.all[place] for place in figures.place[figures.bad])

    def _looks_skipped(self, figures: Figures, first: Origin) -> bool:
        """Megatron and DeepSpeed scale the loss themselves. When they skip an update, all that
        shows is a step whose early passes overflowed and whose last one did not.
        """
        last_pass = figures.micro_batch == figures.micro_batch.max()
        return first.half and not figures.bad[last_pass].any()

    def _skipped(self, scale: float, origin: Origin | None) -> bool:
        """Whether it is past ordinary. At the start, a scaler skips until its scale fits."""
        self._skips += 1
        limit = self._rules.skipped_steps
        lasting = bool(limit) and (scale <= 1 or (self._has_stepped and self._skips >= limit))
        message = f"the GradScaler skipped the update at a loss scale of {scale:g}"
        message += f", for {self._skips} steps in a row" if self._skips > 1 else ""
        message += f": {origin.description}" if origin else "."
        event = self._event("skipped_step", message, origin)
        if self._stores_scalars and not (lasting and self._alarm.sound(event)):
            self._alarm.store(event)
        return lasting

    def _first_nonfinite(self, origin: Origin) -> None:
        self._broken, self._suspects = True, [origin.place.module]
        event = self._event("first_nonfinite", origin.description, origin)
        if not self._alert(event):
            self._alarm.store(event)

    def _check_loss(self, loss: float, spikes: Spikes) -> None:
        if self._broken:
            return
        if not math.isfinite(loss):
            advice = (
                "All watched tensors were finite, so look at the loss function."
                if self._settings.watch
                else "With watch=True, capture finds where that begins."
            )
            self._alert(self._event("nonfinite_loss", f"the loss is {loss}. {advice}"))
        elif self._rules.loss_spike and (level := spikes.level_under(loss)) is not None:
            message = f"the loss is {loss:.4g}, where it has been about {level:.4g}."
            self._alert(self._event("loss_spike", message))

    def _note_bad_weights(self) -> None:
        if not self._alarm.has_sounded(*DIVERGED):
            message = "the weights hold NaN or inf. With watch=True, capture finds the source."
            self._alert(self._event("nonfinite_weights", message))

    def _check_norm(self, name: str, norm: float) -> None:
        if self._rules.gradient_blowup and (level := self._norms.level_under(norm)) is not None:
            what = "the gradient" if name == "grad_norm" else "this rank's share of the gradient"
            message = f"the norm of {what} is {norm:.4g}, where it has been about {level:.4g}."
            self._alert(self._event("gradient_blowup", message))

    def _alert(self, event: Event) -> bool:
        """With the flight recorder's figures, and a capture of the next steps.

        One bad step breaks several rules. Only the first is raised; the others are just stored.
        """
        if not self._alarm.sound(event, quietly=self._alerted):
            return False
        self._alerted = True
        if self._flight:
            self._store_flight()
            if steps := self._settings.trigger_steps:
                self._triggers.add(Trigger(blocks_around(self._suspects or [""]), True, steps))
        return True

    def _store_flight(self) -> None:
        flight, places = list(self._flight), list(self._places.all)
        attempt, rank = self._report.attempt, self._identity.rank
        self._flight.clear()

        def rows() -> list[Record]:
            return [
                Watched(
                    attempt, step, batch, rank, order, min=low, max=high, **places[at]._asdict()
                )
                for step, figures in flight
                for order, at, batch, _, low, high in zip(
                    *(values.tolist() for values in vars(figures).values()), strict=True
                )
            ]

        self._outbox.put_small(rows)

    def _event(self, kind: str, message: str, origin: Origin | None = None, **place: Any) -> Event:
        if origin:
            place = {
                key: getattr(origin, key) for key in ("micro_batch", "execution_order", "inherited")
            }
            place |= {"module": origin.place.module, "role": origin.place.role}
        attempt, step, rank = self._report.attempt, self._report.step, self._identity.rank
        where = f"Step {step}" + (f", rank {rank}" if self._identity.world_size > 1 else "")
        return Event(attempt, step, rank, time.time(), kind, f"{where}: {message}", **place)
