"""Numbers the calls of layers, so that a checkpoint's second pass gets the numbers of its first."""

from collections.abc import Hashable

from numscope.tracing.calls import CheckpointedCalls, LayerCall, MicroBatch
from numscope.tracing.layers import Layer
from numscope.tracing.stack import Frame


class CallNumbers:
    def __init__(self) -> None:
        self.checkpointed = CheckpointedCalls()

    def first_call(
        self, batch: MicroBatch, frame: Frame, layer: Layer, key: Hashable
    ) -> LayerCall | None:
        if not layer.is_selected_on(batch.step):
            return None
        key = id(layer.module), key
        call = LayerCall(layer, batch, batch.count_call(key), key)
        if frame.in_function and batch.training:
            self.checkpointed.remember(key, call)
        return call

    def repeated_call(self, frame: Frame, layer: Layer, key: Hashable) -> LayerCall | None:
        call = self.checkpointed.recall((id(layer.module), key), frame.grad_enabled)
        return call and call.replace(forward=False)
