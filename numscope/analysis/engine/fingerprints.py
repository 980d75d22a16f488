"""Reads the fingerprints of a segment's rows, and feeds them to the compiled loops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.kernels import totals
from numscope.kernels.casts import Cast
from numscope.schema.fingerprint import PATTERNS, Encoding
from numscope.store.arrays import array_error
from numscope.store.read.segments import Segment

COLUMNS = [f"fingerprint_{name}" for name in ("encoding", "array", "offset", "length")] + ["numel"]


@dataclass(frozen=True)
class Histograms:
    """Sparse histograms, one for each row: row i counts codes[edges[i] : edges[i + 1]], rising."""

    codes: np.ndarray
    counts: np.ndarray
    edges: np.ndarray

    @classmethod
    def from_table(cls, rows: pa.Table) -> "Histograms":
        codes, counts = (rows[name].combine_chunks() for name in ("codes", "counts"))
        edges = np.concatenate([[0], pc.list_value_length(codes).to_numpy().cumsum()])
        return cls(
            _read_only(codes.flatten().to_numpy()), _read_only(counts.flatten().to_numpy()), edges
        )

    def columns(self) -> dict[str, pa.Array]:
        arrays = {"codes": self.codes, "counts": self.counts}
        return {
            name: pa.LargeListArray.from_arrays(self.edges, values[: self.edges[-1]])
            for name, values in arrays.items()
        }

    def added(self, groups: Grouping) -> "Histograms":
        from numscope.analysis.engine import loops

        sums = _empty_histograms(min(int(self.edges[-1]), len(groups) * PATTERNS), len(groups))
        codes, counts, order = map(_read_only, (self.codes, self.counts, groups.order))
        table, out = np.zeros(PATTERNS, np.int64), (sums.codes, sums.counts, sums.edges)
        loops.add_histograms(codes, counts, self.edges, order, groups.edges, table, *out)
        size = sums.edges[-1]
        return Histograms(sums.codes[:size].copy(), sums.counts[:size].copy(), sums.edges)

    def distances(self, rows: np.ndarray, other: "Histograms", others: np.ndarray) -> np.ndarray:
        """The Kolmogorov-Smirnov distance from each of these rows to its counterpart."""
        from numscope.analysis.engine import loops

        found = np.empty(len(rows))
        left, right = (
            (
                _read_only(side.codes),
                _read_only(side.counts),
                side.edges,
                _read_only(np.asarray(own, np.int64)),
            )
            for side, own in ((self, rows), (other, others))
        )
        loops.distances(left, right, found)
        return found


def is_encoded(rows: pa.Table, encoding: Encoding) -> np.ndarray:
    return pc.equal(rows["fingerprint_encoding"], encoding.value).to_numpy()


def histograms(segment: Segment, rows: pa.Table, divisors: np.ndarray | None) -> Histograms:
    """Count each row's 16-bit patterns; or with `divisors`, its magnitudes in coarse bins."""
    from numscope.analysis.engine import loops

    lengths, halves = rows["fingerprint_length"].to_numpy().copy(), is_encoded(rows, Encoding.FP16)
    table = np.zeros(0 if divisors is None else loops.COARSE_BINS, np.int64)
    found = _empty_histograms(int(np.minimum(lengths, len(table) or PATTERNS).sum()), len(rows))
    divisors = np.ones(len(rows)) if divisors is None else divisors.copy()
    for own, words, starts, numels in _read_runs(segment, rows):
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
    """Total the errors of jobs: each is one row under one cast and extent. `job_rows` must rise."""
    from numscope.analysis.engine import loops
    from numscope.kernels.cpu.lowering import as_array

    needed, first_jobs = np.unique(job_rows, return_index=True)
    first_jobs = np.append(first_jobs, len(job_rows))
    rows = rows.select([*COLUMNS, "amax"]).take(needed)
    lengths, halves = rows["fingerprint_length"].to_numpy().copy(), is_encoded(rows, Encoding.FP16)
    amax = np.where(is_encoded(rows, Encoding.FP32_TOP16), rows["amax"].to_numpy(), 0)
    found = np.tile(totals.NO_ERRORS, (len(job_rows), 1))
    values, counts = np.empty(PATTERNS, np.float32), np.empty(PATTERNS)
    lowered = as_array(tuple(casts))
    for own, words, starts, numels in _read_runs(segment, rows):
        loops.tally_fingerprints(
            words, starts, lengths[own], halves[own], amax[own], first_jobs[own.start :],
            job_casts, extents, lowered, values, counts, found, numels,
        )  # fmt: skip
    return found


def _read_runs(
    segment: Segment, rows: pa.Table
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield runs of adjacent fingerprints. The caller fills in their sizes, which are checked."""
    from numscope.store.arrays import stream_fingerprints

    if not len(rows):
        return
    path = f"{segment.folder}/{rows['fingerprint_array'][0].as_py()}"
    offsets, lengths = (rows[f"fingerprint_{name}"].to_numpy() for name in ("offset", "length"))
    numels = np.zeros(len(rows), np.int64)
    for own, words, starts in stream_fingerprints(segment.files, path, offsets, lengths):
        yield own, words, starts, numels[own]
    if not np.array_equal(numels, rows["numel"].to_numpy()):
        raise array_error(segment.files, path, "a fingerprint does not add up to its tensor's size")


def _empty_histograms(entries: int, rows: int) -> Histograms:
    codes, counts = np.empty(entries, np.uint16), np.empty(entries, np.int64)
    return Histograms(codes, counts, np.zeros(rows + 1, np.int64))


def _read_only(array: np.ndarray) -> np.ndarray:
    """Make a read-only view, like Arrow's arrays, so that Numba compiles each loop only once."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
