"""The layouts that fit a card's memory, fastest first."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from numscope.analysis.cost.estimate import subject_of
from numscope.analysis.cost.job import MAX_GPUS, Job, counted, job_of
from numscope.analysis.cost.layout import (
    Layout,
    batch_fault,
    ep_fault,
    micro_batches_in,
    pp_fault,
    tp_fault,
)
from numscope.analysis.cost.results import Candidate, LayoutSearch
from numscope.analysis.cost.stages import Pipeline
from numscope.config.model_config import ConfigSource
from numscope.errors import InputError

if TYPE_CHECKING:
    from numscope.store.read.store import Store

MICRO_BATCHES = (1, 2, 4, 8, 16, 32)
MAX_LAYOUTS = 50_000


def search_layouts(
    source: "ConfigSource | Store",
    plan: Any = None,
    *,
    gpus: int,
    global_batch: int,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    dp: int | None = None,
    zero: int | None = None,
    micro_batch: int | None = None,
    recompute: bool | None = None,
    **options: Any,
) -> LayoutSearch:
    """Whatever part of the layout is given stays fixed. The rest is as in `estimate_cost`."""
    gpus, batch = counted("gpus", gpus, most=MAX_GPUS), counted("global_batch", global_batch)
    given = {"tp": tp, "pp": pp, "ep": ep, "dp": dp, "micro_batch": micro_batch}
    fixed = {name: [counted(name, size)] for name, size in given.items() if size is not None}
    if zero is not None:
        fixed["zero"] = [counted("zero", zero, least=0, most=3)]
    job, faults = job_of(source, plan, **options), list[str]()
    recomputes = (False, True) if recompute is None else (bool(recompute),)
    found = _possible(job, gpus, batch, fixed, recomputes, faults)
    layouts = list(itertools.islice(found, MAX_LAYOUTS + 1))
    if len(layouts) > MAX_LAYOUTS:
        raise InputError(f"There are over {MAX_LAYOUTS:,} layouts. Fix TP, PP or the micro-batch.")
    if not layouts:
        raise InputError(f"No layout of {gpus:,} GPUs is possible. The last tried: {faults[-1]}")
    pipeline, fitting, peaks = Pipeline(job), [], []
    for layout in layouts:
        count = micro_batches_in(layout, batch)
        peaks.append(max(pipeline.memory(layout, count, i).total() for i in range(layout.pp)))
        if peaks[-1] <= job.usable_bytes:
            stages = pipeline.stages(layout, count)
            terms = min((stage.seconds for stage in stages), key=lambda terms: terms["bubble"])
            seconds = sum(terms.values())
            rate = batch * job.sequence / seconds
            fitting.append(Candidate(layout, peaks[-1], seconds, rate, terms))
    # Times that differ only by the rounding of sums are a tie, which the smaller layout wins.
    fitting.sort(key=lambda c: (float(f"{c.step_seconds:.9g}"), c.peak_bytes, astuple(c.layout)))
    return LayoutSearch(
        **subject_of(job, gpus, batch),
        possible=len(layouts),
        least_bytes=min(peaks),
        layouts=tuple(fitting),
    )


def _possible(
    job: Job,
    gpus: int,
    batch: int,
    fixed: dict[str, list[int]],
    recomputes: Sequence[bool],
    faults: list[str],
) -> Iterator[Layout]:
    """Adds to `faults` the reason for each that is left out."""

    def sizes(name: str, tried: Sequence[int], fault: Callable[[int], str | None]) -> list[int]:
        reasons = {size: fault(size) for size in fixed.get(name, tried)}
        faults.extend(reason for reason in reasons.values() if reason)
        return [size for size, reason in reasons.items() if not reason]

    model = job.model
    on_node = [size for size in _divisors(gpus) if size <= job.card.node_size]
    pps = sizes("pp", _divisors(gpus), lambda pp: pp_fault(model, pp))
    tps = sizes("tp", on_node, lambda tp: tp_fault(model, tp, job.sequence)) if pps else []
    for tp, pp in itertools.product(tps, pps):
        dp, spare = divmod(gpus, tp * pp)
        if spare or dp not in fixed.get("dp", [dp]):
            wanted = f"DP {fixed['dp'][0]}" if "dp" in fixed else "any DP"
            faults.append(f"TP {tp} × PP {pp} × {wanted} is not {gpus:,}. Change one of them.")
            continue
        eps = sizes("ep", _divisors(dp), functools.partial(ep_fault, model, dp=dp))
        # With one data-parallel rank, ZeRO has nothing to shard.
        zeros = fixed.get("zero", range(4 if dp > 1 else 1))
        for rest in itertools.product(
            zeros, fixed.get("micro_batch", MICRO_BATCHES[::-1]), recomputes
        ):
            for ep in eps:
                layout = Layout(tp, pp, ep, dp, *rest)
                if fault := batch_fault(layout, batch):
                    faults.append(fault)
                    break
                yield layout


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
