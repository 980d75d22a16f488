import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def built():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("build_for_h100.py")
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_every_kernel_builds_for_sm_90(built):
    kernels = {"count_patterns", "compact", "add_moments", "add_central_moments", "sweep", "rotate"}
    assert {entry["kernel"] for entry in built} == kernels
    assert all(entry["cubin_bytes"] > 0 and entry["shared_bytes"] <= 227 * 1024 for entry in built)


def test_no_kernel_fuses_approximates_or_flushes_subnormals(built):
    for entry in built:
        inexact = [
            opcode
            for opcode in entry["opcodes"]
            if opcode.startswith(("fma.rn.f32", "div.full"))
            or ".approx" in opcode
            or ".ftz" in opcode
        ]
        assert not inexact, entry["case"]


def test_large_tensors_are_read_sixteen_bytes_at_a_time(built):
    wide = [
        entry
        for entry in built
        if entry["kernel"] == "count_patterns" and entry["case"].startswith("stats")
    ]
    wide += [
        e for e in built if e["case"].startswith("mxfp8 torch.bfloat16") and "4096" in e["case"]
    ]
    assert len(wide) >= 7
    for entry in wide:
        assert any(op.startswith("ld.global.v4") for op in entry["opcodes"]), entry["case"]


def test_the_fingerprint_counts_in_shared_memory_where_triton_can(built):
    from numscope.kernels.gpu.backend import SHARED_HISTOGRAM

    [entry] = [
        e for e in built if (e["kernel"], e["case"]) == ("count_patterns", "stats torch.bfloat16")
    ]
    shared = any(op.startswith(("atom", "red")) and ".shared" in op for op in entry["opcodes"])
    assert shared == SHARED_HISTOGRAM
