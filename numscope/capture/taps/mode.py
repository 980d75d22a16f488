"""The torch function mode: it runs every op unchanged, and shows the products to the taps."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional
from torch import nn
from torch.overrides import TorchFunctionMode

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.recorder import Recorder
from numscope.capture.taps import attention, experts, products
from numscope.capture.taps.fused_attention import tap_fused_attention
from numscope.capture.taps.linear import tap_linear


def _tap(frame: Frame, found: products.Found | None, out: Any, since: int) -> None:
    """`since` is autograd's sequence number before the op."""
    match found:
        case products.Linear(weight, x, matrix, transposed):
            tap_linear(frame, weight, x, matrix, out, since, transposed)
        case products.Grouped(weight, x, matrices, ends):
            experts.tap_grouped(frame, weight, x, matrices, ends, out, since)
        case products.Gather():
            products.remember_gather(frame, found, out)
        case products.Gathered():
            experts.tap_gathered(frame, found, out, since)
        case products.Activations(left, right):
            attention.tap_activations(frame, left, right, out, since)
        case products.Softmax():
            attention.tap_softmax(frame, out)
        case products.Attention(inputs, layout, options):
            output = out if isinstance(out, torch.Tensor) else out[0]
            tap_fused_attention(frame, inputs, output, since, layout, options)


class TapMode(TorchFunctionMode):
    def __init__(self, running: Any, recorder: Recorder, count: Callable[..., None]) -> None:
        """`count` is told of every product and its result, recorded or not."""
        self._running, self._recorder, self._count = running, recorder, count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        frame = self._running.frame
        if frame is None or frame.stamp is None:
            return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            with self:
                return products.attend_in_the_open(*args, **kwargs)
        since = torch_private.next_sequence_number()
        result = func(*args, **kwargs)
        try:
            self._see(frame, func, args, kwargs, result, since)
        except Exception as error:
            self._recorder.faults.failed(error, frame.layer.name)
        return result

    def _see(self, frame: Frame, op: Any, args: Any, kwargs: Any, result: Any, since: int) -> None:
        if frame.layer.hides_product:
            # What it multiplies inside is rounded already.
            return
        find = products.finder_for(op)
        found = find(frame, *args, **kwargs) if find else None
        if found:
            _tap(frame, found, result, since)
            self._count(found, result)
        if uses := self._recorder.uses:
            if isinstance(found, products.WeightFirst) and isinstance(found.right, nn.Parameter):
                # Such as LoRA's B @ A, which makes a weight and multiplies no activation.
                op = torch.add
            if not isinstance(found, products.Linear | products.Grouped | products.Gathered):
                uses.note_op(frame, op, (*args, *kwargs.values()) if kwargs else args, result)
