"""Thinning a curve."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numscope.analysis.monitoring.curves import extremes

pytestmark = pytest.mark.quick


@given(st.lists(st.floats(width=16), min_size=1, max_size=200), st.integers(1, 8))
@settings(max_examples=60)
def test_a_thinned_curve_keeps_its_extremes_and_its_first_nan(values, buckets):
    values = np.array(values)
    kept, finite = extremes(np.arange(len(values)), values, buckets), np.isfinite(values)
    assert len(kept) <= 3 * buckets + 2
    assert {0, len(values) - 1, *np.flatnonzero(~finite)[:1]} <= set(kept)
    if finite.any():
        assert {values[finite].min(), values[finite].max()} <= set(values[kept])
