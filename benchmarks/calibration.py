"""Whether verdicts hold in training: python -m benchmarks.calibration [ARCHITECTURE] ...

Each architecture is captured once, and then trained under every plan with three seeds. That takes
10 to 25 minutes of one core for each, so it runs only when it is named. With --losses=FILE, a later
run trains only what the file lacks. Delete the file when simulation or the models change.
"""

import argparse
import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numscope
from benchmarks.scores import METHODS
from benchmarks.small_models import ARCHITECTURES, Architecture
from benchmarks.timing import report
from numscope import analysis, capture
from numscope.analysis.planning import baselines, files
from numscope.analysis.precision.scores.effect import Effect
from numscope.analysis.precision.scores.gemms import Assignment, GemmKey, read_scores
from numscope.formats.schemes import NONE
from numscope.store.read.store import Store, open_run

RECIPES = ("bf16", "mxfp8", "fp8_e5m2", "hif8", "te_nvfp4", "nvfp4", "mxfp4", "e4m3")
HIGH, LOW, SHARE = "mxfp8", "mxfp4", 0.5
# A plan that is called safe may end so far behind, beyond the noise.
TOLERATED = 0.01


@dataclass(frozen=True)
class Gap:
    """The mean of relative gaps that are paired by seed, and twice its standard error."""

    mean: float
    noise: float

    @classmethod
    def between(cls, losses: list[float], others: list[float]) -> "Gap":
        gaps = [loss / other - 1 for loss, other in zip(losses, others, strict=True)]
        return cls(statistics.fmean(gaps), 2 * statistics.stdev(gaps) / len(gaps) ** 0.5)

    def __str__(self) -> str:
        return f"{self.mean:+.1%} ± {self.noise:.1%}"


def capture_training(architecture: Architecture, folder: str) -> Store:
    for method, probe in METHODS.items():
        model = architecture.model(0)
        with capture.attach(model, folder, method, recipes=RECIPES, probe=probe, strict=True):
            architecture.train(model, 0)
    return numscope.open(folder)


def mixed_plans(store: Store, head: str) -> dict[str, Assignment]:
    """The planner's and the rule of thumb's, with half of the FLOPs low and the head left alone."""
    planned = analysis.plan(store, "default", recipes=[HIGH, LOW], low_share=SHARE, exclude=[head])
    gemms = [gemm for gemm in read_scores(open_run(store, "default"))[0] if gemm.key.module != head]
    return {
        "plan": {GemmKey(c.module, c.product, c.gemm): c.recipe for c in planned.choices},
        "first and last": baselines.first_and_last(gemms, HIGH, LOW, SHARE),
    }


def judge(store: Store, method: str, mixed: dict[str, Assignment]) -> dict[str, tuple[str, float]]:
    """Give each plan its verdict, and its error as a multiple of the batch's noise."""
    found = {r.recipe: (r.verdict, r.noise_ratio) for r in analysis.verdicts(store, method).recipes}
    gemms = read_scores(open_run(store, method))[0]
    for name, assignment in mixed.items():
        effects = (g.effects[r] for g in gemms if (r := assignment.get(g.key, NONE)) != NONE)
        effect = sum(effects, Effect())
        found[name] = effect.grade, effect.size
    return found


def held_out_loss(name: str, plan: object, seed: int, kept: Path) -> float:
    """Train under a plan, unless a line of `kept` has the result."""
    for *case, loss in map(json.loads, kept.read_text().splitlines() if kept.exists() else ()):
        if case == [name, plan, seed]:
            return float(loss)
    architecture = ARCHITECTURES[name]
    model = architecture.model(seed)
    with numscope.simulate(model, plan):
        architecture.train(model, seed)
        loss = architecture.held_out_loss(model)
    with kept.open("a") as file:
        print(json.dumps([name, plan, seed, loss]), file=file)
    return loss


def calibrate(name: str, folder: str, kept: Path, seeds: int) -> dict[str, list[tuple[str, Gap]]]:
    architecture = ARCHITECTURES[name]
    store = capture_training(architecture, folder)
    mixed = mixed_plans(store, architecture.head)
    verdicts = {method: judge(store, method, mixed) for method in METHODS}
    plans = {recipe: recipe for recipe in (NONE, *RECIPES)}
    plans |= {label: files.plan_values(assignment) for label, assignment in mixed.items()}
    losses = {
        label: [held_out_loss(name, plan, seed, kept) for seed in range(seeds)]
        for label, plan in plans.items()
    }
    gaps = {label: Gap.between(losses[label], losses[NONE]) for label in plans if label != NONE}
    for label, gap in gaps.items():
        called = ("{}: {}, {:.2f}× noise".format(m, *verdicts[m][label]) for m in METHODS)
        detail = "; ".join([f"± {gap.noise:.2%}", *called])
        report(f"{name}, {label}: loss gap", 100 * gap.mean, "%", detail=detail)
    print(f"{name}, plan against rule: {Gap.between(losses['plan'], losses['first and last'])}")
    return {m: [(verdicts[m][label][0], gap) for label, gap in gaps.items()] for m in METHODS}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration")
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help=", ".join(ARCHITECTURES))
    parser.add_argument("--losses", type=Path, metavar="FILE", help="keeps losses between runs")
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="COUNT")
    options, found = parser.parse_args(), []
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"There is no {min(unknown)!r}. Choose from {', '.join(ARCHITECTURES)}.")
    for name in options.names or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            kept = options.losses or Path(folder, "losses.jsonl")
            found.append(calibrate(name, folder, kept, options.seeds))
    for method in METHODS:
        cases = [case for own in found for case in own[method]]
        safe, unsafe = ([gap for v, gap in cases if v == grade] for grade in ("safe", "unsafe"))
        behind = sum(gap.mean > TOLERATED + gap.noise for gap in safe)
        level = sum(gap.mean <= gap.noise for gap in unsafe)
        report(f"{method}: safe, yet behind", behind, "", at_most=0, detail=f"of {len(safe)}")
        report(f"{method}: unsafe, yet level", level, "", at_most=0, detail=f"of {len(unsafe)}")
        called = 100 * len(safe + unsafe) / len(cases)
        report(f"{method}: called safe or unsafe", called, "%", at_least=200 / 3)


if __name__ == "__main__":
    main()
