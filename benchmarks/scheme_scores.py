"""Scores of mixed schemes against simulation: python -m benchmarks.scheme_scores [MODEL]"""

import sys

import numscope
from benchmarks.scores import Measured, load, predict
from benchmarks.timing import report
from numscope import define_scheme

MODELS = "gpt", "vit", "distilgpt2"
# One probe is one random direction, so the batch is probed several times.
PROBES = 4
RANDOM, SEARCH = "nvfp4:rounding=stochastic:clip=false", "nvfp4:search=4over6"
ROTATED = {"recipe": "mxfp4:rule=floor:rounding=stochastic:clip=false", "hadamard": 64}


def high_backward(name: str, fprop: str, operand: str) -> numscope.formats.Scheme:
    return define_scheme(
        name,
        fprop=fprop,
        dgrad={"grad_output": "none", "weight": operand},
        wgrad={"grad_output": "none", "input": operand},
    )


SCHEMES = [
    high_backward("reused", "nvfp4", "forward"),
    high_backward("rounded_again", "nvfp4", "nvfp4"),
    high_backward("reused_search", f"{SEARCH}:outer=row", "forward"),
    define_scheme(
        "weights_only",
        fprop={"input": "none", "weight": "mxfp6"},
        dgrad={"grad_output": "none", "weight": "forward"},
        wgrad="none",
    ),
    define_scheme(
        "inputs_only",
        fprop={"input": "mxfp8", "weight": "none"},
        dgrad="none",
        wgrad={"grad_output": "none", "input": "forward"},
    ),
    define_scheme(
        "gradients_only",
        fprop="none",
        dgrad={"grad_output": RANDOM, "weight": "none"},
        wgrad={"grad_output": RANDOM, "input": "none"},
    ),
    define_scheme("rotated_backward", fprop="none", dgrad=ROTATED, wgrad=ROTATED),
    define_scheme(
        "six_ways",
        fprop={"input": "mxfp8", "weight": "mxfp4"},
        dgrad={"grad_output": "none", "weight": "forward"},
        wgrad={"grad_output": "mxfp6", "input": "none"},
    ),
]


def main(names: list[str]) -> None:
    for name in names or MODELS:
        model, (loss, *_) = load(name)
        measured = Measured(model, loss)
        errors = {scheme.name: measured.damage(scheme) ** 0.5 for scheme in SCHEMES}
        for method, steps in (("estimate", 1), ("probe", PROBES)):
            settings = {"recipes": SCHEMES, "roles": ["weight"], "probe": method == "probe"}
            found = predict(model, [loss] * steps, **settings).recipes
            ratios = {own.recipe: own.gradient_error / errors[own.recipe] for own in found}
            worst = max(max(ratios.values()), 1 / min(ratios.values()))
            detail = ", ".join(f"{scheme} {ratio:.2f}" for scheme, ratio in ratios.items())
            report(f"{name}, {method}: gradient error is off by", worst, at_most=2, detail=detail)
        # Scores take the errors of fprop and of the backward GEMMs to be independent.
        ratio = errors["reused"] / errors["rounded_again"]
        report(f"{name}: simulated error with `forward` over rounding again", ratio)


if __name__ == "__main__":
    main(sys.argv[1:])
