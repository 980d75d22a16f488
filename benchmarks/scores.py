"""How well scores predict measured damage: python -m benchmarks.scores [MODEL] ...

Damage is measured by simulating a recipe in some GEMMs, and comparing the weights' gradients.
"""

import functools
import itertools
import random
import sys
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

import numscope
from benchmarks.small_models import ARCHITECTURES, batch_loss
from benchmarks.timing import report
from numscope import analysis, capture
from numscope.analysis.precision.grading.results import BADNESS, VerdictResult
from numscope.formats import DEFAULT_RECIPES, Gemm

PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
MODELS = (*PRETRAINED, "gpt", "moe", "vit")
BY_LAYER = ("mxfp8", "mxfp4")
# In a model with more layers, so many are measured, and the few that are predicted to be the worst.
SAMPLED, SUSPECTS = 20, 5


def load(name: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    """Return a trained model, and its loss on a batch that it has not seen."""
    if architecture := ARCHITECTURES.get(name):
        model = architecture.model(seed=0)
        architecture.train(model, seed=0)
        return model, functools.partial(batch_loss, model, next(architecture.batches(1000, 1)))
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(PRETRAINED[name], dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(PRETRAINED[name])(topics["import"][:3000]).input_ids
    batch = torch.tensor(tokens[:128])[None]
    return model, lambda: model(batch, labels=batch).loss


class Measured:
    """Measures the damage of a plan, with no use of the scores."""

    def __init__(self, model: nn.Module, loss: Callable[[], Tensor]) -> None:
        self._model, self._loss = model, loss
        self.layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) or hasattr(layer, "nf")
        }
        self._exact = self._gradients()
        self._energy = sum(gradient.square().sum().item() for gradient in self._exact)

    def damage(self, plan: object) -> float:
        with numscope.simulate(self._model, plan):
            pairs = zip(self._gradients(), self._exact, strict=True)
        return sum(own.sub_(exact).square_().sum().item() for own, exact in pairs) / self._energy

    def _gradients(self) -> list[Tensor]:
        layers = self.layers.values()
        found = torch.autograd.grad(
            self._loss(), [x.weight for x in layers], materialize_grads=True
        )
        # GPT-2's layers keep their input features first.
        rows = ((x.weight.detach(), hasattr(x, "nf")) for x in layers)
        sizes = (w.square().mean(0 if nf else tuple(range(1, w.dim())), True) for w, nf in rows)
        return [gradient.mul_(size.sqrt()) for gradient, size in zip(found, sizes, strict=True)]


def predict(model: nn.Module, loss: Callable[[], Tensor], probe: bool) -> VerdictResult:
    with tempfile.TemporaryDirectory() as folder:
        with capture.attach(model, folder, probe=probe, strict=True):
            loss().backward()
        model.zero_grad()
        return analysis.verdicts(numscope.open(folder))


def whole_recipes(name: str, measured: Measured, found: dict[str, VerdictResult]) -> None:
    errors = {recipe: measured.damage(recipe) ** 0.5 for recipe in DEFAULT_RECIPES}
    for method, result in found.items():
        ratios = [own.gradient_error / errors[own.recipe] for own in result.recipes]
        detail = f"predicted over measured: {min(ratios):.2f} to {max(ratios):.2f}"
        worst = max(max(ratios), 1 / min(ratios))
        report(f"{name}, {method}: gradient error is off by", worst, at_most=2, detail=detail)
        lost = {own.recipe for own in result.verdicts if "lost" in own.figure}
        judged = [own for own in result.recipes if own.recipe not in lost]
        wrong = sum(
            BADNESS[a.verdict] < BADNESS[b.verdict] and errors[b.recipe] < errors[a.recipe] / 2
            for a, b in itertools.permutations(judged, 2)
        )
        listed = (f"{r.recipe} {errors[r.recipe]:.1%} {r.verdict}" for r in result.recipes)
        what = f"{name}, {method}: pairs graded in the wrong order"
        report(what, wrong, "", at_most=0, detail=", ".join(listed))


def by_layer(name: str, measured: Measured, found: dict[str, VerdictResult]) -> None:
    layers = random.Random(0).sample(list(measured.layers), min(SAMPLED, len(measured.layers)))
    for recipe in BY_LAYER:
        scored = {
            method: {own.module: own for own in result.verdicts if own.recipe == recipe}
            for method, result in found.items()
        }
        ranked = {
            method: sorted(measured.layers, key=lambda layer: -own[layer].damage)
            for method, own in scored.items()
        }
        suspects = [layer for order in ranked.values() for layer in order[:SUSPECTS]]
        whole = {
            layer: measured.damage({"layers": {layer: recipe}})
            for layer in dict.fromkeys(layers + suspects)
        }
        worst = max(whole, key=whole.__getitem__)
        for method, order in ranked.items():
            what = f"{name}, {method}: rank of the worst layer in {recipe}"
            report(what, order.index(worst) + 1, "", at_most=1, detail=worst)
        for gemm in Gemm:
            truth = {x: measured.damage({"layers": {x: {gemm.value: recipe}}}) for x in layers}
            # The first layer's dgrad may reach no weight.
            truth = {layer: damage for layer, damage in truth.items() if damage}
            total = measured.damage({"default": {gemm.value: recipe}})
            for method, own in scored.items():
                damages = {
                    layer: next((g.damage for g in own[layer].gemms if g.gemm == gemm), None) or 0
                    for layer in measured.layers
                }
                predicted = np.array([damages[layer] for layer in truth])
                ratios, has_target = predicted / list(truth.values()), method == "probe"
                what = f"{name}, {method}: {recipe} {gemm}"
                correlation = spearmanr(predicted, list(truth.values())).statistic
                report(f"{what}, rank correlation", correlation, "", 0.85 if has_target else None)
                close = 100 * np.mean((ratios >= 0.5) & (ratios <= 2))
                detail = f"{ratios.min():.2f} to {ratios.max():.2f}; "
                detail += f"all layers together {sum(damages.values()) / total:.2f}"
                report(f"{what}, within 2×", close, "%", 75 if has_target else None, detail=detail)


def main(names: list[str]) -> None:
    for name in names or MODELS:
        model, loss = load(name)
        found = {"default": predict(model, loss, False), "probe": predict(model, loss, True)}
        measured = Measured(model, loss)
        whole_recipes(name, measured, found)
        by_layer(name, measured, found)


if __name__ == "__main__":
    main(sys.argv[1:])
