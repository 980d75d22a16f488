"""How good plans are, against rules of thumb: python -m benchmarks.plans [MODEL | training] ...

`training` trains the demo model ten times and has no target, so it runs only when it is named.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch

import numscope
from benchmarks.timing import report
from numscope import analysis, capture
from numscope.analysis.planning import baselines, files
from numscope.analysis.precision.scores.gemms import read_scores
from numscope.cli.demo import comparison, training
from numscope.simulation.validation import kl_between
from numscope.store.read.store import open_run

HIGH, LOW, SHARE = "mxfp8", "mxfp4", 0.5
TARGETS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.5,
    "distilbert/distilgpt2": 1.0,
    "openai-community/gpt2": 1.0,
}


def rivals(store, gemms):
    """The plan and the rules, each with half of the FLOPs low. The head is left out."""
    planned = analysis.plan(store, recipes=[HIGH, LOW], low_share=SHARE, gemms=gemms)
    scored = [gemm for gemm in read_scores(open_run(store))[0] if gemm.key.gemm in gemms]
    orders = {
        "by SQNR": sorted(scored, key=lambda gemm: gemm.error_ratios[LOW]),
        "at random": random.Random(0).sample(scored, len(scored)),
    }
    rules = {"first and last": baselines.first_and_last(scored, HIGH, LOW, SHARE)}
    rules |= {k: baselines.lowered_in_order(order, HIGH, LOW, SHARE) for k, order in orders.items()}
    plans = {name: files.plan_values(rule) for name, rule in rules.items()}
    return planned, {"plan": planned.plan} | plans


def pretrained(name: str, folder: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)

    def batches(*pages: str) -> list[torch.Tensor]:
        return [torch.tensor(tokenizer(topics[p][:3000]).input_ids[:256])[None] for p in pages]

    settings = {"recipes": [HIGH, LOW], "exclude": ["lm_head"], "roles": ["output"], "every": 1}
    with capture.attach(model, folder, sensitivity=True, strict=True, **settings) as cap:
        for batch in batches("specialnames", "execmodel", "formatstrings", "import"):
            model(batch, labels=batch).loss.backward()
            cap.step()
    planned, plans = rivals(numscope.open(folder), ["fprop"])
    unseen = torch.cat(batches("objects", "exceptions", "comparisons", "debugger"))
    with torch.no_grad():
        exact, kl = model(unseen).logits, {}
        for rule, plan in plans.items():
            with numscope.simulate(model, plan):
                kl[rule] = kl_between(exact, model(unseen).logits)
    detail = ", ".join(f"{rule} {value:.3f}" for rule, value in kl.items())
    detail += f"; predicted {planned.predicted_loss_gap:.3f}"
    ratio = kl["plan"] / kl["first and last"]
    report(f"KL of plan / rule, {name}", ratio, at_most=TARGETS.get(name), detail=detail)


def trained(folder: str) -> None:
    """Scores come from a seed that is not among those that are compared."""
    task = training.own_task(seed=100)
    settings = {"recipes": [HIGH, LOW], "exclude": ["lm_head"], "roles": ["output"], "every": 20}
    with capture.attach(task.model, folder, sensitivity=True, strict=True, **settings) as cap:
        training.fit(task, task.steps, cap)
    plans = rivals(numscope.open(folder), ["fprop", "dgrad", "wgrad"])[1]
    paths = [Path(folder, f"{rule}.yaml") for rule in ("plan", "first and last")]
    for path in paths:
        path.write_text(files.yaml_text(plans[path.stem], []))
    listed = ",".join(map(str, paths))
    for outcome in comparison.compare(training.own_task, listed, "0,1,2", None, folder, None)[1:]:
        detail = "seeds: " + ", ".join(f"{gap:+.4f}" for gap in outcome.gaps)
        what = f"loss gap of the demo model, {Path(outcome.plan).stem}"
        report(what, statistics.fmean(outcome.gaps), "", detail=detail)


if __name__ == "__main__":
    for part in sys.argv[1:] or TARGETS:
        with tempfile.TemporaryDirectory() as temporary:
            trained(temporary) if part == "training" else pretrained(part, temporary)
