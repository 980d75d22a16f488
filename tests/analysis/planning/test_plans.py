import itertools
import math
import random

import pytest
import torch
import yaml
from torch import nn

import numscope
from numscope import analysis, capture
from numscope.analysis.planning import solver
from numscope.analysis.planning.budgets import build_budget
from numscope.analysis.planning.candidates import Candidates
from numscope.analysis.planning.planner import _reasons
from numscope.analysis.planning.solver import Alternative
from numscope.analysis.precision.scores.gemms import GemmKey, ScoredGemm, WeightShape
from numscope.config.cards import load_card
from numscope.errors import InputError
from numscope.formats import parse_scheme
from tests.analysis.planning.scored import recipes_of, scored, wide_llama, write_scores
from tests.capture.loops import bits, inputs, language_loss, mlp, mlp_loss, tiny, tokens, train_mlp
from tests.command_line import numscope as command
from tests.pretrained import DISTILGPT2, load, token_batches

MX = "mxfp8,mxfp4"


def candidates(*names):
    return Candidates(list(map(parse_scheme, names)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored") / "numscope-data"
    scored(wide_llama(), folder, ["mxfp8", "mxfp6", "mxfp4"], sensitivity="both")
    return folder


@pytest.fixture(scope="module")
def store(folder):
    return numscope.open(folder)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(25))
def test_the_solver_and_its_curve_equal_brute_force(seed):
    draw = random.Random(seed)
    groups = [
        [
            Alternative({}, draw.randint(0, 9), 10 ** draw.uniform(-9, 0))
            for _ in range(draw.randint(1, 3))
        ]
        for _ in range(6)
    ]

    def best(limit):
        plans = (p for p in itertools.product(*groups) if sum(o.cost for o in p) <= limit)
        return min((sum(o.harm for o in plan) for plan in plans), default=None)

    limit = draw.randint(10, 30)
    found = solver.solve(groups, limit)
    assert (found and sum(o.harm for o in found)) == (
        best(limit) and pytest.approx(best(limit), rel=2e-4)
    )
    assert not found or sum(option.cost for option in found) <= limit
    plan = solver.safest(groups)
    for step in solver.descent(groups):
        assert plan[step.group] is step.before
        plan[step.group] = step.after
        assert sum(o.harm for o in plan) == pytest.approx(best(sum(o.cost for o in plan)))


@pytest.mark.parametrize("share", [0, 0.3, 0.5, 1])
def test_the_share_is_met_and_simulate_runs_the_plan(store, share):
    planned = analysis.plan(store, recipes=MX, low_share=share)
    model = wide_llama()
    sizes = {n: m.weight.numel() for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    with numscope.simulate(model, planned.plan) as simulation:
        language_loss(model, 0).backward()
    gemms = ("fprop", "dgrad", "wgrad")
    ran = {(row.module, g): getattr(row, g) for row in simulation.coverage() for g in gemms}
    assert {key: recipe for key, recipe in ran.items() if key[0] in sizes} == recipes_of(planned)
    low = sum(sizes[module] for (module, _), recipe in ran.items() if recipe == "mxfp4")
    assert low / (3 * sum(sizes.values())) == pytest.approx(planned.low_share)
    assert share - 1e-9 <= planned.low_share < share + 0.03
    assert all((choice.reason is None) == (choice.recipe == "mxfp4") for choice in planned.choices)
    within = [point.damage for point in planned.curve if point.cost <= planned.budget + 1e-9]
    assert planned.damage <= min(within) * (1 + 1e-9)


@pytest.mark.quick
def test_a_planted_fragile_layer_is_kept_high_and_says_why(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    # A huge channel that the next layer ignores. Only its neighbours in a block are hurt.
    model[1].weight.data[::32] *= 300
    model[2].weight.data[:, ::32] = 0
    store = scored(
        model, tmp_path, loss_of=lambda m, s: m(inputs(s, (64, 64))).square().mean(), stop_after=1
    )
    planned = analysis.plan(store, recipes=MX, low_share=0.75, gemms="fprop")
    [kept] = [choice for choice in planned.choices if choice.recipe == "mxfp8"]
    assert kept.module == "2"
    assert kept.reason.startswith("mxfp4 would add")


def test_fprop_alone_aims_at_the_loss_and_still_reports_damage(tmp_path):
    # b has twice the loss gap of a, and a quarter of its damage.
    store = write_scores(tmp_path, ["a", "b"], probed=[0.08, 0.02])
    forward, both = (
        analysis.plan(store, recipes="none,mxfp8", low_share=0.5, gemms=gemms)
        for gemms in ("fprop", "fprop,dgrad")
    )
    assert [recipes_of(both)[module, "fprop"] for module in "ab"] == ["none", "mxfp8"]
    assert [recipes_of(forward)[module, "fprop"] for module in "ab"] == ["mxfp8", "none"]
    assert forward.choices[1].reason == "mxfp8 would add 200% to the plan's loss gap"
    # Damage is over the two gradients' energy, which is 2.
    assert forward.damage == pytest.approx(0.04)
    assert [point.damage for point in forward.curve] == pytest.approx([0, 0.04, 0.05])
    gaps = [point.loss_gap / forward.predicted_loss_gap for point in forward.curve]
    assert gaps == pytest.approx([0, 1, 3])


def test_pins_exclusion_and_attention(store):
    pins = {"*.0.mlp.*": "none", "*.mlp.*": "MXFP6"}
    planned = analysis.plan(
        store, recipes=MX, low_share=0.2, pin=pins, exclude="lm_head", attention=True
    )
    recipes = recipes_of(planned)
    assert recipes["model.layers.0.mlp.up_proj", "wgrad"] == "none"
    assert recipes["model.layers.2.mlp.up_proj", "fprop"] == "mxfp6"
    assert "lm_head" not in planned.plan["layers"]
    assert {c.reason for c in planned.choices if ".0.mlp." in c.module} == {"pinned by *.0.mlp.*"}
    with numscope.simulate(model := wide_llama(), planned.plan) as simulation:
        language_loss(model, 0).backward()
    ran = {(row.module, row.product): row.fprop for row in simulation.coverage()}
    attention = [c for c in planned.choices if c.product != "linear" and c.gemm == "fprop"]
    assert len(attention) == 6
    assert all(ran[choice.module, choice.product] == choice.recipe for choice in attention)


def test_memory_and_time_budgets(store):
    linears = [m.weight for m in wide_llama().modules() if isinstance(m, nn.Linear)]
    whole = 2 * sum(2 * weight.numel() + 24 * weight.shape[1] for weight in linears)
    planned = analysis.plan(store, recipes="none,mxfp8,mxfp6,mxfp4", memory="40%")
    assert planned.budget == pytest.approx(0.4 * whole)
    assert 0.39 * whole < planned.cost <= planned.budget
    same = analysis.plan(
        store, recipes="none,mxfp8,mxfp6,mxfp4", memory=f"{0.4 * whole / 1024} KiB"
    )
    assert same.damage == pytest.approx(planned.damage, rel=1e-3)
    # Products this small are bound by memory, and casts only add to its traffic.
    with pytest.raises(InputError, match="casts take time"):
        analysis.plan(store, recipes="none,mxfp8,mxfp4", step_time="80%", card="b200")
    planned = analysis.plan(store, recipes="none,mxfp8,mxfp4", step_time="100%", card="b200")
    assert planned.cost == pytest.approx(planned.budget)
    assert {choice.recipe for choice in planned.choices} == {"none"}


def test_a_large_gemm_gains_time_only_on_a_card_that_has_the_format():
    gemm = ScoredGemm(
        GemmKey("big", "linear", "fprop"), "Linear", 0, {0: WeightShape(1, 8192, 8192, 8192)}
    )

    def share(card):
        cost = build_budget([gemm], candidates("mxfp8"), None, None, "100%", card).cost
        return cost(gemm, "mxfp8") / cost(gemm, "none")

    b200 = load_card("b200")
    casts = 2 * 8192**2 * (1 + 8.25 / 8) / (b200.memory_gb_per_s * 1e9)
    assert share("b200") == pytest.approx(
        0.5 + casts / (2 * 8192**3 / (b200.tflops["bf16"] * 1e12))
    )
    assert share("h100") > 1


def test_a_scale_over_the_whole_tensor_costs_a_second_read():
    gemm = ScoredGemm(
        GemmKey("big", "linear", "fprop"), "Linear", 0, {0: WeightShape(1, 8192, 8192, 8192)}
    )
    cost = build_budget([gemm], candidates("fp8", "fp8_delayed"), None, None, "100%", "h100").cost
    # Half of a 2-byte read of each of two operands, as another GEMM shares each cast.
    extra = 2 * 8192**2 / (load_card("h100").memory_gb_per_s * 1e9)
    assert cost(gemm, "fp8") - cost(gemm, "fp8_delayed") == pytest.approx(extra)


def test_frozen_layers_are_named_and_never_passed_over(tmp_path):
    model = wide_llama().requires_grad_(False)
    model.model.layers[2].requires_grad_(True)
    planned = analysis.plan(scored(model, tmp_path, stop_after=1), recipes=MX, low_share=0.5)
    assert len(planned.unscored) == 14
    assert planned.unscored[0] == "model.layers.0.self_attn.q_proj"
    with pytest.raises(InputError, match="enable_input_require_grads"):
        numscope.validate(model, "mxfp4", [tokens(0)])
    model.enable_input_require_grads()
    result, batch = numscope.validate(model, "mxfp4", [tokens(0)]), tokens(0)
    with numscope.simulate(model, "mxfp4"):
        loss = model(batch, labels=batch).loss.item()
    assert result.loss + result.outcomes[0].loss_gap == pytest.approx(loss)


def test_tokens_without_a_label_change_no_figure():
    model, plan, batch = wide_llama(), {"default": {"fprop": "mxfp4"}}, tokens(0, 4, 32)
    labels = batch.where(torch.arange(32) < 8, -100)
    masked, cut = (
        numscope.validate(model, plan, [given]).outcomes[0]
        for given in ({"input_ids": batch, "labels": labels}, batch[:, :8])
    )
    assert masked.predicted_loss_gap == pytest.approx(cut.predicted_loss_gap, rel=0.02)
    assert masked.kl == pytest.approx(cut.kl, rel=0.02)


def test_validation_names_the_mistake():
    for plan, batches, words in (
        ("none", [tokens(0)], "rounds no GEMM"),
        ({"weights": {"*": "int4"}}, [tokens(0)], "stored weights"),
        ("fp8", tokens(0), "a list of one or more batches"),
        ({"defualt": "fp8", "weight_quantization": {}}, [tokens(0)], "Did you mean 'default'"),
    ):
        with pytest.raises(InputError, match=words):
            numscope.validate(wide_llama(), plan, batches)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"low_share": None}, "Give one budget"),
        ({"memory": "1GB"}, "Give one budget"),
        ({"low_share": 50}, "between 0 and 1"),
        ({"low_share": math.nan}, "between 0 and 1"),
        ({"low_share": None, "memory": "0.5"}, "needs a unit"),
        ({"low_share": None, "memory": "1KB"}, "cheapest plan takes"),
        ({"recipes": "mxfp4"}, "two or more"),
        ({"recipes": "mxfp8,nvfp4"}, "nvfp4 was not scored"),
        ({"gemms": "forward"}, "gemms takes"),
        ({"pin": {"*.mlp.*": "none"}}, "At most 0.4"),
        ({"pin": {"*": "none"}}, "None of the FLOPs can be in mxfp4. .* Choose another"),
        ({"pin": {"*.self_attn": "none"}}, "matches no layer that is planned"),
        ({"pin": {"*": "mxfp4", "lm_head": "none"}}, "not yet pinned"),
        ({"exclude": "down_proj"}, "matches no scored module"),
        ({"steps": "50-"}, "Steps scored: 0, 1"),
        ({"target": "megatorn"}, "Did you mean 'megatron'"),
    ],
)
def test_refusals(store, options, words):
    with pytest.raises(InputError, match=words):
        analysis.plan(store, **{"recipes": MX, "low_share": 0.5, **options})


def test_a_run_without_scores_says_what_to_capture(tmp_path):
    with capture.attach(model := mlp(), tmp_path, sensitivity=False):
        train_mlp(model)
    with pytest.raises(InputError, match="leave sensitivity on"):
        analysis.plan(numscope.open(tmp_path), recipes=MX, low_share=0.5)


def test_a_step_that_overflowed_is_left_out(tmp_path):
    def loss_of(model, seed):
        return mlp_loss(model, seed) * (math.inf if seed > 1 else 1)

    store = scored(mlp(), tmp_path, loss_of=loss_of)
    both, first = (analysis.plan(store, recipes=MX, low_share=0.5, steps=s) for s in (None, 0))
    assert both == first
    assert math.isfinite(both.damage)


def test_fused_experts_are_planned_as_their_module(tmp_path):
    planned = analysis.plan(scored(tiny("mixtral"), tmp_path), recipes=MX, low_share=0.5)
    share = sum(c.flops_share for c in planned.choices if c.module.endswith("experts"))
    experts, rest = 2 * 2 * 3 * 32 * 48, 2 * (2 * 32 * 32 + 2 * 32 * 16 + 32 * 4) + 64 * 32
    assert share == pytest.approx(experts / (experts + rest))


def test_the_command_writes_the_plan(folder, store):
    flags = "--store", folder, "--recipes", MX, "--low-share", "0.5", "--gemms", "fprop"
    text, _ = command("plan", *flags, "--pin", "lm_head=none", "-o", folder.parent / "plan.yaml")
    assert "pinned by lm_head" in text
    planned = analysis.plan(
        store, recipes=MX, low_share=0.5, gemms="fprop", pin={"lm_head": "none"}
    )
    assert yaml.safe_load((folder.parent / "plan.yaml").read_text()) == planned.plan


def test_a_reason_has_no_exponent():
    key = GemmKey("fragile", "linear", "fprop")
    high, low = Alternative({key: "mxfp8"}, 1, 1), Alternative({key: "mxfp4"}, 0, 13.8)
    assert (
        "would add 1,280% to" in _reasons([[high, low]], [high], candidates("mxfp8", "mxfp4"))[key]
    )


def test_validation_measures_what_simulate_does_and_leaves_the_model_alone(store):
    model, batches = wide_llama(), [tokens(seed, 4, 32) for seed in range(2)]
    planned = analysis.plan(store, recipes=MX, low_share=0.5, exclude="lm_head")
    language_loss(model, 9).backward()
    before = [bits(t).clone() for p in model.parameters() for t in (p, p.grad)]
    random_state = torch.get_rng_state()
    result = numscope.validate(model, planned.plan, batches)
    after = [bits(t) for p in model.parameters() for t in (p, p.grad)]
    assert all(map(torch.equal, [*before, random_state], [*after, torch.get_rng_state()]))

    def loss():
        return sum(model(batch, labels=batch).loss.item() for batch in batches) / 2

    plan, rule, high, low = result.outcomes
    assert [o.name for o in result.outcomes] == ["plan", "first and last", "all mxfp8", "all mxfp4"]
    assert result.loss == pytest.approx(loss())
    with numscope.simulate(model, "mxfp4", exclude=["lm_head"]):
        assert low.loss_gap == pytest.approx(loss() - result.loss, abs=1e-6)
    assert plan.low_share == pytest.approx(planned.low_share)
    assert plan.low_share <= rule.low_share < plan.low_share + 0.03
    assert high.gradient_error < plan.gradient_error < low.gradient_error
    for outcome in result.outcomes:
        assert 0.5 < outcome.predicted_gradient_error / outcome.gradient_error < 2
    assert all(f"\n{outcome.name} " in str(result) for outcome in result.outcomes)


@pytest.mark.parametrize("gemm", ["dgrad", "wgrad"])
def test_the_backward_scores_predict_the_gradients_error(gemm):
    plan = {"default": {gemm: "mxfp4"}, "exclude": ["lm_head"]}
    outcome = numscope.validate(wide_llama(), plan, [tokens(0, 4, 32)]).outcomes[0]
    assert outcome.loss_gap == outcome.predicted_loss_gap == 0
    ratio = outcome.predicted_gradient_error / outcome.gradient_error
    # wgrad's error is the gradient's own, on a sample. dgrad's passes through the layers before it.
    assert ratio == pytest.approx(1, rel=0.05) if gemm == "wgrad" else 0.5 < ratio < 2


def test_on_a_real_model_the_plan_beats_the_rule_and_its_loss_is_predicted(tmp_path):
    model = load(DISTILGPT2).eval()
    # No score or error involves the embedding's gradient, which takes a third of the time.
    model.transformer.wte.requires_grad_(False)
    first, second = token_batches(DISTILGPT2, 2, 1, 48)
    settings = {"recipes": MX, "exclude": ["lm_head"], "roles": ["output"]}
    with capture.attach(model, tmp_path, sensitivity=True, **settings):
        model(first, labels=first).loss.backward()
    planned = analysis.plan(numscope.open(tmp_path), recipes=MX, low_share=0.5, gemms="fprop")
    plan, rule, *_ = numscope.validate(model, planned.plan, [second]).outcomes
    assert plan.kl < rule.kl
    assert 0.5 < plan.predicted_loss_gap / plan.kl < 2
    assert 0.5 < plan.predicted_gradient_error / plan.gradient_error < 2
