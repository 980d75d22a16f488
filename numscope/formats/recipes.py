"""Recipes: an element format plus the way values are scaled into it."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from numscope.formats import elements
from numscope.formats.elements import ElementFormat

Block = int | Literal["row", "tensor"]
# The first is TransformerEngine's, which `hadamard=true` means.
HADAMARD_SIZES = (16, 32, 64, 128)


class Scaling(StrEnum):
    NONE = "none"
    AMAX = "amax"
    DELAYED = "delayed"
    MX = "mx"
    NVFP4 = "nvfp4"
    INTEGER = "integer"


@dataclass(frozen=True)
class Recipe:
    """An element format and its scaling. `options.py` says what each later field means."""

    name: str
    element: ElementFormat
    scaling: Scaling = Scaling.NONE
    block: Block = "tensor"
    square: bool = False
    variant: str = "te"
    rule: str = "rceil"
    pow2: bool = False
    shift: int = 0
    rounding: str = "nearest"
    seed: int = 0
    # The size of the Hadamard transform, or 0 for none.
    hadamard: int = 0
    history: int = 1024
    margin: int = 0
    algo: str = "max"
    symmetric: bool = False
    compute: str = "fp32"
    search: str = "none"
    search_error: str = "squared"
    e4m3_max: int = 448
    outer: str = "tensor"
    clip: bool = True

    def __post_init__(self) -> None:
        # Stored runs may hold a bool.
        if isinstance(self.hadamard, bool):
            object.__setattr__(self, "hadamard", HADAMARD_SIZES[0] * self.hadamard)

    def __hash__(self) -> int:
        # Recipes key caches on every tensor, and a name says nearly all about one.
        return hash(self.name)

    @property
    def serves_one_axis(self) -> bool:
        """Whether a rounded copy fits only GEMMs that sum along its axis. Square tiles fit both."""
        return bool(self.hadamard) or (self.block != "tensor" and not self.square)

    @property
    def depends_on_axis(self) -> bool:
        # A search adds up a square tile's errors along the axis first, which can turn a near tie.
        return self.serves_one_axis or self.search != "none"

    @property
    def span(self) -> Block:
        """The run of values along the axis that is rounded together, which no cut may split."""
        if self.outer == "row":
            return "row"
        if isinstance(self.block, str):
            return self.block
        return math.lcm(self.block, self.hadamard or 1)

    def padding(self, length: int) -> int:
        """Count the zeros that fill the Hadamard transform's last run on an axis of this length."""
        return -length % (self.hadamard or 1)

    @property
    def order_free(self) -> bool:
        """Whether its errors follow from the distribution of values alone."""
        return self.block == "tensor" and self.rounding != "stochastic" and not self.hadamard

    @property
    def is_layer_dtype(self) -> bool:
        """Whether it is a 16-bit cast, which holds a GEMM's results as well as its operands."""
        return self.scaling is Scaling.NONE and self.element.bits >= 16

    @property
    def grid(self) -> ElementFormat:
        """The values that elements are rounded to."""
        return elements.symmetric(self.element) if self.symmetric else self.element

    @property
    def bits_per_value(self) -> float:
        """The bits of a value and its share of a block's scale. A row's or a tensor's is free."""
        if isinstance(self.block, str):
            return self.element.bits
        if self.scaling is Scaling.INTEGER:
            width = 32 if self.compute == "fp32" else 16
            scale_bits = width if self.symmetric else 2 * width
        else:
            scale_bits = 8 if self.scaling in (Scaling.MX, Scaling.NVFP4) else 32
        return self.element.bits + scale_bits / self.block ** (2 if self.square else 1)


def _mx(name: str, element: ElementFormat, rule: str = "rceil") -> Recipe:
    return Recipe(name, element, Scaling.MX, block=32, variant="ocp", rule=rule)


_BUILT_IN = (
    Recipe("bf16", elements.BF16),
    Recipe("fp16", elements.FP16),
    Recipe("e4m3", elements.E4M3),
    Recipe("e5m2", elements.E5M2),
    Recipe("e4m3fnuz", elements.E4M3FNUZ),
    Recipe("e5m2fnuz", elements.E5M2FNUZ),
    Recipe("hif8", elements.HIF8),
    Recipe("fp8", elements.E4M3, Scaling.AMAX),
    Recipe("fp8_e5m2", elements.E5M2, Scaling.AMAX),
    Recipe("fp8_delayed", elements.E4M3, Scaling.DELAYED),
    Recipe("fp8_block", elements.E4M3, Scaling.AMAX, block=128, pow2=True),
    Recipe("fp8_block2d", elements.E4M3, Scaling.AMAX, block=128, square=True, pow2=True),
    Recipe("fp8_rowwise", elements.E4M3, Scaling.AMAX, block="row", variant="torchao", pow2=True),
    _mx("mxfp8", elements.E4M3),
    _mx("mxfp8_e5m2", elements.E5M2),
    _mx("mxfp6", elements.E2M3),
    _mx("mxfp6_e3m2", elements.E3M2),
    _mx("mxfp4", elements.E2M1),
    _mx("mxint8", elements.MXINT8, rule="floor"),
    Recipe("nvfp4", elements.E2M1, Scaling.NVFP4, block=16),
    Recipe("int8", elements.UINT8, Scaling.INTEGER, block=64),
    Recipe("int4", elements.UINT4, Scaling.INTEGER, block=64),
)

RECIPES = {recipe.name: recipe for recipe in _BUILT_IN}
ALIASES = {"hifp8": "hif8", "fp8_e4m3": "fp8", "mxfp8_e4m3": "mxfp8", "mxfp6_e2m3": "mxfp6"}
DEFAULT_RECIPES = (
    "bf16",
    "fp16",
    "fp8",
    "fp8_e5m2",
    "fp8_block",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "te_nvfp4",
    "hif8",
)
