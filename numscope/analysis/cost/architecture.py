"""A model as the cost model sees it, whether it was read from a config.json or from a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from numscope.formats import RECIPES, Gemm, Recipe, Scheme
from numscope.formats.roles import ROLES

BF16 = RECIPES["bf16"]
FP32 = Recipe("fp32", replace(BF16.element, name="fp32", bits=32))
MASK = Recipe("mask", replace(BF16.element, name="mask", bits=8))

MLP_PARTS = ("mlp", "routed_expert", "shared_expert")
# The parts whose activations can have a format of their own.
PARTS = ("attention", *MLP_PARTS)
Split = Literal["outputs", "inputs"] | None


def kept_format(recipe: Recipe | None) -> Recipe:
    """The format that a tensor is kept in. A 16-bit cast is the layer's dtype, so no copy."""
    return BF16 if not recipe or (recipe.is_layer_dtype and recipe.element.bits == 16) else recipe


class Operands(NamedTuple):
    """The formats of one GEMM's two operands. An operand that is not rounded is in bf16."""

    left: Recipe = BF16
    right: Recipe = BF16
    # Whether the right operand is the copy that fprop made, so that it needs no cast of its own.
    reuses_forward: bool = False

    @classmethod
    def from_scheme(cls, scheme: Scheme, gemm: Gemm, has_weight: bool = True) -> "Operands":
        own = scheme.of(gemm)
        left, right = map(kept_format, own.operands(has_weight))
        return cls(left, right, own.reuses_forward and right != BF16)

    @property
    def blocks_cross_the_sum(self) -> bool:
        """Whether a reused operand's blocks run along the wrong axis for any card to apply them."""
        return self.reuses_forward and self.right.serves_one_axis

    @property
    def bits(self) -> int:
        """The width in which a card multiplies them, which is that of the wider operand."""
        return max(self.left.element.bits, self.right.element.bits, 16 * self.blocks_cross_the_sum)

    def __str__(self) -> str:
        right = f"fprop's {self.right.name}" if self.reuses_forward else self.right.name
        return " × ".join(dict.fromkeys([self.left.name, right]))


# One for each GEMM.
GemmOperands = tuple[Operands, ...]
UNPLANNED: GemmOperands = (Operands(),) * len(Gemm)


@dataclass(frozen=True)
class Matrix:
    """A weight of outputs × inputs, or a stack of one for each expert or convolution's group."""

    # Names are left out of comparisons, so that equal layers are worked out once.
    modules: tuple[str, ...] = field(compare=False)
    part: str
    outputs: int
    inputs: int
    # The side that tensor parallelism cuts.
    split: Split
    # Matrices of a block with the same source multiply the same tensor. A lookup table has none.
    source: str | None
    bias: bool = False
    experts: int = 1
    # Rows that go through all its experts together, for each token.
    rows: float = 1
    # A head that is the embedding's matrix.
    tied: bool = False
    dtype: Recipe = BF16
    # A convolution's rows are patches. Its input is kept as it is, which is this share of them.
    kernel: tuple[int, ...] = ()
    input_share: float = 1
    has_dgrad: bool = True
    # Whether a ReLU keeps the input in 16 bits, whatever the matrix itself keeps.
    follows_relu: bool = False
    # From the plan: the operands' recipes, and the stored weight's, with its axis.
    pairs: GemmOperands = UNPLANNED
    stored: tuple[Recipe, int] | None = None

    @property
    def routed(self) -> bool:
        return self.part == "routed_expert"

    def shape(self, tp: int) -> tuple[int, int]:
        """Outputs and inputs on one rank. A vocabulary that does not divide is padded."""
        if self.split == "outputs":
            return -(-self.outputs // tp), self.inputs
        return self.outputs, self.inputs // tp if self.split else self.inputs

    def uses(self, role: str) -> Iterator[tuple[Gemm, Recipe, int]]:
        """Each GEMM that takes this operand, with its recipe and axis there."""
        for gemm, pair in zip(Gemm, self.pairs, strict=True):
            if gemm is Gemm.DGRAD and not self.has_dgrad:
                continue
            if role == gemm.operands[0]:
                yield gemm, pair.left, ROLES[role].axes[gemm]
            elif role == gemm.operands[1]:
                yield (
                    gemm,
                    pair.right,
                    ROLES[role].axes[Gemm.FPROP if pair.reuses_forward else gemm],
                )

    def casts(self, role: str) -> Iterator[tuple[Operands, Recipe, int]]:
        """Each GEMM that rounds this operand itself: its operands, the recipe and the axis."""
        for gemm, recipe, axis in self.uses(role):
            pair = self.pairs[list(Gemm).index(gemm)]
            if recipe != BF16 and not (pair.reuses_forward and role != "grad_output"):
                yield pair, recipe, axis


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of a layer's attention, and the recipes of its two products."""

    module: str = field(compare=False)
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    # Values a token that latent attention caches in place of keys and values.
    latent: int | None = None
    window: int | None = None
    qk: GemmOperands = UNPLANNED
    pv: GemmOperands = UNPLANNED
    causal: bool = True


@dataclass(frozen=True)
class Norm:
    width: int
    # Rows for each token: the number of heads, if each head is normed by itself.
    rows: float = 1
    # LayerNorm has a bias, and is a single kernel. transformers writes RMSNorm out op by op.
    bias: bool = False


@dataclass(frozen=True)
class SavedTensor:
    """A tensor that the backward pass needs, other than a GEMM's input or attention's operands."""

    part: str
    width: int
    rows: float = 1
    dtype: Recipe = BF16
    # Counted only with fused kernels, or only without.
    fused: bool | None = None


@dataclass(frozen=True)
class ModelBlock:
    """A transformer layer, or all that comes before the first layer or after the last."""

    matrices: tuple[Matrix, ...] = ()
    norms: tuple[Norm, ...] = ()
    attention: AttentionShape | None = None
    extras: tuple[SavedTensor, ...] = ()
    # Parameters that are in no matrix, bias or norm.
    loose: int = 0

    @property
    def vector_parameters(self) -> int:
        return self.loose + sum(norm.width * (1 + norm.bias) for norm in self.norms)


@dataclass(frozen=True)
class Architecture:
    name: str
    hidden: int
    first: ModelBlock
    layers: tuple[ModelBlock, ...]
    last: ModelBlock
    notes: tuple[str, ...] = ()
    # A run shows these two.
    sequence: int | None = None
    micro_batch: int | None = None
    # Set if positions are learned.
    longest_sequence: int | None = None
    # What a batch is counted in: images or samples, if the model begins with a convolution.
    unit: str = "tokens"

    @property
    def blocks(self) -> Sequence[ModelBlock]:
        return (self.first, *self.layers, self.last)

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for block in self.blocks for matrix in block.matrices]

    @property
    def convolution(self) -> str | None:
        """The name of the first convolution, if there is one."""
        return next((matrix.modules[0] for matrix in self.matrices if matrix.kernel), None)

    @property
    def parameters(self) -> int:
        in_matrices = sum(
            m.experts * m.outputs * (m.inputs * (not m.tied) + m.bias) for m in self.matrices
        )
        return in_matrices + sum(block.vector_parameters for block in self.blocks)
