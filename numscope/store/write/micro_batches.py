"""Merges a step's micro-batches into one row for each tensor, before they are stored."""

import dataclasses
import operator
from collections.abc import Hashable
from dataclasses import dataclass

from numscope.schema.columns import SUM, declared_columns
from numscope.schema.fingerprint import Fingerprint
from numscope.schema.merging import merge_errors, merge_summaries
from numscope.schema.records import PackedErrors, Site, TensorRecord

_VARYING = ("micro_batch", "execution_order", "tokens")
_site_key = operator.attrgetter(*(c.name for c in declared_columns(Site) if c.name not in _VARYING))


@dataclass
class _Group:
    record: TensorRecord
    # For a weight: the values that it has had in this step.
    seen: list[Fingerprint]


class MicroBatchMerger:
    """Holds one record for each tensor of the current step. Use it from one thread at a time."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}
        self._now = (-1, -1)

    def add(self, record: TensorRecord) -> list[TensorRecord]:
        """Add a record. Return those of earlier steps, and this one if it cannot be merged."""
        site, finished = record.site, []
        if (site.attempt, site.step) > self._now:
            finished, self._now = self.drain(), (site.attempt, site.step)
        if site.micro_batch is None or record.raw is not None or record.statistics:
            return [*finished, record]
        summary = record.summary
        key = _site_key(site), summary.dtype, tuple(PackedErrors.of(record.errors).names)
        if not (group := self._groups.get(key)):
            whole = dataclasses.replace(record, site=dataclasses.replace(site, micro_batch=None))
            self._groups[key] = _Group(whole, [summary.fingerprint])
            return finished
        merged = group.record
        tokens = SUM(merged.site.tokens, site.tokens)
        merged = dataclasses.replace(merged, site=dataclasses.replace(merged.site, tokens=tokens))
        if site.role != "weight" or summary.fingerprint not in group.seen:
            if site.role == "weight":
                group.seen.append(summary.fingerprint)
            merged = dataclasses.replace(
                merged,
                summary=merge_summaries(merged.summary, summary),
                errors=tuple(map(merge_errors, merged.errors, record.errors)),
            )
        group.record = merged
        return finished

    def drain(self) -> list[TensorRecord]:
        """Return every held record. Later micro-batches make a second row for their step."""
        groups, self._groups = self._groups, {}
        return [group.record for group in groups.values()]
