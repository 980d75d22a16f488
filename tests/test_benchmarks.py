"""`python -m benchmarks`, on stand-ins: the real ones take minutes."""

import re
import shutil

import pytest

from benchmarks import timing
from tests.processes import ROOT, python

STAND_INS = {
    "broken": "report('before the fault', 3, at_least=2); sys.exit(7)",
    "quick": "report('ours / peer', 2.5, at_most=2); report('parts', len(sys.argv[1:]), '')",
    "gpu": "report('needs a GPU', 1)",
}


@pytest.fixture
def benchmarks(tmp_path):
    (folder := tmp_path / "benchmarks").mkdir()
    for name in ("__main__.py", "timing.py"):
        shutil.copy(ROOT / "benchmarks" / name, folder)
    for name, code in STAND_INS.items():
        (folder / f"{name}.py").write_text(
            f"import sys\nfrom benchmarks.timing import report\n{code}"
        )
    return lambda *names, status=0: python(
        "-m", "benchmarks", *names, cwd=tmp_path, status=status, PYTHONPATH=""
    )


def table_of(done):
    lines = done.stdout.partition("== All figures")[2].splitlines()[1:]
    return [" ".join(re.sub(r" \(\d+ s\)", "", line).split()) for line in lines if line]


def test_it_goes_on_past_a_failure_and_ends_with_every_figure(benchmarks):
    assert table_of(benchmarks(status=1)) == [
        "broken: FAILED with exit status 7",
        "before the fault 3 × target ≥ 2: met",
        "quick",
        "ours / peer 2.5 × target ≤ 2: MISSED",
        "parts 0",
        "Targets: 1 met, 1 MISSED. FAILED: broken.",
    ]


def test_names_choose_benchmarks_and_their_parts(benchmarks):
    assert table_of(benchmarks("quick:a:b"))[2:] == ["parts 2", "Targets: 0 met, 1 MISSED."]


def test_an_unknown_name_is_refused_before_anything_runs(benchmarks):
    done = benchmarks("quick", "slow", status=2)
    assert "There is no benchmark 'slow'. Choose from broken, quick." in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(("warm", "median"), [(False, 3), (True, 5)])
def test_a_cold_first_round_is_not_counted(monkeypatch, warm, median):
    clock, durations = [0], iter([100, 5, 1, 3])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(clock))
    assert timing.seconds(lambda: clock.append(next(durations)), repeats=3, warm=warm) == [median]
