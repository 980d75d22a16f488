"""Real writer processes: side by side, killed, out of room, and on their way out."""

import os
import random
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
import torch

import numscope
from numscope.store.maintenance import compaction
from numscope.store.maintenance.verification import verify
from numscope.store.read.store import open_run
from tests.processes import ROOT
from tests.records import rows, writer_for
from tests.store.marks import S3_IS_THOROUGH
from tests.store.write.writing_process import BATCH, words_of

WRITER = [sys.executable, "-m", "tests.store.write.writing_process"]
KILLS = int(os.environ.get("STORE_TEST_KILLS", "4"))


def start(*arguments):
    command = [*WRITER, *map(str, arguments)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
    )


def whole_flushes(store):
    """The (rank, step) of each, once every stored value has been checked."""
    assert [result.faults for result in verify(store)] == [()]
    counts = Counter()
    for segment in open_run(store, "run").segments():
        for row in segment.rows().to_pylist():
            wanted = words_of(row["step"], row["rank"], row["execution_order"], row["numel"])
            assert np.array_equal(segment.tensor(row).view(torch.uint16), wanted)
            counts[row["rank"], row["step"]] += 1
    assert set(counts.values()) == {BATCH}
    assert rows(store, "select count(distinct tensor_id) from tensors") == [(counts.total(),)]
    return set(counts)


@S3_IS_THOROUGH
def test_a_reader_sees_whole_flushes_while_writers_and_compactors_work(place, monkeypatch):
    monkeypatch.setattr(compaction, "BACKGROUND_MIN_PARTS", 2)
    # Packs are removed from under the reader, as they would be under a very slow query.
    monkeypatch.setattr(compaction, "GRACE_SECONDS", -1)
    ranks, steps = (2, 5) if place.url.startswith("s3") else (4, 40)
    writer_for(place.url)
    store, counts = numscope.open(place.url), [0]
    writers = [start("steps", place.url, rank, steps) for rank in range(ranks)]
    with compaction.compacting(store, 0.1), compaction.compacting(store, 0.15):
        while counts[-1] < ranks * steps * BATCH:
            assert not any(writer.poll() for writer in writers)
            [(count, ids)] = rows(store, "select count(*), count(distinct tensor_id) from tensors")
            assert count == ids >= counts[-1]
            assert count % BATCH == 0
            counts.append(count)
            if not count:
                time.sleep(0.3)  # The writers are still starting, and need the cores.
            for writer in writers if count else ():
                writer.stdin.close()
    for writer in writers:
        with writer:
            assert writer.wait() == 0
    assert len(set(counts)) > 2
    assert rows(store, "select count(*) from scalars") == [(ranks * steps,)]


@S3_IS_THOROUGH
def test_kills_at_random_moments_lose_nothing_that_was_flushed(place):
    moments, flushed = random.Random(0), set()
    for rank in range(KILLS):
        with start("steps", place.url, rank) as writer:
            first = writer.stdout.readline()
            began = time.perf_counter()
            second = writer.stdout.readline()
            time.sleep(moments.uniform(0, 2) * (time.perf_counter() - began))
            writer.kill()
            flushed |= {(rank, int(step)) for step in (first, second, *writer.stdout)}
    store = numscope.open(place.url)
    stored = whole_flushes(store)
    assert flushed <= set(rows(store, "select rank, step from scalars")) <= stored
    # A kill can fall between a commit and the word of it.
    assert max(Counter(rank for rank, _ in stored - flushed).values(), default=0) <= 1
    print(f"{KILLS} kills: {len(flushed)} flushes kept, {len(stored - flushed)} unacknowledged")


def test_a_full_disk_loses_nothing_and_writing_goes_on(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && "$@"', disk]
    if sys.platform != "linux" or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("Mounting a small disk needs user namespaces")
    command = [*mounted, *WRITER, "full_disk", disk, tmp_path / "copy"]
    output = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stdout
    assert 15 < output.count("No space left on device") == len(output.splitlines()) < 32
    store = numscope.open(tmp_path / "copy")
    assert whole_flushes(store) == {(0, step) for step in range(32)}
    assert rows(store, "select count(*) from scalars") == [(32,)]
    assert verify(store)[0].leftover_bytes == 0


@S3_IS_THOROUGH
def test_a_write_at_exit_lands_and_loads_no_heavy_library(place):
    done = subprocess.run([*WRITER, "at_exit", place.url], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "\n"
    assert done.stderr == ""
    assert whole_flushes(numscope.open(place.url)) == {(0, 0)}
