"""Turns the sums of one call of a layer into rows of the table `sensitivity`, on the host."""

from typing import Any

from torch import Tensor

from numscope.capture.scores.energies import Energies
from numscope.capture.scores.routers import switch_score
from numscope.capture.scores.shrinkage import with_shrinkage
from numscope.formats import Gemm
from numscope.schema.records import Record, Sensitivity


def make_rows(
    shared: dict[str, Any],
    gemms: list[Gemm],
    recipes: list[str],
    values: dict[str, Tensor],
    factor: float,
    probed: bool,
) -> list[Record]:
    """`shared` has the columns that say where. The sums stand for `factor` times as much."""
    scale = values["scale"].item() if "scale" in values else 1.0
    unit = _ratio(factor, scale**2)
    labelled, token_weight = values["labelled"].tolist() if "labelled" in values else (0, 0)
    energy, noise = values["gradient"].tolist()
    sketches = (values["sketches"] / scale).tolist() if "sketches" in values else []
    count = len(Energies._fields)
    sums = [[Energies(*row) for row in rows] for rows in values["sums"][..., :count].tolist()]
    if probed:
        response = values["response"].item()
        sums[0] = [with_shrinkage(own, response) for own in sums[0]]
    if probed and "ties" in values:
        logits = shared["tokens"] * shared["out_features"]
        sums[0] = [
            own._replace(best=own.best + switch_score(values["ties"], own.error / logits))
            for own in sums[0]
        ]
    of_errors = (values["sums"][..., count:] / scale).tolist()
    shared = shared | {
        "labelled_tokens": int(labelled) or None,
        "token_weight": _ratio(token_weight, scale) or None,
        "gradient_energy": energy * unit,
        "gradient_noise": noise * unit,
        "closeness": values["stiffness"].item() * sums[0][0].exact * scale**2
        if "stiffness" in values
        else None,
        "alignment": _ratio(sums[0][0].exact, values["random_output"].item()),
    }
    records: list[Record] = []
    for gemm, rows, projections in zip(gemms, sums, of_errors, strict=True):
        has_probe = probed and gemm is not Gemm.WGRAD
        # A probe that is not trusted leaves no shares, as those are of its own score.
        has_shares = has_probe or gemm is Gemm.WGRAD or "change" not in values
        has_sketch = has_shares and bool(sketches)
        for recipe, own, of_error in zip(recipes, rows, projections, strict=True):
            is_first = recipe == recipes[0] and bool(sketches)
            records.append(
                Sensitivity(
                    **shared,
                    gemm=gemm.value,
                    recipe=recipe,
                    score=own.score * unit,
                    signal=own.signal * unit,
                    error_ratio=_ratio(own.error, own.exact),
                    kept_ratio=own.rounded / own.exact if own.exact else None,
                    probe_score=own.best * unit if has_probe else None,
                    outlier_score=own.on_outliers * unit if gemm is Gemm.DGRAD else None,
                    weight_share=_ratio(own.from_weight, own.best) * has_shares,
                    bias_share=_ratio(own.from_bias, own.best) * has_shares,
                    error_sketch=tuple(of_error) if has_sketch and any(of_error) else None,
                    gradient_sketch=tuple(sketches[0]) if is_first and gemm is Gemm.FPROP else None,
                    probe_sketch=(
                        tuple(sketches[1 + (gemm is Gemm.DGRAD)])
                        if is_first and has_probe
                        else None
                    ),
                )
            )
    return records


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
