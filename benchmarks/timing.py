"""How benchmarks measure and report: a ratio to a peer in the same run, beside its target."""

import dataclasses
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

# Set by `python -m benchmarks`: a folder that lasts for all the benchmarks of one run.
FOLDER_VARIABLE = "BENCHMARKS_FOLDER"
FIGURES_FILE = "figures.jsonl"


def seconds(*works: Callable[[], object], repeats: int = 7, warm: bool = False) -> list[float]:
    """The median time of each. They take turns, so that a busy moment hits all alike.

    Unless they are `warm` already, a first round compiles and warms up, and is not counted.
    """
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(repeats + (not warm)):
        for work, times in zip(works, samples, strict=True):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[-repeats:]) for times in samples]


@dataclasses.dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    at_least: float | None
    at_most: float | None
    detail: str

    @property
    def met(self) -> bool | None:
        """None if there is no target."""
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def __str__(self) -> str:
        target = ""
        if self.met is not None:
            bound = f"≤ {self.at_most:,g}" if self.at_least is None else f"≥ {self.at_least:,g}"
            target = f"target {bound}: {'met' if self.met else 'MISSED'}"
        value = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        return f"{self.what:<62}{value:>9} {self.unit:<3} {target:<24}{self.detail}".rstrip()


def report(
    what: str,
    value: float,
    unit: str = "×",
    at_least: float | None = None,
    at_most: float | None = None,
    detail: str = "",
) -> None:
    figure = Figure(what, float(value), unit, at_least, at_most, detail)
    print(figure, flush=True)
    if folder := os.environ.get(FOLDER_VARIABLE):
        with Path(folder, FIGURES_FILE).open("a") as file:
            print(json.dumps(dataclasses.asdict(figure)), file=file)


def ms(*times: float) -> str:
    return " vs ".join(f"{1000 * value:,.{0 if value >= 0.1 else 2}f}" for value in times) + " ms"


def peak_megabytes() -> float:
    """Linux only. Unlike ru_maxrss, this does not start from the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
