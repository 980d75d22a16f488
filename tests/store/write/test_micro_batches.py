"""When the merger gives its records back. sql/test_merged_views.py checks their figures."""

import dataclasses

import pytest
import torch

import numscope
from numscope.schema.fingerprint import merge
from numscope.store.write.micro_batches import MicroBatchMerger
from tests.records import record_of

pytestmark = pytest.mark.quick


def test_the_merger_hands_back_what_is_finished():
    merger, x = MicroBatchMerger(), torch.ones(2)
    assert merger.add(record_of(x)) == merger.add(record_of(2 * x, micro_batch=1)) == []
    with_statistic = dataclasses.replace(record_of(x), statistics=(("mine", 1.0),))
    for alone in (record_of(x, raw=True), record_of(x, micro_batch=None), with_statistic):
        assert merger.add(alone) == [alone]
    [first] = merger.add(record_of(x, step=1))
    prints = [numscope.summarize(piece).fingerprint for piece in (x, 2 * x)]
    assert first.site.step == 0
    assert first.summary.fingerprint == merge(prints)
    assert [record.site.step for record in merger.drain()] == [1]
    assert merger.drain() == []
