"""The rules that turn scores into verdicts, on scores that are set by hand."""

import math
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numscope import analysis
from numscope.analysis.engine.schemes import RecipeSchedule
from numscope.analysis.precision.columns import empty_rows
from numscope.analysis.precision.grading.evidence import Evidence, Layers, ScoredSteps
from numscope.analysis.precision.grading.recipes import judge_recipe
from numscope.analysis.precision.grading.results import percent_text
from numscope.analysis.precision.grading.roll_up import exact_globs, roll_up_worst
from numscope.analysis.precision.layer_errors import ErrorRow, LayerErrors
from numscope.analysis.precision.scores.effect import Effect
from numscope.analysis.precision.scores.gemms import GEMMS, LostGradient
from numscope.analysis.precision.verdict_table import VerdictTable
from numscope.schema.records import Missed
from tests.analysis.precision.scored import HARM, ROOM, gemm, store_with, table_of
from tests.records import record_of

pytestmark = pytest.mark.quick


def judged(*gemms):
    nothing = {"steps": (), "notes": (), "gaps": (), "modules": [], "operands": [], "energies": {}}
    errors = LayerErrors(run="run", rows={"e4m3": empty_rows(ErrorRow, 0)}, **nothing)
    run = (), ScoredSteps([0], [], {}), RecipeSchedule(), False
    return judge_recipe(
        Layers(Evidence(errors, table_of(gemms), analysis.Thresholds(), *run), "e4m3")
    )


def grades(verdicts):
    return {verdict.module: verdict.verdict for verdict in verdicts}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    return lambda gemms, *records: store_with(tmp_path, monkeypatch, gemms, *records)


def test_a_safe_recipe_keeps_nothing_high():
    whole = judged(gemm("a", ROOM / 4), gemm("a", ROOM / 4, "dgrad"), gemm("b", ROOM / 4)).whole
    assert whole.verdict == "safe"
    assert whole.keep_high == ()
    assert whole.gradient_error == pytest.approx(math.sqrt(0.75 * ROOM))


def test_the_layer_with_the_most_effect_for_its_flops_stays_high():
    found = judged(gemm("large", 0.7 * ROOM, size=9), gemm("small", 0.6 * ROOM))
    assert found.whole.keep_high == ("small",)
    assert found.whole.keep_high_share == pytest.approx(0.1)
    assert grades(found.layers) == {"large": "safe", "small": "marginal"}


def test_a_layer_that_still_fits_is_rounded_after_one_that_does_not():
    sizes = {"first": (0.6, 100), "second": (0.6, 50), "tiny": (0.1, 1)}
    found = judged(*(gemm(name, part * ROOM, size=size) for name, (part, size) in sizes.items()))
    assert found.whole.keep_high == ("second",)


def test_a_layer_is_unsafe_on_its_own_and_its_harmless_gemm_is_safe():
    found = judged(gemm("a", ROOM / 9), gemm("a", HARM, "dgrad"), gemm("b", ROOM / 9))
    assert found.whole.verdict == "unsafe"
    assert grades(found.layers) == {"a": "unsafe", "b": "safe"}
    a = found.layers[0]
    assert [(own.verdict, own.damage) for own in a.gemms] == [("safe", ROOM / 9), ("unsafe", HARM)]
    assert a.damage == pytest.approx(HARM + ROOM / 9)


def test_safe_must_hold_at_the_worst_that_an_estimate_may_be():
    doubtful = Effect(damage=ROOM / 2, noise=ROOM / 2, most=2 * ROOM)
    whole = judged(gemm("a", ROOM / 2, effects={"e4m3": doubtful}, exact=False)).whole
    assert whole.verdict == "marginal"
    assert "An estimated gradient error" in whole.reason


@pytest.mark.parametrize(
    ("noise", "bias", "grade"),
    [(0.24, 0, "marginal"), (0.26, 0, "unsafe"), (0.15, 0.15, "marginal"), (0, 0.26, "unsafe")],
)
def test_unsafe_has_its_own_limit_and_gives_bias_no_extra_weight(noise, bias, grade):
    effect = Effect(damage=0.1, noise=noise**2, bias=bias**2, most=1.0)
    found = judged(gemm("a", 0.1, effects={"e4m3": effect}))
    [layer] = found.layers
    assert found.whole.verdict == layer.verdict == layer.gemms[0].verdict == grade
    # With bias, the table's figure is not the one that the limit is held against.
    once = {0.15: "0.21× with bias counted once", 0.26: "0.26× with bias counted once"}.get(bias)
    assert (f"(at worst 1×; {once})" if once else "(at worst 1×)") in found.whole.reason
    assert (f"noise ({once})" in layer.reason) if once else "counted once" not in layer.reason
    assert ("harm is uncertain" in found.whole.reason) == (bias == 0.15)


def test_a_lost_gradient_is_unsafe_however_small_its_share():
    lost = gemm("a", 1e-12, "wgrad", lost={"e4m3": LostGradient(3, 0.98)})
    found = judged(lost, gemm("b", 1e-6))
    assert found.whole.verdict == "unsafe"
    assert found.whole.keep_high == ("a",)
    assert "step 3: rounding flushes 98%" in found.layers[0].reason


def test_infinite_damage_is_unsafe_and_leaves_the_rest_safe():
    found = judged(gemm("a", math.inf), gemm("b", ROOM / 2))
    assert found.whole.gradient_error == math.inf
    assert grades(found.layers) == {"a": "unsafe", "b": "safe"}


def test_attention_counts_for_its_own_module_and_not_for_the_recipe():
    found = judged(gemm("fc", ROOM / 4), gemm("attn", HARM, product="qk"))
    assert found.whole.verdict == "safe"
    assert found.whole.gradient_error == pytest.approx(math.sqrt(ROOM / 4))
    assert grades(found.layers) == {"fc": "safe", "attn": "unsafe"}


@given(st.lists(st.tuples(st.floats(0, 1.5), st.integers(1, 50)), min_size=1, max_size=24))
def test_all_that_is_safe_is_safe_together_and_no_more_could_be_rounded(parts):
    gemms = [
        gemm(f"m{index // 3}", part**4 * ROOM, GEMMS[index % 3], size)
        for index, (part, size) in enumerate(parts)
    ]
    found = judged(*gemms)
    safe_gemms = [own.damage for v in found.layers for own in v.gemms if own.verdict == "safe"]
    assert sum(safe_gemms) <= ROOM * (1 + 1e-9)
    low = sum(v.damage for v in found.layers if v.verdict == "safe")
    high = {v.module: v.damage for v in found.layers if v.verdict != "safe"}
    assert set(found.whole.keep_high) == set(high)
    assert all(low + damage > ROOM * (1 - 1e-9) for damage in high.values())


@pytest.mark.parametrize(("damage", "grade"), [(ROOM / 4, "unknown"), (HARM, "unsafe")])
def test_a_layer_without_a_score_leaves_a_lower_bound(stored, damage, grade):
    store = stored([gemm("a", damage), gemm("frozen", {}, unscored="it has no score")])
    [whole] = analysis.verdicts(store).recipes
    assert whole.verdict == grade
    assert whole.gradient_error == pytest.approx(math.sqrt(damage))
    assert "at least" in whole.reason


def test_check_says_how_to_leave_out_a_layer_without_a_score(stored):
    result = analysis.check(stored([gemm("a", 0.0), gemm("frozen", {}, unscored="no score")]))
    assert result.status == 2
    assert result.leave_out == "--exclude frozen"


def test_a_lost_step_makes_a_scored_recipe_unknown(stored):
    store = stored([gemm("a", 0.0)], Missed(0, 1, 0, "dropped", "The store was behind."))
    result = analysis.verdicts(store)
    assert result.recipes[0].verdict == "unknown"
    assert result.summary.startswith("e4m3 is unknown")
    assert sum("The store was behind" in note for note in result.notes) == 1


def test_damage_that_cannot_be_weighed_is_shown_and_not_graded(stored):
    result = analysis.verdicts(stored([gemm("a", 0.04, effects={})]))
    assert result.recipes[0].verdict == "unknown"
    assert result.verdicts[0].damage == 0.04


def test_check_fails_a_recipe_whose_layers_are_unsafe_only_together(stored):
    count = math.ceil(2 * HARM / ROOM)
    result = analysis.check(stored([gemm(f"m{n}", ROOM / 2) for n in range(count)]))
    assert result.failures == ()
    assert result.status == 1
    assert "As a whole, e4m3 is unsafe" in result.summary


def test_a_marginal_recipe_fails_only_if_marginal_does(stored):
    store = stored([gemm("a", 0.6 * ROOM), gemm("b", 0.5 * ROOM)])
    assert analysis.check(store).status == 0
    assert analysis.check(store, fail_on="marginal").status == 1


def test_thresholds_are_extra_limits_and_never_excuse_damage(stored):
    underflowing = record_of(torch.tensor([1, 1e-9]), ["e4m3"], module="b")
    store = stored([gemm("a", HARM), gemm("b", 0.0)], underflowing)
    assert grades(analysis.verdicts(store).verdicts) == {"a": "unsafe", "b": "safe"}
    limited = analysis.verdicts(store, thresholds=analysis.Thresholds(underflow_pct=(25, 75)))
    assert grades(limited.verdicts) == {"a": "unsafe", "b": "marginal"}
    assert limited.recipes[0].keep_high == ("a", "b")


def test_a_nan_in_a_module_without_scores_is_not_cured_by_keeping_it_high(stored):
    broken = record_of(torch.tensor([math.nan]), ["e4m3"], module="norm", step=2)
    result = analysis.verdicts(stored([gemm("a", 0.0)], broken))
    assert result.summary == (
        "The run met NaN or inf, first seen in the input of norm on step 2. e4m3 is unsafe."
    )
    assert [step.command for step in result.answer.next_steps] == [
        "numscope health --run run",
        "numscope report --run run --steps 0-1",
    ]


def test_layers_of_one_grade_are_ranked_by_damage(stored):
    result = analysis.verdicts(
        stored([gemm(m, n * HARM) for m, n in zip("abc", (1, 3, 2), strict=True)])
    )
    assert [verdict.module for verdict in result.verdicts.ranked()] == ["b", "c", "a"]
    assert result.recipes[0].keep_high == ("b", "c", "a")


def test_the_answer_groups_the_safe_and_offers_only_what_is_worth_it(stored):
    fragile = {"fp8": 0.0, "mxfp8": 0.0, "te_nvfp4": HARM, "mxfp4": HARM}
    gemms = [gemm(f"layers.{n}.fc", fragile, size=3) for n in range(6)]
    gemms.append(gemm("rest", fragile | {"te_nvfp4": 0.0}, size=182))
    result = analysis.verdicts(stored(gemms))
    assert result.answer.sentences == (
        "fp8 and mxfp8 are safe.",
        "te_nvfp4 is safe if these 6 layers, 9% of the FLOPs, stay high.",
        "mxfp4 is unsafe.",
    )
    assert result.recipes[2].keep_high_groups == ("layers.{0-5}.fc",)
    plan, trial = (step.command for step in result.answer.next_steps)
    assert plan == "numscope plan --run run --recipes none,te_nvfp4 --low-share 0.91 -o plan.yaml"
    assert trial.endswith(",plan.yaml --steps 200 train.py")


def test_many_recipes_that_are_safe_in_part_share_a_sentence(stored):
    names = ["fp8", "mxfp8", "nvfp4", "mxfp4"]
    gemms = [
        gemm(f"m{n}", dict.fromkeys(names, 0.0) | {r: HARM}, size=n + 1)
        for n, r in enumerate(names)
    ]
    assert analysis.verdicts(stored(gemms)).summary == (
        "With a share of the FLOPs kept high, these are safe: fp8 (10%), mxfp8 (20%), nvfp4 "
        "(30%) and mxfp4 (40%)."
    )


def test_the_share_of_bias_is_of_the_figure_that_is_graded():
    effect = Effect(damage=2.0, noise=1.0, bias=1.0)
    whole = judged(gemm("a", 2.0, effects={"e4m3": effect})).whole
    assert whole.noise_ratio**2 * (1 - whole.bias_share) == pytest.approx(effect.noise)


def test_a_rolled_up_row_has_the_worst_verdict_and_the_damage_of_all(stored):
    gemms = [gemm(f"layers.{n}.fc", HARM if n == 1 else ROOM / 9) for n in range(3)]
    [(_, row)] = VerdictTable.of(analysis.verdicts(stored(gemms))).rolled_up().rows()
    assert row["e4m3"].verdict == "unsafe"
    assert row["e4m3"].figure == percent_text(math.sqrt(HARM + 2 * ROOM / 9))
    assert row["e4m3"].reason.startswith("2 safe, 1 unsafe. The worst is layers.1.fc: ")


def experts(blocks, numbers):
    return [f"l.{block}.experts.{n}.w1" for block in blocks for n in numbers]


@pytest.mark.parametrize(
    ("modules", "names"),
    [
        (["l.0.fc1", "l.1.fc1", "l.2.fc1", "l.9.fc1", "l.0.fc2"], ["l.{0-2,9}.fc1", "l.0.fc2"]),
        (["l.0.mlp.0", "l.1.mlp.0", "l.1.mlp.2"], ["l.{0-1}.mlp.0", "l.1.mlp.2"]),
        (experts(range(4), range(8)), ["l.{0-3}.experts.{0-7}.w1"]),
        (
            experts([0, 1], [0, 1]) + experts([2], [5]),
            ["l.{0-1}.experts.{0-1}.w1", "l.2.experts.5.w1"],
        ),
        (
            [name for n in range(9) for name in experts([n], [n])],
            ["l.{0-8}.experts.{0-8}.w1 (9 of them)"],
        ),
        ([f"l.{n}.fc" for n in range(0, 40, 2)], ["l.{0-38}.fc (20 of them)"]),
        (["", "l.01.fc"], ["(the model itself)", "l.01.fc"]),
        (list("abcdefghij"), [*"abcdefgh", "2 more layers"]),
    ],
)
def test_a_rolled_up_name_claims_only_its_own_layers(modules, names):
    assert list(roll_up_worst(modules)) == names


@pytest.mark.parametrize("count", [5, 6])
def test_globs_match_the_chosen_layers_and_no_other(count):
    layers = [f"l.{n}.fc" for n in range(6)]
    globs = exact_globs(layers[:count], layers)
    assert [m for m in layers if any(fnmatchcase(m, glob) for glob in globs)] == layers[:count]
