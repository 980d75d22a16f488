"""Every private torch API that numscope relies on, in one place."""

import contextlib
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.graph import Node

from numscope.errors import NumscopeError
from numscope.tracing.runtime import patched

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Patch = contextlib.AbstractContextManager[None]


def _lacking(error: Exception) -> NumscopeError:
    return NumscopeError(
        f"Capture needs a private API that torch {torch.__version__} lacks ({error}). "
        "Upgrade numscope, or use torch 2.13."
    )


def _needed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Translate the failure of an API that cannot be checked at import into a clear error."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (ImportError, AttributeError) as error:
            raise _lacking(error) from error

    return call


# Looked up only when they are used. Checked here too, so that none fails in the middle of a run.
_USED_LATER = (
    "Tensor._base",
    "Tensor._version",
    "_C._set_grad_enabled",
    "_dynamo.convert_frame.output_codes.seen",
    "_dynamo.eval_frame._stance.stance",
    "_dynamo.reset_code_caches",
    "autograd.graph.Node._sequence_nr",
    "nn.Module._compiled_call_impl",
)

try:
    import torch._dynamo
    from torch._C._autograd import _get_sequence_nr
    from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
    from torch._dynamo.eval_frame import OptimizedModule, skip_code
    from torch._dynamo.output_graph import OutputGraph
    from torch.autograd.function import _SingleLevelFunction
    from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_leaves as _tree_leaves
    from torch.utils.checkpoint import _CheckpointFrame

    _group_gradients = torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype
    backward_pass_number = torch._C._current_graph_task_id
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
    after_backward = torch.autograd.Variable._execution_engine.queue_callback
    running_node = torch._C._current_autograd_node
    _forward_grad_enabled = torch._C._is_fwd_grad_enabled
    _dispatch_modes = torch._C._len_torch_dispatch_stack
    _saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    will_run = torch._C._will_engine_execute_node
    _compile_callbacks = torch._dynamo.callback_handler
    _compile_graph = OutputGraph.call_user_compiler
    without_function_modes = torch._C.DisableTorchFunction
    Convolution = torch.nn.modules.conv._ConvNd
    operator.attrgetter(*_USED_LATER)(torch)
    operator.attrgetter("_parameters", "_buffers", "_modules")(torch.nn.Module())
except (ImportError, AttributeError) as error:
    raise _lacking(error) from error

# Not None while torch.compile watches Python frames. It is a C function, so calling it makes no
# frame for torch.compile to see.
compiler_callback = get_eval_frame_callback
next_sequence_number = _get_sequence_nr
sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
# Quicker than `named_parameters`. Under FSDP they are the ones that are swapped in now.
own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
own_children: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
# Where torch.compile, FSDP1 and checkpoint wrappers keep their module.
WRAPPER_ATTRIBUTES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    skip_code(function.__code__)
    return function


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a hook, which it would trace if compiled code calls `backward`."""

    def call(*args: Any) -> Any:
        watching = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(watching)

    return call


# All of its wrappers share one code object, so that is marked once, and not for every hook.
never_compiled(uncompiled(len))


def in_backward() -> bool:
    return backward_pass_number() != -1


def builds_backward_graph() -> bool:
    """Return whether this is a backward pass with `create_graph`."""
    return in_backward() and (torch.is_grad_enabled() or _isolated.hid_gradients)


def running_function_number() -> int | None:
    """Return the sequence number of the autograd.Function whose backward is running, if any."""
    node: Any = running_node()
    is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    return node._sequence_nr() if is_function else None


def in_function_forward() -> bool:
    """Return whether an autograd.Function's forward is running, as in a reentrant checkpoint.

    `no_grad` looks alike, but leaves forward-mode gradients on.
    """
    return not (
        torch.is_grad_enabled() or _forward_grad_enabled() or torch.is_inference_mode_enabled()
    )


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return how a non-reentrant checkpoint or offloading packs and unpacks saved tensors."""
    return _saved_tensor_hooks(False)


@_needed
def saved_operand(side: int) -> torch.Tensor:
    """In a hook of a matrix product's node, return the left or the right operand that it saved."""
    node: Any = running_node()
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return node.saved_tensors[side]
    lefts = "_saved_mat1", "_saved_batch1", "_saved_input", "_saved_self"
    names = ("_saved_batch2", "_saved_mat2") if side else lefts
    return getattr(node, next((name for name in names if hasattr(type(node), name)), names[-1]))


@_needed
def saved_cross_entropy(node: Any) -> tuple[torch.Tensor, torch.Tensor, int] | None:
    """Return the log-probabilities, labels and ignored label of an `nll_loss` node.

    Return None if they are freed, or if reading them would run a checkpoint or an offloader.
    """
    try:
        if node._raw_saved_self.unpack_hook or node._raw_saved_target.unpack_hook:
            return None
        # The index is given as an unsigned number.
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
        return node._saved_self, node._saved_target, ignored
    except RuntimeError:
        return None


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def tensor_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_custom_op(op: Any) -> bool:
    """Return whether a library registered the op with `torch.library`."""
    name = getattr(op, "_qualified_op_name", None) or getattr(op, "_name", None)
    builtin = ("aten::", "prims::", "_c10d_functional::", "c10d::")
    return isinstance(name, str) and "::" in name and not name.startswith(builtin)


def is_initialized(module: torch.nn.Module) -> bool:
    """Return whether the module's `__init__` has called nn.Module's yet."""
    return "_modules" in vars(module)


def is_flattened(parameter: Any) -> bool:
    """Return whether the parameter is FSDP1's flat parameter, or a part of one."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_local_shard")


@_needed
def local_tensor(distributed: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor. Unlike `to_local`, this bypasses autograd."""
    return distributed._local_tensor


def can_dequantize(tensor: Any) -> bool:
    return type(tensor).dequantize is not torch.Tensor.dequantize


def unwrapped(wrapper: Any) -> torch.Tensor:
    """Return the values of a tensor subclass, or the subclass itself if they cannot be read."""
    if hasattr(wrapper, "get_original_weight"):
        # torchao's NF4Tensor, whose `dequantize` does something else.
        return wrapper.get_original_weight()
    if parts := getattr(wrapper, "quantized_tensors", None):
        # TransformerEngine's GroupedTensor, with a part for each expert.
        return torch.stack([unwrapped(part) if can_dequantize(part) else part for part in parts])
    if can_dequantize(wrapper):
        return wrapper.dequantize()
    # torchao's training wrappers hold one tensor, the weight in its own dtype.
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
    inner = getattr(wrapper, *names) if len(names) == 1 else wrapper
    return inner if (inner.shape, inner.dtype) == (wrapper.shape, wrapper.dtype) else wrapper


@_needed
def scaler_scale(scaler: Any) -> torch.Tensor | None:
    """Return a GradScaler's scale. Unlike `get_scale`, this does not wait for the device."""
    return scaler._scale


@_needed
def scaler_found_inf(scaler: Any, optimizer: Any) -> list[torch.Tensor]:
    """Return a number for each device, which is not zero if the scaler skipped the update."""
    return list(scaler._found_inf_per_device(optimizer).values())


def before_clipping(tell: Callable[[Any], None]) -> Patch:
    """Call `tell` before torch clips. Scripts import the clipper by name, so wrap its helper."""

    def group(lists: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and "clip" in sys._getframe(1).f_code.co_name:
            tell(lists[0])
        return _group_gradients(lists, *args, **kwargs)

    return patched(torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", group)


@_needed
def shard_offset(distributed: Any) -> tuple[int, ...]:
    """Return where this rank's shard of a DTensor begins."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = distributed.device_mesh, distributed.placements
    return compute_local_shape_and_global_offset(distributed.shape, mesh, placements)[1]


@_needed
def flat_slices(wrapper: Any) -> list[tuple[torch.Tensor, int, int]]:
    """List the parameters of an FSDP1 wrapper, each with this rank's slice and the slice count."""
    if (handle := wrapper._handle) is None:
        return []
    piece = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    return [(p, *piece) for p in (handle.flat_param, *(handle.flat_param._params or ()))]


@_needed
def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_called_by_inductor() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch._inductor")


def hook_kwargs(depth: int) -> dict[str, Any]:
    """Read a module's keyword arguments, `depth` frames up. Global pre-hooks do not get them."""
    kwargs = sys._getframe(depth + 1).f_locals.get("kwargs")
    return kwargs if isinstance(kwargs, dict) else {}


without_dispatch_modes = _disable_current_modes
DispatchMode = TorchDispatchMode
tree_leaves = _tree_leaves


class _IsolationState(threading.local):
    # Whether gradients were on outside the `Isolated` blocks that this thread is in.
    hid_gradients = False


_isolated = _IsolationState()


class Isolated:
    """Hides capture's own work from autograd and from modes.

    Selective checkpointing replays ops by their order, so one extra op would corrupt gradients.
    """

    def __enter__(self) -> None:
        self._no_functions = torch._C.DisableTorchFunction()
        self._no_functions.__enter__()
        self._grad_enabled = torch.is_grad_enabled()
        self._hid_before = _isolated.hid_gradients
        _isolated.hid_gradients = self._hid_before or self._grad_enabled
        torch._C._set_grad_enabled(False)
        self._no_dispatch = _disable_current_modes() if _dispatch_modes() else None
        if self._no_dispatch:
            self._no_dispatch.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._no_dispatch:
            self._no_dispatch.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._grad_enabled)
        _isolated.hid_gradients = self._hid_before
        self._no_functions.__exit__(None, None, None)


def hidden_from_modes() -> contextlib.AbstractContextManager[Any]:
    """A quicker `Isolated`, for work that autograd does not record."""
    return Isolated() if _dispatch_modes() else without_function_modes()


def push_mode(mode: Any, under: type | tuple[()] = ()) -> bool:
    """Turn a mode on, below any modes of the class `under`. Return False if it was on."""
    stack = _get_current_function_mode_stack()
    if mode in stack:
        return False
    lowest = next((i for i, other in enumerate(stack) if isinstance(other, under)), len(stack))
    for _ in stack[lowest:]:
        _pop_mode()
    for other in (mode, *stack[lowest:]):
        _push_mode(other)
    return True


def remove_mode(mode: Any) -> bool:
    """Turn a mode off, even if others were pushed over it. Return False if it was off."""
    above = []
    while mode in _get_current_function_mode_stack():
        above.append(_pop_mode())
    for other in reversed(above):
        if other is not mode:
            _push_mode(other)
    return bool(above)


def without_override_check(function: Any) -> Callable[..., Any]:
    """Copy one of torch's Python functions, so that the active mode sees the ops inside it."""
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def wrapping_recomputation(wrap: Callable[[Any], Any]) -> Patch:
    """Pass the function that each non-reentrant checkpoint will run again through `wrap`."""
    construct = _CheckpointFrame.__init__

    def wrapping(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        construct(frame, wrap(recompute), *args, **kwargs)

    return patched(_CheckpointFrame, "__init__", wrapping)


FunctionWrapper = Callable[[type, Callable[[], Any], Node | None], Any]


def wrapping_functions(wrap: FunctionWrapper) -> Patch:
    """Put `wrap(class, run, node)` around every autograd.Function's forward pass.

    It lies below `Function.apply`, which libraries bind to names of their own as they load. `node`
    is None where what `run` returns has it as `grad_fn` already.
    """
    in_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    return _wrapping_apply(wrap) if in_python else _wrapping_forward(wrap)


def _wrapping_apply(wrap: FunctionWrapper) -> Patch:
    base: Any = _SingleLevelFunction

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return wrap(kind, lambda: super(base, kind).apply(*args, **kwargs), None)

    return patched(base, "apply", classmethod(apply))


@contextlib.contextmanager
def _wrapping_forward(wrap: FunctionWrapper) -> Iterator[None]:
    """In torch 2.16 `apply` is all C. It makes the node, then looks `forward` up and calls it."""
    newest = threading.local()

    def remember(node: Any) -> None:
        newest.node = node

    def look_up(kind: type, name: str) -> Any:
        found = type.__getattribute__(kind, name)
        node = vars(newest).pop("node", None) if name == "forward" else None
        if node is None:
            return found
        return lambda *args, **kwargs: wrap(kind, lambda: found(*args, **kwargs), node)

    with (
        patched(torch.autograd.function.BackwardCFunction, "__init__", remember),
        patched(type(_SingleLevelFunction), "__getattribute__", look_up),
    ):
        yield


def is_compiled(module: torch.nn.Module) -> bool:
    return torch._dynamo.eval_frame._stance.stance != "force_eager" and (
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


_watchers: dict[Callable[[], None], Callable[[], None]] = {}


def watch_compiling(start: Callable[[], None], end: Callable[[], None], on: bool) -> None:
    """Call `start` and `end` around each compilation, even after `torch._dynamo.reset`."""
    if on:
        _watchers[start] = end
    else:
        _watchers.pop(start, None)
    overrides = vars(_compile_callbacks)
    if _watchers:
        overrides.update(run_start_callbacks=_run_at_start, run_end_callbacks=_run_at_end)
    elif "run_start_callbacks" in overrides:
        del overrides["run_start_callbacks"], overrides["run_end_callbacks"]


def _run_at_start(args: Any) -> None:
    for start in list(_watchers):
        start()
    type(_compile_callbacks).run_start_callbacks(_compile_callbacks, args)


def _run_at_end(args: Any) -> None:
    type(_compile_callbacks).run_end_callbacks(_compile_callbacks, args)
    for end in list(_watchers.values()):
        end()


@contextlib.contextmanager
def wrapping_graphs(wrap: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Put `wrap(graph module, compile)` between Dynamo and the chosen back end."""

    def compile_graph(output: Any, module: Any, inputs: Any) -> Any:
        if output.export or output.package is not None:
            return _compile_graph(output, module, inputs)
        return wrap(module, lambda: _compile_graph(output, module, inputs))

    with patched(OutputGraph, "call_user_compiler", compile_graph):
        if torch._dynamo.convert_frame.output_codes.seen:
            # What was compiled before has no wrapper. Inductor's cache makes this cheap.
            torch._dynamo.reset_code_caches()
        yield
