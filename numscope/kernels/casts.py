"""A recipe lowered to plain numbers, and the constants, that every back end reads."""

import functools
import math
from dataclasses import dataclass, replace

from numscope.formats import Recipe, Scaling
from numscope.formats.elements import BF16, FP16
from numscope.schema.fingerprint import Encoding

FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127

# Cast.formula: how a tile's extremes give its scale. docs/reference/formats.md has each in full.
FIXED, TE, TORCHAO, DEEPSEEK, MX, NVFP4_TE, NVFP4_TORCHAO, SYMMETRIC, AFFINE = range(9)
# Cast.rounding
EVEN, AWAY, STOCHASTIC = range(3)
# Cast.search: the error by which four over six chooses a block's scale.
NO_SEARCH, SQUARED, ABSOLUTE = range(3)
# Cast.tile_rows and Cast.tile_cols
WHOLE = 0
NO_TAPER = 1000

# The Hadamard transform's fixed signs. Bit i set: value i is negated. The first 16 are
# TransformerEngine's, and the others are the first 112 bits of the fraction of π.
HADAMARD_SIGNS = sum(1 << i for i, sign in enumerate("+++-+------+-+--") if sign == "-")
HADAMARD_SIGNS |= 0x243F6A8885A308D313198A2E0370 << 16

# The two multipliers of MurmurHash3's finalizer, which turns a position into noise.
NOISE_MIX = (0x85EBCA6B, 0xC2B2AE35)

TORCHAO_MIN_AMAX = 1e-12
DEEPSEEK_MIN_AMAX = 1e-4

_FORMULAS = {
    (Scaling.AMAX, "te"): TE,
    (Scaling.AMAX, "torchao"): TORCHAO,
    (Scaling.AMAX, "deepseek"): DEEPSEEK,
    (Scaling.NVFP4, "te"): NVFP4_TE,
    (Scaling.NVFP4, "torchao"): NVFP4_TORCHAO,
}


@dataclass(frozen=True, eq=False)
class Cast:
    """A recipe along one axis, as the numbers that a kernel needs.

    Casts are compared by identity, as they key several caches on every tensor. `lower` caches them.
    """

    formula: int
    tile_rows: int
    tile_cols: int

    mantissa_bits: int
    min_exponent: int
    taper1: int
    taper2: int
    taper3: int
    max_value: float
    min_value: float
    min_normal: float
    signed_zero: bool
    rounding: int

    # Where a tile's maximum is to land; for FIXED, the scale itself.
    target: float
    pow2: bool
    skips_nan: bool
    # TransformerEngine's stand-in for a scale that overflows float32.
    huge_scale: float
    # MX: the maximum's exponent is to land here, one lower if its mantissa reaches `bump_at`.
    target_exponent: int
    bump_at: int
    # Integer groups round each step to this format. 23 bits mean float32.
    step_mantissa_bits: int
    step_min_exponent: int
    step_max: float

    # The share of the format's range that is used, which is under 1 if the cast must not clip.
    prescale: float
    # NVFP4: where the tensor's maximum is to land, or each line's if it `scales_lines`.
    outer_target: float
    scales_lines: bool
    search: int
    # Whether lines are columns. It is set only for a cast that has a search or scales lines.
    by_column: bool
    # The size of the transform that the values have been through, or 0.
    hadamard: int

    # Stochastic rounding hashes noise_start + row * noise_row + column * noise_col, modulo 2^32.
    noise_start: int
    noise_row: int = 0x9E3779B1
    noise_col: int = 0x85EBCA77

    @property
    def per_tensor(self) -> bool:
        return self.tile_rows == self.tile_cols == WHOLE

    @property
    def order_free(self) -> bool:
        return self.per_tensor and self.rounding != STOCHASTIC

    @property
    def needs_extent(self) -> bool:
        """Whether its scales depend on the extremes of the whole tensor."""
        if self.per_tensor:
            return self.formula != FIXED
        return self.formula in (NVFP4_TE, NVFP4_TORCHAO) and not self.scales_lines

    @property
    def follows_lines(self) -> bool:
        """Whether it needs more of a line than the maxima of its tiles."""
        return self.scales_lines or self.search != NO_SEARCH

    @functools.cached_property
    def transposed(self) -> "Cast":
        return replace(
            self,
            tile_rows=self.tile_cols,
            tile_cols=self.tile_rows,
            by_column=self.follows_lines and not self.by_column,
            noise_row=self.noise_col,
            noise_col=self.noise_row,
        )

    @functools.cached_property
    def unseeded(self) -> "Cast":
        """The cast without its seed, which is an argument and needs no new compiled kernel."""
        cast = replace(self, noise_start=0)
        return _UNSEEDED.setdefault(repr(cast), cast)

    def starting_at(self, row: int, col: int) -> "Cast":
        """The same cast for a piece of the matrix, drawing the noise of its place in the whole."""
        return self.reseeded(row * self.noise_row + col * self.noise_col)

    def reseeded(self, seed: int) -> "Cast":
        """The same cast with other noise, for the next value of a tensor."""
        if self.rounding != STOCHASTIC or not seed:
            return self
        return replace(self, noise_start=(self.noise_start + seed) % 2**32)

    def tile(self, rows: int, cols: int) -> tuple[int, int]:
        return self.tile_rows or rows, self.tile_cols or cols

    def span(self, rows: int, cols: int) -> tuple[int, int]:
        """The shape of the smallest piece of a matrix that can be rounded alone."""
        if self.scales_lines:
            return (rows, 1) if self.by_column else (1, cols)
        height, width = (
            math.lcm(side, self.hadamard or 1) if side > 1 else 1 for side in self.tile(rows, cols)
        )
        return (1, 1) if self.per_tensor else (height, width)

    def tile_count(self, rows: int, cols: int) -> int:
        if not rows * cols:
            return 0
        height, width = self.tile(rows, cols)
        return -(-rows // height) * -(-cols // width)


Casts = tuple[Cast, ...]
_UNSEEDED: dict[str, Cast] = {}


@functools.lru_cache(maxsize=4096)
def lower(recipe: Recipe, axis: int, encoding: Encoding) -> Cast:
    grid = recipe.grid
    length = recipe.block if isinstance(recipe.block, int) else WHOLE
    across = WHOLE if recipe.block == "tensor" else length if recipe.square else 1
    taper1, taper2, taper3 = (*grid.taper, NO_TAPER, NO_TAPER, NO_TAPER)[:3]
    source = {Encoding.BF16: BF16, Encoding.FP16: FP16}.get(encoding)
    steps = source if recipe.compute == "dtype" else None
    formula = _formula(recipe)
    prescale = _prescale(recipe)
    target = 1.0 if formula == FIXED else grid.max_value * prescale
    search = {"squared": SQUARED, "absolute": ABSOLUTE}[recipe.search_error]
    searches, scales_lines = recipe.search != "none", recipe.outer == "row"
    away = grid.ties_away or recipe.rounding == "away"
    return Cast(
        formula=formula,
        tile_rows=length if axis == 0 else across,
        tile_cols=across if axis == 0 else length,
        mantissa_bits=grid.mantissa_bits,
        min_exponent=grid.min_exponent,
        taper1=taper1,
        taper2=taper2,
        taper3=taper3,
        max_value=grid.max_value,
        min_value=grid.min_value,
        min_normal=grid.min_normal,
        signed_zero=grid.signed_zero,
        rounding=STOCHASTIC if recipe.rounding == "stochastic" else AWAY if away else EVEN,
        target=target * 2.0 ** (recipe.shift - recipe.margin),
        pow2=recipe.pow2,
        skips_nan=recipe.variant == "te" and recipe.scaling is not Scaling.INTEGER,
        huge_scale=source.max_value if source and recipe.block != "tensor" else FLOAT32_MAX,
        target_exponent=grid.max_exponent + recipe.shift - (recipe.rule == "max_minus_1"),
        bump_at=_bump_at(recipe),
        step_mantissa_bits=steps.mantissa_bits if steps else 23,
        step_min_exponent=steps.min_exponent if steps else -126,
        step_max=steps.max_value if steps else FLOAT32_MAX,
        prescale=prescale,
        outer_target=recipe.e4m3_max * target if recipe.scaling is Scaling.NVFP4 else 0.0,
        scales_lines=scales_lines,
        search=search if searches else NO_SEARCH,
        by_column=axis == 0 and (searches or scales_lines),
        hadamard=recipe.hadamard,
        # An odd multiplier puts the streams of neighbouring seeds far apart.
        noise_start=(recipe.seed + 1) * 0xC2B2AE3D % 2**32,
    )


def _formula(recipe: Recipe) -> int:
    match recipe.scaling:
        case Scaling.NONE:
            return FIXED
        case Scaling.DELAYED:
            return TE
        case Scaling.MX:
            return MX
        case Scaling.INTEGER:
            return SYMMETRIC if recipe.symmetric else AFFINE
    return _FORMULAS[recipe.scaling, recipe.variant]


def _prescale(recipe: Recipe) -> float:
    if recipe.clip:
        return 1.0
    # E4M3 rounds a scale down by at most 16/17. Under MX's floor rule, a block's maximum may lie
    # anywhere in the format's top binade.
    return 16 / 17 if recipe.scaling is Scaling.NVFP4 else math.frexp(recipe.element.max_value)[0]


def _bump_at(recipe: Recipe) -> int:
    """The 23-bit mantissa from which an MX rule gives one more than the `floor` rule does."""
    element = recipe.element
    # MXINT8's step is 2^-6 over its top binade, which is six mantissa bits.
    top_bits = element.bits - 2 if element.integer else element.mantissa_bits
    top_bits -= sum(element.max_exponent > edge for edge in element.taper)
    match recipe.rule:
        case "ceil":
            return 1
        case "even":
            return 2**23 - 2 ** (22 - top_bits)
        case "rceil":
            return int((2 * math.frexp(element.max_value)[0] - 1) * 2**23) + 1
    return 2**23
