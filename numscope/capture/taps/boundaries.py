"""Taps a module from outside: by its arguments and what it returns."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from numscope.capture.recorder import Recorder
from numscope.capture.taps.attention import tap_kernel
from numscope.capture.taps.hidden import tap_hidden_product
from numscope.capture.taps.tap import Tap
from numscope.capture.taps.te import tap_te
from numscope.tracing import torch_private
from numscope.tracing.adapters import AttentionAdapter, LinearAdapter
from numscope.tracing.autograd import gradient_edge
from numscope.tracing.gemms import AttentionKernel
from numscope.tracing.stack import Frame, ModuleStack
from numscope.tracing.te.weights import runs_te_gemms
from numscope.tracing.tensors import AS_GIVEN, OperandView


def tap_boundary(
    recorder: Recorder, stack: ModuleStack, frame: Frame, args: Any, kwargs: dict[str, Any]
) -> None:
    adapter, arguments = frame.layer.adapter, [*args, *_in_order(frame.layer.module, kwargs)]
    x = _first_tensor(arguments)
    with torch_private.Isolated():
        frame.input_needs_grad = adapter is not None and x is not None and x.requires_grad
    if runs_te_gemms(frame.layer) and x is not None:
        tap_te(recorder, stack, frame, x)
    elif isinstance(adapter, LinearAdapter):
        if not adapter.visible:
            tap_hidden_product(recorder, frame, adapter, arguments)
    elif isinstance(adapter, AttentionAdapter):
        # Megatron gives the format of packed sequences in an object of its own.
        given = kwargs.get("qkv_format") or frame.layer.module.qkv_format
        frame.is_packed = arguments[0].dim() == 3
        found = AttentionKernel(arguments[:3], "thd" if frame.is_packed else str(given))

        def leave(output: Any) -> None:
            # Its unfused back end has been recorded already, with the probabilities.
            if not frame.multiplied and (y := _first_tensor(output)) is not None:
                tap_kernel(recorder, frame, found, y, frame.since)

        frame.at_exit.append(leave)
    else:
        _tap_module(recorder, frame, x)


def _in_order(module: torch.nn.Module, kwargs: dict[str, Any]) -> list[Any]:
    """Return the keyword arguments in the order in which `forward` declares them."""
    declared = inspect.signature(module.forward).parameters if len(kwargs) > 1 else ()
    return [kwargs[name] for name in dict.fromkeys([*declared, *kwargs]) if name in kwargs]


def _tap_module(recorder: Recorder, frame: Frame, x: torch.Tensor | None) -> None:
    call = frame.new_call(frame.layer, "module")
    if call is None:
        return
    tap = Tap(recorder, call.replace(kind="module"))
    tap.record("input", x)
    edge, view = (None, AS_GIVEN) if x is None else (gradient_edge(x), OperandView(shape=x.shape))

    def leave(output: Any) -> None:
        y = _first_tensor(output)
        if y is None:
            return
        # An attention module has had its `output` from the attention itself.
        if not frame.multiplied:
            tap.record("output", y)
            tap.hook_grad_output(y, frame.since)
        tap.hook_exit("grad_input", y, frame.since, edge, view)

    frame.at_exit.append(leave)


def _first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    found = (_first_tensor(item) for item in value) if isinstance(value, tuple | list) else ()
    return next((tensor for tensor in found if tensor is not None), None)
