"""Runs a borrowed model forward and backward: to score its GEMMs, and under each plan."""

import contextlib
import dataclasses
import glob
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from numscope import capture
from numscope.analysis.planning import files
from numscope.analysis.planning.scores import (
    Assignment,
    ScoredGemm,
    list_unscored_modules,
    read_scores,
)
from numscope.config.plan import PRODUCT_NAMES, Plan, Product
from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.simulation.handle import simulate
from numscope.store.read.store import open_run, open_store
from numscope.tracing.layers import Layers

LossFunction = Callable[[nn.Module, Any], Any]


class Trials:
    def __init__(self, model: nn.Module, batches: list[Any], loss_of: LossFunction) -> None:
        self._model, self._batches, self._loss_of = model, batches, loss_of
        self._gpus = sorted({p.get_device() for p in model.parameters() if p.is_cuda})
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        self._labelled: Any = ...

    @contextlib.contextmanager
    def borrowing_the_model(self) -> Iterator[None]:
        gradients = [(parameter, parameter.grad) for parameter in self._model.parameters()]
        try:
            with torch.random.fork_rng(self._gpus), torch.enable_grad():
                yield
        finally:
            self._reset()
            for parameter, gradient in gradients:
                parameter.grad = gradient

    def score_gemms(self, plan: Plan) -> list[ScoredGemm]:
        rules = (plan.default, *(rule.schemes for rule in plan.layers))
        schemes = list({scheme: None for rule in rules for _, scheme in rule if scheme})
        products = "both" if plan.gemms_in(PRODUCT_NAMES["attention"]) else True
        settings = Settings(every=1, recipes=tuple(schemes), sensitivity=products, strict=True)  # type: ignore[arg-type]
        # Such as a head that the plan leaves alone, whose large gradient would hide the errors.
        outside = tuple(
            glob.escape(layer.name)
            for layer in Layers([self._model], settings)
            if layer.is_linear and layer.place.layer is None
            if not any(rule.scheme for rule in plan.rules_for(layer.name, Product.LINEAR))
        )
        with tempfile.TemporaryDirectory() as folder:
            # Not `attach`: the user's config file and NUMSCOPE_DISABLE are for their own runs.
            own = dataclasses.replace(settings, store=folder, roles=("output",), exclude=outside)
            with capture.Capture([self._model], own) as cap:
                for index in range(len(self._batches)):
                    self._run(index)
                    cap.step()
            run = open_run(open_store(folder))
            for module in list_unscored_modules(run):
                if any(rule.scheme for rule in plan.rules_for(module, Product.LINEAR)):
                    raise InputError(
                        f"The plan rounds {module}, which no gradient reaches, so its effect "
                        "cannot be predicted. Let the frozen layers' input require a gradient, as "
                        "model.enable_input_require_grads() does in transformers."
                    )
            return read_scores(run)[0]

    def measure(
        self, variants: dict[str, Assignment], modules: set[str]
    ) -> tuple[float, dict[str, tuple[float, float | None, float]]]:
        """Return the unrounded loss, and for each variant its gap, KL and gradient error."""
        weights = _trained_matrices(self._model, modules)
        count, loss, signal = len(self._batches), 0.0, 0.0
        sums = {name: [0.0] * 3 for name in variants}
        for index in range(count):
            plain, logits = self._run(index)
            labelled = self._labelled
            exact = [weight.grad for weight, _ in weights]
            loss, signal = loss + plain / count, signal + _energy(weights, [None] * len(exact))
            for name, assignment in variants.items():
                with simulate(self._model, files.plan_values(assignment)):
                    rounded, own_logits = self._run(index)
                sums[name][0] += (rounded - plain) / count
                if logits is not None:
                    sums[name][1] += kl_between(logits[labelled], own_logits[labelled]) / count
                sums[name][2] += _energy(weights, exact)
        return loss, {
            name: (gap, None if logits is None else kl, math.sqrt(error / (signal or 1)))
            for name, (gap, kl, error) in sums.items()
        }

    def _reset(self) -> None:
        self._model.zero_grad()
        with torch.no_grad():
            for buffer, before in self._buffers:
                buffer.copy_(before)

    def _run(self, index: int) -> tuple[float, Any]:
        self._reset()
        # Dropout must be the same under every plan.
        torch.default_generator.manual_seed(index)
        for gpu in self._gpus:
            torch.cuda.default_generators[gpu].manual_seed(index)
        output = self._loss_of(self._model, self._batches[index])
        loss, logits = (
            output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
            for name in ("loss", "logits")
        )
        loss = output if isinstance(output, Tensor) else loss
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError(
                "The batch gave no loss with a gradient. Put `labels` in it, or pass loss_of."
            )
        self._labelled = ...
        if isinstance(logits, Tensor) and logits.requires_grad:
            # Positions without a label have no gradient.
            logits.register_hook(
                lambda gradient: setattr(self, "_labelled", gradient.ne(0).any(-1))
            )
        loss.backward()
        return loss.item(), logits.detach() if isinstance(logits, Tensor) else None


def _trained_matrices(model: nn.Module, modules: set[str]) -> list[tuple[Tensor, int]]:
    """List the modules' matrices, each with its axis of input features. Conv1D has that first."""
    found = {
        id(weight): (weight, -2 if hasattr(layer.module, "nf") else -1)
        for layer in Layers([model], Settings())
        for weight in layer.module.parameters(recurse=False)
        if layer.name in modules and weight.dim() > 1 and weight.requires_grad
    }
    return list(found.values())


def _energy(weights: list[tuple[Tensor, int]], exact: Sequence[Tensor | None]) -> float:
    """Sum the gradients' squared distance from `exact`, with rows weighted as in the scores."""
    total = 0.0
    for (weight, axis), other in zip(weights, exact, strict=True):
        terms = [sign * g.float() for sign, g in ((1, weight.grad), (-1, other)) if g is not None]
        if terms:
            rows = sum(terms[1:], terms[0]).square().sum(axis).double()
            total += (rows * weight.detach().float().square().mean(axis)).sum().item()
    return total


def kl_between(logits: Tensor, other: Tensor) -> float:
    pieces = zip(*(x.reshape(-1, x.shape[-1]).split(256) for x in (logits, other)), strict=True)
    total = 0.0
    for exact, rounded in (
        (a.float().log_softmax(-1), b.float().log_softmax(-1)) for a, b in pieces
    ):
        total += (exact.exp() * (exact - rounded)).where(exact > -math.inf, 0).sum().item()
    return total / logits.shape[:-1].numel()
