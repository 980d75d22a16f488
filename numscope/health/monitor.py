"""Gathers each step's numbers on the device, and has them checked once they reach the host."""

import functools
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from numscope.config.settings import Settings
from numscope.health.alerter import Alerter, RecordOutput
from numscope.health.checker import DIVERGED, StepChecker
from numscope.health.clipping import CLIPPING
from numscope.health.extremes import DTYPES
from numscope.health.gradients import GradientNorms
from numscope.health.heartbeat import HeartbeatThread
from numscope.health.nonfinite import first_bad_weight
from numscope.health.report import StepReport
from numscope.health.signals.gatherer import SignalGatherer
from numscope.health.signals.operands import OperandSignals
from numscope.health.throughput import StepWork
from numscope.health.triggers import Triggers
from numscope.health.watch.modules import Leave, ModuleWatch
from numscope.schema.jobs import Identity
from numscope.schema.records import Event
from numscope.tracing import torch_private
from numscope.tracing.adapters import AttentionAdapter
from numscope.tracing.calls import MicroBatch
from numscope.tracing.clock import StepListener
from numscope.tracing.gemms import Found
from numscope.tracing.layers import Layer
from numscope.tracing.optimizers import last_updated, parameter_ids, update_count
from numscope.tracing.sharding import holds_whole
from numscope.tracing.stack import Frame, ModuleListener, ModuleStack
from numscope.tracing.tensors import is_wrapper, local, scalar_copy
from numscope.tracing.trainers.hugging_face import ranks_counted_together
from numscope.tracing.trainers.megatron import Megatron, mean_token_loss

if TYPE_CHECKING:
    from numscope.store.live_status import LiveStatus

SAMPLED_VALUES = 4096
# After these notices, some products go uncounted.
_HIDDEN_PRODUCTS = ("graph_not_captured", "fused_not_captured", "no_step_end")


class Monitor(StepListener, ModuleListener):
    def __init__(
        self, stack: ModuleStack, settings: Settings, identity: Identity, output: RecordOutput
    ) -> None:
        self._stack, self._clock, chunks = stack, stack.clock, stack.layers.chunks
        self._settings, self._identity, self._output = settings, identity, output
        self.watch, self.triggers = ModuleWatch(settings, output.errors), Triggers()
        self.alerter = Alerter(settings, identity, output)
        self.operands = OperandSignals(identity, output)
        self.signals = SignalGatherer(stack, settings, identity)
        self.heartbeat = HeartbeatThread(stack, settings, identity, self.triggers)
        self._whole = functools.cache(lambda: holds_whole(chunks, identity.world_size))
        self._checker: StepChecker | None = None
        self._report = StepReport(identity.attempt, 0)
        self._waiting, self._logs_loss = deque[StepReport](), False
        self._batch: MicroBatch | None = None
        self._optimizers: set[int] = set()
        self._unscaled: set[int] = set()
        self.work, self._counted = StepWork(), StepWork()
        self._began = self._ended = time.perf_counter()
        self._open = self._sees_products = self._copies = False
        self._clipping = output.errors.guarded(self._before_clipping)
        if settings.watch:
            CLIPPING.join(self._clipping)

    def go_live(self, live_status: "LiveStatus") -> None:
        """Begin to give heartbeats, take requests and share alerts."""
        self.alerter.live_status = live_status
        self.heartbeat.start(live_status)

    @property
    def has_model_loss(self) -> bool:
        """Whether the model has returned a loss on this step."""
        return bool(self._report.model_losses)

    def wants_passes(self) -> bool:
        return bool(self._settings.watch)

    def step_numbered(self) -> None:
        # Scalars may be logged before the step's first forward pass.
        self._report = StepReport(self._identity.attempt, self._clock.step.number)

    def step_started(self) -> None:
        report, identity, self._open = self._report, self._identity, True
        layers, captured = self._stack.layers, self._clock.step.captured
        # The wait for data counts, from the end of the last update.
        self._began = self._ended if self._checker or self._waiting else time.perf_counter()
        report.captured, self.work = captured, StepWork()
        self._optimizers, self._unscaled = set(), set()
        report.signals = self.signals.begin_step(report.readings)
        if self._settings.watch:
            self.watch.begin_step(layers)
            report.log = self.watch.log
            report.gradients = GradientNorms(
                layers, report.readings, identity.rank, identity.world_size, captured
            )
            if captured:
                self._sees_products = not any(map(_hides_products, layers))

    def step_finished(self) -> None:
        self.end_step(whole=self._clock.has_trained or self._clock.by_hand)

    def pass_began(self, layer: Layer, arguments: Sequence[Any]) -> None:
        if (batch := self._watched_batch()) is None:
            return
        if gradients := self._report.gradients:
            gradients.expire()
        # A micro-batch enters the model several times if only the model's parts are called.
        if batch is not self._batch:
            self._batch = batch
            self.watch.begin_pass(batch)
            with torch_private.Isolated():
                self.work.add_inputs(arguments if layer.chunk == 0 else ())

    def module_entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if batch := self._watched_batch():
            is_entry = frame.parent is None and not torch_private.in_backward()
            arguments = [*args, *kwargs.values()] if is_entry or not args else args
            if leave := self.watch.enter(frame.layer, batch, arguments, is_entry):
                frame.at_exit.append(leave)
                if args and batch.training and not (batch.number or torch_private.in_backward()):
                    self.operands.watch_channels(frame.layer, args[0])
            if is_entry:
                frame.at_exit.append(self.watch.waiting.read)
            if is_entry and frame.layer.parent is None:
                frame.at_exit.append(functools.partial(self._take_loss, args, kwargs))

    def enter_graph(self, args: Sequence[Any], is_entry: bool) -> Leave | None:
        """Watch a call of a compiled graph. Call the result with the graph's outputs."""
        batch, frame = self._watched_batch(), self._stack.thread.frame
        layer = batch and (self._stack.layers.common_ancestor(args) or (frame and frame.layer))
        return self.watch.enter_graph(layer, batch, args, is_entry) if batch and layer else None

    def see_product(self, frame: Frame, found: Found, args: Any, kwargs: Any, result: Any) -> None:
        self.signals.see_product(frame, found, args, kwargs, result)
        if frame.identify and (batch := self._watched_batch()) and not torch_private.in_backward():
            with torch_private.Isolated():
                self.work.add_product(found, result, batch.training)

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
            self._unscaled |= parameter_ids(optimizer)

    def scaler_stepped(self, found_inf: Sequence[torch.Tensor]) -> None:
        self._report.found_inf += map(self._keep, found_inf)

    def trainer_stepped(self, skipped: bool, norm: Any) -> None:
        report = self._report
        if skipped or report.loss_scale is not None:
            report.found_inf.append(self._keep(skipped))
        if report.gradients and norm is not None and not skipped:
            report.trainer_norm = self._keep(norm)

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None:
        if gradients := self._report.gradients:
            chosen = parameter_ids(optimizer) if optimizer and owns else None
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
        if (count := update_count(optimizer)) is not None:
            report.optimizer_steps.append(self._keep(count))
        if report.gradients:
            chosen = parameter_ids(optimizer) if owns else None
            with torch_private.Isolated():
                # A GradScaler may have skipped the optimizer.
                report.gradients.measure(chosen, self._unscaled)
                if owns:
                    report.gradients.after_update(chosen)
        self._copies = not owns
        report.updated, self._ended = True, time.perf_counter()

    def end_step(self, whole: bool) -> None:
        """Send the step's numbers to the host. `whole` says that the step was not cut short."""
        report, self._report = self._report, StepReport(self._report.attempt, self._report.step)
        self.signals.end_step()
        self.watch.waiting.read()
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
        self._check_arrived(wait=False)

    def settle(self, step_is_over: bool, deadline: float | None = None) -> None:
        """Check all that there is. With a deadline, wait no longer, as the device may be hung."""
        if step_is_over or not self._open:
            self.end_step(whole=False)
        while self._waiting and time.monotonic() < (deadline or math.inf):
            self._check_arrived(wait=deadline is None)
            time.sleep(0.001 if self._waiting else 0)
        if self._open and deadline is None:
            self.watch.waiting.read()
            with torch_private.Isolated():
                self._checker_for(self._report).check_unfinished(self._report)

    def check_weights(self) -> None:
        """Check every weight at the end, as without `watch` each step reads only a sample."""
        if self._settings.watch or self.alerter.has_raised(*DIVERGED):
            return
        with torch_private.Isolated():
            name = first_bad_weight(self._stack.layers)
        if name is not None:
            identity, step = self._identity, self._output.step
            message = (
                f"Step {step}: training ended with NaN or inf in {name}. With watch=True, capture "
                "finds where that begins."
            )
            where = identity.attempt, step, identity.rank, time.time()
            self.alerter.raise_alert(Event(*where, "nonfinite_weights", message))

    def detach(self) -> None:
        self.watch.backward.open = False
        self.signals.detach()
        if self._settings.watch:
            CLIPPING.leave(self._clipping)

    def _watched_batch(self) -> MicroBatch | None:
        if torch_private.in_backward():
            return self.watch.backward.batch
        batch = self._stack.thread.batch if self._settings.watch else None
        return batch if batch and (batch.training or not self._clock.has_trained) else None

    def _take_loss(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        items = [output]
        if isinstance(output, tuple | list):
            # Without targets, a scalar beside the predictions is an auxiliary loss.
            given = sum(isinstance(x, torch.Tensor) for x in (*args, *kwargs.values()))
            items = list(output) if given > 1 else []
        if isinstance(output, Mapping) or hasattr(output, "loss"):
            items = [output.get("loss") if isinstance(output, Mapping) else output.loss]
        elif isinstance(self._clock.optimizers.trainer, Megatron):
            with torch_private.Isolated():
                items.append(mean_token_loss(output, kwargs))
        losses = [x for x in items if isinstance(x, torch.Tensor) and not x.dim()]
        if len(losses) == 1 and losses[0].is_floating_point():
            self._report.model_losses.append(self._keep(losses[0]))
            # Transformers' Trainer has each micro-batch divide by the tokens of them all.
            if kwargs.get("num_items_in_batch") is not None:
                self._report.ranks_in_loss = ranks_counted_together()

    def _before_clipping(self, clipped: Sequence[torch.Tensor] | None) -> None:
        if gradients := self._report.gradients:
            with torch_private.Isolated():
                chosen = None if clipped is None else gradients.parameters_with(clipped)
                gradients.measure(chosen, self._unscaled)

    def _sample_weight(self, optimizer: Optimizer) -> None:
        """Read one row of one weight. A NaN loss makes every gradient NaN, so one row shows it."""
        with torch_private.Isolated():
            parameter = last_updated(optimizer)
            x = None if parameter is None else local(parameter)
            if x is not None and x.dtype in DTYPES and x.numel() and not is_wrapper(x):
                row = x[0] if x.dim() > 1 else x.reshape(-1)[:SAMPLED_VALUES]
                self._report.weight_sample = self._report.readings.add(row.sum(dtype=torch.float32))

    def _keep(self, number: Any) -> int:
        with torch_private.Isolated():
            return self._report.readings.add(scalar_copy(number, "A scalar"))

    def _time(self, report: StepReport) -> None:
        self._ended = self._ended if report.updated else time.perf_counter()
        seconds = report.scalars["step_time"] = self._ended - self._began
        self.heartbeat.step_seconds = seconds
        if self.work.tokens:
            report.scalars["tokens_per_second"] = self.work.tokens / seconds
        if report.captured:
            self._counted = self.work
        hidden = any(map(self._output.errors.has_noticed, _HIDDEN_PRODUCTS))
        flops = self._counted.estimate_flops(self.work)
        if flops and self._sees_products and not hidden:
            report.scalars["tflops"] = flops / seconds / 1e12

    def _check_arrived(self, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0].arrived):
            report = self._waiting.popleft()
            with torch_private.Isolated():
                self._checker_for(report).check(report, self.signals)

    def _checker_for(self, report: StepReport) -> StepChecker:
        if self._checker is None or self._checker.attempt != report.attempt:
            parts = self._output, self.alerter, self.triggers, self.watch.places, self._whole
            self._checker = StepChecker(report.attempt, self._settings, self._identity, *parts)
        return self._checker


def _hides_products(layer: Layer) -> bool:
    return layer.hides_product or isinstance(layer.adapter, AttentionAdapter)
