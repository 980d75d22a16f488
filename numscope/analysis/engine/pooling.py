"""The job that pools the statistics and the fingerprints of groups of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from numscope.analysis.engine import fingerprints, groups, raw
from numscope.analysis.engine.fingerprints import Histograms
from numscope.analysis.engine.tasks.grouping import Grouping, traced
from numscope.analysis.engine.tasks.map_reduce import MapReduce, SegmentTask
from numscope.schema.fingerprint import Encoding, Fingerprint

FLOAT32_NOTE = "Figures from float32 tensors are approximate: their fingerprints keep 8 bits."
PADDING_NOTE = "The run was captured with skip_padding, so padding tokens are left out."

_STATISTICS = ["numel", "zeros", "nans", "infs", "min", "max", "amax", "amin_nonzero", "mean"]
_STATISTICS += ["std", "l2", "skewness", "kurtosis", "loss_scale", "execution_order"]
_SUMS = ["tensors", "numel", "zeros", "nans", "infs", "finite", "squares", "rounded", "padded"]
_SUMS += ["discarded"]
_LEAST = ["min", "amin_nonzero", "execution_order", "first_rank", "least_scale"]
_MOST = ["max", "most_scale"]


@dataclass(frozen=True)
class Pooling(MapReduce):
    """Gives one row for each group. `m2` to `m4` are sums of powers of the distance to the mean."""

    by: tuple[str, ...]
    # Every distinct value; or magnitudes in quarters of a binade, which is small enough to keep
    # for every step.
    histogram: Literal["values", "coarse"] | None
    # Whether to divide gradients by their loss scale.
    unscale: bool = False
    # Whether to leave out gradients that the GradScaler threw away.
    skip_discarded: bool = False
    # Further columns to keep apart.
    also_by: tuple[str, ...] = ()

    @property
    def keys(self) -> list[str]:
        return [*groups.group_keys(self.by), *self.also_by]

    def map(self, task: SegmentTask) -> pa.Table:
        place = ["tensor_id", "step", "placement", "dtype", "shape"]
        rows = task.rows([*self.keys, *place, *_STATISTICS, *fingerprints.COLUMNS])
        kept = raw.is_floating(rows) & ~(rows["discarded"].to_numpy() & self.skip_discarded)
        rows = rows.filter(kept)
        scales = rows["loss_scale"].fill_null(1).to_numpy()
        # A scale that has fallen to zero, or is no number, cannot be undone.
        scales = np.where(np.isfinite(scales) & (scales > 0), scales, 1)
        divisors = scales if self.unscale else np.ones(len(rows))

        def figure(name: str, otherwise: float = 0, power: int = 1) -> np.ndarray:
            return rows[name].fill_null(otherwise).to_numpy() / divisors**power

        finite, std = rows["numel"].to_numpy() - groups.non_finite(rows), figure("std")
        columns = groups.key_columns(rows, self.by) | {name: rows[name] for name in self.also_by}
        columns |= {name: rows[name] for name in (*_STATISTICS[:4], "execution_order")}
        columns |= {
            "tensors": np.ones(len(rows), np.int64),
            "finite": finite,
            "discarded": rows["discarded"].to_numpy().astype(np.int64),
            "squares": figure("l2") ** 2,
            "rounded": fingerprints.is_encoded(rows, Encoding.FP32_TOP16).astype(np.int64),
            "padded": groups.is_padded(rows).astype(np.int64),
            "min": figure("min", np.inf),
            "max": figure("max", -np.inf),
            "amin_nonzero": figure("amin_nonzero", np.inf),
            "first_rank": rows["rank"],
            "least_scale": scales,
            "most_scale": scales,
            "mean": figure("mean"),
            "m2": finite * std**2,
            "m3": finite * std**3 * figure("skewness", power=0),
            "m4": finite * std**4 * figure("kurtosis", power=0),
            **traced("amax", figure("amax"), rows["step"], rows["tensor_id"]),
        }
        if self.histogram:
            coarse = divisors if self.histogram == "coarse" else None
            columns |= fingerprints.histograms(task.segment, rows, coarse).columns()
        if self.histogram == "values":
            columns |= {"half": fingerprints.is_encoded(rows, Encoding.FP16), "divisor": divisors}
        return self.merge(pa.table(columns))

    def merge(self, rows: pa.Table) -> pa.Table:
        # A pattern stands for the same value only within one encoding and one divisor.
        merged = Grouping(rows, self.keys + ["half", "divisor"] * (self.histogram == "values"))
        sums = Histograms.from_table(rows).added(merged).columns() if self.histogram else {}
        return pa.table(_merge_statistics(merged) | sums)


def _merge_statistics(merged: Grouping) -> dict[str, Any]:
    columns = merged.keys | merged.reduce(np.add, *_SUMS) | merged.largest("amax")
    columns |= merged.reduce(np.minimum, *_LEAST) | merged.reduce(np.maximum, *_MOST)
    n, own, m2, m3, m4 = map(merged.column, ("finite", "mean", "m2", "m3", "m4"))
    mean = merged.over(np.add, n * own) / np.maximum(columns["finite"], 1)
    # Moments are moved to the common mean. Sums of raw powers would cancel when it is large.
    d = own - merged.spread(mean)
    moments = {
        "m2": m2 + n * d * d,
        "m3": m3 + d * (3 * m2 + n * d * d),
        "m4": m4 + d * (4 * m3 + d * (6 * m2 + n * d * d)),
    }
    return columns | {"mean": mean} | {k: merged.over(np.add, v) for k, v in moments.items()}


def rms(rows: pa.Table) -> np.ndarray:
    return np.sqrt(rows["squares"].to_numpy() / np.maximum(rows["finite"].to_numpy(), 1))


def pools(
    rows: pa.Table | None, keys: list[str]
) -> Iterator[tuple[dict[str, Any], np.ndarray, np.ndarray]]:
    """Yield each group's statistics, finite values and counts, from `histogram="values"`."""
    if not rows:
        return
    merged, found = Grouping(rows, keys), Histograms.from_table(rows)
    halves, divisors = rows["half"].to_numpy(), rows["divisor"].to_numpy()
    for group, figures in enumerate(pa.table(_merge_statistics(merged)).to_pylist()):
        values, counts = [], []
        for row in merged.members(group):
            span = slice(found.edges[row], found.edges[row + 1])
            encoding = Encoding.FP16 if halves[row] else Encoding.BF16
            own = Fingerprint(encoding, found.codes[span], found.counts[span]).values
            finite = np.isfinite(own)
            values.append(own[finite].astype(float) / divisors[row])
            counts.append(found.counts[span][finite])
        yield figures, np.concatenate(values), np.concatenate(counts)


def notes_for(rows: pa.Table | None, unscaled: bool = False, exact: bool = False) -> list[str]:
    """Say what is approximate in pooled rows. `exact` figures do not come from fingerprints."""
    if not rows:
        return []
    low, high = rows["least_scale"].to_numpy().min(), rows["most_scale"].to_numpy().max()
    scale = (
        "divided by their loss scale" if unscaled else "as the GEMM saw them, under a loss scale"
    )
    notes = {
        FLOAT32_NOTE: rows["rounded"].to_numpy().any() and not exact,
        PADDING_NOTE: rows["padded"].to_numpy().any(),
        f"Gradients are {scale} of up to {high:g}.": not low == high == 1,
    }
    found = [note for note, applies in notes.items() if applies]
    return found + groups.non_finite_notes(groups.non_finite(rows))
