"""How well scores predict measured damage: python -m benchmarks.scores [step|run] [MODEL] ...

Damage is measured by simulating a recipe in some GEMMs, and comparing the weights' gradients.
`step` compares the scores of one step, and `run` those of eight steps on different batches.
"""

import functools
import itertools
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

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
METHODS = {"default": False, "probe": True}
BY_LAYER, ALL = ("mxfp8", "mxfp4"), "*"
# In a model with more layers, so many are measured, and the few that are predicted to be the worst.
SAMPLED, SUSPECTS = 20, 5
# The steps of a run, and the tokens that a pretrained model gets on each.
STEPS, TOKENS = 8, 128

Loss = Callable[[], Tensor]


def load(name: str) -> tuple[nn.Module, list[Loss]]:
    """Return a trained model, and its losses on some batches that it has not seen."""
    if architecture := ARCHITECTURES.get(name):
        model = architecture.model(seed=0)
        architecture.train(model, seed=0)
        batches = architecture.batches(1000, STEPS)
        return model, [functools.partial(batch_loss, model, batch) for batch in batches]
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(PRETRAINED[name], dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(PRETRAINED[name])(topics["import"][:8000]).input_ids
    texts = torch.tensor(tokens[: STEPS * TOKENS]).view(STEPS, 1, TOKENS)
    return model, [functools.partial(lambda x: model(x, labels=x).loss, text) for text in texts]


class Measured:
    """Measures the damage of a plan, with no use of the scores."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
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
            return self.current_damage()

    def current_damage(self) -> float:
        """Measure the damage of whatever has been done to the model since this was made."""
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


def predict(model: nn.Module, losses: list[Loss], **settings: Any) -> VerdictResult:
    """Capture a step for each loss."""
    with tempfile.TemporaryDirectory() as folder:
        with capture.attach(model, folder, every=1, strict=True, **settings) as cap:
            for loss in losses:
                loss().backward()
                model.zero_grad()
                cap.step()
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


def sampled_layers(measured: Measured) -> list[str]:
    return random.Random(0).sample(list(measured.layers), min(SAMPLED, len(measured.layers)))


def worst_layer(name: str, measured: Measured, found: dict[str, VerdictResult]) -> None:
    for recipe in BY_LAYER:
        ranked = {}
        for method, result in found.items():
            damages = {own.module: own.damage for own in result.verdicts if own.recipe == recipe}
            ranked[method] = sorted(measured.layers, key=damages.__getitem__, reverse=True)
        suspects = [layer for order in ranked.values() for layer in order[:SUSPECTS]]
        worst = max(
            dict.fromkeys(sampled_layers(measured) + suspects),
            key=lambda layer: measured.damage({"layers": {layer: recipe}}),
        )
        for method, order in ranked.items():
            what = f"{name}, {method}: rank of the worst layer in {recipe}"
            report(what, order.index(worst) + 1, "", at_most=1, detail=worst)


def alone(measured: Measured, recipe: str, gemm: Gemm) -> dict[str, float]:
    """Measure the damage of one GEMM in each sampled layer, and under `ALL` in all layers."""
    plans = {layer: {"layers": {layer: {gemm.value: recipe}}} for layer in sampled_layers(measured)}
    plans[ALL] = {"default": {gemm.value: recipe}}
    return {layer: measured.damage(plan) for layer, plan in plans.items()}


def compare(
    name: str, found: dict[str, VerdictResult], recipe: str, gemm: Gemm, truth: dict[str, float]
) -> None:
    # The first layer's dgrad may reach no weight.
    layers = [layer for layer, damage in truth.items() if damage and layer != ALL]
    for method, result in found.items():
        damages = {
            own.module: sum(g.damage or 0 for g in own.gemms if g.gemm == gemm)
            for own in result.verdicts
            if own.recipe == recipe
        }
        predicted, measured = (np.array([own[x] for x in layers]) for own in (damages, truth))
        ratios, has_target = predicted / measured, method == "probe"
        what = f"{name}, {method}: {recipe} {gemm}"
        correlation = spearmanr(predicted, measured).statistic
        report(f"{what}, rank correlation", correlation, "", 0.85 if has_target else None)
        close = 100 * np.mean((ratios >= 0.5) & (ratios <= 2))
        detail = f"{ratios.min():.2f} to {ratios.max():.2f}; "
        detail += f"all layers together {sum(damages.values()) / truth[ALL]:.2f}"
        report(f"{what}, within 2×", close, "%", 75 if has_target else None, detail=detail)


def one_step(name: str, model: nn.Module, losses: list[Loss]) -> None:
    found = {method: predict(model, losses[:1], probe=on) for method, on in METHODS.items()}
    measured = Measured(model, losses[0])
    whole_recipes(name, measured, found)
    worst_layer(name, measured, found)
    for recipe, gemm in itertools.product(BY_LAYER, Gemm):
        compare(name, found, recipe, gemm, alone(measured, recipe, gemm))


def whole_run(name: str, model: nn.Module, losses: list[Loss]) -> None:
    """Compare a run's scores of fprop, which vary the most, with its steps' mean damage."""
    settings = {"recipes": BY_LAYER, "roles": ["weight"]}
    found = {method: predict(model, losses, probe=on, **settings) for method, on in METHODS.items()}
    for recipe in BY_LAYER:
        steps = [alone(Measured(model, loss), recipe, Gemm.FPROP) for loss in losses]
        means = {layer: statistics.fmean(own[layer] for own in steps) for layer in steps[0]}
        compare(f"{name}, {len(losses)} steps", found, recipe, Gemm.FPROP, means)


def main(words: list[str]) -> None:
    parts = {"step": one_step, "run": whole_run}
    for name in [word for word in words if word not in parts] or MODELS:
        model, losses = load(name)
        for part in [word for word in words if word in parts] or parts:
            parts[part](name, model, losses)


if __name__ == "__main__":
    main(sys.argv[1:])
