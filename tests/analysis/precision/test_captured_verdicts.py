"""Verdicts on real captures, in cases so clear that no limit decides them."""

import math

import pytest
import torch
from torch import nn

import numscope
from numscope import analysis, capture
from numscope.analysis import Filter
from numscope.analysis.planning.results import plan_file_text, unexportable_note
from numscope.capture.scores.scorer import Scorer
from numscope.simulation.trial.comparison import MIN_STEPS
from tests import command_line
from tests.capture.loops import mlp, tiny, train, train_mlp

FLUSHING = "fp16:shift=-20"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    settings = {"recipes": ["bf16", FLUSHING], "include": ["*attn*", "*mlp.*", "*norm", "lm_head"]}
    with capture.attach(model := tiny("llama"), folder, "llama", **settings) as cap:
        cap.record("mine", torch.ones(4))
        train(model, steps=2)
    with capture.attach(model := mlp(), folder, "unscored", recipes=["bf16"], sensitivity=False):
        train_mlp(model, 1)
    return folder


@pytest.fixture(scope="module")
def store(folder):
    return numscope.open(folder)


@pytest.fixture(scope="module")
def result(store):
    return analysis.verdicts(store, "llama")


def test_bf16_is_safe_and_a_recipe_that_flushes_the_gradients_is_not(result):
    assert [whole.verdict for whole in result.recipes] == ["safe", "unsafe"]
    assert result.summary.startswith("bf16 is safe.")


def test_the_gradient_error_is_the_root_of_the_damage_of_all_gemms(result):
    gemms = [own for v in result.verdicts if v.recipe == "bf16" for own in v.gemms]
    assert len(gemms) == 3 * (2 * 7 + 1)
    assert result.recipes[0].gradient_error == pytest.approx(sum(g.damage for g in gemms) ** 0.5)


def test_attention_and_norms_get_no_verdict_and_the_answer_says_so(store, result):
    assert all(v.module.endswith(("proj", "lm_head")) for v in result.verdicts)
    basis = " ".join(result.answer.basis)
    assert "Attention's own products were not judged" in basis
    assert "model.layers.{0-1}.input_layernorm" in basis
    assert analysis.check(store, "llama", recipes="bf16").status == 0


def test_a_recipe_that_flushes_the_gradients_loses_the_smallest_altogether(result):
    queries = [v for v in result.verdicts if v.recipe == FLUSHING and v.module.endswith("q_proj")]
    assert [(v.verdict, v.figure) for v in queries] == [("unsafe", "lost")] * 2


def test_scores_are_labelled_as_estimates_unless_they_were_probed(tmp_path, result):
    assert result.answer.basis[0].startswith("The errors are estimates")
    with capture.attach(model := tiny("llama"), tmp_path, recipes=["bf16"], probe=True):
        train(model, steps=1)
    probed = analysis.verdicts(numscope.open(tmp_path))
    assert probed.answer.basis[0] == "The errors are from probed scores, on step 0 alone."


def test_the_baseline_is_given_also_if_it_is_not_asked_for(store):
    answer = analysis.verdicts(store, "llama", recipes=FLUSHING).answer
    assert any(words.startswith("The baseline, bf16, has") for words in answer.basis)


def test_a_recipe_that_is_named_only_afterwards_is_unknown(store):
    result = analysis.verdicts(store, "llama", recipes="bf16,e5m2")
    assert [whole.verdict for whole in result.recipes] == ["safe", "unknown"]
    assert result.answer.next_steps[0].command.endswith("--recipes e5m2 train.py")


def test_a_filter_on_components_narrows_the_scores(store, result):
    mlps = analysis.verdicts(store, "llama", recipes="bf16", where=Filter(components="mlp"))
    damages = [v.damage for v in result.verdicts if v.recipe == "bf16" and ".mlp." in v.module]
    assert mlps.recipes[0].gradient_error == pytest.approx(math.sqrt(sum(damages)))


def test_a_note_names_the_filters_that_scores_cannot_follow(store):
    notes = analysis.verdicts(store, "llama", where=Filter(roles="input", ranks=0)).notes
    assert any("cannot follow the filter on ranks and roles" in note for note in notes)


def test_a_run_without_scores_shows_its_figures_and_no_effect(store):
    result = analysis.verdicts(store, "unscored")
    assert {verdict.verdict for verdict in result.verdicts} == {"unknown"}
    assert all(verdict.figure.endswith(" dB") for verdict in result.verdicts)
    assert result.recipes[0].gradient_error is None


def test_check_without_scores_gives_the_options_that_decide_it(folder):
    arguments = ("check", "--run", "unscored", "--store", folder)
    options = command_line.numscope(*arguments, status=2)[1].rpartition("add: ")[2]
    assert options == "--sqnr-db 18,12 --underflow-pct 25,75 --overflow-pct 0.1,5\n"
    assert command_line.numscope(*arguments, *options.split())[0].startswith("Passed")


def test_the_plan_that_the_report_suggests_keeps_the_fragile_layer_high(tmp_path, monkeypatch):
    """Only the last layer's values are so large that fp16 makes them inf."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 4))
    model[2].register_forward_pre_hook(lambda _, inputs: inputs[0] * 1e6)
    with capture.attach(model, tmp_path / "my store", "it's", recipes=["fp16"]) as cap:
        logits = model(torch.randn(64, 32)) * 1e-6
        nn.functional.cross_entropy(logits, torch.randint(4, (64,))).backward()
        cap.step()
    monkeypatch.chdir(tmp_path)
    result = analysis.verdicts(numscope.open("my store"), recipes="fp16")
    assert result.recipes[0].keep_high == ("2",)
    printed = command_line.numscope("report", "--recipes", "fp16", "--store", "my store")[0]
    [words] = [own for own in command_line.suggestions(printed) if own[0] == "plan"]
    command_line.numscope(*words)
    with numscope.simulate(model, "plan.yaml"):
        assert model(torch.randn(64, 32)).abs().max() > 65504


def test_experts_without_tokens_leave_nothing_unknown(tmp_path):
    with capture.attach(model := tiny("mixtral"), tmp_path, recipes=["bf16"]) as cap:
        # One token goes to two of the experts.
        model(torch.tensor([[1]])).logits.square().sum().backward()
        cap.step()
    assert analysis.check(numscope.open(tmp_path)).status == 0


def test_experts_without_tokens_are_named_in_the_answer_and_the_plan(tmp_path):
    """Expert 1 is called with no tokens, 2 is never called, and 3 is captured only in part."""
    model = nn.ModuleDict({"experts": nn.ModuleList(mlp() for _ in range(4))})
    sections = {"experts.3.*": {"roles": ["param"], "recipes": []}}
    with capture.attach(model, tmp_path, recipes=["bf16"], layers=sections) as cap:
        for expert, tokens in {0: 4, 1: 0, 3: 4}.items():
            model["experts"][expert](torch.randn(tokens, 8)).square().sum().backward()
        cap.step()
    store, names = numscope.open(tmp_path), "experts.{1-2}.0, experts.{1-2}.2."

    def basis(**where):
        return " ".join(analysis.verdicts(store, where=Filter(**where)).answer.basis)

    assert "4 layers got no tokens on the scored steps" in basis()
    assert names in basis()
    assert "no weight" not in basis()
    assert "2 layers got no tokens" in basis(exclude="experts.2.*")
    assert "no tokens" not in basis(modules="experts.0.*")
    planned = analysis.plan(store, recipes="none,bf16", low_share=1)
    assert planned.idle == ("experts.1.0", "experts.1.2", "experts.2.0", "experts.2.2")
    assert names in plan_file_text(planned, as_json=False)
    assert "4-bit" not in unexportable_note(planned)


def test_a_frozen_layer_that_no_gradient_reaches_is_unknown(tmp_path):
    (model := mlp())[0].requires_grad_(False)
    with capture.attach(model, tmp_path, recipes=["bf16"]) as cap:
        model(torch.randn(4, 8)).square().sum().backward()
        cap.step()
    result = analysis.verdicts(numscope.open(tmp_path))
    assert {v.module: v.verdict for v in result.verdicts} == {"0": "unknown", "2": "safe"}
    assert result.answer.next_steps[0].command.endswith("--exclude 0")


def test_a_layers_section_leaves_its_layers_out_of_the_other_recipes(tmp_path):
    with capture.attach(model := mlp(), tmp_path, recipes=["bf16"], layers={"0": {"recipes": []}}):
        train_mlp(model, 1)
    result = analysis.verdicts(numscope.open(tmp_path))
    assert result.recipes[0].verdict == "safe"
    assert "The run's `layers` setting keeps bf16 from 1 layer." in result.answer.basis


def test_a_step_whose_scores_were_all_skipped_is_not_taken_for_safe(tmp_path, monkeypatch):
    def short_of_memory(*_):
        raise MemoryError

    with capture.attach(model := mlp(), tmp_path, recipes=["bf16"], every=1):
        train_mlp(model, 1)
        monkeypatch.setattr(Scorer, "_see_linear", short_of_memory)
        train_mlp(model, 1)
    store = numscope.open(tmp_path)
    result = analysis.verdicts(store)
    assert result.recipes[0].verdict == "unknown"
    assert "There are no scores for step 1." in result.answer.basis
    assert analysis.check(store, where=Filter(steps=0)).status == 0


def test_evaluation_passes_have_no_scores(tmp_path):
    with capture.attach(model := mlp(), tmp_path, recipes=["bf16"], evaluation=True, every=1):
        with torch.no_grad():
            model.eval()(torch.randn(4, 8))
        train_mlp(model.train(), 1)
    result = analysis.verdicts(numscope.open(tmp_path), where=Filter(training=False))
    assert result.recipes[0].verdict == "unknown"


def test_scores_are_enough_without_the_operands(tmp_path):
    with capture.attach(model := mlp(), tmp_path, recipes=["mxfp8"], roles=["output"]):
        train_mlp(model, 1)
    result = analysis.verdicts(numscope.open(tmp_path), recipes="mxfp8")
    assert [verdict.damage > 0 for verdict in result.verdicts] == [True, True]


@pytest.mark.parametrize(
    ("steps", "stop_after", "suggested"),
    [(MIN_STEPS, None, MIN_STEPS), (3, None, 200), (25, 1, 200)],
)
def test_the_suggested_trial_is_no_longer_than_the_script(tmp_path, steps, stop_after, suggested):
    settings = {"recipes": ["mxfp8"], "every": 100, "stop_after": stop_after, "probe": True}
    with capture.attach(model := mlp(), tmp_path, **settings):
        train_mlp(model, steps)
    *_, trial = analysis.verdicts(numscope.open(tmp_path)).answer.next_steps
    assert trial.command.endswith(f" --steps {suggested} train.py")
    printed = command_line.numscope("plan", "--store", tmp_path, "-o", tmp_path / "plan.yaml")[0]
    assert f"--steps {suggested} " in " ".join(printed.replace("\\", "").split())


class SquaredRelu(nn.Module):
    def forward(self, x):
        return x.relu().square()


@pytest.mark.parametrize(
    ("activation", "dtype", "probe", "words"),
    [
        (nn.ReLU, None, False, "Estimates leave those out"),
        (nn.ReLU, torch.float16, True, "counts a quarter"),
        (SquaredRelu, None, False, None),
        (SquaredRelu, torch.float16, False, None),
        (nn.GELU, None, True, None),
    ],
)
def test_the_answer_says_how_it_counts_what_a_relu_switches(
    tmp_path, activation, dtype, probe, words
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), activation(), nn.Linear(256, 16))
    with capture.attach(model, tmp_path, recipes=["mxfp8"], probe=probe):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = nn.functional.cross_entropy(model(torch.randn(256, 64)), torch.arange(256) % 16)
        loss.backward()
    basis = analysis.verdicts(numscope.open(tmp_path)).answer.basis
    said = [sentence for sentence in basis if "follow a ReLU" in sentence]
    assert [words in sentence for sentence in said] == [True] * bool(words)
