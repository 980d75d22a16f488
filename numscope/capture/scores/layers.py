"""Takes from a layer's operands the samples and the sums that its scores need.

This is the only part of the scores that reads whole operands, so it cannot wait. What it keeps is
small, and on a GPU is weighed later, in one stack with the samples of like layers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numscope.capture.scores import sampling
from numscope.capture.scores.errors import Lines, Operand, Pair
from numscope.capture.scores.sampling import LINES, Sample, sum_lines
from numscope.formats import Gemm, Recipe, Scaling, Scheme
from numscope.kernels.delayed import AmaxHistory
from numscope.kernels.reduction import find_extent

# The batch's noise is told from the gradients of this many stretches of its tokens.
STRETCHES = 8
# Two samples of features may have this share of the layer's values.
WORKING_SHARE, MIN_WORKING = 1 / 32, 2**17
ROLES = "input", "weight", "grad_output"

Histories = Callable[[str, Recipe], AmaxHistory]


class Tangents(NamedTuple):
    """How the input and the output's gradient move with the weights, as a probe found."""

    input: Tensor
    grad_output: Tensor


class Recipes:
    """For each GEMM that runs, each scheme's pair of recipes."""

    def __init__(self, schemes: Sequence[Scheme], gemms: Sequence[Gemm], has_weight: bool) -> None:
        self.pairs = {g: [Pair.from_scheme(s.of(g), has_weight) for s in schemes] for g in gemms}
        in_wgrad = (recipe for pair in self.pairs.get(Gemm.WGRAD, ()) for recipe in pair[:2])
        # An integer recipe with an offset would take tokens of zeros for values.
        self.ignore_zero_tokens = all(
            not recipe or recipe.scaling is not Scaling.INTEGER or recipe.symmetric
            for recipe in in_wgrad
        )


find_recipes = functools.lru_cache(maxsize=256)(Recipes)


class Probed(NamedTuple):
    """A tangent's sampled tokens times the weight, and its features times the activation."""

    by_weight: Tensor
    by_activation: Tensor
    # The tangent where the two samples meet.
    crossing: Tensor


class SampledGemm(NamedTuple):
    left: Lines
    right: Lines
    # In fprop, the sampled tokens of the input's gradient.
    grad_input: Tensor | None
    probed: Probed | None


class _OnDemand(dict[Gemm, SampledGemm]):
    """Samples a GEMM when it is asked for, so that one GEMM's samples are alive at a time."""

    def __init__(self, sample: Callable[[Gemm], SampledGemm]) -> None:
        self._sample = sample

    def __missing__(self, gemm: Gemm) -> SampledGemm:
        return self._sample(gemm)


class SampledLayer(NamedTuple):
    """What one call of a layer is scored from. In a stack, each tensor has a leading dimension."""

    recipes: Recipes
    seed: int
    tokens: Sample
    outputs: Sample
    inputs: Sample
    gemms: dict[Gemm, SampledGemm]
    # The sampled tokens of the input, and of the output's gradient.
    x_tokens: Tensor
    g_tokens: Tensor
    input_energy: Tensor
    w_rows: Tensor
    # For each feature, the sum over tokens of its square times the other activation's energy.
    g_columns: Tensor
    x_columns: Tensor
    # The squares of the sampled output features times the squares of the input.
    fprop_weight: Tensor
    # The norms of the sampled rows of the weight's gradient: in each stretch, and last in all.
    gradient_norms: Tensor
    sketches: Tensor | None


class LayerSampler:
    """Samples one call of a layer. Its operands are matrices.

    Calls with one `seed` have sketches that add up, as over a step's micro-batches and ranks.
    """

    def __init__(
        self,
        operands: dict[str, Tensor],
        seed: int,
        is_last: bool,
        sketches: bool = False,
        tangents: Tangents | None = None,
    ) -> None:
        self._seed, self._tangents = seed, tangents
        x, w, g = self._x, self._w, self._g = [operands[role] for role in ROLES]
        working = max(MIN_WORKING, int(WORKING_SHARE * (x.numel() + w.numel() + g.numel())))
        # A feature's values are as many as the tokens, which may dwarf a narrow layer.
        features = min(LINES, max(LINES // 4, working // (2 * len(x))))
        # The loss's own gradient is the likeliest to round with a bias, which takes more to see.
        count = min(4 * LINES, max(LINES, working // max(w.shape))) if is_last else LINES
        self.sampled_tokens = min(count, len(x))

        def draw(
            turn: int, sizes: Tensor, factors: Tensor | None, *matrices: Tensor
        ) -> tuple[Sample, Sequence[Tensor | None]]:
            """Also give those rows of the matrices, but on a CPU, which takes each as it is due."""
            size = features if turn else count
            if x.is_cpu:
                return sampling.draw(sizes, seed + turn, size, factors)[0], (None, None)
            if len(sizes) > size:
                return sampling.draw(sizes, seed + turn, size, factors, matrices)
            # To be stacked later, a sample must be a copy, of one size for any number of tokens.
            size = len(sizes) if turn or is_last else size
            return sampling.every_line(len(sizes), size, x.device), (None, None)

        # Each read needs what those before it gave, so only the input is read twice.
        signs = sampling.signs(x.shape[1], seed, x.device) if sketches else None
        projected, self._x_rows, *_, x_extent = sum_lines(x.mT, signs, axis=0)
        gradient, self._g_rows, squares, _, g_extent = sum_lines(g, projected, 1, self._x_rows)
        self._g_columns, gradients = squares[0], [gradient]
        if sketches and tangents:
            gradients.append(sum_lines(tangents.grad_output, projected).product)
            gradients.append(sum_lines(g, sum_lines(tangents.input.mT, signs).product).product)
        del projected
        self._tokens, (self._x_tokens, lines) = draw(0, self._x_rows, self._g_rows, x, g)
        self._g_tokens = self._tokens.of(g) if lines is None else lines
        # A CPU would save no read by multiplying now, and would hold the product for longer.
        left = None if w.is_cpu else self._g_tokens
        self._grad_input, self._w_rows, *_, w_extent = sum_lines(w, left, axis=1)
        self._sketches = self._sketch(gradients) if sketches else None
        del gradient, gradients
        # A row's size stands for how far training can move it. Single values would not: a zero
        # has a gradient like any other.
        self._outputs, (self._w_outputs, lines) = draw(1, self._w_rows, self._g_columns, w, g.mT)
        self._g_outputs = self._outputs.of(g.mT) if lines is None else lines
        _, _, self._by_feature, self._gradient_norms, _ = sum_lines(
            x, self._g_outputs, weights=self._g_rows, stretches=STRETCHES
        )
        self._inputs, self._input_lines = draw(2, self._by_feature[0], None, x.mT, w.mT)
        self._extents = [
            find_extent(matrix) if extent is None else extent
            for matrix, extent in ((x, x_extent), (w, w_extent), (g, g_extent))
        ]

    def sample(self, recipes: Recipes, histories: Histories) -> SampledLayer:
        """On a CPU, the result must be weighed before any operand changes."""
        tokens, outputs, inputs, tangents = (
            self._tokens,
            self._outputs,
            self._inputs,
            self._tangents,
        )
        matrices = self._x, self._w, self._g
        x, w, g = (
            Operand(matrix, extent, functools.partial(histories, role))
            for role, matrix, extent in zip(ROLES, matrices, self._extents, strict=True)
        )
        x_tokens = tokens.of(self._x) if self._x_tokens is None else self._x_tokens
        g_tokens, g_outputs, w_outputs = self._g_tokens, self._g_outputs, self._w_outputs
        x_inputs, w_inputs = self._input_lines

        def of_gemm(gemm: Gemm) -> SampledGemm:
            left, right = zip(*(pair.roundings for pair in recipes.pairs[gemm]), strict=True)
            if gemm is Gemm.FPROP:
                lines = (
                    x.lines(tokens, False, left, x_tokens),
                    w.lines(outputs, False, right, w_outputs),
                )
                probed = tangents and self._probed(tangents.grad_output, outputs, self._w, self._x)
                is_due = not len(self._grad_input)
                grad_input = sum_lines(self._w, g_tokens).product if is_due else self._grad_input
                return SampledGemm(*lines, grad_input, probed)
            if gemm is Gemm.DGRAD:
                lines = (
                    g.lines(tokens, False, left, g_tokens),
                    w.lines(inputs, True, right, w_inputs),
                )
                probed = tangents and self._probed(tangents.input, inputs, self._w.mT, self._g)
                return SampledGemm(*lines, None, probed)
            lines = g.lines(outputs, True, left, g_outputs), x.lines(inputs, True, right, x_inputs)
            return SampledGemm(*lines, None, None)

        return SampledLayer(
            recipes,
            self._seed,
            tokens,
            outputs,
            inputs,
            _OnDemand(of_gemm) if x_tokens.is_cpu else {own: of_gemm(own) for own in recipes.pairs},
            x_tokens,
            g_tokens,
            self._x_rows.sum(),
            self._w_rows,
            self._g_columns,
            self._by_feature[0],
            self._by_feature[1:],
            self._gradient_norms,
            self._sketches,
        )

    def _probed(self, tangent: Tensor, features: Sample, w: Tensor, activation: Tensor) -> Probed:
        rows, columns = self._tokens.of(tangent).float(), features.of(tangent.mT).float()
        products = sum_lines(w, rows).product, sum_lines(activation, columns).product
        return Probed(*products, features.pick(rows))

    def _sketch(self, gradients: list[Tensor]) -> Tensor:
        """Project the weight's gradient, then what a probe weighs the weight's errors by.

        Each of `gradients` has been projected along the input's features already. Rows are weighted
        by the weight's norms, which `energies` turns into its RMS.
        """
        signs = sampling.signs(len(self._w), self._seed + 1, self._w.device)
        stack = torch.stack(gradients) if len(gradients) > 1 else gradients[0][None]
        return stack.mul_(signs) @ self._w_rows.sqrt()

    def labelled(self, is_cut: bool) -> Tensor:
        """Count the tokens with a gradient. Beside that, give their weight in a cross-entropy.

        The weight is 0 unless the gradient looks like that of logits: one value against the rest.
        If the vocabulary `is_cut` among ranks, that one value may be on another.
        """
        rows = self._g_tokens.float()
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
        rows, width = self._g_tokens.float(), self._g.shape[1]
        is_softmax = rows.sum(1).abs().sum() <= 0.01 * rows.abs().sum()
        squared_curvature = torch.where(is_softmax, max(0.2 / width, 4 / width**2), 4 / width**2)
        return squared_curvature / self._g_rows.sum().double()
