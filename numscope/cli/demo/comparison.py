"""Trains the same seeds unrounded and in each simulated format, and compares the losses."""

import dataclasses
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from numscope import capture
from numscope.cli.demo.training import LENGTH, Task, batch_loss, fit
from numscope.cli.printing import print_table, print_text
from numscope.config.plan import Plan
from numscope.config.plan_file import load_plan
from numscope.errors import InputError
from numscope.simulation.handle import simulate

HELD_OUT_BATCHES = 8


@dataclass(frozen=True)
class Outcome:
    """The losses of one plan. A gap is a loss less the unrounded run's with the same seed."""

    plan: str
    seeds: list[int]
    runs: list[str]
    losses: list[float]
    gaps: list[float]


def compare(
    make_task: Callable[[int], Task],
    plans: str,
    seeds: str,
    steps: int | None,
    store: str | None,
    prefix: str | None,
) -> list[Outcome]:
    names = [name.strip() for name in plans.split(",") if name.strip()]
    loaded = {name: load_plan(name) for name in names if name.lower() != "none"}
    if not loaded:
        raise InputError("--compare takes recipes, presets or plan files, as in mxfp8,mxfp4.")
    if not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*[\s,]*", seeds):
        raise InputError(f"--seeds takes whole numbers with commas, as in 0,1,2, not {seeds!r}.")
    numbers = list(dict.fromkeys(int(seed) for seed in re.findall(r"\d+", seeds)))
    # A plan that does not fit the model should fail now, not after the others have trained.
    model = make_task(numbers[0]).model
    for plan in loaded.values():
        simulate(model, plan).remove()
    del model

    prefix = prefix or time.strftime("%Y%m%d-%H%M%S")
    outcomes: list[Outcome] = []
    file_names = [Path(name).name for name in loaded]
    for name, plan in {"none": Plan(), **loaded}.items():
        short = Path(name).name if file_names.count(Path(name).name) < 2 else name
        runs = [f"{prefix}-{short}-seed{seed}" for seed in numbers]
        losses = [
            _held_out_loss(make_task(seed), plan, steps, store, run)
            for seed, run in zip(numbers, runs, strict=True)
        ]
        plain = outcomes[0].losses if outcomes else losses
        gaps = [loss - base for loss, base in zip(losses, plain, strict=True)]
        outcomes.append(Outcome(name, numbers, runs, losses, gaps))
    return outcomes


def _held_out_loss(task: Task, plan: Plan, steps: int | None, store: str | None, run: str) -> float:
    """Train on the first nine tenths of the text, and evaluate, still rounded, on the rest."""
    total, cut = steps or task.steps, len(task.tokens) * 9 // 10
    windows = task.tokens[cut:].unfold(0, LENGTH + 1, LENGTH)
    count = HELD_OUT_BATCHES * task.batch_size
    held_out = windows[:: max(1, len(windows) // count)][:count]

    def schedule(step: int) -> float:
        # Up, then down to zero. At a constant rate, the last steps' noise would hide the gap.
        return min((step + 1) / max(1, total // 10), 1.0) * (1 - step / total)

    with simulate(task.model, plan), capture.attach(task.model, store, run) as cap:
        fit(dataclasses.replace(task, tokens=task.tokens[:cut]), total, cap, run, schedule)
        with torch.no_grad():
            batches = held_out.split(task.batch_size)
            loss = sum(batch_loss(task.model.eval(), b).item() * len(b) for b in batches)
        cap.log(held_out_loss=loss / len(held_out))
    return loss / len(held_out)


def print_outcomes(outcomes: list[Outcome]) -> None:
    seeds, plain = outcomes[0].seeds, statistics.fmean(outcomes[0].losses)
    rows = []
    for outcome in outcomes:
        gap = statistics.fmean(outcome.gaps)
        each = [f"{one:+.4f}" for one in outcome.gaps] if len(seeds) > 1 else []
        figures = f"{statistics.fmean(outcome.losses):.4f}", f"{gap:+.4f}", f"{gap / plain:+.2%}"
        rows.append([outcome.plan, *figures, *each, outcome.runs[0]])
    each = [f"seed {seed}" for seed in seeds] if len(seeds) > 1 else []
    print_table(["plan", "held-out loss", "gap", "relative", *each, "first run"], rows)
    if len(seeds) == 1:
        print_text("\nOne seed cannot tell a small gap from chance. Add --seeds 0,1,2.")
