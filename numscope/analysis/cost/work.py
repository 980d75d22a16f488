"""The FLOPs, memory traffic and time of one block on one rank."""

import math
from collections import defaultdict

from numscope.analysis.cost.architecture import BF16, AttentionShape, Matrix, ModelBlock
from numscope.analysis.cost.hardware import (
    RankGroup,
    cast_bytes,
    gemm_cost,
    gemm_shape,
    native_tflops,
    widening_bytes,
)
from numscope.analysis.cost.job import TrainingJob
from numscope.analysis.cost.layout import Layout
from numscope.analysis.cost.memory import copy_key, experts_on_rank, saved_tensors, stored_bytes
from numscope.formats import Gemm

# Keyed by "flops", "traffic" or "seconds", and then by the term.
WorkTotals = defaultdict[tuple[str, str], float]


def micro_batch_work(
    job: TrainingJob, block: ModelBlock, layout: Layout, recomputed: bool
) -> WorkTotals:
    work, forwards = WorkTotals(float), 1 + recomputed
    tokens = job.sequence * layout.micro_batch
    cast_inputs = {}
    for matrix in block.matrices:
        if matrix.source:
            _add_gemms(work, job, matrix, layout, forwards)
            rows, (outputs, inputs) = tokens * matrix.rows, matrix.shape(layout.tp)
            key = matrix.source, tuple(matrix.uses("input"))
            cast_inputs[key] = _operand_cast_bytes(
                job, matrix, "input", rows * matrix.input_share, inputs
            )
            work["traffic", "casts"] += _operand_cast_bytes(
                job, matrix, "grad_output", rows, outputs
            )
    work["traffic", "casts"] += forwards * sum(cast_inputs.values())
    if block.attention:
        _add_attention(work, job, block.attention, layout, forwards)
    saved = sum(s.rows * s.width * max(s.dtype.element.bits, 16) for s in saved_tensors(job, block))
    saved += sum(16 * m.rows * m.inputs * m.input_share for m in block.matrices if m.follows_relu)
    # Written and read on the way forward; read again, and its gradient written and read.
    work["traffic", "elementwise"] += (2 * forwards + 3) * saved / 8 * tokens / layout.tp
    _add_exchanges(work, job, block, layout, forwards)
    return work


def weight_cast_bytes(job: TrainingJob, block: ModelBlock, layout: Layout, routed: bool) -> float:
    """The traffic of rounding each weight once."""
    return sum(
        experts_on_rank(m, layout) * _operand_cast_bytes(job, m, "weight", *m.shape(layout.tp))
        for m in block.matrices
        if m.routed == routed
    )


def _add_gemms(
    work: WorkTotals, job: TrainingJob, matrix: Matrix, layout: Layout, forwards: int
) -> None:
    count, (outputs, inputs) = experts_on_rank(matrix, layout), matrix.shape(layout.tp)
    # Routing is even, so a rank's experts get as many rows as it sends.
    rows = job.sequence * layout.micro_batch * matrix.rows / (1 if matrix.split else layout.tp)
    each, share = math.ceil(round(rows / count, 4)), matrix.input_share
    for gemm, pair in zip(Gemm, matrix.pairs, strict=True):
        if gemm is Gemm.DGRAD and not matrix.has_dgrad:
            continue
        times = forwards if gemm is Gemm.FPROP else 1
        shape = gemm_shape(gemm, each, inputs, outputs)
        shares = [share if role == "input" else 1 for role in gemm.operands]
        shares.append(share if gemm is Gemm.DGRAD else 1)
        moved, seconds = gemm_cost(job.card, shape, pair, shares)
        work["flops", "gemms"] += times * 2 * rows * inputs * outputs
        work["traffic", "gemms"] += times * count * moved
        work["seconds", "gemms"] += times * count * seconds
        if native_tflops(job.card, matrix.pairs[0]):
            values = shares[1] * shape[1] * shape[2]
            work["traffic", "casts"] += count * widening_bytes(job.card, pair, values)


def _operand_cast_bytes(
    job: TrainingJob, matrix: Matrix, role: str, rows: float, cols: int
) -> float:
    copies = {
        copy_key(recipe, axis)
        for pair, recipe, axis in matrix.casts(role)
        if native_tflops(job.card, pair)
    }
    written = sum(sum(stored_bytes(recipe, rows, cols, axis)) for recipe, axis in copies)
    return cast_bytes([recipe for recipe, _ in copies], rows * cols, written)


def _add_attention(
    work: WorkTotals, job: TrainingJob, attention: AttentionShape, layout: Layout, forwards: int
) -> None:
    reach = min(job.sequence, attention.window or job.sequence)
    scores = reach * (reach + 1) // 2 + (job.sequence - reach) * reach
    scores = scores if attention.causal else job.sequence**2
    scores *= layout.micro_batch * attention.heads // layout.tp
    # A flash kernel works the scores out again in the backward pass.
    products = (
        (attention.key_width, attention.qk, forwards + 1),
        (attention.value_width, attention.pv, forwards),
    )
    for width, pairs, fprops in products:
        for times, pair in zip((fprops, 1, 1), pairs, strict=True):
            rate = native_tflops(job.card, pair) or job.card.tflops["bf16"]
            work["flops", "attention"] += (flops := times * 2 * scores * width)
            work["seconds", "attention"] += flops / (rate * 1e12)


def _add_exchanges(
    work: WorkTotals, job: TrainingJob, block: ModelBlock, layout: Layout, forwards: int
) -> None:
    tokens = job.sequence * layout.micro_batch
    gathered, scattered = {}, 0.0
    for matrix in block.matrices:
        if matrix.split == "outputs" and matrix.source:
            # Gathered, and its gradient scattered. Unless it was kept whole, wgrad gathers again.
            times = forwards + 1 + (not matrix.routed)
            gathered[matrix.source] = times * matrix.rows * matrix.inputs
        elif matrix.split:
            width = matrix.outputs if matrix.source else matrix.inputs
            scattered += (forwards + 1) * matrix.rows * width
    tensor = RankGroup(job.card, layout.gpus, layout.tp, 1)
    values = tokens * (sum(gathered.values()) + scattered)
    work["seconds", "tp"] += tensor.gather_seconds(2 * values)
    if routed := next((matrix for matrix in block.matrices if matrix.routed), None):
        shape = tokens * routed.rows / layout.tp, routed.inputs
        sent = sum(stored_bytes(job.activations.get("routed_expert", BF16), *shape))
        # Tokens go out and results come back, and then the gradients of both.
        size = forwards * sent + (forwards + 2) * stored_bytes(BF16, *shape).values
        experts = RankGroup(job.card, layout.gpus, layout.ep, layout.tp)
        within, between = experts.all_to_all_seconds(size)
        work["seconds", "ep_within_nodes"] += within
        work["seconds", "ep_between_nodes"] += between
