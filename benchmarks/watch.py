"""What `watch=True` costs on a step that is not captured: python -m benchmarks.watch"""

import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks.capture import real_step, time_inside_hooks, timing
from benchmarks.timing import ms, report
from numscope import capture
from numscope.tracing import error_log, torch_private

STEPS = 3
WHOLES = ["*.mlp", "*.self_attn"]


def timed_hooks(spent: list[float]) -> Any:
    """Every hook on an autograd node is made by `uncompiled`."""
    uncompiled = torch_private.uncompiled

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        return timing(uncompiled(function), spent)

    return mock.patch.object(error_log, "uncompiled", timed)


def main() -> None:
    model, step = real_step()
    print(f"SmolLM2-135M, float32, batch 4 × 256, {torch.get_num_threads()} threads")
    for what, watch in {"watch=True": True, "the MLPs and attentions as wholes": WHOLES}.items():
        with (
            tempfile.TemporaryDirectory() as store,
            time_inside_hooks() as spent,
            capture.attach(model, store, start_step=1, every=1000, watch=watch, strict=True),
        ):
            step()
            times = []
            for _ in range(STEPS):
                spent.clear()
                with timed_hooks(spent):
                    start = time.perf_counter()
                    step()
                times.append((sum(spent), time.perf_counter() - start - sum(spent)))
        ours, rest = sorted(times, key=lambda pair: pair[0] / pair[1])[STEPS // 2]
        report(f"our code, {what}", 100 * ours / rest, "%", at_most=3, detail=ms(ours, rest))


if __name__ == "__main__":
    main()
