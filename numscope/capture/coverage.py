"""Which matrix weights were captured, and why the others were not."""

from collections.abc import Mapping
from dataclasses import dataclass

from numscope.capture.layers import Layer, Layers
from numscope.capture.weight_uses import is_product_layer, matrix_names


@dataclass(frozen=True)
class WeightCoverage:
    name: str
    captured: bool
    reason: str


def coverage_of(
    layers: Layers, multiplied: set[str], missed: Mapping[str | None, str], waiting: str | None
) -> list[WeightCoverage]:
    """`missed` has a reason for each module with a miss, and under None for one that concerns all.

    `waiting` says why nothing at all has been captured, if that is so.
    """
    found = []
    for layer in layers:
        miss = missed.get(layer.name) or missed.get(None)
        for name in matrix_names(layer):
            captured = layer.full_name(name) in multiplied and not miss
            reason = "" if captured else _why_not(layer, miss or waiting)
            found.append(WeightCoverage(layer.full_name(name), captured, reason))
    return found


def _why_not(layer: Layer, known: str | None) -> str:
    if not layer.selected:
        return "left out by include or exclude"
    if not is_product_layer(layer):
        kind = type(layer.module).__name__
        advice = "" if layer.boundaries else "; name it in include for its input and output"
        return f"{kind} is no matrix product{advice}"
    return known or (
        "no product with it was recorded: its module did not run, it is never multiplied, or "
        "roles or a section's steps leave it out"
    )
