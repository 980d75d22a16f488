"""Every CPU benchmark, then one table of their figures: python -m benchmarks [NAME[:PART] ...]

Each runs in a process of its own, so that none inherits another's threads, memory or patches.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import FIGURES_FILE, FOLDER_VARIABLE, Figure

HERE = Path(__file__).parent
NAMES = sorted({path.stem for path in HERE.glob("[!_]*.py")} - {"timing", "gpu", "small_models"})
# They train many models, or run large ones hundreds of times.
ONLY_IF_NAMED = ("calibration", "diff", "scheme_scores", "scores", "switches")


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    status: int
    seconds: float
    figures: list[Figure]


def run(name: str, folder: str) -> Outcome:
    module, *parts = name.split(":")
    (file := Path(folder, FIGURES_FILE)).write_text("")
    print(f"\n== {name}", flush=True)
    start = time.perf_counter()
    status = subprocess.call(
        [sys.executable, "-m", f"benchmarks.{module}", *parts],
        cwd=HERE.parent,
        env={**os.environ, FOLDER_VARIABLE: folder},
    )
    figures = [Figure(**json.loads(line)) for line in file.read_text().splitlines()]
    return Outcome(name, status, time.perf_counter() - start, figures)


def table(outcomes: list[Outcome]) -> str:
    lines = []
    for outcome in outcomes:
        failure = f": FAILED with exit status {outcome.status}" if outcome.status else ""
        lines.append(f"{outcome.name} ({outcome.seconds:.0f} s){failure}")
        lines += [f"  {figure}" for figure in outcome.figures]
    met = [figure.met for outcome in outcomes for figure in outcome.figures]
    total = f"Targets: {met.count(True)} met, {met.count(False)} MISSED."
    if failed := [outcome.name for outcome in outcomes if outcome.status]:
        total += f" FAILED: {', '.join(failed)}."
    return "\n".join([*lines, "", total])


def main() -> int:
    """A missed target is a result. Only a benchmark that fails makes the exit status 1."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog="Example: python -m benchmarks kernels capture:small"
    )
    parser.add_argument("names", nargs="*", metavar="NAME[:PART]", help=", ".join(NAMES))
    names = parser.parse_args().names or [name for name in NAMES if name not in ONLY_IF_NAMED]
    for name in names:
        if name.partition(":")[0] not in NAMES:
            parser.error(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [run(name, folder) for name in names]
    print(f"\n== All figures, on {os.cpu_count()} cores\n{table(outcomes)}")
    return int(any(outcome.status for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
