"""Weighs the rounding errors of a layer's three GEMMs. Every result is a sum of squares.

The same code weighs one layer or a stack of layers, so it counts dimensions from the last.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numscope.capture.scores import sampling
from numscope.capture.scores.errors import Pair, Weigh, find_errors
from numscope.capture.scores.layers import SampledGemm, SampledLayer
from numscope.capture.scores.sampling import ERROR_SKETCH
from numscope.formats import Gemm

# Errors that add up over tokens count as a bias from this many standard deviations of chance.
SIGNIFICANT = 4.0

Weighed = dict[str, Tensor]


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
    tokens: Tensor | None = None
    # Random projections of the tokens, whose products are `tokens` on average.
    projected: Tensor | None = None
    # Each sampled feature's RMS in the input, over that of all features.
    feature_sizes: Tensor | None = None


def weigh(layer: SampledLayer) -> Weighed:
    """Return the layer's results by name. This overwrites some of its samples.

    `sums` has a row for each GEMM and scheme: its `Energies`, then the sketch of its error.
    """
    with torch.autocast(layer.w_rows.device.type, enabled=False):
        own = _LayerEnergies(layer)
        found = {
            "sums": torch.stack([own.weigh(*pair) for pair in layer.recipes.pairs.items()], -3),
            "gradient": torch.stack([own.gradient, own.noise], -1),
            # The energy that the output would have if the weight's signs were random.
            "random_output": own.mean_squares.sum(-1) * layer.input_energy,
        }
    if layer.sketches is not None:
        found["sketches"] = layer.sketches * layer.inputs.total**-0.5
    return found


class _LayerEnergies:
    def __init__(self, layer: SampledLayer) -> None:
        self._layer, self.mean_squares = layer, layer.w_rows / layer.inputs.total
        self._row_weights = layer.outputs.weights * layer.outputs.pick(self.mean_squares)
        # The weighted energy of the weight's gradient, and the part of it that is noise.
        energies = _dot(layer.gradient_norms.square(), self._row_weights)
        self.gradient = self.noise = energy = energies[..., -1]
        if (count := energies.shape[-1] - 1) > 1:
            noise = (count * energies[..., :-1].sum(-1) - energy) / (count - 1)
            self.noise = noise.minimum(energy).clamp(min=0)

    def weigh(self, gemm: Gemm, pairs: Sequence[Pair]) -> Tensor:
        # Schemes often differ in one GEMM only, so each distinct pair is weighed once.
        sampled = self._layer.gemms[gemm]
        by_padding: dict[int, list[Pair]] = {0: list(dict.fromkeys(pairs))}
        if gemm is Gemm.WGRAD:
            # Rotated operands are multiplied with their padding, so errors on the zeros count.
            length = sampled.left.given.shape[-1]
            paddings = {pair: pair.padding(length) for pair in by_padding.pop(0)}
            most = max(paddings.values()) if self._layer.recipes.ignore_zero_tokens else 0
            for pair, zeros in paddings.items():
                by_padding.setdefault(most or zeros, []).append(pair)
        rows: dict[Pair, Tensor] = {}
        for zeros, alike in by_padding.items():
            if gemm is Gemm.WGRAD:
                found = self._wgrad(sampled, alike, zeros)
            else:
                found = (self._fprop if gemm is Gemm.FPROP else self._dgrad)(sampled, alike)
            if len(alike) == len(pairs):
                return found
            rows.update(zip(alike, found.unbind(-2), strict=True))
        return torch.stack([rows[pair] for pair in pairs], -2)

    def _fprop(self, sampled: SampledGemm, pairs: Sequence[Pair]) -> Tensor:
        # The loss's curvature, as the squares of each token's own gradient.
        layer = self._layer
        assert sampled.grad_input is not None
        own = _Importance(sampled.grad_input.square_(), layer.fprop_weight)
        of_result = layer.outputs.pick(layer.g_tokens).float().square()
        return self._with_weight(sampled, Gemm.FPROP, pairs, own, of_result)

    def _dgrad(self, sampled: SampledGemm, pairs: Sequence[Pair]) -> Tensor:
        # As if the input moved by a random matrix times itself, which keeps tokens alike.
        layer = self._layer
        x, width, sizes = layer.x_tokens.float(), layer.inputs.total, layer.x_columns
        tokens = (x @ x.mT).div_(width)
        of_result = tokens.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        together = (self.gradient / (self.mean_squares * layer.g_columns).sum(-1)).nan_to_num_(1, 1)
        own = _Importance(
            activation=of_result * layer.w_rows.unsqueeze(-2),
            weight=layer.g_columns.unsqueeze(-2) * together.div_(width)[..., None, None],
            features=1.0,
            tokens=tokens,
            projected=sampling.project(x, layer.seed)[..., :ERROR_SKETCH] * width**-0.5,
            feature_sizes=(layer.inputs.pick(sizes) / sizes.mean(-1, True)).nan_to_num_(0).sqrt_(),
        )
        return self._with_weight(sampled, Gemm.DGRAD, pairs, own, of_result)

    def _with_weight(
        self,
        sampled: SampledGemm,
        gemm: Gemm,
        pairs: Sequence[Pair],
        estimate: _Importance,
        of_result: Tensor,
    ) -> Tensor:
        """Weigh errors value by value, as they are independent but for a bias."""
        layer, importances = self._layer, [estimate]
        (left, right, _, probed), tokens = sampled, layer.tokens
        features, centre = layer.outputs if gemm is Gemm.FPROP else layer.inputs, None
        if probed:
            centre = functools.partial(self._centred, dim=-2 if gemm is Gemm.FPROP else -1)
            squares = probed.by_weight.square_(), probed.by_activation.square_()
            importances.append(_Importance(*squares, probed.crossing))
        by_token, by_feature = tokens.weights.unsqueeze(-1), features.weights.unsqueeze(-1)
        errors = find_errors(
            left,
            right,
            pairs,
            _weighing([own.activation.mul_(by_token) for own in importances]),
            _weighing([own.weight * by_feature for own in importances], centre),
        )
        zeros = errors.of_left.new_zeros((*errors.of_left.shape[:-1], ERROR_SKETCH))
        scores, sketch, bias, on_outliers = [], zeros, zeros[..., 0], zeros[..., 0]
        independent = (errors.of_left + errors.of_right).unbind(-1)
        for own, score in zip(importances, independent, strict=True):
            if own.features is not None:
                factors = by_token * by_feature.mT.sqrt()
                factors = factors.mul_(own.features) if torch.is_tensor(own.features) else factors
                terms = errors.from_left if own is importances[-1] else errors.from_left.clone()
                if probed and gemm is Gemm.FPROP:
                    terms = self._centred(terms, -1)
                terms.mul_(factors.unsqueeze(-3))
                bias = _shared_by_tokens(terms, own.tokens)
                score = score + bias
                sketch = _projected(terms, own.projected, features.signs(layer.seed + 2))
                if own.feature_sizes is not None:
                    # A norm's gain makes a feature large, and then passes its error back as large.
                    terms.mul_(own.feature_sizes[..., None, None, :])
                    on_outliers = _shared_by_tokens(terms, own.tokens).sub_(bias, alpha=2).relu_()
            scores.append(score)
        exact, weights = left.exact @ right.exact.mT, by_token * by_feature.mT
        signal = _dot(exact.square().mul_(of_result).flatten(-2).unsqueeze(-2), weights.flatten(-2))
        sums = [scores[0], scores[-1], errors.of_right[..., -1], bias, on_outliers, signal]
        return _with_results(sums, weights, exact, errors.of_result, sketch)

    @functools.cached_property
    def _shift_effect(self) -> Tensor:
        """What an error common to all outputs does, as a share of what independent ones do."""
        g = self._layer.g_tokens.float()
        shifts, size = (torch.linalg.vector_norm(x, dim=-1) for x in (g.sum(-1), g.flatten(-2)))
        return (shifts / size).nan_to_num_(1).clamp_(max=1)[..., None, None, None]

    def _centred(self, errors: Tensor, dim: int) -> Tensor:
        """Take out of each recipe's errors their mean over the outputs, if a softmax ignores it."""
        kept = self._shift_effect
        # The mean takes one degree of freedom from independent errors too.
        left = 1 - (1 - kept.square()) / max(2, errors.shape[dim])
        return (errors - errors.mean(dim, keepdim=True).mul_(1 - kept)).mul_(left.rsqrt_())

    def _wgrad(self, sampled: SampledGemm, pairs: Sequence[Pair], zeros: int) -> Tensor:
        layer = self._layer
        left, right = sampled.left.padded(zeros), sampled.right.padded(zeros)
        g, x = left.exact, right.exact
        rows, columns = self._row_weights.unsqueeze(-2), layer.inputs.weights.unsqueeze(-2)
        error, _, from_g, from_x = find_errors(
            left, right, pairs, *(_adding_lines(weights) for weights in (rows, columns))
        )
        weighted = rows.mT * columns
        score = _dot(error.square().flatten(-2), weighted.flatten(-2))
        # What the score would be if no two tokens' errors had anything in common.
        by_chance = from_g.mul_(from_x + columns @ x.square()).addcmul_(from_x, rows @ g.square())
        bias, none = score.sub(by_chance.sum(-1), alpha=1.5).relu_(), torch.zeros_like(score)
        sums = [score, score, none, bias, none, self.gradient.unsqueeze(-1)]
        of_rows, of_columns = layer.outputs.signs(layer.seed + 1), layer.inputs.signs(layer.seed)
        sketch = _projected(error * weighted.sqrt_().unsqueeze(-3), of_rows, of_columns)
        weights = layer.outputs.weights.unsqueeze(-1) * columns
        return _with_results(sums, weights, g @ x.mT, error, sketch)


def _dot(rows: Tensor, vector: Tensor) -> Tensor:
    return rows @ vector if vector.dim() == 1 else (rows @ vector.unsqueeze(-1)).squeeze(-1)


def _weighing(importances: list[Tensor], centre: Weigh | None = None) -> Weigh:
    """Return a function that adds up each recipe's squared errors, by each importance.

    `centre` changes the errors for the second importance, which is the probe's.
    """

    def weigh(errors: Tensor) -> Tensor:
        probed = centre(errors).square_() if centre else errors
        pairs = zip((errors.square_(), probed), importances, strict=False)
        sums = [_dot(squares.flatten(-2), own.flatten(-2)) for squares, own in pairs]
        return torch.stack(sums, -1) if len(sums) > 1 else sums[0].unsqueeze(-1)

    return weigh


def _adding_lines(weights: Tensor) -> Weigh:
    """Return a function that adds up each recipe's squared lines, by a row of weights."""
    return lambda errors: (weights.unsqueeze(-3) @ errors.square_()).squeeze(-2)


def _projected(errors: Tensor, of_rows: Tensor | None, of_columns: Tensor) -> Tensor:
    """Project each recipe's matrix onto pairs of vectors. Without `of_rows`, its rows are added."""
    found = (errors.flatten(-3, -2) @ of_columns.float()).unflatten(-2, errors.shape[-3:-1])
    return (found if of_rows is None else found.mul_(of_rows.unsqueeze(-3))).sum(-2)


def _shared_by_tokens(terms: Tensor, likeness: Tensor | None) -> Tensor:
    """Sum the products of different tokens' terms, or return 0 if chance explains that sum."""
    pairs = terms @ terms.mT
    if likeness is not None:
        pairs.mul_(likeness.unsqueeze(-3))
    # No product is above the largest on the diagonal. In that unit, squares stay within float32.
    diagonal = pairs.diagonal(dim1=-2, dim2=-1)
    unit = diagonal.amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    diagonal.zero_()
    pairs = pairs.flatten(-2).div_(unit)
    shared, by_chance = pairs.sum(-1), torch.linalg.vector_norm(pairs, dim=-1)
    return shared * (shared > SIGNIFICANT * 2**0.5 * by_chance) * unit[..., 0]


def _with_results(
    sums: list[Tensor], weights: Tensor, exact: Tensor, error: Tensor, sketch: Tensor
) -> Tensor:
    """Complete the rows of `Energies`. In float32, a vanishing gradient's square would be 0."""
    weights, exact = weights.flatten(-2).double(), exact.flatten(-2).unsqueeze(-2).double()
    error = error.flatten(-2).double()
    rounded = _dot((error + exact).square_(), weights)
    plain = [_dot(error.square_(), weights), _dot(exact.square_(), weights), rounded]
    columns = [torch.stack(torch.broadcast_tensors(*own), -1) for own in (sums, plain)]
    # Joining promotes them all to float64.
    return torch.cat([*columns, sketch * ERROR_SKETCH**-0.5], -1)
