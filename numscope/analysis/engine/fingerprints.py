"""The fingerprints of a segment's rows, fed to the compiled loops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.kernels import totals
from numscope.kernels.casts import Cast
from numscope.schema.fingerprint import PATTERNS, Encoding
from numscope.store.read.arrays import fault
from numscope.store.read.segments import Segment

COLUMNS = [f"fingerprint_{name}" for name in ("encoding", "array", "offset", "length")] + ["numel"]


@dataclass(frozen=True)
class Histograms:
    """Row i counts the rising codes[edges[i] : edges[i + 1]]."""

    codes: np.ndarray
    counts: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, rows: pa.Table) -> "Histograms":
        codes, counts = (rows[name].combine_chunks() for name in ("codes", "counts"))
        edges = np.concatenate([[0], pc.list_value_length(codes).to_numpy().cumsum()])
        return cls(_fixed(codes.flatten().to_numpy()), _fixed(counts.flatten().to_numpy()), edges)

    def columns(self) -> dict[str, pa.Array]:
        arrays = {"codes": self.codes, "counts": self.counts}
        return {
            name: pa.LargeListArray.from_arrays(self.edges, values[: self.edges[-1]])
            for name, values in arrays.items()
        }

    def added(self, groups: Grouping) -> "Histograms":
        from numscope.analysis.engine import loops

        sums = _blank(min(int(self.edges[-1]), len(groups) * PATTERNS), len(groups))
        loops.add_histograms(
            _fixed(self.codes), _fixed(self.counts), self.edges, _fixed(groups.order), groups.edges,
            np.zeros(PATTERNS, np.int64), sums.codes, sums.counts, sums.edges,
        )  # fmt: skip
        size = sums.edges[-1]
        return Histograms(sums.codes[:size].copy(), sums.counts[:size].copy(), sums.edges)

    def distances(self, rows: np.ndarray, other: "Histograms", others: np.ndarray) -> np.ndarray:
        """Kolmogorov and Smirnov's, from each of these rows to its counterpart."""
        from numscope.analysis.engine import loops

        found = np.empty(len(rows))
        left, right = (
            (_fixed(side.codes), _fixed(side.counts), side.edges, _fixed(np.asarray(own, np.int64)))
            for side, own in ((self, rows), (other, others))
        )
        loops.distances(left, right, found)
        return found


def is_encoded(rows: pa.Table, encoding: Encoding) -> np.ndarray:
    return pc.equal(rows["fingerprint_encoding"], encoding.value).to_numpy()


def histograms(segment: Segment, rows: pa.Table, divisors: np.ndarray | None) -> Histograms:
    """Of 16-bit patterns; or, given divisors, of the coarse bins of the magnitudes over them."""
    from numscope.analysis.engine import loops

    lengths, halves = rows["fingerprint_length"].to_numpy().copy(), is_encoded(rows, Encoding.FP16)
    table = np.zeros(0 if divisors is None else loops.COARSE_BINS, np.int64)
    found = _blank(int(np.minimum(lengths, len(table) or PATTERNS).sum()), len(rows))
    divisors = np.ones(len(rows)) if divisors is None else divisors.copy()
    for own, words, starts, numels in _runs(segment, rows):
        loops.unpack_fingerprints(
            words, starts, lengths[own], halves[own], divisors[own], table,
            found.codes, found.counts, found.edges[own.start :], numels,
        )  # fmt: skip
    return found


def errors(
    segment: Segment,
    rows: pa.Table,
    job_rows: np.ndarray,
    job_casts: np.ndarray,
    extents: np.ndarray,
    casts: Sequence[Cast],
) -> np.ndarray:
    """The totals of each job: one row's values under one cast, scaled by an extent. Rows rise."""
    from numscope.analysis.engine import loops
    from numscope.kernels.cpu.lowering import as_array
    from numscope.kernels.cpu.strips import own_scratch

    needed, first_jobs = np.unique(job_rows, return_index=True)
    first_jobs = np.append(first_jobs, len(job_rows))
    rows = rows.select([*COLUMNS, "amax"]).take(needed)
    lengths, halves = rows["fingerprint_length"].to_numpy().copy(), is_encoded(rows, Encoding.FP16)
    amax = np.where(is_encoded(rows, Encoding.FP32_TOP16), rows["amax"].to_numpy(), 0)
    found = np.tile(totals.NO_ERRORS, (len(job_rows), 1))
    values, counts = np.empty(PATTERNS, np.float32), np.empty(PATTERNS)
    lowered, strips = as_array(tuple(casts)), own_scratch().strips
    for own, words, starts, numels in _runs(segment, rows):
        loops.tally_fingerprints(
            words, starts, lengths[own], halves[own], amax[own], first_jobs[own.start :],
            job_casts, extents, lowered, values, counts, strips, found, numels,
        )  # fmt: skip
    return found


def _runs(
    segment: Segment, rows: pa.Table
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """The caller fills in how many values each fingerprint counts, which is then checked."""
    from numscope.store.read.shards import fingerprint_runs

    if not len(rows):
        return
    path = f"{segment.folder}/{rows['fingerprint_array'][0].as_py()}"
    offsets, lengths = (rows[f"fingerprint_{name}"].to_numpy() for name in ("offset", "length"))
    numels = np.zeros(len(rows), np.int64)
    for own, words, starts in fingerprint_runs(segment.files, path, offsets, lengths):
        yield own, words, starts, numels[own]
    if not np.array_equal(numels, rows["numel"].to_numpy()):
        raise fault(segment.files, path, "a fingerprint does not add up to its tensor's size")


def _blank(entries: int, rows: int) -> Histograms:
    codes, counts = np.empty(entries, np.uint16), np.empty(entries, np.int64)
    return Histograms(codes, counts, np.zeros(rows + 1, np.int64))


def _fixed(array: np.ndarray) -> np.ndarray:
    """Read-only, as Arrow's arrays are. Numba would else compile a loop once for each kind."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
