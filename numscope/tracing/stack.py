"""The module stack: it follows passes through a model, and tells its listeners.

Its hooks are global, so the model itself is untouched, and can be copied and saved. They are in
place only while the clock needs to hear of passes.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from numscope.errors import InputError
from numscope.kernels.transfer import is_recording
from numscope.tracing import torch_private
from numscope.tracing.calls import LayerCall, MicroBatch
from numscope.tracing.clock import StepClock, StepListener
from numscope.tracing.error_log import ErrorLog
from numscope.tracing.layers import Layer, Layers
from numscope.tracing.torch_private import compiler_callback, in_backward, never_compiled

# Identifies one use of a layer, or returns None if that use is not to be recorded.
Identify = Callable[["Frame", Layer, Hashable], LayerCall | None]


@dataclass(eq=False)
class Frame:
    """One module that is running now."""

    layer: Layer
    layers: Layers
    parent: "Frame | None"
    # None in a pass that is not captured.
    identify: Identify | None
    # As at its entry: a module may turn gradients off inside an autograd.Function of its own.
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    in_function: bool = False
    pushed_mode: bool = False
    removed_mode: bool = False
    # Autograd nodes from this sequence number on are the module's own.
    since: int = field(default_factory=torch_private.next_sequence_number)
    # In a replayed graph, the parameter that each stand-in tensor is for.
    originals: dict[int, torch.Tensor] = field(default_factory=dict)
    # There, the products inside an autograd.Function that is now running.
    unhooked: list[Any] = field(default_factory=list)
    # What `gemms` remembers until the module returns.
    scores: list[Any] = field(default_factory=list)
    softmaxed: Any = None
    gathered: dict[int, Any] = field(default_factory=dict)
    constants: dict[int, Any] = field(default_factory=dict)
    multiplied: bool = False
    # Of a layer with an adapter, whose Function hides this.
    input_needs_grad: bool = False
    # Of attention to packed sequences, whose back end may pad them.
    is_packed: bool = False
    # Set by `te.gemms.follow`.
    te_call: Any = None
    # Each is called with the module's output.
    at_exit: list[Callable[[Any], None]] = field(default_factory=list)

    @property
    def in_own_function(self) -> bool:
        """Whether the module is now inside an autograd.Function of its own, not a checkpoint's."""
        return self.grad_enabled and torch_private.in_function_forward()

    def new_call(self, layer: Layer, key: Hashable) -> LayerCall | None:
        return self.identify(self, layer, key) if self.identify and layer.selected else None

    def runs(self, module: nn.Module) -> bool:
        """Return whether the module is this frame's, or that of a frame around it."""
        return self.layer.module is module or (self.parent is not None and self.parent.runs(module))


class ThreadState(threading.local):
    """Where one thread is. On a GPU, checkpoints are recomputed on autograd's own thread."""

    frame: Frame | None = None
    # Of the latest pass.
    batch: MicroBatch | None = None
    training = True

    def is_stale(self, entered: Layer) -> bool:
        """Return whether a pass never returned. Ctrl-C skips even hooks that are always called."""
        return entered.parent is None and self.frame is not None and self.frame.runs(entered.module)

    def reset(self) -> None:
        self.frame = None


class ObservingMode(TorchFunctionMode):
    """A mode that only looks. It stays above modes that replace ops, so it sees each op first."""


class ModuleListener:
    def pass_began(self, layer: Layer, arguments: Sequence[Any]) -> None:
        """A forward pass enters the model at `layer`."""

    def module_entered(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A module is about to run, perhaps again in a backward pass."""


class ModuleStack(StepListener):
    """A stack whose mode `replaces_ops` must see everything: it adopts new modules at once, and
    refuses compiled code. Any other takes its hooks off while torch compiles.
    """

    # The stacks that replace ops now; the one that is `alone`, if any.
    replacing: ClassVar[WeakSet["ModuleStack"]] = WeakSet()
    only: ClassVar["ModuleStack | None"] = None

    def __init__(
        self,
        layers: Layers,
        clock: StepClock,
        errors: ErrorLog,
        thread: ThreadState | None = None,
        replaces_ops: bool = False,
    ) -> None:
        self.layers, self.clock, self.thread = layers, clock, thread or ThreadState()
        self.errors, self.replaces_ops = errors, replaces_ops
        self.listeners: list[ModuleListener] = []
        self.at_close: list[Callable[[], None]] = []
        self.mode: TorchFunctionMode | None = None
        self.is_following = False
        self._handles: list[Any] = []
        self._foreign = WeakSet[nn.Module]()

    def open(self, mode: TorchFunctionMode) -> None:
        """Begin to follow passes. `mode` is the one that `push_mode` turns on."""
        # Our hooks ignore the wrapper that this warns of.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self.mode = mode
        if self.replaces_ops:
            self.replacing.add(self)
        self.clock.listeners.insert(0, self)
        self._follow(True)

    def close(self) -> None:
        """Remove the hooks. Close the clock too, or its next step brings them back."""
        self.replacing.discard(self)
        self._follow(False)
        while self.at_close:
            self.at_close.pop()()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Hide the passes in this block from every other stack."""
        ModuleStack.only = self
        try:
            yield
        finally:
            ModuleStack.only = None

    def step_numbered(self) -> None:
        self._follow(not self.clock.closed)

    step_ended = step_numbered

    def push_mode(self) -> bool:
        """Turn the mode on. Return False if it was on."""
        return torch_private.push_mode(self.mode, under=ObservingMode if self.replaces_ops else ())

    def remove_mode(self) -> bool:
        """Turn the mode off. Return False if it was off."""
        return torch_private.remove_mode(self.mode)

    def begin_pass(self, layer: Layer, is_root: bool, arguments: Sequence[Any]) -> None:
        thread = self.thread
        thread.training = torch.is_grad_enabled() or (
            torch_private.in_function_forward() and layer.module.training
        )
        thread.batch = self.clock.begin_pass(layer, is_root, thread.training, arguments)
        self._follow(self.is_following and self.clock.needs_passes)
        for listener in self.listeners:
            listener.pass_began(layer, arguments)

    @never_compiled
    def before_module(self, module: nn.Module, args: tuple[Any, ...], depth: int = 1) -> None:
        """The pre-hook. `depth` counts the Python frames up to torch's call of the module."""
        if not self.replaces_ops and (
            is_compiling() or compiler_callback() is not None or is_recording()
        ):
            return
        if self.only not in (None, self):
            return
        layer = self.layers.by_module.get(id(module))
        if layer is None and not (self.replaces_ops and (layer := self._adopt(module))):
            return
        if self.replaces_ops and is_compiling():
            raise InputError(
                "A simulated model cannot be compiled. Leave torch.compiler.set_stance as it is."
            )
        try:
            begins = self.thread.frame is None or not (args or layer.children)
            needs_kwargs = begins or layer.parent is None or layer.boundaries or layer.adapter
            self._enter(layer, args, torch_private.hook_kwargs(depth) if needs_kwargs else {})
        except Exception as error:
            self.errors.failed(error, layer.name)

    @never_compiled
    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self.replaces_ops and (
            is_compiling() or compiler_callback() is not None or is_recording()
        ):
            return
        frame = self.thread.frame
        if frame is None or frame.layer.module is not module:
            return
        self.thread.frame = frame.parent
        try:
            if frame.pushed_mode:
                self.remove_mode()
            if frame.removed_mode:
                self.push_mode()
            # There is no output if the module raised, as a checkpoint's early stop does.
            for finish in frame.at_exit if output is not None else ():
                finish(output)
        except Exception as error:
            self.errors.failed(error, frame.layer.name)
        finally:
            # A checkpoint may hold the frame, and means to free these tensors.
            frame.scores, frame.gathered, frame.at_exit, frame.te_call = [], {}, [], None

    def _enter(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread = self.thread
        if not in_backward():
            if thread.is_stale(layer):
                self._forget_frames()
            if thread.frame is None:
                self.begin_pass(layer, layer.parent is None, [*args, *kwargs.values()])
                if not self.is_following:
                    return
                # A listener may have rebuilt the layers as the step started.
                layer = self.layers.by_module.get(id(layer.module), layer)
        parent = thread.frame
        identify = parent.identify if parent else None
        frame = thread.frame = Frame(layer, self.layers, parent, identify)
        frame.in_function = torch_private.in_function_forward()
        for listener in self.listeners:
            listener.module_entered(frame, args, kwargs)

    def _adopt(self, module: nn.Module) -> Layer | None:
        """Find a module that the model has gained, such as a LoRA adapter."""
        is_new = self.thread.frame is not None and module not in self._foreign
        if is_new and next(module.parameters(), None) is not None:
            self._foreign.add(module)
            self.layers = self.layers.rebuilt()
        return self.layers.by_module.get(id(module))

    def _follow(self, needed: bool) -> None:
        if needed == self.is_following:
            return
        self.is_following = needed
        if not self.replaces_ops:
            # Code that is traced while hooks exist compiles again when they go.
            torch_private.watch_compiling(self._remove_hooks, self._add_hooks, needed)
        if needed:
            self._add_hooks()
        else:
            self._remove_hooks()
            self._forget_frames()

    def _add_hooks(self) -> None:
        if self.is_following and not self._handles:
            self._handles = [
                register_module_forward_pre_hook(self.before_module),
                register_module_forward_hook(self._after_module, always_call=True),
            ]

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _forget_frames(self) -> None:
        self.thread.reset()
        self.remove_mode()
