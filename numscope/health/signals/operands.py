"""Measures the signals of a GEMM's operand: its largest channel, and what a stale scale clips."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from numscope.health.alerter import RecordOutput
from numscope.health.extremes import DTYPES
from numscope.kernels.transfer import Transfer, is_recording
from numscope.schema.jobs import Identity
from numscope.schema.records import Record, Signal
from numscope.tracing import torch_private
from numscope.tracing.layers import Layer
from numscope.tracing.tensors import is_wrapper, local

# Under `watch`, channels are also measured on each step that this divides.
CHANNEL_STEPS = 8
# A layer whose ratio is this high, and has grown so much, is measured on the following steps too.
SUSPECT_RATIO, SUSPECT_GROWTH, SUSPECT_STEPS = 16, 4, 32
# The first rows are read, as the largest outliers are often on a sequence's first token.
MAX_ROWS = 512
# Fewer rows or channels than these say little about which is typical.
MIN_ROWS, MIN_CHANNELS = 4, 8


class OperandSignals:
    def __init__(self, identity: Identity, output: RecordOutput) -> None:
        self._identity, self._output = identity, output
        # For each module: its ratio when last judged, and the last step on which it is a suspect.
        self._levels: dict[str, float] = {}
        self._suspects: dict[str, int] = {}

    def watch_channels(self, layer: Layer, given: Any) -> None:
        """Measure the input of a module, if that input is the operand of a product, and is due."""
        step = self._output.step
        if step % CHANNEL_STEPS and step > self._suspects.get(layer.name, -1):
            return
        is_plain = layer.is_convolution or (layer.is_linear and not layer.hides_product)
        if is_plain and isinstance(given, torch.Tensor) and not is_recording():
            with torch_private.Isolated():
                x = local(given)
                if layer.is_convolution and x.dim() == len(layer.module.kernel_size) + 2:  # type: ignore[arg-type]
                    self.channels(layer.name, x[:MIN_ROWS].movedim(1, -1))
                elif not layer.is_convolution:
                    self.channels(layer.name, x)

    def channels(self, module: str, x: torch.Tensor) -> None:
        """Store how far the largest of the last dimension's channels stands over the others."""
        is_dense = x.layout is torch.strided and not (x.is_nested or x.is_meta or is_wrapper(x))
        if not (is_dense and x.dtype in DTYPES and x.dim() > 1):
            return
        if x.shape[-1] < MIN_CHANNELS or (rows := x.shape[:-1].numel()) < MIN_ROWS:
            return
        if rows > MAX_ROWS:
            # Whole sequences are taken first, so that flattening never copies the whole tensor.
            x = x[: -(-MAX_ROWS * len(x) // rows)].flatten(0, -2)[:MAX_ROWS]
        step = self._output.step

        def describe(peaks: np.ndarray) -> list[dict[str, Any]]:
            used = np.sort(peaks[peaks != 0])
            if len(used) < MIN_CHANNELS or not np.isfinite(used[-1]):
                return []
            # The upper quartile, since a median would fall as half the units switch off.
            ratio = float(used[-1] / used[3 * len(used) // 4])
            if ratio >= max(SUSPECT_RATIO, SUSPECT_GROWTH * self._levels.setdefault(module, ratio)):
                self._levels[module], self._suspects[module] = ratio, step + SUSPECT_STEPS
            return [{"name": "channel_ratio", "value": ratio, "index": int(peaks.argmax())}]

        self._put(module, x.abs().amax(tuple(range(x.dim() - 1))), describe)

    def clipping(self, module: str, role: str, x: torch.Tensor, rounded: torch.Tensor) -> None:
        """Store what an operand lost above the largest of its rounded values."""
        if not x.numel():
            return
        sizes, top = x.float().abs(), rounded.abs().amax().float()
        fill, whole = sizes.amax() / top, torch.linalg.vector_norm(sizes)
        share = (torch.linalg.vector_norm((sizes - top).clamp_(min=0)) / whole).square()
        # Under a scale that is far too large, all values round to zero, and none is clipped.
        share = torch.where(top > 0, share, 0)

        def describe(figures: np.ndarray) -> list[dict[str, Any]]:
            named = zip(("clipped_share", "clipped_factor"), figures.tolist(), strict=True)
            return [{"name": name, "value": value, "detail": role} for name, value in named]

        self._put(module, torch.stack([share, fill]), describe)

    def no_gradient(self, module: str) -> None:
        """Store that an optimizer stepped a module that had run, but had no gradient."""
        self._output.put_small([Signal(*self._moment(), "no_gradient", module, 1.0)])

    def _put(
        self, module: str, x: torch.Tensor, describe: Callable[[np.ndarray], list[dict[str, Any]]]
    ) -> None:
        moment, transfer = self._moment(), Transfer(x.device)

        def finish() -> list[Record]:
            found = describe(transfer.fetch(x)[0].double().numpy())
            return [Signal(*moment, module=module, **fields) for fields in found]

        # On the writer's thread, each op of torch or NumPy would hand the GIL back and forth.
        self._output.put_small(finish() if x.is_cpu else finish)

    def _moment(self) -> tuple[int, int, int]:
        return self._identity.attempt, self._output.step, self._identity.rank
