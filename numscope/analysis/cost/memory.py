"""The bytes that one block holds on one rank, before ZeRO."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from numscope.analysis.cost.architecture import (
    BF16,
    FP32,
    MLP_PARTS,
    PARTS,
    AttentionShape,
    Matrix,
    ModelBlock,
    SavedTensor,
)
from numscope.analysis.cost.job import TrainingJob
from numscope.analysis.cost.layout import Layout
from numscope.formats import Gemm, Recipe, Scaling

Bytes = Counter[str]


class StoredBytes(NamedTuple):
    values: int
    scales: int


def stored_bytes(recipe: Recipe, rows: float, cols: float, axis: int = -1) -> StoredBytes:
    """The bytes of a matrix whose blocks run along `axis`. A ragged block has a whole scale."""
    # Rows for each token are a fraction, so whole rows may come with a rounding error.
    rows = round(rows, 4)
    values = math.ceil(rows * cols * recipe.element.bits / 8)
    across, along = (rows, cols) if axis == -1 else (cols, rows)
    if recipe.scaling is Scaling.NONE:
        return StoredBytes(values, 0)
    if isinstance(recipe.block, str):
        each = 4 * (1 + (recipe.scaling is Scaling.INTEGER and not recipe.symmetric))
        return StoredBytes(values, each * (math.ceil(across) if recipe.block == "row" else 1))
    height = recipe.block if recipe.square else 1
    each = round((recipe.bits_per_value - recipe.element.bits) * recipe.block * height / 8)
    blocks = math.ceil(across / height) * math.ceil(along / recipe.block)
    outer = math.ceil(across) if recipe.outer == "row" else recipe.scaling is Scaling.NVFP4
    return StoredBytes(values, each * blocks + 4 * outer)


def copy_key(recipe: Recipe, axis: int) -> tuple[Recipe, int]:
    """Two GEMMs can read the same copy of a tensor if this is equal for them."""
    return recipe, axis if recipe.serves_one_axis else -1


def state_bytes(job: TrainingJob, block: ModelBlock, layout: Layout, routed: bool) -> Bytes:
    """The weights, gradients and number of `parameters` of routed experts, or of the rest."""
    total = Bytes()

    def add(name: str, size: StoredBytes, scales: str, count: int = 1) -> None:
        total.update({name: count * size.values, scales: count * size.scales})

    vectors = 0 if routed else block.vector_parameters
    for matrix in block.matrices:
        if matrix.routed != routed:
            continue
        count, (outputs, inputs) = experts_on_rank(matrix, layout), matrix.shape(layout.tp)
        # The last stage of a pipeline has a replica of the embedding.
        own = count * (not matrix.tied or layout.pp > 1)
        (recipe, axis), *copies = weight_copies(job, matrix)
        add("weights", stored_bytes(recipe, outputs, inputs, axis), "weight_scales", own)
        for recipe, axis in copies:
            add(
                "weight_copies", stored_bytes(recipe, outputs, inputs, axis), "weight_scales", count
            )
        gradient = FP32 if matrix.dtype == FP32 else job.gradients
        add("gradients", stored_bytes(gradient, outputs, inputs), "gradient_scales", own)
        total["parameters"] += own * outputs * inputs
        vectors += count * outputs * matrix.bias
    gradient = FP32 if job.gradients == FP32 else BF16
    total.update(parameters=vectors, weights=2 * vectors)
    total["gradients"] += stored_bytes(gradient, 1, vectors).values
    return total


def experts_on_rank(matrix: Matrix, layout: Layout) -> int:
    return matrix.experts // layout.ep if matrix.routed else matrix.experts


def weight_copies(job: TrainingJob, matrix: Matrix) -> list[tuple[Recipe, int]]:
    """The weight itself, and then each further form in which a GEMM reads it."""
    plain = copy_key(*matrix.stored) if matrix.stored else (matrix.dtype, -1)
    if job.keep_bf16:
        rounded = (copy_key(recipe, axis) for _, recipe, axis in matrix.casts("weight"))
        return [plain, *(copy for copy in rounded if copy != plain)]
    read = [
        plain if recipe == BF16 else copy_key(recipe, axis)
        for _, recipe, axis in matrix.uses("weight")
    ]
    return list(dict.fromkeys([plain, *read] if matrix.tied or matrix.stored else read))


def activation_bytes(job: TrainingJob, block: ModelBlock, layout: Layout) -> Bytes:
    """The bytes that one micro-batch leaves for the backward pass."""
    tokens, total = job.sequence * layout.micro_batch, Bytes()
    kept: dict[object, tuple[str, StoredBytes]] = {}
    for matrix in block.matrices:
        if matrix.source:
            [(recipe, axis)] = [(r, a) for g, r, a in matrix.uses("input") if g is Gemm.WGRAD]
            if matrix.part in job.activations:
                recipe, axis = job.activations[matrix.part], -1
            elif recipe == BF16 and not job.fused:
                recipe = matrix.dtype
            rows, inputs = tokens * matrix.rows, matrix.shape(layout.tp)[1]
            if matrix.kernel:
                places = math.prod(matrix.kernel)
                rows, inputs = rows * matrix.input_share * places, inputs // places
            if matrix.follows_relu:
                kept[matrix.source, copy_key(BF16, -1)] = "other", stored_bytes(BF16, rows, inputs)
            # Sequence parallelism keeps a share of the tokens. Experts keep all that they got.
            rows /= 1 if matrix.split == "inputs" or matrix.routed else layout.tp
            size = stored_bytes(recipe, rows, inputs, axis)
            kept[matrix.source, copy_key(recipe, axis)] = matrix.part, size
    if attention := block.attention:
        recipe = job.activations.get("attention", BF16)
        size = stored_bytes(recipe, tokens, attention.heads * attention.value_width / layout.tp)
        # Attention's result is the next matrix's input: one tensor, if both keep one format.
        reader = next(
            (m for m in block.matrices if m.part == "attention" and m.split == "inputs"), None
        )
        kept[reader and reader.source, copy_key(recipe, -1)] = "attention", size
    for index, saved in enumerate(saved_tensors(job, block)):
        recipe = (
            saved.dtype if saved.dtype == FP32 else job.activations.get(saved.part, saved.dtype)
        )
        kept[index] = saved.part, stored_bytes(recipe, tokens * saved.rows / layout.tp, saved.width)
    for part, size in kept.values():
        total[f"{part if part in PARTS else 'other'}_activations"] += size.values
        total["activation_scales"] += size.scales
    return total


def saved_tensors(job: TrainingJob, block: ModelBlock) -> list[SavedTensor]:
    """The block's saved tensors. Tensor parallelism divides each, by features or by tokens."""
    found = [*block.extras, *_around_matrices(block)]
    if block.attention:
        found += _attention_operands(block, block.attention)
    for norm in block.norms:
        found += [
            SavedTensor("other", norm.width, norm.rows),
            SavedTensor("other", 1, norm.rows, FP32),
        ]
        if not norm.bias:
            found.append(SavedTensor("other", norm.width, norm.rows, FP32, fused=False))
    return [saved for saved in found if saved.fused in (None, job.fused)]


def _around_matrices(block: ModelBlock) -> Iterator[SavedTensor]:
    for matrix in block.matrices:
        if matrix.part in ("head", "router"):
            yield SavedTensor("other", matrix.outputs, matrix.rows, FP32)
        if matrix.part not in MLP_PARTS:
            continue
        if matrix.split == "outputs":
            yield SavedTensor(matrix.part, matrix.outputs, matrix.rows)
            continue
        widened = [m for m in block.matrices if m.part == matrix.part and m.split == "outputs"]
        if sum(m.outputs for m in widened) == 2 * matrix.inputs:
            # The gate after its activation function.
            yield SavedTensor(matrix.part, matrix.inputs, matrix.rows, fused=False)
        gated = any(m.part == "router" and m.outputs == 1 for m in block.matrices)
        if matrix.routed or (matrix.part == "shared_expert" and gated):
            # The router's gradient needs what its scores multiplied.
            yield SavedTensor(matrix.part, matrix.outputs, matrix.rows)
        if matrix.routed:
            # The results again, as they were before being put back in the tokens' order.
            yield SavedTensor(matrix.part, matrix.outputs, matrix.rows, fused=False)


def _attention_operands(block: ModelBlock, attention: AttentionShape) -> Iterator[SavedTensor]:
    values = attention.key_heads * attention.value_width
    yield SavedTensor(
        "attention", attention.heads * attention.key_width, dtype=attention.qk[0].left
    )
    yield SavedTensor(
        "attention", attention.key_heads * attention.key_width, dtype=attention.qk[0].right
    )
    yield SavedTensor("attention", values, dtype=attention.pv[0].right)
    yield SavedTensor("attention", attention.heads, dtype=FP32)
    if attention.latent:
        # Values are a view, which keeps their whole matrix's result; and the result is copied.
        widened = [m for m in block.matrices if m.part == "attention" and m.split == "outputs"]
        yield SavedTensor("attention", widened[-1].outputs, fused=False)


def cache_bytes(job: TrainingJob, block: ModelBlock, layout: Layout) -> Bytes:
    if not (attention := block.attention) or not attention.causal:
        return Bytes()
    tokens = layout.micro_batch * min(job.sequence, attention.window or job.sequence)
    heads = attention.key_heads // layout.tp
    # Every head reads the whole latent, so each rank has all of it.
    shapes = [(tokens, attention.latent)] if attention.latent else []
    shapes = shapes or [(tokens * heads, w) for w in (attention.key_width, attention.value_width)]
    sizes = [stored_bytes(job.kv_cache, *shape) for shape in shapes]
    return Bytes(values=sum(s.values for s in sizes), scales=sum(s.scales for s in sizes))


def loss_bytes(job: TrainingJob, block: ModelBlock, layout: Layout) -> int:
    """The bytes of logits and their gradients, which live briefly beside the probabilities."""
    logits = sum(m.rows * m.shape(layout.tp)[0] for m in block.matrices if m.part == "head")
    return math.ceil(job.sequence * layout.micro_batch * logits * (2 if job.fused else 2 + 4 + 4))
