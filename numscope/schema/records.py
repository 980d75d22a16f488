"""What the kernels measure, and what capture hands to a store.

No sink changes a record. The most numerous are not `frozen`, which would triple their cost.
"""

import math
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import numpy as np

from numscope.schema.columns import ALL, MAX, MIN, SUM, column, declared_columns
from numscope.schema.fingerprint import Fingerprint

# A probe moves each weight by this share of its row's RMS: well above bfloat16's rounding, and
# small enough to be linear.
PROBE_MOVE = 0.02


@dataclass(slots=True)
class Summary:
    """Statistics of a tensor. They cover its finite values, and are None where it has none."""

    dtype: str = column("The dtype that the GEMM saw, such as `bfloat16`")
    shape: tuple[int, ...] = column("Sizes; a weight is always output × input features")
    numel: int = column("All values", SUM)
    zeros: int = column("Values that are +0 or -0", SUM)
    nans: int = column("NaN values", SUM)
    infs: int = column("Infinite values", SUM)
    min: float | None = column("Smallest value", MIN)
    max: float | None = column("Largest value", MAX)
    amax: float | None = column("Largest magnitude", MAX)
    amin_nonzero: float | None = column("Smallest magnitude above zero", MIN)
    mean: float | None = column("Mean")
    std: float | None = column("Standard deviation of the population")
    rms: float | None = column("Root mean square")
    l1: float = column("Sum of magnitudes", SUM)
    l2: float = column("Root of the sum of squares")
    skewness: float | None = column("Third standardized moment")
    kurtosis: float | None = column("Fourth standardized moment: 3 for a normal distribution")
    fingerprint: Fingerprint = field(repr=False, kw_only=True)


def _kernel_sum(meaning: str) -> Any:
    """Declare a figure that kernels add up. Its slot, its column and its merging all follow.

    `pack_errors` needs the counts to stand together, and the energies too.
    """
    return column(meaning, SUM, slot=True)


@dataclass(slots=True, unsafe_hash=True)
class QuantizationStats:
    """What one recipe does to the finite values of one tensor."""

    recipe: str = column("The recipe or preset asked for, by its canonical name")
    operand_recipe: str = column("The recipe applied; it differs from `recipe` under a preset")
    axis: int | None = column("-1 or 0: where blocks run. NULL if it makes no difference")
    gemm: str | None = column(
        "The GEMM that reads these values: fprop, dgrad or wgrad. NULL if every GEMM does"
    )
    numel: int = column("All values", SUM)
    nonzero: int = column("Finite values other than ±0", SUM)
    underflows: int = _kernel_sum("Non-zero values that become zero")
    overflows: int = _kernel_sum(
        "Values that, scaled and rounded, are past the maximum and saturate"
    )
    subnormals: int = _kernel_sum("Values that round to a subnormal of the format")
    poisoned: int = _kernel_sum("Finite values that become NaN or inf, as their block's scale does")
    signal_energy: float = column("Sum of squared values", SUM)
    error_energy: float = column("Sum of squared errors: the next three columns together", SUM)
    underflow_energy: float = _kernel_sum("Squared errors of underflows")
    overflow_energy: float = _kernel_sum(
        "Squared errors of overflows, and squares of poisoned values"
    )
    rounding_energy: float = _kernel_sum("Squared errors of all other values")
    bias_energy: float = _kernel_sum(
        "Sum of each value times its error, Σ x·(q - x). NULL in stores that did not record it"
    )
    blocks: int | None = column("Blocks, for a block recipe", SUM)
    zero_blocks: int | None = column("Blocks that hold only zeros", SUM)
    scale_min: float | None = column(
        "Smallest factor from element to value, zero blocks aside", MIN
    )
    scale_max: float | None = column("Largest such factor", MAX)
    exact: bool = column("False if measured on rounded values, or with a sampled amax history", ALL)

    @property
    def underflow_pct(self) -> float:
        return percent(self.underflows, self.nonzero)

    @property
    def overflow_pct(self) -> float:
        return percent(self.overflows, self.nonzero)

    @property
    def sqnr_db(self) -> float | None:
        return sqnr_db(self.signal_energy, self.error_energy)

    @property
    def gain(self) -> float | None:
        return gain(self.signal_energy, self.bias_energy)


# In the order of their slots in the kernels' totals.
KERNEL_FIGURES = {
    column.name: column.type for column in declared_columns(QuantizationStats) if column.slot
}

# The fields that say which rounding a `QuantizationStats` is of. Its figures follow them.
ERROR_NAMES = ("recipe", "operand_recipe", "axis", "gemm")
# Each figure's type, and whether it may be None.
ERROR_FIGURES: dict[str, tuple[Any, bool]] = {
    own.name: ((get_args(own.type) or [own.type])[0], bool(get_args(own.type)))
    for own in fields(QuantizationStats)[len(ERROR_NAMES) :]
}
_ROW = struct.Struct(f"{len(ERROR_FIGURES)}d")


@dataclass(slots=True)
class PackedErrors(Sequence[QuantizationStats]):
    """A tensor's errors, with objects only on demand. On the way to a store, none is made."""

    names: Sequence[tuple[Any, ...]]
    # A row of float64 for each, with NaN for None.
    figures: bytes

    @classmethod
    def of(cls, errors: Sequence[QuantizationStats]) -> "PackedErrors":
        if type(errors) is cls:
            return errors
        figures = np.array(list(map(operator.attrgetter(*ERROR_FIGURES), errors)), float)
        return cls(list(map(operator.attrgetter(*ERROR_NAMES), errors)), figures.tobytes())

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __iter__(self) -> Iterator[QuantizationStats]:
        for names, row in zip(self.names, _ROW.iter_unpack(self.figures), strict=True):
            typed = zip(row, ERROR_FIGURES.values(), strict=True)
            figures = [None if may_lack and x != x else kind(x) for x, (kind, may_lack) in typed]
            yield QuantizationStats(*names, *figures)


def error_energy(figures: Mapping[str, Any]) -> Any:
    return figures["underflow_energy"] + figures["overflow_energy"] + figures["rounding_energy"]


def percent(count: float, nonzero: float) -> float:
    return 100 * count / nonzero if nonzero else 0.0


def sqnr_db(signal_energy: float, error_energy: float) -> float | None:
    """None without a signal, and infinite without an error."""
    if not signal_energy:
        return None
    return 10 * math.log10(signal_energy / error_energy) if error_energy else math.inf


def gain(signal_energy: float, bias_energy: float | None) -> float | None:
    """Σ q·x / Σ x², which is under 1 if rounding shrinks values. None if it is not known."""
    if not signal_energy or bias_energy is None or math.isnan(bias_energy):
        return None
    return 1 + bias_energy / signal_energy


@dataclass(slots=True, unsafe_hash=True)
class Site:
    """Where and when in training a tensor was seen."""

    attempt: int = column("Rises when a resume repeats steps")
    step: int = column("Optimizer step")
    micro_batch: int | None = column("Forward pass within the step")
    rank: int = column("Process")
    module: str = column("As in `named_modules()`, without wrapper prefixes")
    role: str = column("What the tensor is to its module, such as `input` or `grad_weight`")
    execution_order: int = column("Order in which this rank saw the step's tensors")
    name: str | None = column(
        "The parameter; also on activations, where a module has several products", default=None
    )
    call: int = column("Counts a module's calls within the micro-batch", default=0)
    expert: int | None = column("Index of the expert", default=None)
    layer: int | None = column("Index of the block: the first number in `module`", default=None)
    component: str | None = column("Part of the model, such as `attention` or `mlp`", default=None)
    direction: str | None = column("`forward` or `backward`", default=None)
    phase: str | None = column("`pre` goes into the module, `post` comes out", default=None)
    placement: str | None = column(
        "With several ranks: `local` (this rank's own data), `replicate`, `shard(dim)` or "
        "`partial` (a term of a sum), joined by commas for a mesh of several dimensions",
        default=None,
    )
    shard: int | None = column(
        "Which piece this is. Ranks with the same number hold copies of the same piece",
        default=None,
    )
    loss_scale: float | None = column(
        "The loss scale in a gradient; 1 once it is unscaled", default=None
    )
    tokens: int | None = column("Rows that went through the layer or the expert", default=None)
    training: bool = column("False in an evaluation or inference pass", default=True)
    recomputed: bool = column(
        "True if capture worked the tensor out again, as a fused kernel or a compiled graph hid it",
        default=False,
    )
    is_operand: bool | None = column(
        "True if a GEMM reads it, so that recipes apply. NULL in stores that did not record it",
        default=None,
    )


@dataclass(slots=True)
class TensorRecord:
    site: Site
    summary: Summary
    errors: Sequence[QuantizationStats] = ()
    # Statistics that users registered, as (name, value).
    statistics: tuple[tuple[str, float], ...] = ()
    # The tensor's bits in row-major order, as unsigned integers of its own width. With a
    # `raw_recipe`, the bytes of `schema.packed` instead.
    raw: np.ndarray | None = field(default=None, repr=False, compare=False)
    raw_recipe: str | None = None


@dataclass(frozen=True, slots=True)
class _OfStep:
    attempt: int = column("Rises when a resume repeats steps")
    step: int = column("Optimizer step")
    rank: int = column("Process")


@dataclass(frozen=True, slots=True)
class Scalar(_OfStep):
    name: str = column("The keyword given to `log`, or one of capture's own, such as `lr`")
    value: float = column("Its value")


@dataclass(frozen=True, slots=True)
class Event(_OfStep):
    time: float = column("Seconds since 1970, UTC")
    kind: str = column("What happened, such as `capture_error`")
    message: str = column("The same, in words")
    micro_batch: int | None = column("Forward pass within the step", default=None)
    execution_order: int | None = column("As in `watched`", default=None)
    module: str | None = column("The module concerned", default=None)
    role: str | None = column("The role concerned", default=None)
    alert: bool = column("True if it was raised as an alert", default=False)
    inherited: bool | None = column(
        "For a non-finite value: true if it came into the model, from the data, the loss or "
        "another pipeline stage",
        default=None,
    )
    diagnosis: str | None = column("If the event is a diagnosis, its fields as JSON", default=None)


@dataclass(frozen=True, slots=True)
class Watched:
    """The extremes of one watched tensor in one step."""

    attempt: int = column("Rises when a resume repeats steps")
    step: int = column("Optimizer step")
    micro_batch: int = column("Where it was first not finite, or else largest")
    rank: int = column("Process")
    execution_order: int = column("Order in which this rank watched the step's tensors")
    module: str = column("As in `named_modules()`, without wrapper prefixes")
    role: str = column("What the tensor is to its module")
    name: str | None = column("The parameter, for a weight and its gradient")
    min: float = column("Smallest value; NaN if there is a NaN")
    max: float = column("Largest value; NaN if there is a NaN")


@dataclass(frozen=True, slots=True)
class Signal(_OfStep):
    """One small figure that a diagnosis reads."""

    name: str = column("What was measured, such as `attention_logit`")
    module: str = column("As in `named_modules()`, without wrapper prefixes; empty for the model")
    value: float = column("The figure")
    parameter: str | None = column("The parameter, for a figure of one", default=None)
    micro_batch: int | None = column("Forward pass within the step", default=None)
    index: int | None = column("The sample, head or shard that it belongs to", default=None)
    detail: str | None = column("What else the figure depends on, such as a dtype", default=None)


@dataclass(frozen=True, slots=True)
class GradientPiece(_OfStep):
    """One rank's share of a gradient, without the loss scale and before clipping."""

    level: str = column("`parameter`; or `model`, for all of a rank's that are sharded alike")
    name: str = column("The parameter; for `model`, the first of them")
    module: str | None = column("The parameter's module")
    layer: int | None = column("Index of the block")
    placement: str | None = column("As in `tensors`")
    shard: int | None = column("As in `tensors`")
    shards: int | None = column("Pieces that make the whole; NULL if that is not known")
    whole_model: bool = column("True if this rank alone has every gradient, whole")
    numel: int = column("Values")
    grad_norm: float = column("L2 norm")
    zeros: int | None = column("Values that are zero, on captured steps", default=None)
    weight_norm: float | None = column("L2 norm of the weight before its update", default=None)
    update_norm: float | None = column("L2 norm of the update", default=None)
    sampled: bool | None = column("True if those two come from a sample", default=None)
    first_row: int | None = column("Where `row_norms` begins in the vocabulary", default=None)
    row_norms: tuple[float, ...] | None = column(
        "For an embedding or a head: the L2 norm of each row", default=None
    )


@dataclass(slots=True, unsafe_hash=True)
class Sensitivity:
    """What one recipe would do to one GEMM. Scores are without the loss scale."""

    attempt: int = column("Rises when a resume repeats steps")
    step: int = column("Optimizer step")
    micro_batch: int | None = column("Forward pass within the step")
    rank: int = column("Process")
    module: str = column("As in `named_modules()`, without wrapper prefixes")
    module_type: str = column("Its class, and any reason why no export can replace it")
    name: str | None = column("The weight")
    call: int = column("Counts a module's calls within the micro-batch")
    expert: int | None = column("Index of the expert")
    layer: int | None = column("Index of the block")
    shard: int = column("Which piece of the weight this rank multiplies by")
    product: str = column("`linear`, or attention's `qk` or `pv`")
    gemm: str = column("fprop, dgrad or wgrad")
    recipe: str = column("The recipe or preset")
    tokens: int = column("Rows of the input; for attention, of all heads")
    labelled_tokens: int | None = column("Rows with a gradient in the last layer that is scored")
    in_features: int = column("Columns of the input")
    out_features: int = column("Columns of the output")
    score: float = column("The weighted sum of the result's squared errors")
    signal: float = column("The same sum, of the result itself")
    error_ratio: float = column("The result's error energy over its energy, unweighted")
    sampled_tokens: int | None = column(
        "The tokens that fprop and dgrad are scored on", default=None
    )
    kept_ratio: float | None = column("The rounded result's energy over the same", default=None)
    probe_score: float | None = column(
        "With `probe`, for fprop and dgrad: the weighted energy of the gradients' error",
        default=None,
    )
    outlier_score: float | None = column(
        "For dgrad: the energy of a bias that falls on the input's outlier features", default=None
    )
    weight_share: float | None = column(
        "The share of `probe_score`, or else of `score`, from rounding the weight", default=None
    )
    bias_share: float | None = column(
        "The share from errors that tokens have in common", default=None
    )
    gradient_energy: float | None = column(
        "The weighted energy of this call's gradient of the weight, trained or not", default=None
    )
    gradient_noise: float | None = column("The part of that which is noise", default=None)
    alignment: float | None = column(
        "The output's energy over what a weight with random signs would give", default=None
    )
    token_weight: float | None = column(
        "A labelled token's weight in the loss, if that is seen to be a cross-entropy", default=None
    )
    closeness: float | None = column(
        "For the last layer: its output's energy over its residual's, were the loss a sum",
        default=None,
    )
    gradient_sketch: tuple[float, ...] | None = column(
        "Random projections of the weight's gradient, which add up over calls. On one row of each",
        default=None,
    )
    error_sketch: tuple[float, ...] | None = column(
        "The same, of the error that rounding activations and their gradients makes", default=None
    )
    probe_sketch: tuple[float, ...] | None = column(
        "The same, of what the probe weighs the weight's errors by. On one row of each GEMM",
        default=None,
    )


@dataclass(frozen=True, slots=True)
class RealScale:
    """How the training library itself rounded one operand of one GEMM.

    The figures are measured on the operand before rounding. They are None in a GEMM that no longer
    has that at hand, or that shares its rounded values with an earlier one.
    """

    attempt: int = column("Rises when a resume repeats steps")
    step: int = column("Optimizer step")
    micro_batch: int | None = column("Forward pass within the step")
    rank: int = column("Process")
    module: str = column("As in `named_modules()`, without wrapper prefixes")
    name: str | None = column("The weight")
    call: int = column("Counts a module's calls within the micro-batch")
    expert: int | None = column("Index of the expert")
    layer: int | None = column("Index of the block")
    component: str | None = column("Part of the model")
    training: bool = column("False in an evaluation or inference pass")
    gemm: str = column("fprop, dgrad or wgrad")
    role: str = column("`input`, `weight` or `grad_output`")
    library: str = column("`TransformerEngine` or `torchao`")
    recipe: str | None = column(
        "The recipe that the library applied, or `forward` for the value that fprop rounded. NULL "
        "if no recipe describes it"
    )
    prerounded: bool = column("True if it came to the layer rounded, as an FP8 parameter does")
    scale: float | None = column(
        "The factor from element to value, if the tensor has only one", default=None
    )
    loss_scale: float | None = column("As in `tensors`", default=None)
    amax: float | None = column(
        "Largest magnitude before rounding. This and the later columns are measured in the "
        "operand's first GEMM, and may be NULL in its second",
        default=None,
    )
    fill: float | None = column(
        "`amax` over the largest value that TransformerEngine's `scale` can hold. Over 1 clips",
        default=None,
    )
    nans: int | None = column("NaN values", default=None)
    infs: int | None = column("Infinite values", default=None)
    nonzero: int | None = column("Finite values other than ±0", default=None)
    overflows: int | None = column("Values that were clipped", default=None)
    underflows: int | None = column("Non-zero values that became zero", default=None)
    signal_energy: float | None = column("Sum of squared values", default=None)
    error_energy: float | None = column("Sum of squared errors", default=None)
    fresh_error_energy: float | None = column(
        "The same, had the scale come from this very tensor", default=None
    )
    cached_error_energy: float | None = column(
        "For a weight that the library had cached: the copy's squared errors. More than "
        "`error_energy` means that the copy is out of date",
        default=None,
    )
    exact: bool | None = column(
        "False under stochastic rounding, or if a fused kernel or a compiled graph hid the operand",
        default=None,
    )


@dataclass(frozen=True, slots=True)
class Missed(_OfStep):
    """Something that capture was asked to record on one step, and did not."""

    cause: str = column(
        "`unsupported`: capture cannot see it; `failed`: capture raised an error; `dropped`: the "
        "store could not take it; `interrupted`: the job was stopped in its only captured step"
    )
    message: str = column("The same, in words")
    module: str | None = column("The module; NULL if it may concern any", default=None)
    role: str | None = column("The role; NULL if it may concern any", default=None)
    layer: int | None = column("Index of the module's block", default=None)
    component: str | None = column("The module's part of the model", default=None)


@dataclass(frozen=True, slots=True)
class Run:
    run: str = column("The run's name")
    created: float = column("When it was first attached, in seconds since 1970, UTC")
    world_size: int = column("Processes")
    config: str = column("The settings of `attach`, as JSON")


Record = (
    TensorRecord
    | Scalar
    | Event
    | Watched
    | Signal
    | GradientPiece
    | Sensitivity
    | RealScale
    | Missed
)
