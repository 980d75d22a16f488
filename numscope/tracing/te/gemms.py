"""Hands each GEMM of a TransformerEngine module's call to a handler, forward and backward.

Every such GEMM goes through one of three Python functions, which are wrapped where they were
imported. A wrapper passes its arguments on unchanged, so the library takes the path that it would.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from numscope.formats import Gemm
from numscope.tracing import torch_private
from numscope.tracing.autograd import nodes_since
from numscope.tracing.gemms import Weight
from numscope.tracing.runtime import SharedPatch, patched
from numscope.tracing.stack import Frame, ModuleStack
from numscope.tracing.te.notes import Notes, taking_notes
from numscope.tracing.te.weights import expert_matrices, gemm_weights

_TE, _EXTENSION = "transformer_engine.pytorch", "transformer_engine_torch"
_CALLERS = (f"{_TE}.module.", f"{_TE}.ops.", "megatron.core.extensions.transformer_engine")
_FUNCTIONS = ("general_gemm", "general_grouped_gemm", "general_grouped_gemm_for_grouped_tensor")
_KINDS = {"TN": Gemm.FPROP, "NN": Gemm.DGRAD, "NT": Gemm.WGRAD}
# The options that say what to multiply. Older releases are given their workspace.
_OF_THE_PRODUCT = (
    *("layout", "grad", "out_dtype", "m_splits", "use_split_accumulator"),
    *("workspace", "workspaces"),
)
TE_NODES = (
    *("_LinearBackward", "_LayerNormLinearBackward", "_LayerNormMLPBackward"),
    *("_GroupedLinearBackward", "_OperationFuserAutogradFunctionBackward"),
    "RouterGatingLinearFunctionBackward",
)


class TeGemm(NamedTuple):
    """One call of `function`. `a` and `b` are as it takes them: tensors, lists or GroupedTensors.

    They are the weight and the input in fprop, the weight and grad_output in dgrad, and the input
    and grad_output in wgrad. Under sequence parallelism they have been gathered.
    """

    function: str
    kind: Gemm
    # Which of the module's GEMMs this is, or is the gradient of. See `gemm_weights`.
    position: int
    weights: list[Weight]
    a: Any
    b: Any
    # The function's other arguments, by name.
    options: dict[str, Any]
    # True for an fprop that the module's own backward pass runs again.
    repeated: bool = False
    # Computes a GEMM like this one as training does, rounded if it is simulated, and unobserved.
    compute: Any = None


# It returns what TransformerEngine's function would. Its second argument runs that function.
Handler = Callable[[TeGemm, Callable[[TeGemm], Any]], Any]


@dataclass(eq=False)
class FollowedCall:
    """A module's call, or the part of it that one autograd node stands for."""

    handler: Handler
    notes: Notes | None
    # The weights of the GEMMs that have run forward, by position.
    weights: dict[int, list[Weight]] = field(default_factory=dict)
    # For each kind of GEMM, the positions that are still to come, the next one last.
    _waiting: dict[Gemm, list[int]] = field(default_factory=dict)

    def take(self, kind: Gemm, shape: tuple[int, ...] | None) -> int | None:
        """Return the position of the next GEMM of this kind, whose weight has this shape."""
        if not self._waiting.get(kind):
            order = sorted(self.weights, reverse=kind is Gemm.FPROP)
            self._waiting[kind] = [
                position
                for position in order
                if kind is not Gemm.WGRAD or self.weights[position][0].parameter.requires_grad
            ]
        waiting = self._waiting[kind]
        while waiting:
            # A fused kernel may have done the GEMMs that are skipped here.
            if _fits(self.weights[position := waiting.pop()][0], shape):
                return position
        return None


class _Delayed(threading.local):
    """While a delayed wgrad runs, the call that each stack knows it by, and its position there."""

    calls: dict[ModuleStack, tuple[FollowedCall, int | None]] | None = None


_delayed = _Delayed()


def follow(
    stack: ModuleStack,
    frame: Frame,
    handler: Handler,
    on_node: Callable[[Node, list[int]], None] | None = None,
    notes: Notes | None = None,
) -> None:
    """Send the GEMMs of this module's call through `handler`. Call it as the module is entered.

    As it returns, `on_node` gets each of its Functions' nodes, and the positions of their GEMMs.
    """
    if stack not in _wrappers.members:
        _wrappers.join(stack)
        stack.at_close.append(functools.partial(_wrappers.leave, stack))
    call = frame.te_call = FollowedCall(handler, notes)
    # Autograd's sequence number at each GEMM. Its Function's node is the last one before that.
    numbers: dict[int, int] = {}

    def note(gemm: TeGemm, proceed: Callable[[TeGemm], Any]) -> Any:
        numbers[gemm.position] = torch_private.next_sequence_number()
        return handler(gemm, proceed)

    def mark_nodes(output: Any) -> None:
        tensors = output if isinstance(output, tuple | list) else [output]
        lasts = (getattr(tensor, "grad_fn", None) for tensor in tensors)
        nodes = {
            n for last in lasts for n in nodes_since(last, frame.since) if n.name() in TE_NODES
        }
        for node in sorted(nodes, key=torch_private.sequence_number, reverse=True):
            own = [p for p in numbers if numbers[p] > torch_private.sequence_number(node)]
            # A module within a sequence has marked its own nodes.
            if own and stack not in (marks := _marks(node)):
                marks[stack] = FollowedCall(handler, notes, {p: call.weights[p] for p in own})
                if on_node:
                    on_node(node, own)
            for position in own:
                del numbers[position]

    call.handler = note
    frame.at_exit.append(mark_nodes)


def results(gemm: TeGemm, returned: Any) -> list[Any]:
    """Return a GEMM's result, or each expert's. In fprop and dgrad, experts may share one."""
    out = returned[0] if gemm.function == "general_gemm" else gemm.options["out"]
    if gemm.kind is Gemm.WGRAD and hasattr(out, "num_tensors"):
        return expert_matrices(out)
    return list(out) if isinstance(out, list | tuple) else [out]


def split_tokens(whole: Any, sizes: list[int]) -> list[Any]:
    """Cut a tensor or a GroupedTensor into each expert's tokens."""
    if hasattr(whole, "num_tensors"):
        whole = whole.rowwise_data.view(whole.logical_shape)
    # A buffer may have room for more tokens than it holds.
    return list(whole.flatten(0, -2)[: sum(sizes)].split(sizes))


def run_alone(gemm: TeGemm) -> list[Any]:
    """Run a GEMM again into new memory, with no earlier result added and no communication."""
    options = {name: value for name, value in gemm.options.items() if name in _OF_THE_PRODUCT}
    a, b = (
        as_multiplied(gemm.a, gemm.kind is not Gemm.FPROP),
        as_multiplied(gemm.b, gemm.kind is Gemm.WGRAD),
    )
    if gemm.function == "general_gemm":
        if (out := gemm.options.get("out")) is not None:
            options["out_dtype"] = out.dtype
        if gemm.kind is Gemm.FPROP:
            options["bias"] = gemm.options.get("bias")
        return [gemm.compute(gemm._replace(a=a, b=b, options=options))[0]]
    outs = [torch.zeros_like(out) for out in results(gemm, None)]
    if "quantization_params" in gemm.options:
        options["quantization_params"] = [None] * len(outs)
    gemm.compute(gemm._replace(a=a, b=b, options=options | {"out": outs}))
    return outs


def as_multiplied(operand: Any, columnwise: bool) -> Any:
    """Under nvdlfw-inspect, each of an operand's two GEMMs has a tensor of its own."""
    if isinstance(operand, list | tuple):
        return [as_multiplied(part, columnwise) for part in operand]
    return operand.get_tensor(columnwise) if hasattr(operand, "rowwise_gemm_tensor") else operand


def _marks(node: Node) -> Any:
    return node.metadata


def _running_notes() -> list[Notes]:
    calls = (_running_call(stack)[0] for stack in _wrappers.members)
    return [call.notes for call in calls if call and call.notes]


def _running_call(stack: ModuleStack) -> tuple[FollowedCall | None, bool]:
    """Return the call that this thread is in, and whether it is in its backward pass."""
    if (frame := stack.thread.frame) and frame.te_call:
        return frame.te_call, False
    node = torch_private.running_node()
    return (_marks(node).get(stack) if node else None), True


def _dispatch(name: str, function: Any, a: Any, b: Any, options: dict[str, Any]) -> Any:
    """Send a GEMM through the handler of each stack that follows it.

    A stack that only looks comes first, so that it sees the operands before any rounding.
    """

    def run(gemm: TeGemm) -> Any:
        return function(gemm.a, gemm.b, **gemm.options)

    def through(handler: Handler, own: TeGemm, proceed: Any, gemm: TeGemm) -> Any:
        return handler(own._replace(a=gemm.a, b=gemm.b, options=gemm.options), proceed)

    proceed: Any = run
    compute, gemm = proceed, None
    for stack in sorted(_wrappers.members, key=lambda stack: not stack.replaces_ops):
        try:
            found = _identify(stack, name, a, b, options)
        except Exception as error:
            stack.errors.failed(error)
            continue
        if found:
            gemm = found[1]._replace(compute=compute)
            proceed = functools.partial(through, found[0], gemm, proceed)
            compute = proceed if stack.replaces_ops else compute
    return proceed(gemm) if gemm else function(a, b, **options)


def _identify(
    stack: ModuleStack, name: str, a: Any, b: Any, options: dict[str, Any]
) -> tuple[Any, TeGemm] | None:
    kind, call = _KINDS[options.get("layout", "TN")], None
    if _delayed.calls is not None:
        (call, position), in_backward = _delayed.calls.get(stack, (None, None)), True
    else:
        call, in_backward = _running_call(stack)
        if call and not call.weights and stack.thread.frame:
            # FSDP swaps the weights in only after the module was entered.
            call.weights = dict(enumerate(gemm_weights(stack.thread.frame.layer)))
        position = call.take(kind, _weight_shape(kind, a, b)) if call else None
    if call is None or position is None:
        return None
    repeated = in_backward and kind is Gemm.FPROP
    weights = call.weights[position]
    return call.handler, TeGemm(name, kind, position, weights, a, b, options, repeated)


def _weight_shape(kind: Gemm, a: Any, b: Any) -> tuple[int, ...] | None:
    """Return the weight's shape, as the operands give it. Not every storage has a size."""
    a, b = (x[0] if isinstance(x, list | tuple) else x for x in (a, b))
    if not (hasattr(a, "size") and hasattr(b, "size")):
        return None
    with torch_private.Isolated():
        return (b.size()[-1], a.size()[-1]) if kind is Gemm.WGRAD else tuple(a.size()[-2:])


def _fits(weight: Weight, shape: tuple[int, ...] | None) -> bool:
    # Only a sequence of ops has fusions that keep some of its GEMMs from these functions.
    return not (weight.layer.is_te_op and shape) or tuple(weight.parameter.shape[-2:]) == shape


def _wrap_gemm(name: str, function: Any, names: list[str]) -> Any:
    @functools.wraps(function)
    def gemm(*args: Any, **kwargs: Any) -> Any:
        options = dict(zip(names, args, strict=False)) | kwargs
        return _dispatch(name, function, options.pop("A"), options.pop("B"), options)

    return gemm


def _wrap_put(put: Any) -> Any:
    """Wrap the method that stores a wgrad for `backward_dw`, which runs outside any node."""

    def delay(store: Any, tensors: Any, function: Any) -> Any:
        found = ((stack, _running_call(stack)[0]) for stack in _wrappers.members)
        calls = {stack: (call, call.take(Gemm.WGRAD, None)) for stack, call in found if call}

        def run(*args: Any, **kwargs: Any) -> Any:
            _delayed.calls = calls
            try:
                return function(*args, **kwargs)
            finally:
                _delayed.calls = None

        return put(store, tensors, run if calls else function)

    return delay


@contextlib.contextmanager
def _wrapped() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        home = sys.modules.get(f"{_TE}.cpp_extensions.gemm")
        callers = [sys.modules[name] for name in list(sys.modules) if name.startswith(_CALLERS)]
        for name in (name for name in _FUNCTIONS if hasattr(home, name)):
            names = list(inspect.signature(getattr(home, name)).parameters)
            for module in callers:
                if function := vars(module).get(name):
                    undo.enter_context(patched(module, name, _wrap_gemm(name, function, names)))
        if store := getattr(sys.modules.get(f"{_TE}.module._common"), "WeightGradStore", None):
            undo.enter_context(patched(store, "put", _wrap_put(store.put)))
        extensions = (sys.modules.get(name) for name in (_EXTENSION, f"{_TE}.cpp_extensions"))
        undo.enter_context(taking_notes([*filter(None, extensions), *callers], _running_notes))
        yield


_wrappers = SharedPatch[ModuleStack](_wrapped)
