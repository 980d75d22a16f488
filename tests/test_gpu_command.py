"""`make gpu` is ready for a machine that has little more than torch."""

import re

import pytest

from tests.processes import ROOT, python

ABSENT = "zarr duckdb dask fastapi plotly pydantic numcodecs torchao gfloat en_dtypes deepspeed"


def without_extras(module, *arguments):
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
runpy.run_module({module!r}, run_name="__main__")
"""
    return python("-c", code, *arguments, cwd=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout


@pytest.mark.thorough
def test_the_benchmark_runs_through():
    pytest.importorskip("triton")
    printed = without_extras("benchmarks.gpu", "--rehearse")
    assert "fingerprint / copy bandwidth" in printed
    assert "the same with recipes=[]" in printed


def test_the_tests_can_be_collected():
    [listed] = re.findall(r"GPU_TESTS := (.*?)\n#", (ROOT / "Makefile").read_text(), re.S)
    files = listed.replace("\\\n", "").split()
    printed = without_extras("pytest", "--collect-only", "-q", "-m", "gpu or triton", *files)
    assert all(file in printed for file in files)
