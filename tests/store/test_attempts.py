"""What a resume or a rollback supersedes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numscope
from numscope.schema.records import Event, Scalar
from numscope.store.attempts import next_attempt
from numscope.store.filesystem import open_files
from tests.records import record_of, rows, writer_for

STRETCHES = st.lists(st.tuples(st.integers(0, 12), st.integers(1, 6)), min_size=1, max_size=5)


@given(STRETCHES)
@settings(max_examples=15)
def test_a_steps_latest_attempt_counts_whether_or_not_it_captured(tmp_path_factory, stretches):
    folder, latest, written = tmp_path_factory.mktemp("store"), {}, []
    for attempt, (start, length) in enumerate(stretches):
        for step in range(start, start + length):
            latest[step] = attempt
            written.append((attempt, step))
    captured = [(attempt, step) for attempt, step in written if (attempt + step) % 3 == 0]
    # One write, as after a rollback.
    writer_for(folder, "it's").write(
        [Scalar(*place, 0, "loss", 1.0) for place in written]
        + [Event(a, start, 0, 0.0, "resumed", "") for a, (start, _) in enumerate(stretches) if a]
        + [record_of(torch.ones(1), attempt=attempt, step=step) for attempt, step in captured]
    )
    writer_for(folder, "other").write([record_of(torch.ones(1), step=5)])
    store = numscope.open(folder)
    query = "select step, attempt from scalars where not superseded(run, attempt, step)"
    assert sorted(rows(store, query)) == sorted(latest.items())
    counted = [("it's", step, attempt) for attempt, step in captured if latest[step] == attempt]
    found = rows(store, "select run, step, attempt from distinct_tensors order by all")
    assert found == [*sorted(counted), ("other", 5, 0)]


def test_an_attempt_begins_only_where_steps_repeat(place):
    writer = writer_for(place.url)
    assert next_attempt(open_files(place.url), "run", 0) == 0
    writer.write([record_of(torch.ones(1), step=4), Scalar(0, 6, 0, "loss", 1.0)])
    assert [next_attempt(open_files(place.url), "run", step) for step in (0, 6, 7)] == [1, 1, 0]
