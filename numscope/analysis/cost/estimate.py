"""The cost of one layout."""

from typing import TYPE_CHECKING, Any

from numscope.analysis.cost.job import MAX_GPUS, Job, counted, job_of
from numscope.analysis.cost.layout import (
    Layout,
    batch_fault,
    ep_fault,
    micro_batches_in,
    pp_fault,
    tp_fault,
)
from numscope.analysis.cost.results import Cost
from numscope.analysis.cost.stages import Pipeline
from numscope.config.model_config import ConfigSource
from numscope.errors import InputError

if TYPE_CHECKING:
    from numscope.store.read.store import Store


def estimate_cost(
    source: "ConfigSource | Store",
    plan: Any = None,
    *,
    gpus: int | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    dp: int | None = None,
    zero: int = 0,
    micro_batch: int | None = None,
    global_batch: int | None = None,
    recompute: bool = False,
    **options: Any,
) -> Cost:
    """Modelled memory, memory traffic and step time on each rank.

    `source` is a config.json, its folder, its dict, or an opened store. `plan` is whatever
    `simulate` takes. `options` are run, card, sequence, gradients, activations, kv_cache, fused,
    keep_bf16, reserve and step.
    """
    tp, pp, ep = counted("tp", tp), counted("pp", pp), counted("ep", ep)
    dp, zero = _data_parallel(gpus, tp, pp, dp), counted("zero", zero, least=0, most=3)
    job = job_of(source, plan, **options)
    model = job.model
    size = counted("micro_batch", (model.micro_batch or 1) if micro_batch is None else micro_batch)
    layout = Layout(tp, pp, ep, dp, zero, size, bool(recompute))
    batch = dp * pp * size if global_batch is None else counted("global_batch", global_batch)
    if fault := (
        tp_fault(model, tp, job.sequence)
        or pp_fault(model, pp)
        or ep_fault(model, ep, dp)
        or batch_fault(layout, batch)
    ):
        raise InputError(fault)
    stages = Pipeline(job).stages(layout, micro_batches_in(layout, batch))
    peak = max(sum(stage.memory_bytes.values()) for stage in stages)
    seconds = sum(stages[0].seconds.values())
    return Cost(
        **subject_of(job, layout.gpus, batch),
        layout=layout,
        peak_bytes=peak,
        fits=peak <= job.usable_bytes,
        step_seconds=seconds,
        tokens_per_second=batch * job.sequence / seconds,
        stages=tuple(stages),
    )


def subject_of(job: Job, gpus: int, global_batch: int) -> dict[str, Any]:
    """The fields of a `Subject`."""
    activations = ", ".join(f"{part}={recipe.name}" for part, recipe in job.activations.items())
    return {
        "model": job.model.name,
        "parameters": job.model.parameters,
        "plan": job.plan,
        "card": job.card.name,
        "gpus": gpus,
        "sequence": job.sequence,
        "global_batch": global_batch,
        "assumptions": {
            "gradients": job.gradients.name,
            "activations": activations or "as planned",
            "kv_cache": job.kv_cache.name,
            "fused": job.fused,
            "keep_bf16": job.keep_bf16,
        },
        "usable_bytes": job.usable_bytes,
        "notes": job.notes,
    }


def _data_parallel(gpus: int | None, tp: int, pp: int, dp: int | None) -> int:
    if gpus is None:
        dp = 1 if dp is None else counted("dp", dp)
        counted("TP × PP × DP", tp * pp * dp, most=MAX_GPUS)
        return dp
    gpus = counted("gpus", gpus, most=MAX_GPUS)
    if gpus % (tp * pp):
        raise InputError(f"{gpus} GPUs are no multiple of TP {tp} × PP {pp}. Change one of them.")
    if dp is not None and counted("dp", dp) * tp * pp != gpus:
        raise InputError(
            f"TP {tp} × PP {pp} × DP {dp} is not {gpus} GPUs. Leave out DP or the GPUs, and it "
            "follows from the others. EP is a part of DP, and takes no GPUs of its own."
        )
    return gpus // (tp * pp)
