"""How good plans are, against rules of thumb: python -m benchmarks.plans [bound] [MODEL] ...

`bound` also measures each layer's own KL, which takes minutes, and plans from that.
"""

import random
import sys
import tempfile
from collections import Counter
from pydoc_data.topics import topics

import torch

import numscope
from benchmarks.scores import METHODS, Measured
from benchmarks.timing import report
from numscope import analysis, capture
from numscope.analysis.planning import baselines, files, solver
from numscope.analysis.precision.scores.gemms import GEMMS, read_scores
from numscope.simulation.validation import kl_between
from numscope.store.read.store import open_run

HIGH, LOW, SHARE = "mxfp8", "mxfp4", 0.5
TARGETS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.33, "distilbert/distilgpt2": 1.0}
RULE, BEST = "first and last", "measured"
PLAIN, RESCUES = "nvfp4", ["nvfp4:search=4over6", "nvfp4:hadamard=true"]


def planned_gemms(store, gemms):
    scored = read_scores(open_run(store, "default"))[0]
    return [gemm for gemm in scored if gemm.key.gemm in gemms and gemm.key.module != "lm_head"]


def rivals(store, gemms):
    """A plan from each run, and the rules, each with half of the FLOPs low."""
    options = {"recipes": [HIGH, LOW], "low_share": SHARE, "gemms": gemms, "exclude": ["lm_head"]}
    plans = {method: analysis.plan(store, method, **options).plan for method in METHODS}
    scored = planned_gemms(store, gemms)
    orders = {
        "by SQNR": sorted(scored, key=lambda gemm: gemm.error_ratios[LOW]),
        "at random": random.Random(0).sample(scored, len(scored)),
    }
    rules = {RULE: baselines.first_and_last(scored, HIGH, LOW, SHARE)}
    rules |= {k: baselines.lowered_in_order(order, HIGH, LOW, SHARE) for k, order in orders.items()}
    return plans | {name: files.plan_values(rule) for name, rule in rules.items()}


def compare(what: str, name: str, found: dict[str, float]) -> None:
    detail = ", ".join(f"{plan} {value:.3f}" for plan, value in found.items())
    for method in (own for own in found if own in (*METHODS, BEST)):
        ratio, label = found[method] / found[RULE], name.rpartition("/")[2]
        report(f"{what}, {method} / rule, {label}", ratio, at_most=TARGETS.get(name), detail=detail)


def compare_rescues(store, measured: Measured, name: str) -> None:
    """Plan in NVFP4 with and without cheaper changes to choose from, at one budget."""
    # Any change in fprop draws every later layer's errors anew, which hides a gain of this size.
    for what, gemms, most in (("backward", GEMMS[1:], 1.0), ("all GEMMs", GEMMS, None)):
        options = {"low_share": SHARE, "gemms": gemms, "exclude": ["lm_head"]}
        plain, rescued = (
            analysis.plan(store, "rescues", recipes=[HIGH, PLAIN, *more], **options)
            for more in ([], RESCUES)
        )
        before, after = (measured.damage(own.plan) ** 0.5 for own in (plain, rescued))
        counts = Counter(own.change for own in rescued.rescues)
        detail = f"{after:.4f} against {before:.4f}; GEMMs rescued: {dict(counts)}"
        label = f"with rescues / without, {what}, {name.rpartition('/')[2]}"
        report(label, after / before, at_most=most, detail=detail)


def own_kls(model, unseen: torch.Tensor, scored) -> list[float]:
    """Measure the KL of lowering each GEMM alone, as half the variance of the logits' change."""
    body, found = model.base_model, []
    blocks = next(own for own in body.children() if isinstance(own, torch.nn.ModuleList))
    *states, exact = body(unseen, output_hidden_states=True).hidden_states
    # The rows of 32 labels, drawn from each token's prediction, stand for the whole head.
    chances = model.lm_head(exact.flatten(0, 1)).softmax(-1)
    labels = torch.multinomial(chances, 32, True, generator=torch.Generator().manual_seed(0))
    rows = model.lm_head.weight[labels]
    for gemm in scored:
        # The GEMMs come in order, and the blocks before one need not run again.
        for block in blocks[: gemm.layer]:
            block.forward = lambda *_, state=states[gemm.layer], **__: state
        with numscope.simulate(model, files.plan_values({gemm.key: LOW})):
            change = body(unseen, use_cache=False).last_hidden_state - exact
        found.append((rows @ change.flatten(0, 1)[..., None]).var(1).mean().item() / 2)
    for block in blocks:
        vars(block).pop("forward", None)
    return found


def bounds(model, unseen: torch.Tensor, scored):
    """The plan made from each GEMM's KL on the very tokens that judge it, and one with none low."""
    kls = own_kls(model, unseen, scored)
    groups = [
        [solver.Alternative({g.key: HIGH}, g.flops, 0), solver.Alternative({g.key: LOW}, 0, kl)]
        for g, kl in zip(scored, kls, strict=True)
    ]
    chosen = solver.solve(groups, (1 - SHARE) * sum(gemm.flops for gemm in scored))
    best = {key: name for own in chosen for key, name in own.recipes.items()}
    return {BEST: files.plan_values(best), "all high": files.plan_values(dict.fromkeys(best, HIGH))}


def pretrained(name: str, folder: str, bound: bool) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)

    def batches(*pages: str) -> list[torch.Tensor]:
        return [torch.tensor(tokenizer(topics[p][:3000]).input_ids[:256])[None] for p in pages]

    settings = {"recipes": [HIGH, LOW], "roles": ["output"], "every": 1, "strict": True}
    runs = {method: {"probe": probe} for method, probe in METHODS.items()}
    runs["rescues"] = {"recipes": [HIGH, PLAIN, *RESCUES]}
    for run, own in runs.items():
        with capture.attach(model, folder, run, **settings | own) as cap:
            for batch in batches("specialnames", "execmodel", "formatstrings", "import"):
                model(batch, labels=batch).loss.backward()
                cap.step()
    model.zero_grad()
    store = numscope.open(folder)
    unseen = torch.cat(batches("objects", "exceptions", "comparisons", "debugger"))
    with torch.no_grad():
        more = bounds(model, unseen, planned_gemms(store, ["fprop"])) if bound else {}
        exact, kl = model(unseen).logits, {}
        for label, plan in (rivals(store, ["fprop"]) | more).items():
            with numscope.simulate(model, plan):
                kl[label] = kl_between(exact, model(unseen).logits)
    compare("KL", name, kl)
    measured = Measured(model, lambda: model(unseen, labels=unseen).loss)
    errors = {label: measured.damage(plan) ** 0.5 for label, plan in rivals(store, GEMMS).items()}
    compare("gradient error", name, errors)
    compare_rescues(store, measured, name)


if __name__ == "__main__":
    for part in [own for own in sys.argv[1:] if own != "bound"] or TARGETS:
        with tempfile.TemporaryDirectory() as temporary:
            pretrained(part, temporary, "bound" in sys.argv)
