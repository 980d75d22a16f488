"""Follows a script's training in one run: its loss, its first weights and each step's inputs."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numscope.capture.integrations.scripts import JOIN_DEPTH
from numscope.config.plan import Product
from numscope.config.plan_file import load_plan
from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.simulation.checks import check_plan
from numscope.simulation.choices import SchemeChoices
from numscope.simulation.compiled_gemms import check_te_gemm
from numscope.simulation.simulator import Simulator
from numscope.simulation.trial.runs import Ending, Record, Run
from numscope.tracing import torch_private
from numscope.tracing.clock import StepClock, StepListener
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer, Layers
from numscope.tracing.optimizers import optimized_parameters
from numscope.tracing.runtime import patched
from numscope.tracing.stack import Frame, ModuleListener, ModuleStack, ObservingMode
from numscope.tracing.te import gemms
from numscope.tracing.te.weights import runs_te_gemms
from numscope.tracing.tensors import dense_values, is_wrapper, local, tensors_in
from numscope.tracing.trainers.backward import SCHEDULES, before_backward

# A noise run multiplies each first weight, and each step's gradients, by 1 plus a uniform number
# of at most this size. Those are the largest errors of rounding to bfloat16, and to E4M3.
WEIGHT_JITTER, GRADIENT_JITTER = 2.0**-8, 2.0**-4


class Observer(StepListener, ModuleListener):
    """Fills in `record`. It calls `count_step` after each step, and `end` after the last."""

    for_inference = False

    def __init__(
        self,
        run: Run,
        record: Record,
        count_step: Callable[[], None],
        end: Callable[[Ending, str], NoReturn],
    ) -> None:
        self._run, self._record, self._count_step, self._end = run, record, count_step, end
        self._plan = load_plan(run.plan) if run.plan else None
        self._viable = [SchemeChoices(load_plan(name)) for name in run.later_plans]
        self._model: nn.Module | None = None
        self._simulator: Simulator | None = None
        self._loss_scale: Tensor | None = None
        self._gave_nan: Tensor | None = None
        # Of the current step.
        self._losses: list[Tensor] = []
        self._inputs: int | None = None
        self._tokens: list[Tensor] = []
        self._has_trained, self._awaits_batch = False, True
        self._has_schedule, self._updated = False, WeakSet[Optimizer]()
        # It is never undone, as the process ends with the run.
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(before_backward(self._note_backward))

    def start(self, chunks: list[nn.Module]) -> None:
        self._model, errors = nn.ModuleList(chunks), ErrorLog(strict=True)
        if self._plan:
            try:
                self._simulator = Simulator(chunks, self._plan, Settings())
            except InputError as error:
                self._end(Ending.FAILED, str(error))
            self._simulator.coverage.warn = self._note_miss
        self._clock = StepClock(chunks, errors)
        self._stack = ModuleStack(Layers(chunks, Settings()), self._clock, errors)
        self._rule_out(lambda choices: check_plan(self._stack.layers, choices, is_stage=False))
        self._clock.listeners.append(self)
        self._stack.listeners.append(self)
        self._stack.open(ObservingMode())
        if schedules := sys.modules.get(SCHEDULES):
            follow = functools.partial(self._forward_step, schedules.forward_step)
            self._patches.enter_context(patched(schedules, "forward_step", follow))

    def join_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._simulator and self._simulator.stack.is_following:
            self._simulator.stack.before_module(module, args)
        self._stack.before_module(module, args, depth=JOIN_DEPTH)

    def other_model(self, model: nn.Module) -> None:
        self._note_miss(
            "other model",
            f"the script also trains a {type(model).__name__}, which is not rounded. Put both "
            "models in one module.",
        )

    def script_stopped(self) -> bool:
        """Count a last step that nothing has ended. Return whether the model has given NaN."""
        if self._model is None:
            return False
        # An update by hand is noticed only when the next pass begins.
        if self._clock.step.ended or (self._losses and not self._clock.optimizers.any_is_ours()):
            self.step_finished()
        with torch_private.Isolated():
            held = (getattr(p, "main_grad", p.grad) for p in self._model.parameters())
            gradients = [dense_values(each) for each in held if each is not None]
            flags = [*(~loss.isfinite() for loss in self._losses), self._gave_nan]
            # A scaler's overflows are no divergence.
            if self._loss_scale is None:
                flags += [~each.isfinite().all() for each in gradients]
            return any(flag is not None and bool(flag) for flag in flags)

    def wants_passes(self) -> bool:
        return True

    def pass_began(self, layer: Layer, arguments: Sequence[Any]) -> None:
        if not self._stack.thread.training or torch.jit.is_tracing():
            return
        with torch_private.Isolated():
            if not self._record.start:
                self._before_training()
            # A later part of the model gets activations, which the recipe changes.
            takes_data = layer.parent is None or self._awaits_batch
            for tensor in tensors_in(arguments):
                if not tensor.requires_grad and (takes_data or not tensor.is_floating_point()):
                    self._inputs = _digest(tensor, self._inputs or 0)
        self._has_trained, self._awaits_batch = True, False

    def module_entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if frame.parent is None and not (torch_private.in_backward() or torch.jit.is_tracing()):
            frame.at_exit.append(self._note_output)
        if self._viable and not self._record.losses and runs_te_gemms(frame.layer):
            gemms.follow(self._stack, frame, self._check_te_gemm)

    def loss_scaled(self, scale: Tensor) -> None:
        self._loss_scale = scale.clone()

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None:
        if not (optimizer and self._model and self._run.perturbation):
            return
        is_first = optimizer not in self._updated
        self._updated.add(optimizer)
        with torch_private.Isolated():
            own = {_memory(p) for p in self._model.parameters()} if is_first else ()
            for index, parameter in enumerate(optimized_parameters(optimizer)):
                # The second is that of Megatron's precision-aware optimizer.
                for gradient in (parameter.grad, getattr(parameter, "decoupled_grad", None)):
                    if gradient is not None:
                        self._jitter(gradient, GRADIENT_JITTER, index)
                # A trainer's master copy would overwrite the model's perturbed weights.
                if is_first and self._clock.optimizers.trainer and _memory(parameter) not in own:
                    self._jitter(parameter, WEIGHT_JITTER, ~index)

    def step_ended(self) -> None:
        # At once, so that the script never gets to save or publish its final model.
        if len(self._record.losses) == self._run.steps - 1:
            self.step_finished()

    def step_finished(self) -> None:
        if not self._has_trained:
            return
        record = self._record
        with torch_private.Isolated():
            # Megatron may divide by the step's tokens only after its last backward pass.
            tokens = max(1, sum(map(int, self._tokens)))
            record.losses.append(sum(map(float, self._losses)) / tokens if self._losses else None)
        record.inputs.append("" if self._inputs is None else f"{self._inputs:08x}")
        if self._simulator and not record.has_rounded:
            products = self._simulator.coverage.listing()
            used = {name for p in products for name in (p.fprop, p.dgrad, p.wgrad, p.weight)}
            record.has_rounded = bool(used - {"none"}) or self._simulator.optimizer.has_rounded
        # The simulation itself counts only the steps of an optimizer.
        if self._simulator and self._simulator.clock.step.number < len(record.losses):
            self._simulator.clock.go_to(len(record.losses))
        self._losses, self._inputs, self._has_trained, self._awaits_batch = [], None, False, True
        self._tokens = []
        self._count_step()
        if len(record.losses) == self._run.steps:
            self._end(Ending.FINISHED, "")

    def step_overran(self, passes: int) -> None:
        self._record.stopped_on_nan = self._gave_nan is not None and bool(self._gave_nan)
        self._end(Ending.FAILED, f"The weights were not updated in {passes:,} forward passes.")

    def _check_te_gemm(self, gemm: gemms.TeGemm, proceed: Callable[[gemms.TeGemm], Any]) -> Any:
        def check(choices: SchemeChoices) -> None:
            if gemm.kind in choices.planned(gemm.weights[0].layer.name, Product.LINEAR):
                check_te_gemm(gemm)

        self._rule_out(check)
        return proceed(gemm)

    def _rule_out(self, check: Callable[[SchemeChoices], None]) -> None:
        """Refuse the trial now, and not after the noise runs, if every recipe would be refused."""
        for choices in list(self._viable):
            try:
                check(choices)
            except InputError as error:
                self._viable.remove(choices)
                if not self._viable:
                    self._end(Ending.REFUSED, str(error))

    def _forward_step(self, forward_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take the loss from Megatron's schedule, whose stages all call backward on one number."""
        self._has_schedule = True
        output, tokens = result = forward_step(*args, **kwargs)
        if torch.is_grad_enabled():
            self._note_loss(output, None)
            config: Any = self._stack.layers.roots[0].module.config
            if config.calculate_per_token_loss:
                self._tokens.append(tokens)
        return result

    def _note_backward(self, tensors: Any, gradients: Any) -> None:
        if self._has_trained and not self._has_schedule:
            self._note_loss(tensors, self._loss_scale)

    def _note_loss(self, tensors: Any, scale: Tensor | None) -> None:
        self._awaits_batch = True
        with torch_private.Isolated():
            for tensor in tensors_in(tensors):
                if (loss := dense_values(tensor)).numel() == 1:
                    loss = loss.reshape(()).to(torch.float32, copy=True)
                    self._losses.append(loss if scale is None else loss / scale.to(loss.device))

    def _note_output(self, output: Any) -> None:
        """Keep whether the model gave NaN: a script may stop on that before it calls backward."""
        with torch_private.Isolated():
            floats = (x for x in tensors_in(output) if x.is_floating_point() and not x.is_nested)
            if (first := next(floats, None)) is not None:
                # Not -inf, which masks logits.
                self._gave_nan = ~(dense_values(first) < torch.inf).all()

    def _note_miss(self, kind: str, message: str, once: object = None, **place: Any) -> None:
        if message not in self._record.misses:
            self._record.misses.append(message)

    def _before_training(self) -> None:
        """Take the weights' digest now, when any checkpoint has been loaded."""
        assert self._model is not None
        digest = 0
        for index, parameter in enumerate(self._model.parameters()):
            if not nn.parameter.is_lazy(parameter):
                digest = _digest(parameter, digest)
                if self._run.perturbation and parameter.requires_grad:
                    self._jitter(parameter, WEIGHT_JITTER, ~index)
        self._record.start = f"{digest:08x}"

    def _jitter(self, tensor: Tensor, size: float, index: int) -> None:
        """Perturb a tensor without bias. Ranks do it alike, so that replicas stay equal."""
        x = local(tensor)
        if x.is_floating_point() and x.layout is torch.strided and not (is_wrapper(x) or x.is_meta):
            # A generator of its own leaves the script's dropout and data as they were.
            seed = repr((self._run.seed, self._run.perturbation, len(self._record.losses), index))
            generator = torch.Generator(x.device).manual_seed(zlib.crc32(seed.encode()))
            factors = torch.empty(x.shape, dtype=torch.float32, device=x.device)
            x.data.mul_(factors.uniform_(1 - size, 1 + size, generator=generator))


def _memory(tensor: Tensor) -> int:
    return 0 if is_wrapper(x := local(tensor)) else x.untyped_storage().data_ptr()


def _digest(tensor: Tensor, before: int) -> int:
    if tensor.is_nested:
        return functools.reduce(lambda total, part: _digest(part, total), tensor.unbind(), before)
    values = dense_values(tensor)
    if values.is_meta or is_wrapper(values) or not values.numel():
        return before
    flat = torch.empty(values.numel(), dtype=values.dtype, device="cpu").copy_(values.reshape(-1))
    return zlib.crc32(flat.view(torch.uint8).numpy().data, before)
