"""Damage is that of the step's gradient, however the step is split, scaled or sharded."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn

import numscope
from benchmarks.scores import Measured
from benchmarks.small_models import ARCHITECTURES, batch_loss
from numscope import analysis, capture
from numscope.analysis.precision.scores.effect import SWITCH_WEIGHT, Effect
from numscope.analysis.precision.scores.gemms import read_gemms
from numscope.store.read.store import open_run
from tests.capture.loops import inputs
from tests.capture.scores.steps import RECIPE, SETTINGS, STEPS, classifier, effects, step
from tests.ranks import on_ranks
from tests.records import rows

GEMMS = ("fprop", "dgrad", "wgrad")


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    @functools.cache
    def run(probe=False, steps=1, **options):
        folder = tmp_path_factory.mktemp("scores")
        with capture.attach(model := classifier(), folder, probe=probe, every=1, **SETTINGS) as cap:
            for _ in range(steps):
                step(model, **options)
                cap.step()
        return effects(folder)

    return run


def assert_alike(found, expected, share):
    for gemm in GEMMS:
        assert found[gemm].gradient_error == pytest.approx(expected[gemm].gradient_error, rel=share)
        assert found[gemm].size == pytest.approx(expected[gemm].size, rel=share)


@pytest.mark.parametrize("gemm", GEMMS)
def test_a_probe_predicts_the_error_that_simulation_gives(scored, gemm):
    model, losses = classifier(), []

    def loss():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", lambda tensor: losses.append(tensor))
            step(model)
        return losses.pop()

    measured = Measured(model, loss).damage({"default": {gemm: RECIPE}})
    assert scored(probe=True)[gemm].gradient_error == pytest.approx(measured**0.5, rel=0.2)


@pytest.mark.parametrize("probe", [False, True])
def test_accumulation_changes_no_score(scored, probe):
    assert_alike(scored(probe, STEPS, parts=8), scored(probe, STEPS), 0.2)


@pytest.mark.parametrize("probe", [False, True])
def test_a_gradscalers_scale_changes_no_score(scored, probe):
    assert_alike(scored(probe, scaler=torch.amp.GradScaler("cpu", 2.0**14)), scored(probe), 1e-4)


@pytest.mark.parametrize("probe", [False, True])
def test_a_summed_cross_entropy_scores_like_a_mean(scored, probe):
    assert_alike(scored(probe, factor=512), scored(probe), 0.01)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(Path(__file__).with_name("steps.py"), cwd=folder)
    return folder / "numscope-data"


@pytest.mark.parametrize("run", ["ddp", "fsdp", "tp", "ddp-probed", "unused-probed"])
def test_two_ranks_score_like_one_process_with_their_whole_batch(scored, ranks, run):
    assert_alike(effects(ranks, run), scored("probed" in run, STEPS), 0.2)


def test_a_cross_entropy_is_known_where_dtensor_cuts_the_vocabulary(ranks):
    query = "select max(token_weight) from sensitivity where run = 'cut-head' group by rank"
    assert rows(numscope.open(ranks), query) == [(pytest.approx(1 / 512, 0.05),)] * 2


def test_a_model_that_talks_to_other_ranks_is_not_probed_and_says_so(ranks):
    query = "select distinct run, message from events order by 1"
    found = dict(rows(numscope.open(ranks), query))
    assert list(found) == ["fsdp-probed", "talkative-probed", "tp-probed"]
    assert "sharded" in found["fsdp-probed"]
    assert "talks to other ranks" in found["talkative-probed"]


def gemms_of(folder):
    return {g.key[::2]: g for g in read_gemms(open_run(numscope.open(folder)), None)}


def test_a_flushed_gradient_is_lost_however_small_its_share(tmp_path):
    class TwoPaths(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(64, 32), nn.Linear(64, 32)

        def forward(self, x):
            return self.loud(x) + 1e-7 * self.quiet(x)

    with capture.attach(model := TwoPaths(), tmp_path, recipes=["fp16", "bf16"]):
        step(model)
    found = gemms_of(tmp_path)
    assert found["quiet", "wgrad"].damage["fp16"] < 1e-12
    assert found["quiet", "wgrad"].lost == {"fp16": (0, 1.0)}
    assert found["loud", "wgrad"].lost == {}


def test_a_heads_dgrad_is_estimated_by_the_gradient_that_it_can_reach(tmp_path):
    class Block(nn.Linear):
        def forward(self, x):
            return x + 0.05 * super().forward(x)

    torch.manual_seed(0)
    model = nn.Sequential(*(Block(64, 64) for _ in range(8)), nn.Linear(64, 64))
    x, labels = torch.randn(256, 64), torch.randint(64, (256,))

    def loss():
        return nn.functional.cross_entropy(model(x), labels)

    with capture.attach(model, tmp_path, recipes=[RECIPE]):
        loss().backward()
    measured = Measured(model, loss).damage({"layers": {"8": {"dgrad": RECIPE}}})
    assert measured < gemms_of(tmp_path)["8", "dgrad"].damage[RECIPE] < 8 * measured


def test_a_step_without_any_weighted_gradient_is_left_out_of_the_mean(tmp_path):
    def damage(steps):
        model, folder = classifier(), tmp_path / str(steps)
        head = model[4].weight.detach().clone()
        with capture.attach(model, folder, start_step=2 - steps, **SETTINGS) as cap:
            for factor in (0, 1)[-steps:]:
                model[4].weight.data = head * factor
                step(model)
                cap.step()
        found = gemms_of(folder)["0", "wgrad"]
        return found.damage[RECIPE], found.flops

    assert damage(2) == pytest.approx(damage(1))


def test_a_close_fit_under_another_loss_is_not_called_safe_on_an_estimate(tmp_path):
    model, x = classifier(), inputs(0, (256, 64)).detach()
    target = model(x).detach() + 1e-3 * inputs(1, (256, 32)).detach()

    def loss():
        return nn.functional.mse_loss(model(x), target)

    with capture.attach(model, tmp_path, recipes=[RECIPE]):
        loss().backward()
    result = analysis.verdicts(numscope.open(tmp_path))
    assert Measured(model, loss).damage(RECIPE) > 1
    assert result.recipes[0].verdict == "marginal"
    assert "not seen to be a cross-entropy" in " ".join(result.answer.basis)
    assert "under this loss it may be far more" in result.verdicts[0].reason


def test_a_bias_on_a_norms_outlier_feature_is_not_missed(tmp_path):
    """As in GPT-2, one feature has a large gain, and every row of the head reads it alike."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 512, bias=False))
    model[1].weight.data[0], model[2].weight.data[:, 0] = 30, 1
    model[1].bias.data[0] = 30
    x, labels = inputs(0, (256, 64)).detach() + 0.5, torch.arange(256)

    def loss():
        return nn.functional.cross_entropy(model(x), labels)

    with capture.attach(model, tmp_path, recipes=["mxfp4"]):
        loss().backward()
    measured = Measured(model, loss).damage({"layers": {"2": {"dgrad": "mxfp4"}}})
    assert 1 / 4 < gemms_of(tmp_path)["2", "dgrad"].damage["mxfp4"] / measured < 4


def resnet_effects(folder, recipes, **settings):
    """Return the sum of fprop's effects for each recipe, and fprop's simulated damage."""
    model, [batch] = ARCHITECTURES["resnet"].model(0), ARCHITECTURES["resnet"].batches(0, 1)
    with capture.attach(model, folder, recipes=recipes, **settings):
        batch_loss(model, batch).backward()
    model.zero_grad()
    gemms = [gemm for key, gemm in gemms_of(folder).items() if key[1] == "fprop"]
    measured = Measured(model, lambda: batch_loss(model, batch))
    return [
        (sum((g.effects[r] for g in gemms), Effect()), measured.damage({"default": {"fprop": r}}))
        for r in recipes
    ]


def test_with_relus_the_margin_covers_the_harm_of_the_error_that_simulation_gives(tmp_path):
    [(effect, measured)] = resnet_effects(tmp_path, ["mxfp8"])
    assert 4 * effect.damage < measured
    harmful = effect.damage + SWITCH_WEIGHT * (measured - effect.damage)
    assert harmful < effect.damage * effect.most / effect.weighed


def test_with_relus_and_another_loss_the_margin_covers_the_whole_error(tmp_path):
    torch.manual_seed(0)
    hidden = (part for _ in range(3) for part in (nn.Linear(128, 128), nn.ReLU()))
    model, x = nn.Sequential(*hidden, nn.Linear(128, 10)), inputs(0, (128, 128)).detach()

    def loss():
        return nn.functional.mse_loss(model(x), x[:, :10])

    with capture.attach(model, tmp_path, recipes=["mxfp8"]):
        loss().backward()
    effects = [g.effects["mxfp8"] for key, g in gemms_of(tmp_path).items() if key[1] == "fprop"]
    measured = Measured(model, loss).damage({"default": {"fprop": "mxfp8"}})
    assert 5 * sum(effect.damage for effect in effects) < measured
    assert measured < sum(effect.damage * effect.most / effect.weighed for effect in effects)


def test_with_relus_a_probe_holds_for_errors_far_from_the_size_of_its_move(tmp_path):
    recipes = ["bf16", "mxfp8", "nvfp4"]
    probed = resnet_effects(tmp_path / "probed", recipes, probe=True)
    assert [1 / 2 < effect.damage / measured < 2 for effect, measured in probed] == [True] * 3
    # What the estimate leaves out is switches, which weigh less against the batch's noise.
    [(estimate, _)], (effect, _) = resnet_effects(tmp_path / "default", ["mxfp8"]), probed[1]
    assert 1 < effect.noise / estimate.noise < effect.damage / estimate.damage / 2
