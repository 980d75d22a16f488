"""How much switched ReLUs and experts harm training: python -m benchmarks.switches [MODEL] ...

A rounding error near a tie flips a choice: of a ReLU, of max pooling or of a router. Here noise
flips such choices and changes nothing else. A ReLU or a pool still gives its exact result, so that
only its gradient is switched.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as functional
from torch import Tensor

from benchmarks.calibration import Gap
from benchmarks.scores import Measured
from benchmarks.small_models import ARCHITECTURES, batch_loss
from benchmarks.timing import report

MODELS, SEEDS = ("resnet", "relu_gpt", "relu_vit", "moe"), 8
# About the relative error of a GEMM's result in 4 bits.
NOISE = 0.15
_max_pool, _topk = functional.max_pool2d, Tensor.topk


def noise_for(x: Tensor) -> Tensor:
    return NOISE * x.detach().square().mean().sqrt() * torch.randn_like(x)


def with_gradient(values: Tensor, of: Tensor) -> Tensor:
    return of + (values - of).detach()


def relu(x: Tensor) -> Tensor:
    return with_gradient(functional.relu(x), of=x * (x + noise_for(x) > 0))


def max_pool(x: Tensor, size: int) -> Tensor:
    chosen = _max_pool(x + (x > 0) * noise_for(x), size, return_indices=True)[1]
    other = x.flatten(2).gather(2, chosen.flatten(2)).view_as(chosen)
    return with_gradient(_max_pool(x, size), of=other)


def topk(gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    logits = gates.log() - gates.log().mean(-1, keepdim=True)
    chosen = _topk(logits + noise_for(logits), count).indices
    return gates.gather(-1, chosen), chosen


@contextlib.contextmanager
def switching() -> Iterator[None]:
    with (
        mock.patch.multiple(Tensor, relu=relu, topk=topk),
        mock.patch.object(functional, "max_pool2d", max_pool),
    ):
        yield


def main(names: list[str]) -> None:
    for name in names or MODELS:
        architecture, plain, switched = ARCHITECTURES[name], [], []
        for seed in range(SEEDS):
            for context, losses in ((switching, switched), (contextlib.nullcontext, plain)):
                model = architecture.model(seed)
                with context():
                    architecture.train(model, seed)
                    losses.append(architecture.held_out_loss(model))
        measured = Measured(model, partial(batch_loss, model, next(architecture.batches(1000, 1))))
        with switching():
            error = measured.current_damage() ** 0.5
        gap = Gap.between(switched, plain)
        detail = f"± {gap.noise:.1%}; gradient error {error:.0%}"
        report(f"{name}: loss gap from switches", 100 * gap.mean, "%", detail=detail)


if __name__ == "__main__":
    main(sys.argv[1:])
