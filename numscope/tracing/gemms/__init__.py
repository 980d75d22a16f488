"""Finds the GEMMs among torch's ops, whose weight each multiplies by, and its matrices."""

from numscope.tracing.gemms.finders import (
    MATMULS,
    Activations,
    AttentionKernel,
    Found,
    Gather,
    Gathered,
    Grouped,
    Linear,
    NoGemm,
    Rearranged,
    ScoreProduct,
    Softmax,
    Softmaxed,
    cut_rows,
    find_scores,
    finder_for,
    may_have_weight,
    note_scores,
    remember_gather,
    take_softmaxed,
    tensor_operands,
    traceable_multi_head_attention,
)
from numscope.tracing.gemms.weights import Weight, find_weight, note_constant, op_name
