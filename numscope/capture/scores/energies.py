"""Rounds a sample of each GEMM's operands by every recipe, and weighs the errors.

Each GEMM is written as left · rightᵀ, so that a line of either operand runs along the summed
dimension and is rounded as it would be in the whole. Every result is a sum of squares.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

from numscope.capture.scores import sampling
from numscope.capture.scores.sampling import ERROR_SKETCH, LINES, Sample, times, times_squares
from numscope.formats import Gemm, Recipe
from numscope.formats.recipes import HADAMARD_SIZE
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.reduction import find_extent, rounded_rows

# The batch's noise is told from the gradients of this many stretches of its tokens.
STRETCHES = 8
# Errors that add up over tokens count as a bias from this many standard deviations of chance.
SIGNIFICANT = 4.0
# Two samples of features, or a stack of recipes, may have this share of the layer's values.
WORKING_SHARE, MIN_WORKING, MAX_WORKING = 1 / 32, 2**17, 2**19

Pair = tuple[Recipe, Recipe]
Histories = Callable[[str, Recipe], AmaxHistory]


class Tangents(NamedTuple):
    """How the input and the output's gradient move with the weights, as a probe found."""

    input: Tensor
    grad_output: Tensor


class Energies(NamedTuple):
    """The sums of one recipe in one GEMM."""

    score: float
    # The score by the probe's tangents, or without a probe the same as `score`.
    best: float
    # The parts of `best` that come from the weight's rounding, and from a bias.
    from_weight: float
    from_bias: float
    # In dgrad, the bias that falls on the input's outlier features.
    on_outliers: float
    signal: float
    # Unweighted: of the result's error, of the result, and of the rounded result.
    error: float
    exact: float
    rounded: float


class _Importance(NamedTuple):
    """What an error of 1 in each sampled value of the activation, or of the weight, would cost."""

    activation: Tensor
    weight: Tensor
    # Two tokens' errors in the result act together as Σ (error × `features`), times `tokens`.
    features: Tensor | float | None = None
    tokens: Tensor | float = 1.0
    # Random projections of the tokens, whose products are `tokens` on average.
    projected: Tensor | float = 1.0
    # Each sampled feature's RMS in the input, over that of all features.
    feature_sizes: Tensor | None = None


class _Errors(NamedTuple):
    """The samples of both operands, and for a stack of recipes their errors."""

    left: Tensor
    right: Tensor
    of_left: Tensor
    of_right: Tensor


class LayerEnergies:
    """Weighs rounding errors in one call of a layer. Its operands are matrices.

    Calls with one `seed` have sketches that add up, as over a step's micro-batches and ranks.
    """

    def __init__(
        self,
        operands: dict[str, Tensor],
        tangents: Tangents | None,
        seed: int,
        histories: Histories,
        is_last: bool,
    ) -> None:
        self._operands, self._tangents = operands, tangents
        self._seed, self._histories = seed, histories
        x, w, g = self._x, self._w, self._g = [
            operands[role] for role in ("input", "weight", "grad_output")
        ]
        self._x_rows, self._w_rows, self._g_rows = map(sampling.row_energies, (x, w, g))
        # A row's size stands for how far training can move it. Single values would not: a zero
        # has a gradient like any other.
        self._mean_squares = self._w_rows / w.shape[1]
        self._g_columns = times_squares(self._x_rows, g)
        self._sizes = {
            "tokens": self._x_rows * self._g_rows,
            "outputs": self._mean_squares * self._g_columns,
            "inputs": times_squares(self._g_rows, x),
        }
        self._samples: dict[tuple[str, int], Sample] = {}
        self._working = max(MIN_WORKING, int(WORKING_SHARE * (x.numel() + w.numel() + g.numel())))
        # A feature's values are as many as the tokens, which may dwarf a narrow layer.
        features = min(LINES, max(LINES // 4, self._working // (2 * len(x))))
        # The loss's own gradient is the likeliest to round with a bias, which takes more to see.
        tokens = min(4 * LINES, max(LINES, self._working // max(w.shape))) if is_last else LINES
        self._counts = {"tokens": tokens, "outputs": features, "inputs": features}
        self.sampled_tokens = min(tokens, len(x))
        self._extents: dict[str, Tensor] = {}

    @functools.cached_property
    def gradient(self) -> Tensor:
        """The weighted energy of the weight's gradient, and the part of it that is noise."""
        outputs = self._sample("outputs")
        columns, weights = outputs.of(self._g.mT).float(), self._row_weights(outputs)
        stretches = zip(columns.chunk(STRETCHES, 1), self._x.chunk(STRETCHES), strict=True)
        total, apart, count = columns.new_zeros(()), columns.new_zeros(()), 0
        for left, right in stretches:
            part = times(left, right)
            total, apart, count = total + part, apart + _rows(part) @ weights, count + 1
        energy = _rows(total) @ weights
        noise = (count * apart - energy) / (count - 1) if count > 1 else energy
        return torch.stack([energy, noise.minimum(energy).clamp(min=0)])

    @property
    def random_output(self) -> Tensor:
        """The energy that the output would have if the weight's signs were random."""
        return self._mean_squares.sum() * self._x_rows.sum()

    def sketches(self) -> Tensor:
        """Project the weight's gradient, then what a probe weighs the weight's errors by."""
        scales, seed = self._mean_squares.sqrt(), self._seed
        x, g = sampling.project(self._x, seed), sampling.project(self._g, seed + 1, scales)
        pairs = [(x, g)]
        if tangents := self._tangents:
            pairs.append((x, sampling.project(tangents.grad_output, seed + 1, scales)))
            pairs.append((sampling.project(tangents.input, seed), g))
        return torch.stack([torch.einsum("st,st->s", a, b) for a, b in pairs])

    def labelled(self, is_cut: bool) -> Tensor:
        """Count the tokens with a gradient. Beside that, give their weight in a cross-entropy.

        The weight is 0 unless the gradient looks like that of logits: one value against the rest.
        If the vocabulary `is_cut` among ranks, that one value may be on another.
        """
        rows = self._sample("tokens").of(self._g).float()
        sizes = rows.abs()
        peak = sizes.amax(1)
        fits = (sizes.sum(1) <= 2.5 * peak) & (rows.sum(1).abs() <= 0.1 * peak)
        if is_cut:
            peak, margin = (-rows).amax(1).relu(), 0.25 * peak.amax()
            fits = ((-rows).relu().sum(1) <= peak + margin) & (rows.relu().sum(1) <= 5 * margin)
        return torch.stack([self._g_rows.ne(0).sum(), peak.amax() * (fits.float().mean() > 0.5)])

    def stiffness(self) -> Tensor:
        """Guess the squared relative change of the gradient, if the output's energy changed by 1.

        The loss is taken to be a sum over tokens: of a mean squared error, or of a softmax's
        divergence if the gradient's rows add up to zero.
        """
        rows, width = self._sample("tokens").of(self._g).float(), self._g.shape[1]
        is_softmax = rows.sum(1).abs().sum() <= 0.01 * rows.abs().sum()
        squared_curvature = torch.where(is_softmax, max(0.2 / width, 4 / width**2), 4 / width**2)
        return squared_curvature / self._g_rows.sum().double()

    def weigh(self, gemm: Gemm, pairs: Sequence[Pair]) -> Tensor:
        """Return a row for each pair of recipes: its `Energies`, then the sketch of its error."""
        alike: dict[tuple[int, int, int], list[int]] = collections.defaultdict(list)
        length = {Gemm.FPROP: self._x.shape[1], Gemm.DGRAD: len(self._w), Gemm.WGRAD: len(self._x)}
        for index, pair in enumerate(pairs):
            # Rotated operands are multiplied with their padding, so errors on the zeros count.
            padding = -length[gemm] % HADAMARD_SIZE * (pair[0].hadamard and gemm is Gemm.WGRAD)
            alike[_run(pair[0]), _run(pair[1]), padding].append(index)
        rows: dict[int, Tensor] = {}
        for (*runs, padding), indices in alike.items():
            found = self._weigh_alike(gemm, runs, padding, [pairs[index] for index in indices])
            rows.update(zip(indices, found, strict=True))
        return torch.stack([rows[index] for index in range(len(pairs))])

    def _weigh_alike(self, gemm: Gemm, runs: list[int], padding: int, pairs: list[Pair]) -> Tensor:
        """Weigh recipes that share their samples. What it works out is freed before the next."""
        left, right = map(self._sample, _LINES[gemm], runs)
        weigh = self._wgrad if gemm is Gemm.WGRAD else self._with_weight(gemm, left, right)
        stacks = self._round(gemm, left, right, padding, pairs)
        return torch.cat(list(map(functools.partial(weigh, left, right), stacks)))

    def _sample(self, lines: str, run: int = 1) -> Sample:
        if (lines, run) not in self._samples:
            count, sizes = self._counts[lines], self._sizes[lines]
            seed = self._seed + list(self._sizes).index(lines)
            generator = torch.Generator(sizes.device).manual_seed(seed)
            self._samples[lines, run] = sampling.draw(sizes, run, generator, count)
        return self._samples[lines, run]

    def _row_weights(self, outputs: Sample) -> Tensor:
        return outputs.weights * outputs.of(self._mean_squares)

    def _matrices(self, gemm: Gemm) -> tuple[Tensor, Tensor]:
        x, w, g = self._x, self._w, self._g
        return {Gemm.FPROP: (x, w), Gemm.DGRAD: (g, w.mT), Gemm.WGRAD: (g.mT, x.mT)}[gemm]

    def _round(
        self, gemm: Gemm, left: Sample, right: Sample, padding: int, pairs: list[Pair]
    ) -> Iterator[_Errors]:
        given = [s.of(m) for s, m in zip((left, right), self._matrices(gemm), strict=True)]
        given = [functional.pad(x, (0, padding)) if padding else x.contiguous() for x in given]
        exact = [x.float() for x in given]
        size = max(1, min(self._working, MAX_WORKING) // max(x.numel() for x in given))
        for start in range(0, len(pairs), size):
            recipes = zip(*pairs[start : start + size], strict=True)
            errors = (
                self._rounded(x, role, own).sub_(before)
                for x, before, role, own in zip(given, exact, gemm.operands, recipes, strict=True)
            )
            yield _Errors(*exact, *errors)

    def _rounded(self, lines: Tensor, role: str, recipes: Sequence[Recipe]) -> Tensor:
        if role not in self._extents:
            self._extents[role] = find_extent(self._operands[role])
        histories = functools.partial(self._histories, role)
        return rounded_rows(lines, recipes, self._extents[role], histories)

    def _with_weight(
        self, gemm: Gemm, tokens: Sample, features: Sample
    ) -> Callable[[Sample, Sample, _Errors], Tensor]:
        """Work out, once for all recipes, what an error costs in fprop or in dgrad."""
        activation, weight = self._matrices(gemm)
        if gemm is Gemm.FPROP:
            # The loss's curvature, as the squares of each token's own gradient.
            rows, columns = tokens.of(self._g).float(), features.of(self._g.mT).float()
            own = _Importance(times(rows, weight).square_(), times_squares(columns**2, activation))
            of_result = tokens.of(columns.mT).square()
        else:
            # As if the input moved by a random matrix times itself, which keeps tokens alike.
            x, width = tokens.of(self._x).float(), self._x.shape[1]
            of_result = tokens.of(self._x_rows)[:, None] / width
            together = (self.gradient[0] / self._sizes["outputs"].sum()).nan_to_num(1, 1)
            of_weight = self._g_columns * (together / width)
            projected = sampling.project(x, self._seed)[:ERROR_SKETCH].mT * width**-0.5
            alike = x @ x.mT / width
            sizes = features.of(self._sizes["inputs"] / self._sizes["inputs"].mean()).nan_to_num(0)
            by_token = of_result * self._w_rows
            own = _Importance(by_token, of_weight, 1.0, alike, projected, sizes.sqrt())
        importances = [own]
        if self._tangents:
            tangent = self._tangents.grad_output if gemm is Gemm.FPROP else self._tangents.input
            rows, columns = tokens.of(tangent).float(), features.of(tangent.mT).float()
            squares = times(rows, weight).square_(), times(columns, activation).square_()
            importances.append(_Importance(*squares, tokens.of(columns.mT)))
        return functools.partial(_weigh_by, importances, of_result, features.signs(self._seed + 2))

    def _wgrad(self, outputs: Sample, inputs: Sample, errors: _Errors) -> Tensor:
        g, x, of_g, of_x = errors
        exact, error = g @ x.mT, torch.baddbmm(of_g @ x.mT, g + of_g, of_x.mT)
        rows, columns = self._row_weights(outputs), inputs.weights
        score = error.square() @ columns @ rows
        # What the score would be if no two tokens' errors had anything in common.
        from_g, from_x = rows @ of_g.square_(), columns @ of_x.square_()
        by_chance = (from_g * (from_x + columns @ x.square())).sum(1) + from_x @ (rows @ g.square())
        bias = (score - 1.5 * by_chance).clamp(min=0)
        none = torch.zeros_like(score)
        sums = [score, score, none, bias, none, self.gradient[0].expand_as(score)]
        left, right = outputs.signs(self._seed + 1) * rows.sqrt(), inputs.signs(self._seed)
        sketch = (left @ error * (right * columns.sqrt())).sum(2)
        return _with_results(sums, outputs, inputs, exact, error, sketch)


# The lines of each GEMM's left and right operand.
_LINES = {
    Gemm.FPROP: ("tokens", "outputs"),
    Gemm.DGRAD: ("tokens", "inputs"),
    Gemm.WGRAD: ("outputs", "inputs"),
}


def _run(recipe: Recipe) -> int:
    """How many neighbouring lines share their scales."""
    return recipe.block if recipe.square and isinstance(recipe.block, int) else 1


def _rows(matrix: Tensor) -> Tensor:
    return matrix.square().sum(-1)


def _weigh_by(
    importances: list[_Importance],
    of_result: Tensor,
    signs: Tensor,
    tokens: Sample,
    features: Sample,
    errors: _Errors,
) -> Tensor:
    """Weigh errors value by value, as those of different values are independent but for a bias."""
    x, w, of_x, of_w = errors
    exact, from_x = x @ w.mT, of_x @ w.mT
    error = torch.baddbmm(from_x, x + of_x, of_w.mT)
    of_x, of_w = of_x.square_().flatten(1), of_w.square_().flatten(1)
    scores, sketch = [], exact.new_zeros(len(error), ERROR_SKETCH)
    on_outliers = exact.new_zeros(len(error))
    for own in importances:
        from_weight = of_w @ (own.weight * features.weights[:, None]).flatten()
        bias = torch.zeros_like(from_weight)
        if own.features is not None:
            scales = tokens.weights[:, None] * features.weights.sqrt() * own.features
            terms = from_x * scales
            bias = _shared_by_tokens(terms, own.tokens)
            sketch = (terms @ signs.mT * own.projected).sum(1)
            if own.feature_sizes is not None:
                # A norm's gain makes a feature large, and then passes its error back as large.
                weighted = _shared_by_tokens(terms * own.feature_sizes, own.tokens)
                on_outliers = (weighted - 2 * bias).clamp(min=0)
        scores.append(
            of_x @ (own.activation * tokens.weights[:, None]).flatten() + from_weight + bias
        )
    signal = tokens.weights @ (exact.square() * of_result) @ features.weights
    sums = [scores[0], scores[-1], from_weight, bias, on_outliers, signal.expand_as(bias)]
    return _with_results(sums, tokens, features, exact, error, sketch)


def _shared_by_tokens(terms: Tensor, likeness: Tensor | float) -> Tensor:
    """Sum the products of different tokens' terms, or return 0 if chance explains that sum."""
    pairs = (terms @ terms.mT * likeness).double()
    pairs.diagonal(dim1=1, dim2=2).zero_()
    shared, by_chance = pairs.sum((1, 2)), torch.linalg.vector_norm(pairs, dim=(1, 2)) * 2**0.5
    return (shared * (shared > SIGNIFICANT * by_chance)).float()


def _with_results(
    sums: list[Tensor], left: Sample, right: Sample, exact: Tensor, error: Tensor, sketch: Tensor
) -> Tensor:
    """Complete the rows of `Energies`. In float32, a vanishing gradient's square would be 0."""
    results = torch.stack([error, exact.expand_as(error), exact + error], 1).double().square_()
    plain = results @ right.weights.double() @ left.weights.double()
    return torch.cat(
        [torch.stack(sums, 1).double(), plain, sketch.double() * ERROR_SKETCH**-0.5], 1
    )
