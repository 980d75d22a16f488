"""`logit_growth`: the logits of an attention or of the output grow, and their softmax collapses."""

from collections.abc import Iterator

import numpy as np

from numscope.diagnoses.records import Finding, Kind, Measured, Unchecked
from numscope.diagnoses.series import Measure, Series
from numscope.schema.naming import in_sentence

# Healthy logits grow to some tens, and some pretrained layers stay at hundreds. So logits must be
# both large, and so many times what they were.
LARGE, GROWTH = 100.0, 5.0
# An attention has collapsed at this share of a uniform one's entropy, or at logits so large.
COLLAPSED, HUGE = 0.1, 1000.0

_OUTPUT_REMEDY = "Add a z-loss of 1e-4 · log²Z or weight decay, or lower the learning rate."


def find(measured: Measured) -> Iterator[Finding | Unchecked]:
    for where in ("attention", "output"):
        entropies = {series.module: series for series in measured[f"{where}_entropy"]}
        for logits in measured[f"{where}_logit"]:
            if logits.module in entropies:
                yield from _judge(logits, entropies[logits.module].at(logits.steps), where)
    seen = measured["attention_logit"] + measured["output_logit"]
    if any(series.values.min() for series in measured["unread"]):
        yield Unchecked("Some attention runs in a kernel or a graph whose logits cannot be read.")
    if seen and max(map(len, seen)) < 3:
        yield Unchecked("Logits were sampled on too few steps. Train for longer, with watch=True.")


def _judge(logits: Series, entropy: np.ndarray, where: str) -> Iterator[Finding]:
    values, steps = np.maximum(logits.values, 1), logits.steps
    lowest = np.minimum.accumulate(values)
    is_sick = (values >= LARGE) & (values >= GROWTH * lowest)
    if where == "attention":
        is_sick &= (entropy <= COLLAPSED) | (values >= HUGE)
    # One odd batch is no growth, so the sample before must show it too.
    is_sick[1:] &= values[:-1] >= np.maximum(LARGE / 4, 2 * lowest[:-1])
    if not is_sick.any():
        return
    at = int(is_sick.argmax())
    start = np.flatnonzero(values[:at] <= max(values[at] / 10, lowest[at]))[-1]
    evidence = (
        f"{where.capitalize()} logits in {in_sentence(logits.module)} have grown "
        f"{values[at] / values[start]:,.0f}× since step {steps[start]:,}, to {values[at]:,.0f} on "
        f"step {steps[at]:,}"
    )
    share = f"{100 * entropy[at]:.2g}% of a uniform one's"
    if entropy[at] <= COLLAPSED:
        evidence += f", and its softmax has collapsed: its entropy is {share}"
    remedy = _OUTPUT_REMEDY if where == "output" else None
    label = f"largest {where} logit"
    yield Finding(
        logits, steps[start + 1], f"{evidence}.", steps[at], values[-1], LARGE, remedy, label
    )


def _signal(name: str) -> Measure:
    merge = "min" if name.endswith("entropy") else "max"
    return Measure("signals", where={"name": name}, merge=merge)  # type: ignore[arg-type]


_NAMES = "attention_logit", "attention_entropy", "output_logit", "output_entropy"

LOGIT_GROWTH = Kind(
    "logit_growth",
    {name: _signal(name) for name in _NAMES} | {"unread": _signal("unread_attention")},
    find,
    remedy="Add QK-norm, or lower the learning rate.",
    needs="It needs captured steps of training, or watch=True.",
    triggers={"attention_logit": LARGE, "output_logit": LARGE},
    leads_to=(
        "bad_batch",
        "outlier_channel",
        "stale_scale",
        "scaler_thrash",
        "eps_dominates",
        "dead_layer",
    ),
)
