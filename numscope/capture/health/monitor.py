"""Gathers each step's numbers on the training thread, and has them judged once they arrive."""

import functools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from numscope.capture import placement, torch_private
from numscope.capture.adapters import FusedAttention
from numscope.capture.health import origins
from numscope.capture.health.alarm import Alarm
from numscope.capture.health.clipping import CLIPPING
from numscope.capture.health.figures import DTYPES
from numscope.capture.health.gradients import Gradients
from numscope.capture.health.judge import DIVERGED, Judge
from numscope.capture.health.pulse import Pulse
from numscope.capture.health.report import Report
from numscope.capture.health.throughput import Work
from numscope.capture.health.triggers import Triggers
from numscope.capture.health.watch import Watch
from numscope.capture.identity import Identity
from numscope.capture.layers import Layers
from numscope.capture.optimizers import last_updated, own_count, parameters_of
from numscope.capture.outbox import Outbox
from numscope.capture.views import scalar_copy
from numscope.capture.visits import MicroBatch
from numscope.config.settings import Settings
from numscope.schema.records import Event

if TYPE_CHECKING:
    from numscope.store.live_status import LiveStatus

SAMPLED_VALUES = 4096
# After these notices, some products go uncounted.
_HIDDEN_PRODUCTS = ("graph_not_captured", "fused_not_captured", "no_step_end")


class Monitor:
    def __init__(
        self,
        chunks: Sequence[nn.Module],
        settings: Settings,
        identity: Identity,
        outbox: Outbox,
    ) -> None:
        self._settings, self._identity, self._outbox = settings, identity, outbox
        self.watch, self.triggers = Watch(settings, outbox.faults), Triggers()
        self.alarm = Alarm(settings, identity, outbox)
        self.pulse = Pulse(settings, identity, outbox, self.triggers)
        self._whole = functools.cache(lambda: placement.holds_whole(chunks, identity.world_size))
        self._judge: Judge | None = None
        self._report = Report(identity.attempt, 0)
        self._waiting, self._logs_loss = deque[Report](), False
        self._batch: MicroBatch | None = None
        self._optimizers: set[int] = set()
        self._unscaled: set[int] = set()
        self.work, self._counted = Work(), Work()
        self._began = self._ended = time.perf_counter()
        self._open = self._sees_products = self._copies = False
        self._clipping = outbox.faults.guarded(self._before_clipping)
        if settings.watch:
            CLIPPING.join(self._clipping)

    def go_live(self, board: "LiveStatus") -> None:
        """Begin to give heartbeats, take requests and share alerts."""
        self.alarm.board = board
        self.pulse.start(board)

    @property
    def has_model_loss(self) -> bool:
        """Whether the model has returned a loss on this step."""
        return bool(self._report.model_losses)

    def number_step(self, step: int) -> None:
        """Scalars may be logged before its first forward pass."""
        self._report = Report(self._identity.attempt, step)

    def begin_step(self, layers: Layers, captured: bool) -> None:
        report, identity, self._open = self._report, self._identity, True
        # The wait for data counts, from the end of the last update.
        self._began = self._ended if self._judge or self._waiting else time.perf_counter()
        report.captured, self.work = captured, Work()
        self._optimizers, self._unscaled = set(), set()
        if self._settings.watch:
            self.watch.begin_step(layers)
            report.log = self.watch.log
            report.gradients = Gradients(
                layers, report.readings, identity.rank, identity.world_size, captured
            )
            if captured:
                self._sees_products = not any(map(_hides_products, layers))

    def begin_pass(self, batch: MicroBatch, arguments: Sequence[Any]) -> None:
        """A micro-batch may enter the model several times, where only its parts are called."""
        if gradients := self._report.gradients:
            gradients.expire()
        if batch is not self._batch:
            self._batch = batch
            self.watch.begin_pass(batch)
            with torch_private.Isolated():
                self.work.add_inputs(arguments)

    def model_returned(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        items = [output]
        if isinstance(output, tuple | list):
            # Without targets, a scalar beside the predictions is an auxiliary loss.
            given = sum(isinstance(x, torch.Tensor) for x in (*args, *kwargs.values()))
            items = list(output) if given > 1 else []
        if isinstance(output, Mapping) or hasattr(output, "loss"):
            items = [output.get("loss") if isinstance(output, Mapping) else output.loss]
        losses = [x for x in items if isinstance(x, torch.Tensor) and not x.dim()]
        if len(losses) == 1 and losses[0].is_floating_point():
            self._report.model_losses.append(self._keep(losses[0]))
            # Transformers' Trainer has each micro-batch divide by the tokens of them all.
            self._report.losses_add_up = kwargs.get("num_items_in_batch") is not None

    def logged(self, name: str, value: torch.Tensor) -> None:
        self._report.logged.add(name)
        if name == "loss":
            self._logs_loss = True
            self._report.logged_losses.append(self._report.readings.add(value))

    def loss_scaled(self, scale: torch.Tensor) -> None:
        if self._report.loss_scale is None:
            self._report.loss_scale = self._keep(scale)

    def unscaled(self, optimizer: Optimizer) -> None:
        if self._report.gradients:
            self._unscaled |= parameters_of(optimizer)

    def scaler_stepped(self, found_inf: Sequence[torch.Tensor]) -> None:
        self._report.found_inf += map(self._keep, found_inf)

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None:
        """`owns`: it holds the model's own parameters, and not copies."""
        if gradients := self._report.gradients:
            chosen = parameters_of(optimizer) if optimizer and owns else None
            with torch_private.Isolated():
                gradients.measure(chosen, self._unscaled)
                if optimizer:
                    gradients.before_update(chosen)

    def after_update(self, optimizer: Optimizer, owns: bool) -> None:
        report = self._report
        if id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            rates = [group.get("lr") for group in optimizer.param_groups]
            report.rates += [self._keep(rate) for rate in rates if rate is not None]
            if report.weight_sample is None and not self._settings.watch:
                self._sample_weight(optimizer)
        if (count := own_count(optimizer)) is not None:
            report.optimizer_steps.append(self._keep(count))
        if report.gradients:
            chosen = parameters_of(optimizer) if owns else None
            with torch_private.Isolated():
                # A GradScaler may have skipped the optimizer.
                report.gradients.measure(chosen, self._unscaled)
                if owns:
                    report.gradients.after_update(chosen)
        self._copies = not owns
        report.updated, self._ended = True, time.perf_counter()

    def end_step(self, whole: bool = True) -> None:
        """`whole`: it has run to its end, and was not cut short."""
        report, self._report = self._report, Report(self._report.attempt, self._report.step)
        with torch_private.Isolated():
            if self._open and report.gradients:
                if report.updated and self._copies:
                    # Master weights have been copied back by now.
                    report.gradients.after_update(None)
                report.gradients.finish()
            if self._open and (whole or report.updated):
                self._time(report)
            report.send()
        self._open, report.logs_loss = False, self._logs_loss
        self._waiting.append(report)
        self._judge_arrived(wait=False)

    def settle(self, step_is_over: bool) -> None:
        """Judge all there is, waiting for the device."""
        if step_is_over or not self._open:
            self.end_step(whole=False)
        self._judge_arrived(wait=True)
        if self._open:
            with torch_private.Isolated():
                self._judge_of(self._report).look_ahead(self._report)

    def settle_by(self, deadline: float, step_is_over: bool) -> None:
        """Judge the steps whose numbers arrive by then. The device may be hung."""
        if step_is_over or not self._open:
            self.end_step(whole=False)
        while self._waiting and time.monotonic() < deadline:
            self._judge_arrived(wait=False)
            time.sleep(0.001)

    def check_weights(self, layers: Layers) -> None:
        """As capture closes: all of them, as without `watch` each step reads only a sample."""
        if self._settings.watch or self.alarm.has_sounded(*DIVERGED):
            return
        with torch_private.Isolated():
            name = origins.first_bad_weight(layers)
        if name is not None:
            identity, step = self._identity, self._outbox.step
            message = (
                f"Step {step}: training ended with NaN or inf in {name}. With watch=True, capture "
                "finds where that begins."
            )
            where = identity.attempt, step, identity.rank, time.time()
            self.alarm.sound(Event(*where, "nonfinite_weights", message))

    def detach(self) -> None:
        self.watch.backward.open = False
        if self._settings.watch:
            CLIPPING.leave(self._clipping)

    def _before_clipping(self, clipped: Sequence[torch.Tensor] | None) -> None:
        if gradients := self._report.gradients:
            with torch_private.Isolated():
                chosen = None if clipped is None else gradients.holders_of(clipped)
                gradients.measure(chosen, self._unscaled)

    def _sample_weight(self, optimizer: Optimizer) -> None:
        """A NaN loss makes every gradient NaN, so one row of one weight shows it on any step."""
        with torch_private.Isolated():
            parameter = last_updated(optimizer)
            x = None if parameter is None else placement.local(parameter)
            if x is not None and x.dtype in DTYPES and x.numel() and not placement.is_wrapper(x):
                row = x[0] if x.dim() > 1 else x.reshape(-1)[:SAMPLED_VALUES]
                self._report.weight_sample = self._report.readings.add(row.sum(dtype=torch.float32))

    def _keep(self, number: Any) -> int:
        with torch_private.Isolated():
            return self._report.readings.add(scalar_copy(number, "A scalar"))

    def _time(self, report: Report) -> None:
        self._ended = self._ended if report.updated else time.perf_counter()
        seconds = report.scalars["step_time"] = self._ended - self._began
        self.pulse.step_seconds = seconds
        if self.work.tokens:
            report.scalars["tokens_per_second"] = self.work.tokens / seconds
        if report.captured:
            self._counted = self.work
        hidden = any(map(self._outbox.faults.has_noticed, _HIDDEN_PRODUCTS))
        if self._sees_products and not hidden and (flops := self._counted.flops_of(self.work)):
            report.scalars["tflops"] = flops / seconds / 1e12

    def _judge_arrived(self, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0].arrived):
            report = self._waiting.popleft()
            with torch_private.Isolated():
                self._judge_of(report).judge(report)

    def _judge_of(self, report: Report) -> Judge:
        if self._judge is None or self._judge.attempt != report.attempt:
            parts = self._outbox, self.alarm, self.triggers, self.watch.places, self._whole
            self._judge = Judge(report.attempt, self._settings, self._identity, *parts)
        return self._judge


def _hides_products(layer: Any) -> bool:
    return layer.hides_product or isinstance(layer.adapter, FusedAttention)
