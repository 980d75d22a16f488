"""What capture costs a training loop on a CPU: python -m benchmarks.capture [PART] ..."""

import contextlib
import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

from benchmarks.timing import ms, report, seconds
from numscope import capture
from numscope.tracing.optimizers import OptimizerHooks
from numscope.tracing.stack import ModuleStack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stepper(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def real_step() -> tuple[nn.Module, Callable[[], None]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    text = AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"][:20_000]).input_ids
    tokens = torch.tensor(text[:1024]).reshape(4, 256)
    return model, stepper(model, lambda: model(tokens, labels=tokens).loss)


def real_model(store: str) -> None:
    model, step = real_step()

    def captured(**settings: Any) -> None:
        # Closing waits until everything is on the disk.
        with capture.attach(model, store, strict=True, **settings):
            step()

    print(f"SmolLM2-135M, float32, batch 4 × 256, {torch.get_num_threads()} threads")
    variants = {}, {"probe": True}, {"sensitivity": False}, {"recipes": []}
    works = (functools.partial(captured, **settings) for settings in variants)
    plain, full, probed, unscored, bare = seconds(step, *works, repeats=3)
    report("captured / plain step", full / plain, at_most=2, detail=ms(full, plain))
    report("the same with probe=True", probed / plain, at_most=4, detail=ms(probed, plain))
    report("the same with sensitivity=False", unscored / plain, detail=ms(unscored, plain))
    report("the same with recipes=[]", bare / plain, at_most=1.25, detail=ms(bare, plain))

    with (
        time_inside_hooks() as spent,
        capture.attach(model, store, every=1000, roles=["weight"], recipes=[]),
    ):
        step()
        step()
        spent.clear()
        step()
        share = 100 * sum(spent) / plain
    report("our code on an uncaptured step", share, "%", at_most=0.1, detail=ms(sum(spent)))


def peak_of_a_step(store: str) -> None:
    """Count torch's allocations, with the weights and the optimizer's state."""
    model, step = real_step()
    step()
    held = 3 * sum(parameter.nbytes for parameter in model.parameters())

    def peak(sensitivity: bool) -> int:
        with (
            capture.attach(model, store, strict=True, sensitivity=sensitivity),
            torch.profiler.profile(profile_memory=True) as profile,
        ):
            step()
        return held + peak_allocated(profile)

    for label in ("", ", checkpointed"):
        scored, unscored = peak(True), peak(False)
        detail = f"{scored / 1e6:,.0f} vs {unscored / 1e6:,.0f} MB"
        report(f"peak memory, scores / none{label}", scored / unscored, at_most=1.05, detail=detail)
        model.gradient_checkpointing_enable({"use_reentrant": False})


def peak_allocated(profile: Any) -> int:
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes))


def timing(function: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        spent.append(time.perf_counter() - start)
        return result

    return call


@contextlib.contextmanager
def time_inside_hooks() -> Iterator[list[float]]:
    """These are all the ways into our code from a training loop with no scaler or compiler."""
    spent: list[float] = []

    entries = [(ModuleStack, "before_module"), (ModuleStack, "_after_module")]
    entries += [(OptimizerHooks, "_before_step"), (OptimizerHooks, "_after_step")]
    originals = [getattr(owner, name) for owner, name in entries]
    for (owner, name), original in zip(entries, originals, strict=True):
        setattr(owner, name, timing(original, spent))
    yield spent
    for (owner, name), original in zip(entries, originals, strict=True):
        setattr(owner, name, original)


def small_model() -> tuple[nn.Module, Callable[[], None]]:
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(16)))
    x = torch.randn(32, 32, requires_grad=True)
    return model, stepper(model, lambda: model(x).square().mean())


def small_tensors(store: str) -> None:
    (model, step), steps = small_model(), 20

    def loop(captured: bool) -> None:
        with capture.attach(model, store, every=1) if captured else contextlib.nullcontext():
            for _ in range(steps):
                step()

    plain, full = seconds(lambda: loop(False), lambda: loop(True), repeats=5)
    # Six roles of each layer, and its two parameters with their gradients.
    each = 1e6 * (full - plain) / (steps * 16 * 10)
    report("a captured tensor of 32 × 32, writing included", each, "µs", at_most=300)


def memory(store: str) -> None:
    (model, step), resident = small_model(), []
    with capture.attach(model, store, every=1, include=["0", "1", "2", "3"]) as cap:
        for _ in range(4):
            for _ in range(500):
                step()
                cap.log(loss=1.0)
            cap.flush()
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6)
    detail = "MB after each 500: " + ", ".join(f"{value:.0f}" for value in resident)
    report("memory after 2,000 / 500 captured steps", resident[-1] / resident[0], detail=detail)


if __name__ == "__main__":
    parts = {"small": small_tensors, "memory": memory, "model": real_model, "peak": peak_of_a_step}
    with tempfile.TemporaryDirectory() as folder:
        threads = torch.get_num_threads()
        for name in sys.argv[1:] or parts:
            # Threads only slow tiny products down.
            torch.set_num_threads(threads if name in ("model", "peak") else 1)
            parts[name](folder)
