"""Follows forward passes with global module hooks, which leave the model itself untouched."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.layers import Layer, Layers
from numscope.capture.taps.mode import TapMode
from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.formats.schemes import NO_ROUNDING
from numscope.simulation import unsupported
from numscope.simulation.calls import LOOKUP, Call, Ledger, Site
from numscope.simulation.checks import refusal
from numscope.simulation.choices import Choices
from numscope.simulation.clock import Clock
from numscope.simulation.coverage import Coverage
from numscope.simulation.mode import SwapMode
from numscope.simulation.replays import REPLAYS
from numscope.simulation.running import Link, Running

_OWN_RECIPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Passes:
    def __init__(
        self, chunks: Sequence[nn.Module], naming: Settings, choices: Choices, clock: Clock
    ) -> None:
        self._chunks, self._naming, self._choices, self._clock = chunks, naming, choices, clock
        self.layers = Layers(chunks, naming)
        self.running, self.ledger, self.coverage = Running(), Ledger(), Coverage(choices)
        self.mode = SwapMode(self.running, choices, self.coverage, self._issue)
        self.on_pass: Callable[[], None] = lambda: None
        self._has_run = False
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._handles: list[Any] = []
        clock.on_step = self._begin_step

    def install(self) -> None:
        # Nothing is compiled while the hooks are there.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        REPLAYS.join(self)
        self._handles = [
            register_module_forward_pre_hook(self.before_module),
            register_module_forward_hook(self._after_module, always_call=True),
        ]

    def remove(self) -> None:
        if self._handles:
            for handle in self._handles:
                handle.remove()
            self._handles = []
            REPLAYS.leave(self)
            self._forget_frames()
            self._review()

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        running, layer = self.running, self.layers.by_module.get(id(module))
        if layer is None and (running.frame is None or (layer := self._adopt(module)) is None):
            return
        if torch.compiler.is_compiling():
            raise InputError(
                "A simulated model cannot be compiled. Leave torch.compiler.set_stance as it is."
            )
        if not torch_private.in_backward():
            restarted = layer.parent is None and running.frame and running.frame.runs(module)
            if running.replay or restarted:
                # Ctrl-C skips even hooks that are always called, and an error those of a node.
                self._forget_frames()
            if running.frame is None:
                self._begin_pass(layer)
        elif running.replay:
            running.replay.recomputes |= torch.is_grad_enabled()
        frame = running.frame = Frame(layer, self.layers, running.frame, None)
        # Capture's mode must see each op first, with its operands unrounded.
        frame.pushed_mode = torch_private.push_mode(self.mode, under=TapMode)

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        frame = self.running.frame
        if frame is None or frame.layer.module is not module:
            return
        self.running.frame = frame.parent
        if frame.pushed_mode:
            torch_private.remove_mode(self.mode)
        try:
            # There is no output if the module raised, as a checkpoint's early stop does.
            if output is not None and not torch_private.in_backward():
                unsupported.check_finished(frame, self._choices, self.coverage, args)
        finally:
            # A checkpoint may hold the frame, and means to free these.
            frame.scores, frame.gathered = [], {}

    def _begin_pass(self, layer: Layer) -> None:
        self._has_run = True
        self.running.training = torch.is_grad_enabled() or (
            torch_private.in_function_forward() and layer.module.training
        )
        if self.running.training:
            self._clock.note_training_pass()
        self.on_pass()

    def _begin_step(self) -> None:
        self.ledger.begin_step()
        # Else a graph that someone keeps would hold every later call.
        self.running.link = Link()
        self._review()

    def _review(self) -> None:
        if self._has_run:
            self.coverage.review(self.layers)

    def _issue(self, layer: Layer, site: Site, dtype: torch.dtype) -> Call:
        running, step = self.running, self._clock.step
        if running.replay and (call := running.recall(site)):
            return call
        scheme, stored = self._choices.at(layer, site.product, step)
        # An operand that is bfloat16 already needs no rounding to it.
        own = _OWN_RECIPES.get(dtype)
        if site.parameter == LOOKUP or all(gemm.name == own for gemm in scheme.gemms):
            scheme = NO_ROUNDING
        turn = self.ledger.next_turn(site, step, running.training)
        call = Call(site, scheme, stored, self.ledger, turn)
        if not torch_private.in_backward():
            running.record(call)
            self.coverage.note(call)
        elif call.has_state:
            raise refusal(
                site.module,
                "it runs in the backward pass, where its first pass's noise and scales are lost",
                "Use torch.utils.checkpoint, drop stochastic rounding and delayed scaling",
            )
        return call

    def _adopt(self, module: nn.Module) -> Layer | None:
        """A module that the model gained after `simulate`, such as a LoRA adapter."""
        if module in self._strangers or next(module.parameters(), None) is None:
            return None
        self._strangers.add(module)
        self.layers = Layers(self._chunks, self._naming)
        return self.layers.by_module.get(id(module))

    def _forget_frames(self) -> None:
        running = self.running
        running.frame, running.replay, running.link = None, None, Link()
        torch_private.remove_mode(self.mode)
