"""How far scores from a sample are from those of whole operands: python -m benchmarks.sampling"""

import itertools
from unittest import mock

import numpy as np
from scipy.stats import spearmanr
from torch import Tensor, nn

from benchmarks.capture import real_step
from benchmarks.timing import report
from numscope.capture.scores import energies
from numscope.capture.scores import layers as sampled_layers
from numscope.formats import Gemm, parse_scheme
from numscope.kernels.delayed import WarmHistory

BLOCKS, SEEDS = (0, 11, 29), 8
RECIPES = ("mxfp8", "mxfp4", "te_nvfp4")


def real_operands() -> list[dict[str, Tensor]]:
    (model, step), found = real_step(), []

    def keep(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        own = {"input": inputs[0].detach().flatten(0, 1), "weight": layer.weight.detach().clone()}
        output.register_hook(lambda gradient: own.update(grad_output=gradient.flatten(0, 1)))
        found.append(own)

    for block in BLOCKS:
        for layer in model.model.layers[block].modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(keep)
    step()
    return found


def scores(layers: list[dict[str, Tensor]], seed: int) -> np.ndarray:
    """By GEMM, layer and recipe."""
    recipes = sampled_layers.Recipes([parse_scheme(name) for name in RECIPES], list(Gemm), True)
    samplers = (sampled_layers.LayerSampler(operands, seed, False) for operands in layers)
    each = (own.sample(recipes, lambda *_: WarmHistory()) for own in samplers)
    return np.array([energies.weigh(own)["sums"][..., 0].tolist() for own in each]).swapaxes(0, 1)


def swapped_pct(sampled: np.ndarray, whole: np.ndarray) -> float:
    """Of the pairs along the last axis that are 2× apart, the share that a sample has reversed."""
    apart = swapped = 0
    for a, b in itertools.permutations(range(whole.shape[-1]), 2):
        is_apart = whole[..., a] >= 2 * whole[..., b]
        apart += SEEDS * is_apart.sum()
        swapped += (is_apart & (sampled[..., a] < sampled[..., b])).sum()
    return 100 * swapped / apart


def main() -> None:
    layers = real_operands()
    samples = np.array([scores(layers, 3 * seed) for seed in range(SEEDS)])
    with mock.patch.multiple(sampled_layers, LINES=2**16, MIN_WORKING=2**40):
        wholes = scores(layers, 0)
    print(f"SmolLM2-135M on 1,024 tokens, {len(layers)} layers, {SEEDS} seeds")
    for gemm, sampled, whole in zip(Gemm, samples.swapaxes(0, 1), wholes, strict=True):
        off, total = 100 * abs(sampled / whole - 1), whole.sum(0) / sampled.sum(1)
        detail = f"19 in 20 within {np.quantile(off, 0.95):.0f}%, worst {off.max():.0f}%"
        report(f"{gemm}: median error of a score", np.median(off), "%", detail=detail)
        report(
            f"{gemm}: whole / sampled sum, highest", total.max(), detail=f"lowest {total.min():.2f}"
        )
        by_layer = sampled.swapaxes(1, 2), whole.T
        pairs = (pair for own in by_layer[0] for pair in zip(own, whole.T, strict=True))
        lowest = min(spearmanr(*pair).statistic for pair in pairs)
        report(f"{gemm}: lowest rank correlation of layers", lowest, "")
        report(f"{gemm}: layers 2× apart, swapped", swapped_pct(*by_layer), "%", at_most=0)
        report(f"{gemm}: recipes 2× apart, swapped", swapped_pct(sampled, whole), "%", at_most=0)


if __name__ == "__main__":
    main()
