"""Why an answer is approximate or missing, and what to capture instead."""

import collections
from collections.abc import Mapping
from enum import IntFlag, auto


class Caveat(IntFlag):
    FLOAT32 = auto()
    MERGED = auto()
    PADDED = auto()
    SAMPLED = auto()
    AT_CAPTURE = auto()
    # From here on, the tensor was not measured at all.
    NEEDS_NEIGHBOURS = auto()
    TOO_FINE = auto()
    ROUNDED_RAW = auto()
    NOT_EXACT = auto()
    NOT_CAPTURED = auto()


APPROXIMATE = {
    Caveat.FLOAT32: "the fingerprints of float32 tensors keep 8 significant bits",
    Caveat.MERGED: "micro-batches were merged, so they share one scale and one maximum",
    Caveat.PADDED: "with skip_padding, fingerprints and maxima leave out tokens that the GEMM saw",
    Caveat.SAMPLED: "steps were sampled, so the history of maxima has gaps; capture with every=1",
    Caveat.AT_CAPTURE: "capture marked some errors as not `exact`",
}
MISSING = {
    Caveat.NEEDS_NEIGHBOURS: "its errors depend on where values lie, which no fingerprint keeps",
    Caveat.TOO_FINE: "the fingerprints of float32 tensors are too coarse for its precision",
    Caveat.ROUNDED_RAW: "raw tensors that were stored under a raw_recipe are rounded already",
    Caveat.NOT_EXACT: "only an approximate answer is to be had, and an exact one was asked for",
    Caveat.NOT_CAPTURED: "capture did not measure it on them",
}


def spelled_out(caveats: int, words: dict[Caveat, str]) -> str:
    return "; ".join(text for caveat, text in words.items() if caveats & caveat)


def approximation_notes(caveats: Mapping[str, int]) -> list[str]:
    """Say why figures are approximate, given the caveats of each recipe by its name."""
    by_reason = collections.defaultdict(list)
    for name, own in caveats.items():
        if reason := spelled_out(own, APPROXIMATE):
            by_reason[reason].append(name)
    notes = []
    for reason, names in by_reason.items():
        which = ", ".join(names) if len(names) < 5 else f"{names[0]} and {len(names) - 1} more"
        notes.append(f"Figures for {which} are approximate: {reason}.")
    return notes
