import json
import os
import subprocess
import sys

import pytest

from tests.processes import ROOT


@pytest.fixture(scope="module")
def report():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.build_for_h100"]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def builds(report, kernel=None, **constants):
    found = [
        entry
        for entry in report["kernels"]
        if kernel in (None, entry["kernel"]) and constants.items() <= entry["constants"].items()
    ]
    assert found
    return found


def test_every_kernel_builds_for_sm_90_and_fits_a_multiprocessor(report):
    kernels = {"count_patterns", "summarize", "apply_casts", "sweep", "rotate", "line_maxima"}
    kernels |= {"draw", "sum_lines", "piece_extremes"}
    assert {entry["kernel"] for entry in builds(report)} == kernels
    for entry in builds(report):
        assert entry["static_shared_bytes"] + entry["shared_bytes"] <= 227 * 1024
        assert 0 < entry["registers"] * entry["threads"] <= 2**16


def test_recipes_sizes_and_batches_need_no_build_of_their_own(report):
    # Two ways to count patterns for each of three dtypes; then one build for each of summarize,
    # measure, quantize, rotate back, draw and sum lines.
    assert report["totals"]["default recipes"] == 12
    assert report["totals"]["more recipes and shapes"] == 12


def test_default_recipes_on_bfloat16_and_float32_are_all_built_ahead(report):
    assert report["totals"]["not built ahead"] == 0


def test_no_kernel_fuses_approximates_or_flushes_subnormals(report):
    for entry in builds(report):
        inexact = [
            opcode
            for opcode in entry["opcodes"]
            if opcode.startswith(("fma.rn.f32", "div.full"))
            or ".approx" in opcode
            or ".ftz" in opcode
        ]
        assert not inexact, entry["constants"]


def test_large_tensors_are_read_and_written_sixteen_bytes_at_a_time(report):
    for entry in builds(report, ALIGNED=True) + builds(report, "piece_extremes"):
        assert any(op.startswith("ld.global.v4") for op in entry["opcodes"]), entry["constants"]
    for entry in builds(report, "apply_casts", ALIGNED=True, MEASURE=False):
        assert {op for op in entry["opcodes"] if op.startswith("st.global")} == {"st.global.v4.b32"}


def test_the_fingerprint_counts_each_value_once_in_shared_memory(report):
    for entry in builds(report, "count_patterns"):
        assert entry["counter_arrays"] == 1
        assert entry["opcodes"].count("red.shared.add.u32") == 16
        # Triton asks for more than 48 KB only if its own share is more.
        assert 2**15 <= entry["static_shared_bytes"] <= 48 * 1024 - entry["shared_bytes"]


def test_the_fingerprint_of_16_bit_values_runs_two_programs_on_a_multiprocessor_unspilled(report):
    for dtype in (0, 1):
        [entry] = builds(report, "count_patterns", DTYPE=dtype, ALIGNED=True)
        assert 2 * entry["registers"] * entry["threads"] <= 2**16
        assert entry["spilled_bytes"] == 0


def test_a_tile_stays_in_registers(report):
    # What does spill is the totals and the addresses, outside the loop over values: 88 bytes
    # with Triton 3.6.0 or 3.7.1, and 96 with a search. Without the loop over parts it is over 600.
    for entry in builds(report, "apply_casts", ALIGNED=True):
        assert entry["spilled_bytes"] <= 112
