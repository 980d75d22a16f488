"""Keeps capture out of a CUDA graph as it is recorded, and stores what its replays hide as missed.

A replay runs no Python, so no hook sees its layers. They are noted while the graph is recorded.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from numscope.capture.coverage import multiplies_by_weight
from numscope.capture.passes import CapturedPasses
from numscope.kernels.transfer import RECORDINGS
from numscope.tracing import torch_private
from numscope.tracing.optimizers import parameter_ids
from numscope.tracing.parameters import find_master
from numscope.tracing.runtime import SharedPatch, patched

# These warm a graph up on made-up inputs and gradients before they record it: a module, then the
# path to the function.
_BUILDERS = (
    ("torch.cuda", "make_graphed_callables"),
    ("torch.cuda.graphs", "make_graphed_callables"),
    ("transformer_engine.pytorch.graph", "_make_graphed_callables"),
    ("megatron.core.transformer.cuda_graphs", "_CudaGraphRunner", "create_fwd_graph"),
    ("megatron.core.transformer.cuda_graphs", "_CudaGraphRunner", "create_bwd_graph"),
)


@dataclass(eq=False)
class _Contents:
    """What ran while one graph was recorded. Modules and parameters go by their ids."""

    modules: set[int] = field(default_factory=set)
    trains: bool = False
    updated: set[int] = field(default_factory=set)
    optimizer: torch.optim.Optimizer | None = None
    # Ends the recording.
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def note_module(self, module: nn.Module, *_: Any) -> None:
        # No hook shows the modules inside a compiled one.
        if id(module) not in self.modules:
            self.modules.update(map(id, module.modules()))
        self.trains |= torch.is_grad_enabled()

    def note_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.optimizer = optimizer
        self.updated |= parameter_ids(optimizer)


_contents = WeakKeyDictionary[Any, _Contents]()


def note_modules(modules: Iterable[nn.Module]) -> None:
    """Note that the graph that is being recorded runs these modules without calling them."""
    for module in modules:
        for contents in RECORDINGS.current:
            contents.note_module(module)


class CudaGraphs:
    """One capture's account of the replays."""

    def __init__(self, passes: CapturedPasses) -> None:
        self._passes, self._stack = passes, passes.stack
        self._has_optimizer = functools.cache(passes.stack.clock.optimizers.any_is_ours)
        self.before_replay = passes.recorder.errors.guarded(self._before_replay)
        _GRAPHS.join(self)

    def close(self) -> None:
        _GRAPHS.leave(self)
        # The writer must finish, even if a recording has failed and will never end.
        for contents in RECORDINGS.current:
            contents.undo.close()

    def _before_replay(self, contents: _Contents | None) -> None:
        """A graph that was recorded before `attach` has no `contents`, and may hold any layer."""
        stack, clock, known = self._stack, self._stack.clock, self._stack.layers.by_module
        if torch_private.in_backward():
            return
        hidden = [known[key] for key in (contents.modules if contents else known) if key in known]
        frame = stack.thread.frame
        is_captured = frame is not None and frame.identify is not None
        if hidden and frame is None:
            trains = contents.trains if contents else clock.has_trained or self._has_optimizer()
            # No hook has told the clock of this pass.
            is_captured = bool(clock.begin_pass(hidden[0], True, trains, ()))
        if is_captured and self._passes.schedule.wants_passes():
            message = "It runs inside a CUDA graph, whose replays no hook sees."
            if contents is None:
                message = "It may run inside a CUDA graph that was recorded before capture began."
            # A graph of a module's `forward` shows only the modules that it calls.
            around = [layer.parent for layer in hidden] + [frame.layer if frame else None]
            for layer in filter(multiplies_by_weight, [*hidden, *filter(None, around)]):
                # Starting a step may have rebuilt the layers.
                if stack.layers.by_module[id(layer.module)].records_passes(clock.step.number):
                    self._miss(message, layer.name, None)
        if contents and contents.optimizer and (hidden or self._holds_any(contents.updated)):
            if clock.step.captured:
                self._miss("The optimizer steps inside a CUDA graph.", None, "param_grad")
            with clock.lock:
                clock.after_update(contents.optimizer, True)

    def _holds_any(self, ids: set[int]) -> bool:
        own = (p for chunk in self._stack.layers.chunks for p in chunk.parameters())
        return any(id(p) in ids or id(find_master(p)) in ids for p in own)

    def _miss(self, message: str, module: str | None, role: str | None) -> None:
        errors = self._passes.recorder.errors
        errors.miss("unsupported", message, module, role)
        errors.notice(
            "graph_not_captured",
            "What a CUDA graph replays is NOT CAPTURED, so its layers' verdicts are unknown. "
            "Capture some steps with CUDA graphs turned off.",
            once="CUDA",
        )


def _wrap_begin(begin: Callable[..., None]) -> Callable[..., None]:
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        contents = _Contents()
        with contextlib.ExitStack() as undo:
            undo.enter_context(RECORDINGS.during(contents))
            note = torch_private.uncompiled(contents.note_module)
            undo.enter_context(register_module_forward_pre_hook(note))
            undo.enter_context(register_optimizer_step_post_hook(contents.note_update))
            begin(graph, *args, **kwargs)
            _contents[graph], contents.undo = contents, undo.pop_all()

    return capture_begin


def _wrap_end(end: Callable[..., None]) -> Callable[..., None]:
    def capture_end(graph: Any) -> None:
        with _contents.get(graph, _Contents()).undo:
            end(graph)

    return capture_end


def _wrap_replay(run: Callable[..., None]) -> Callable[..., None]:
    def replay(graph: Any) -> None:
        # What torch.compile replays is captured from its FX graph.
        if not torch_private.is_called_by_inductor():
            for member in _GRAPHS.members:
                member.before_replay(_contents.get(graph))
        run(graph)

    return replay


def _wrap_builder(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def unobserved(*args: Any, **kwargs: Any) -> Any:
        with (contents := _Contents()).undo as undo:
            undo.enter_context(RECORDINGS.during(contents))
            return build(*args, **kwargs)

    return unobserved


@contextlib.contextmanager
def _patch_graphs() -> Iterator[None]:
    kind = torch.cuda.CUDAGraph
    wrappers = {"capture_begin": _wrap_begin, "capture_end": _wrap_end, "replay": _wrap_replay}
    with contextlib.ExitStack() as undo:
        for name, wrap in wrappers.items():
            undo.enter_context(patched(kind, name, wrap(getattr(kind, name))))
        for module, *path, name in _BUILDERS:
            owner = functools.reduce(
                lambda a, b: getattr(a, b, None), path, sys.modules.get(module)
            )
            if build := getattr(owner, name, None):
                undo.enter_context(patched(owner, name, _wrap_builder(build)))
        yield


_GRAPHS = SharedPatch[CudaGraphs](_patch_graphs)
