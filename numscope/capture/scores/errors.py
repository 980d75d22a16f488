"""Rounds sampled lines of a GEMM's operands by every recipe, and multiplies their errors.

Each GEMM is written as left · rightᵀ, so that a line of either operand runs along the summed
dimension and is rounded as it would be in the whole. An operand that reuses fprop's value has its
blocks across the lines.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

from numscope.capture.scores.sampling import Sample, piece_size
from numscope.formats import Recipe, Scaling
from numscope.formats.schemes import GemmScheme
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.reduction import rounded, rounded_rows

# An operand's recipe, and whether its blocks run across its lines.
Rounding = tuple[Recipe | None, bool]


class Pair(NamedTuple):
    """The recipes of a GEMM's two operands. None leaves an operand as it is."""

    left: Recipe | None
    right: Recipe | None
    # Whether the right operand's blocks run across its lines.
    across: bool

    @classmethod
    def from_scheme(cls, own: GemmScheme, has_weight: bool) -> "Pair":
        left, right = own.operands(has_weight)
        return cls(left, right, bool(own.reuses_forward and right and right.depends_on_axis))

    @property
    def roundings(self) -> tuple[Rounding, Rounding]:
        return (self.left, False), (self.right, self.across)

    def padding(self, length: int) -> int:
        """Count the zeros that fill the last run of a Hadamard transform."""
        return self.left.padding(length) if self.left else 0


@dataclass(frozen=True)
class Lines:
    """A sample of an operand's lines, or a stack of such samples."""

    given: Tensor
    extent: Tensor
    # The lines as rounded by those recipes that need the rest of the operand, or its history.
    ready: dict[Rounding, Tensor]

    @functools.cached_property
    def exact(self) -> Tensor:
        return self.given.float()

    def padded(self, zeros: int) -> "Lines":
        if not zeros:
            return self
        return Lines(functional.pad(self.given, (0, zeros)), self.extent, self.ready)

    def rounded(self, roundings: Sequence[Rounding]) -> Tensor:
        """Stack the lines as each recipe rounds them."""
        recipes = [None if own in self.ready else own[0] for own in roundings]
        if plain := next(filter(None, recipes), None):
            # To round a place that is then overwritten costs less than to join two stacks.
            stack = rounded_rows(self.given, [own or plain for own in recipes], self.extent)
        else:
            shape = *self.given.shape[:-2], len(roundings), *self.given.shape[-2:]
            stack = self.exact.new_empty(shape)
        for place, own in enumerate(roundings):
            if recipes[place] is None:
                values = self.ready.get(own, self.given)
                stack[..., place, :, :] = _resized(values, stack.shape[-1])
        return stack


class Operand:
    """A whole operand, which gives samples of its rows and of its columns."""

    def __init__(
        self, matrix: Tensor, extent: Tensor, histories: Callable[[Recipe], AmaxHistory]
    ) -> None:
        self._matrix, self._extent, self._histories = matrix, extent, histories
        # Square blocks round rows and columns alike, so the last such rounding is kept.
        self._whole: dict[Recipe, Tensor] = {}

    def lines(
        self,
        sample: Sample,
        transposed: bool,
        roundings: Sequence[Rounding],
        given: Tensor | None = None,
    ) -> Lines:
        """Take the lines unless they are `given`, and round now what cannot be rounded later."""
        matrix, extent, ready = self._matrix.mT if transposed else self._matrix, self._extent, {}
        given = (sample.of(matrix) if given is None else given).contiguous()
        for own in roundings:
            recipe, across = own
            if recipe is None or own in ready:
                continue
            if across or (recipe.square and sample.lines is not None):
                pieces = [*map(sample.of, self._rounded_pieces(transposed, recipe, across))]
                ready[own] = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
            elif recipe.scaling is Scaling.DELAYED and not recipe.hadamard:
                ready[own] = rounded(given, recipe, -1, self._histories(recipe), extent=extent)
        return Lines(given, extent, ready)

    def _rounded_pieces(self, transposed: bool, recipe: Recipe, across: bool) -> Iterator[Tensor]:
        """Round all lines, for blocks that take in other lines too."""
        matrix, room = self._matrix, 4 * piece_size(self._matrix)
        if matrix.numel() <= room and not (
            recipe.depends_on_axis or recipe.rounding == "stochastic"
        ):
            if recipe not in self._whole:
                self._whole = {recipe: rounded(matrix, recipe, -1, extent=self._extent)}
            yield self._whole[recipe].mT if transposed else self._whole[recipe]
            return
        matrix = matrix.mT if transposed else matrix
        if not across:
            matrix = _resized(matrix, matrix.shape[1] + recipe.padding(matrix.shape[1]))
        # A piece has a stretch of every line, so a cut could split only a square block.
        run = int(recipe.span) if recipe.square else 1
        for piece in matrix.split(max(1, room // (len(matrix) * run)) * run, 1):
            yield rounded(piece, recipe, 0 if across else -1, extent=self._extent)


def _resized(lines: Tensor, length: int) -> Tensor:
    """Cut lines to a length, or fill them with zeros."""
    missing = length - lines.shape[-1]
    return functional.pad(lines, (0, missing)) if missing else lines


class Errors(NamedTuple):
    """For each pair of recipes, the sampled result's error, and the part that is left's alone."""

    of_result: Tensor
    from_left: Tensor
    # What the caller made of each operand's errors, which it may overwrite.
    of_left: Tensor
    of_right: Tensor


Weigh = Callable[[Tensor], Tensor]


def find_errors(
    left: Lines, right: Lines, pairs: Sequence[Pair], weigh_left: Weigh, weigh_right: Weigh
) -> Errors:
    """Take as many recipes at a time as fit in a piece."""
    multiply = torch.bmm if left.given.dim() == 2 else torch.matmul

    def of_stack(some: Sequence[Pair]) -> Errors:
        lefts, rights = zip(*(pair.roundings for pair in some), strict=True)
        rounded_left = left.rounded(lefts)
        of_right = right.rounded(rights).sub_(right.exact.unsqueeze(-3))
        from_right = multiply(rounded_left, of_right.mT)
        of_left = rounded_left.sub_(left.exact.unsqueeze(-3))
        from_left = (of_left.flatten(-3, -2) @ right.exact.mT).view_as(from_right)
        sums = weigh_left(of_left), weigh_right(of_right)
        return Errors(from_right.add_(from_left), from_left, *sums)

    size = max(1, piece_size(left.given) // max(left.given.numel(), right.given.numel()))
    if size < len(pairs) and not left.given.is_cpu:
        # A GPU is waited for once for each new list of recipes, so there must be few lists.
        size = 1 << size.bit_length() - 1
    stacks = [of_stack(pairs[start : start + size]) for start in range(0, len(pairs), size)]
    if len(stacks) == 1:
        return stacks[0]
    return Errors(*(torch.cat(own, left.given.dim() - 2) for own in zip(*stacks, strict=True)))
