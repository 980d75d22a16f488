"""What a GPU would be asked to do, counted without one: python -m benchmarks.launches

`operand` runs the kernels in Triton's interpreter, and counts launches and bytes. `reads` does so
for a layer's samples. `scores` counts what scores add to a step of layers of real sizes, whose
values it does not compute. `watch` counts the launches that read a real step's tensors. `build`
builds the kernels of a first captured step for sm_90, with an empty cache.
"""

import collections
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch

from benchmarks.timing import report
from numscope.capture import Capture, MemorySink, repeats
from numscope.capture.output.record_queue import RecordQueue
from numscope.capture.scores import sampling, stacks
from numscope.capture.scores.layers import ROLES, LayerSampler, Recipes
from numscope.config.settings import Settings
from numscope.formats import DEFAULT_RECIPES, Gemm, casts_for_role, parse_scheme
from numscope.health.watch import waiting
from numscope.kernels import reduction
from numscope.kernels.backend import Backend
from numscope.kernels.delayed import WarmHistory
from numscope.kernels.extremes import readings
from numscope.kernels.reduction import Reduction
from tests.kernels.traffic import Hollow, Traffic

# A layer's tokens, input features and output features.
Shape = tuple[int, int, int]
DETAIL = 6
# The GPU memory that training is taken to use, which sets how many layers share launches.
RESERVED, H100_BYTES = 40 * 2**30, 80 * 10**9
# A block of Llama-3.2-1B, and an expert of Qwen3-30B-A3B.
BLOCK = 2 * [(2048, 2048), (2048, 512), (2048, 8192)] + [(8192, 2048)]
EXPERT = [(2048, 1536), (768, 2048)]
LAYERS = {
    "a small layer": 64 * [(512, 512, 512)],
    "an expert's layer": [(24 + 37 * n % 480, *own) for n in range(32) for own in EXPERT],
    "a layer of Llama-3.2-1B on 4,096 tokens": 8 * [(4096, *own) for own in BLOCK],
}


def operand() -> None:
    from tests.kernels.engines import engine_named

    backend, schemes = engine_named("triton").backend, tuple(map(parse_scheme, DEFAULT_RECIPES))
    for dtype in (torch.bfloat16, torch.float32):
        for role in ("input", "weight", "grad_output", "output"):
            x, casts = torch.randn(128, 256).to(dtype), casts_for_role(role, schemes)
            Reduction(x[:1], casts, backend=backend)
            with Traffic(backend, x) as traffic:
                Reduction(x, casts, backend=traffic.backend)
            what, own = f"{role} in {dtype}".replace("torch.", ""), traffic.torch_ops.total()
            launches = traffic.launches.total() + own
            report(f"GPU launches, {what}", launches, "", at_most=3, detail=f"{own} are torch's")
            report(f"GPU reads, {what}", traffic.reads, "", at_most=2)


def sampling_traffic(names: Sequence[str], warm: bool = False) -> Traffic:
    """Count what it takes to sample a layer, which is all that its scores read of its operands."""
    from tests.kernels.engines import engine_named

    shapes = (96, 80), (112, 80), (96, 112)
    operands = {role: torch.randn(own).bfloat16() for role, own in zip(ROLES, shapes, strict=True)}
    recipes = Recipes([*map(parse_scheme, names)], list(Gemm), True)
    traffic = Traffic(engine_named("triton").backend, *operands.values())
    with as_on_a_gpu(traffic.backend):
        # The first layer of a step also makes the random numbers that the others share.
        for counting in (*warm * [contextlib.nullcontext()], traffic):
            with counting:
                LayerSampler(operands, 0, False, True).sample(recipes, lambda *_: WarmHistory())
    return traffic


def reads() -> None:
    traffic = sampling_traffic(DEFAULT_RECIPES, warm=True)
    launches = traffic.launches + traffic.torch_ops
    report("GPU launches that sample a layer", launches.total(), "", detail=str(dict(launches)))
    for role, count in zip(ROLES, traffic.reads_of_each, strict=True):
        report(f"GPU reads for scores, {role}", count, "")


@contextlib.contextmanager
def as_on_a_gpu(backend: Backend, reserved: int = RESERVED) -> Iterator[None]:
    """Have capture treat the CPU's tensors as a GPU's, and give them to `backend`."""
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(reduction, "backend_for", return_value=backend),
        mock.patch.object(repeats, "answers_at_once", return_value=False),
        mock.patch.object(stacks, "reserved_bytes", return_value=reserved),
        mock.patch.object(sampling, "backend_for", return_value=backend),
    ):
        yield


class Layers(torch.nn.ModuleList):
    """Linear layers side by side, each with its own tokens."""

    def __init__(self, shapes: list[Shape]) -> None:
        super().__init__(torch.nn.Linear(*own[1:], False, dtype=torch.bfloat16) for own in shapes)
        self.shapes = shapes

    def forward(self) -> torch.Tensor:
        inputs = (torch.empty(own[:2], dtype=torch.bfloat16) for own in self.shapes)
        return sum(layer(x.requires_grad_()).norm() for layer, x in zip(self, inputs, strict=True))


@contextlib.contextmanager
def _keeping_no_tensors() -> Iterator[None]:
    """Tensors that are made under `Hollow` hold no values, so later work must not reuse them."""
    try:
        yield
    finally:
        for name, module in [*sys.modules.items()]:
            if name.startswith(("numscope.kernels.gpu.", "numscope.capture.scores.")):
                for own in vars(module).values():
                    if hasattr(own, "cache_clear") and own.__module__ == name:
                        own.cache_clear()


def queued(shapes: list[Shape], launch: Callable, **settings: bool) -> collections.Counter[str]:
    """Count the launches of a second captured step, torch's ops included."""
    from numscope.kernels.gpu.backend import TritonBackend

    traffic = Traffic(TritonBackend(launch=launch))
    with (
        _keeping_no_tensors(),
        as_on_a_gpu(traffic.backend),
        # No kernel runs, so there are no results to finish.
        mock.patch.object(RecordQueue, "_put_or_hold"),
        # Capture would hide its ops from the count.
        mock.patch("numscope.tracing.torch_private._dispatch_modes", return_value=0),
        Hollow(),
    ):
        model = Layers(shapes)
        optimizer = torch.optim.SGD(model.parameters())
        with Capture([model], Settings(store=MemorySink(), every=1, strict=True, **settings)):
            for counting in (contextlib.nullcontext(), traffic):
                with counting:
                    model().backward()
                    optimizer.step()
    return traffic.launches + traffic.torch_ops


def score_launches(shapes: list[Shape]) -> dict[str, float]:
    """Count what scores add for each layer, by the name of the kernel or op."""
    added = queued(shapes, lambda *_, **__: None)
    added.subtract(queued(shapes, lambda *_, **__: None, sensitivity=False))
    return {name: count / len(shapes) for name, count in added.most_common() if count}


def scores() -> None:
    for what, shapes in LAYERS.items():
        counts = score_launches(shapes)
        detail = ", ".join(f"{count:.1f} {name}" for name, count in list(counts.items())[:DETAIL])
        report(
            f"GPU launches for scores, {what}", sum(counts.values()), "", at_most=50, detail=detail
        )


@contextlib.contextmanager
def watching_as_on_a_gpu(
    room: int, runs_kernels: bool = True
) -> Iterator[collections.Counter[str]]:
    """Have `watch` take the CPU's tensors for a GPU's. Count torch's launches and our own."""
    from numscope.kernels.extremes import gpu

    counts, aminmax, launch = collections.Counter[str](), torch.aminmax, gpu.launch

    def alone(x: torch.Tensor) -> object:
        counts["aminmax"] += 1
        return aminmax(x)

    def shared(kernel: object, grid: tuple[int], *tensors: torch.Tensor, **constants: int) -> None:
        # The table is copied to the device, and the result back.
        counts.update({"shared": 1, "copies": 2})
        launch(kernel, grid, *tensors, **constants) if runs_kernels else tensors[1].zero_()

    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(torch, "aminmax", alone),
        mock.patch.object(readings, "_kernels", return_value=gpu),
        mock.patch.multiple(gpu, launch=shared, _agrees_with_torch=lambda *_: True),
        mock.patch.object(waiting, "find_room", return_value=room),
    ):
        yield counts


def watch() -> None:
    from benchmarks.capture import real_step

    model, step = real_step()
    settings = Settings(store=MemorySink(), watch=True, start_step=1, every=1000, strict=True)
    with (
        watching_as_on_a_gpu(int(waiting.SHARE * H100_BYTES), runs_kernels=False) as counts,
        Capture([model], settings),
    ):
        # The first step finds out which tensors may wait.
        step()
        unshared = mock.patch.object(waiting.WaitingTensors, "add", return_value=None)
        for what, how in {
            "shared": contextlib.nullcontext(),
            "if no tensor waited": unshared,
        }.items():
            counts.clear()
            with how:
                step()
            detail = ", ".join(f"{count} {name}" for name, count in counts.items())
            report(f"GPU launches for watch, SmolLM2, {what}", counts.total(), "", detail=detail)


def build() -> None:
    import triton

    from numscope.kernels.gpu.backend import TritonBackend
    from tests.kernels.sm_90 import Builder

    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        builder, start, cpu = Builder(), time.perf_counter(), sum(os.times()[:4])
        TritonBackend().build_ahead(torch.device("cpu"))
        wait, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu
        queued(2 * [(512, 512, 512)], builder)
    # The step builds whatever was not built ahead.
    wait, cpu = wait + builder.seconds, cpu + builder.seconds
    detail = f"{cpu:.1f} s of CPU time, on {os.cpu_count()} cores; Triton {triton.__version__}"
    report("A first step's wait for its GPU kernels to build", wait, "s", detail=detail)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["operand", "reads", "scores", "watch", "build"]:
        # Triton reads this as it is imported, and cannot compile once its interpreter is on.
        interprets = {"TRITON_INTERPRET": str(int(part in ("operand", "reads")))}
        code = f"from benchmarks.launches import {part}; {part}()"
        subprocess.run([sys.executable, "-c", code], env=os.environ | interprets, check=True)
