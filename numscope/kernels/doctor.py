"""Which back end serves each device here, whether it is right, and how fast it is."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from numscope.formats import DEFAULT_RECIPES, casts_for_role, parse_scheme
from numscope.kernels.reduction import Reduction
from numscope.kernels.selection import backend_for
from numscope.kernels.self_check import SelfChecking


@dataclass(frozen=True)
class DeviceReport:
    device: str
    backend: str
    # Kernels that differed from the reference or failed to build.
    failures: tuple[str, ...]
    # Gigabytes of bfloat16 read in a second.
    copy_gb_s: float
    summary_gb_s: float
    default_recipes_gb_s: float


def check_devices() -> list[DeviceReport]:
    names = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return [_check_device(torch.device(name)) for name in names]


def _check_device(device: torch.device) -> DeviceReport:
    on_gpu = device.type == "cuda"
    x = torch.randn(16384 if on_gpu else 4096, 4096, device=device).bfloat16()
    backend, copy = backend_for(x.device), torch.empty_like(x)
    checked = backend if isinstance(backend, SelfChecking) else SelfChecking(backend)
    operand_casts = casts_for_role("input", tuple(map(parse_scheme, DEFAULT_RECIPES)))

    def speed(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            work()
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return round(x.nbytes / min(seconds) / 1e9, 2)

    speeds = (
        speed(lambda: copy.copy_(x)),
        speed(lambda: Reduction(x, backend=checked)),
        speed(lambda: Reduction(x, operand_casts, backend=checked)),
    )
    name = torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads"
    return DeviceReport(name, backend.name, tuple(checked.fallbacks), *speeds)
