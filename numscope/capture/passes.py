"""Follows forward passes through the model, with global module hooks.

Global hooks leave the model itself untouched, so it can be copied and saved while attached. They
are there only on captured steps, and from the end of a step to the start of the next.
"""

import functools
import threading
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from numscope.capture import torch_private
from numscope.capture.frames import Frame, Stamp
from numscope.capture.layers import Layer
from numscope.capture.recorder import Recorder
from numscope.capture.steps import Steps
from numscope.capture.taps import boundaries, products
from numscope.capture.taps.mode import TapMode
from numscope.capture.torch_private import compiler_callback, never_compiled
from numscope.capture.views import padding_mask
from numscope.capture.visits import MicroBatch, Visit


class _Running(threading.local):
    """On a GPU, checkpoints are recomputed on autograd's thread."""

    def __init__(self) -> None:
        self.frame: Frame | None = None
        self.batch: MicroBatch | None = None
        self.watched: MicroBatch | None = None


class Passes:
    def __init__(self, steps: Steps, recorder: Recorder, skip_padding: bool) -> None:
        self.steps, self.recorder, self._skip_padding = steps, recorder, skip_padding
        self.running = _Running()
        self.mode = TapMode(self.running, recorder, self._count)
        self._handles: list[Any] = []
        self._needed = False
        # The compiled graph that a pass begins with, where no module's hook shows its start.
        self.first_graph: Hashable = None
        # Our hooks ignore the wrapper that this warns of.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        steps.on_change = self.set_hooks
        self.set_hooks(steps.needs_hooks)

    def set_hooks(self, needed: bool) -> None:
        if needed != self._needed:
            # Code that is traced while hooks exist compiles again when they go.
            torch_private.watch_compiling(self._remove_hooks, self._add_hooks, needed)
            self._needed = needed
            self._add_hooks() if needed else self._remove_hooks()
            if not needed:
                self._forget_frames()

    def open_batch(
        self, layer: Layer, is_root: bool, arguments: Sequence[Any]
    ) -> MicroBatch | None:
        """The micro-batch of a pass that enters the model at `layer`, if it is captured."""
        training = torch.is_grad_enabled() or (
            torch_private.in_function_forward() and layer.module.training
        )
        batch = self.steps.micro_batch(layer, is_root, training, arguments)
        if watched := self.steps.watched:
            self.steps.monitor.begin_pass(watched, arguments if layer.chunk == 0 else ())
        self.running.watched = watched
        return batch

    @property
    def watched(self) -> MicroBatch | None:
        if torch_private.in_backward():
            return self.steps.monitor.watch.backward.batch
        return self.running.watched

    def _count(self, found: products.Found | None, result: Any) -> None:
        if self.running.watched and found and not torch_private.in_backward():
            with torch_private.Isolated():
                self.steps.monitor.work.add_product(found, result, self.running.watched.training)

    def stamp_of(self, batch: MicroBatch) -> Stamp:
        def stamp(frame: Frame, layer: Layer, key: Hashable) -> Visit | None:
            if layer.policy.steps and batch.step not in layer.policy.steps:
                return None
            key = id(layer.module), key
            visit = Visit(self.recorder, layer, batch, batch.calls[key], key)
            batch.calls[key] += 1
            if frame.in_function and batch.training:
                self.steps.unhooked.remember(key, visit)
            return visit

        return stamp

    def _stamp_again(self, frame: Frame, layer: Layer, key: Hashable) -> Visit | None:
        visit = self.steps.unhooked.recall((id(layer.module), key), for_good=frame.grad_enabled)
        return visit and visit.but(forward=False)

    def _add_hooks(self) -> None:
        if self._needed and not self._handles:
            self._handles = [
                register_module_forward_pre_hook(self.before_module),
                register_module_forward_hook(self._after_module, always_call=True),
            ]

    def _remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _forget_frames(self) -> None:
        self.running.frame = None
        torch_private.remove_mode(self.mode)

    @never_compiled
    def before_module(self, module: nn.Module, args: tuple[Any, ...], depth: int = 1) -> None:
        if torch.compiler.is_compiling() or compiler_callback() is not None:
            return
        layer = self.steps.layers.by_module.get(id(module))
        if layer is not None:
            try:
                begins = self.running.frame is None or not (args or layer.children)
                needs_kwargs = begins or layer.boundaries or layer.adapter or self._skip_padding
                self._enter(layer, args, torch_private.hook_kwargs(depth) if needs_kwargs else {})
            except Exception as error:
                self.recorder.faults.failed(error, layer.name)

    @never_compiled
    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling() or compiler_callback() is not None:
            return
        frame = self.running.frame
        if frame is None or frame.layer.module is not module:
            return
        self.running.frame = frame.parent
        try:
            if frame.pushed_mode:
                torch_private.remove_mode(self.mode)
            if frame.removed_mode:
                torch_private.push_mode(self.mode)
            # There is no output if the module raised, as a checkpoint's early stop does.
            for finish in frame.at_exit if output is not None else ():
                finish(output)
        except Exception as error:
            self.recorder.faults.failed(error, frame.layer.name)

    def _enter(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parent, is_root = self.running.frame, layer.parent is None
        if parent and is_root and not torch_private.in_backward() and parent.runs(layer.module):
            # Ctrl-C skips even hooks that are always called.
            self._forget_frames()
            parent = None
        stamp = parent.stamp if parent else None
        if torch_private.in_backward():
            stamp = self._stamp_again if self.steps.capturing else None
        elif parent is None:
            batch = self.running.batch = self.open_batch(layer, is_root, [*args, *kwargs.values()])
            if not self._needed:
                return
            layer = self.steps.layers.by_module.get(id(layer.module), layer)
            if batch:
                stamp = self.stamp_of(batch)
                if self._skip_padding:
                    self._find_mask(batch, layer.module, args, kwargs)
        frame = self.running.frame = Frame(
            layer,
            self.steps.layers,
            parent,
            stamp,
            torch.is_grad_enabled(),
            torch_private.in_function_forward(),
        )
        if watched := self.watched:
            self._watch(frame, watched, args, kwargs)
        if stamp:
            if self.recorder.uses:
                self.recorder.uses.note_call(layer)
            if layer.boundaries or layer.adapter:
                boundaries.enter(frame, args, kwargs)
            if _may_run_fused(layer.module):
                frame.removed_mode = torch_private.remove_mode(self.mode)
                self._note_fused(layer)
            elif not layer.holds_compiled:
                frame.pushed_mode = torch_private.push_mode(self.mode)

    def _watch(
        self, frame: Frame, batch: MicroBatch, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        monitor, is_entry = (
            self.steps.monitor,
            frame.parent is None and not torch_private.in_backward(),
        )
        arguments = [*args, *kwargs.values()] if is_entry or not args else args
        if leave := monitor.watch.enter(frame.layer, batch, arguments, is_entry):
            frame.at_exit.append(leave)
        if is_entry and frame.layer.parent is None:
            frame.at_exit.append(functools.partial(monitor.model_returned, args, kwargs))

    def _note_fused(self, layer: Layer) -> None:
        if uses := self.recorder.uses:
            uses.note_fused_call(layer)
        if layer.selected:
            self.recorder.faults.notice(
                "fused_not_captured",
                f"{layer.name or 'The model'} is in eval mode and needs no gradients, so torch may "
                "run it as one fused kernel, which is NOT CAPTURED. To capture it, call "
                "torch.backends.mha.set_fastpath_enabled(False); its results then change slightly.",
                module=layer.name,
            )

    def _find_mask(
        self, batch: MicroBatch, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        batch.mask = padding_mask(module, args, kwargs) if batch.mask is None else batch.mask
        if batch.mask is None:
            self.recorder.faults.notice(
                "no_padding_mask",
                "skip_padding is on, but the model was not called with one batch × tokens "
                "attention_mask for all its layers, so every token counts.",
            )


def _may_run_fused(module: nn.Module) -> bool:
    """These leave their fused path under a torch function mode, which changes their results."""
    return (
        isinstance(
            module, nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.MultiheadAttention
        )
        and not module.training
        and torch.backends.mha.get_fastpath_enabled()
        and not (torch.is_grad_enabled() and all(p.requires_grad for p in module.parameters()))
    )
