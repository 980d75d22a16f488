"""Taps a module from outside: by its arguments and what it returns."""

from collections.abc import Mapping
from typing import Any

import torch

from numscope.capture.recorder import Recorder
from numscope.capture.taps.attention import tap_kernel
from numscope.capture.taps.hidden import tap_hidden_product
from numscope.capture.taps.tap import Tap
from numscope.tracing.adapters import AttentionAdapter, LinearAdapter
from numscope.tracing.autograd import gradient_edge
from numscope.tracing.gemms import AttentionKernel
from numscope.tracing.stack import Frame
from numscope.tracing.tensors import AS_GIVEN, OperandView


def tap_boundary(
    recorder: Recorder, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    adapter, arguments = frame.layer.adapter, [*args, *kwargs.values()]
    if isinstance(adapter, LinearAdapter):
        if not adapter.visible:
            tap_hidden_product(recorder, frame, adapter, arguments)
    elif isinstance(adapter, AttentionAdapter):
        inputs = [*args, *(kwargs[name] for name in adapter.keywords[len(args) :])][:3]
        layout = kwargs.get("qkv_format") or frame.layer.module.qkv_format
        found = AttentionKernel(inputs, str(layout))
        frame.at_exit.append(lambda y: tap_kernel(recorder, frame, found, y, frame.since))
    else:
        _tap_module(recorder, frame, _first_tensor(arguments))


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
