"""What is predicted of a low-precision optimizer, against what simulation then shows."""

import json
import math

import pytest
import torch

import numscope
from numscope import analysis, capture
from tests import command_line
from tests.api.clients import client_for
from tests.simulation.optimizer.loops import Given, draw, train

SHAPE, STEPS, ASKED = (64, 64), 120, {"exp_avg": "8bit", "weights": "bf16"}


def falling(step):
    """Large gradients, and then small ones, after which the second moment should fall."""
    return 1.0 if step < 20 else 0.05


def adam(model, beta2, kind=torch.optim.AdamW, **options):
    return kind(model.parameters(), 1e-4, (0.9, beta2), **options)


def attach(model, folder, run, **settings):
    return capture.attach(model, folder, run, recipes=[], every=1000, strict=True, **settings)


def trained(beta2, start):
    """Return the weights' movement in each 20 of the later steps, and each 20th second moment."""
    optimizer, weights, seconds = adam(model := Given(SHAPE), beta2), [], []
    with start(model):
        for step in range(0, STEPS, 20):
            train(model, optimizer, range(step, step + 20), falling)
            weights.append(model.weights[0].detach().clone())
            seconds.append(optimizer.state[model.weights[0]]["exp_avg_sq"].clone())
    return torch.stack(weights).diff(dim=0)[-3:], seconds


def simulated(beta2, choice):
    keys = dict(item.split(": ") for item in choice.split(", "))
    return trained(beta2, lambda model: numscope.simulate(model, optimizer=keys))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def exact(folder):
    return {
        beta2: trained(beta2, lambda m, b=beta2: attach(m, folder, str(b), judge_optimizer=ASKED))
        for beta2 in (0.95, 0.999)
    }


def judged(folder, run, **where):
    result = analysis.optimizer(numscope.open(folder), str(run), where=analysis.Filter(**where))
    return result, {row.choice: row for row in result.rows}


@pytest.mark.parametrize(
    ("beta2", "held", "stops", "verdict"),
    [
        (0.999, "bf16", True, "unsafe"),
        (0.999, "bf16:rounding=stochastic", False, "unknown"),
        (0.95, "bf16", False, "safe"),
    ],
)
def test_a_second_moment_stops_decaying_where_that_is_predicted(
    folder, exact, beta2, held, stops, verdict
):
    row = judged(folder, beta2)[1][f"exp_avg_sq: {held}"]
    assert (row.stops_decaying, row.verdict) == (stops, verdict)
    assert row.decay == pytest.approx(0 if stops else 1, abs=0.03)
    seconds, due = simulated(beta2, row.choice)[1], exact[beta2][1]
    assert (due[-1] < due[0]).all()
    if stops:
        assert (seconds[-1] >= seconds[0]).all()
    else:
        fallen, due = ((own[-1] / own[0]).mean().item() for own in (seconds, due))
        assert fallen == pytest.approx(due, rel=0.01)


@pytest.mark.parametrize(
    "choice",
    [
        "exp_avg: 8bit, exp_avg_sq: 8bit",
        "exp_avg_sq: fp8",
        "weights: bf16:rounding=stochastic",
        "gradients: fp8, ranks: 8",
        "exp_avg: 8bit, weights: bf16",
    ],
)
def test_the_predicted_error_and_gain_are_the_simulated_ones(folder, exact, choice):
    row, moved, due = judged(folder, 0.95)[1][choice], simulated(0.95, choice)[0], exact[0.95][0]
    error, gain = (moved - due).norm() / due.norm(), (moved * due).sum() / due.square().sum()
    assert row.update_error == pytest.approx(error.item(), rel=0.05)
    assert row.gain == pytest.approx(gain.item(), abs=0.02)


def test_judging_leaves_training_as_it_was(exact):
    assert torch.equal(exact[0.95][0], simulated(0.95, "exp_avg: fp32")[0])


def test_lost_updates_are_unsafe_and_a_short_run_shows_nothing_safe(folder, exact):
    result, rows = judged(folder, 0.95, steps="0-59")
    assert result.steps_seen == 60
    assert "safe" not in {row.verdict for row in result.rows}
    assert rows["exp_avg: bf16"].reason == "Its error builds up over 100 steps, and 60 were seen."
    assert rows["weights: bf16"].verdict == "unsafe"
    assert rows["weights: bf16"].lost_share > 0.5
    assert rows["weights: bf16:rounding=stochastic"].lost_share is None
    assert "2,000 steps" in judged(folder, 0.999)[1]["exp_avg_sq: bf16:rounding=stochastic"].reason


def test_python_the_command_and_the_route_give_one_answer(folder, exact):
    result, rows = judged(folder, 0.95)
    assert rows["exp_avg: 8bit, exp_avg_sq: 8bit"].bytes_saved == 8 - 2 * (256 + 4) / 256
    assert (rows["weights: bf16"].bytes_saved, rows["weights: bf16"].traffic_saved) == (4, 0)
    assert rows["gradients: bf16, ranks: 8"].traffic_saved == 2
    command = "analyze", "optimizer", "--store", folder, "--run", "0.95"
    text = command_line.numscope(*command)[0]
    assert text.startswith("Of the safe choices")
    assert result.summary in text
    assert rows["weights: bf16"].reason in text
    printed = json.loads(command_line.numscope(*command, "--json")[0])
    assert client_for(folder).get("/api/optimizer?run=0.95").json()["rows"] == printed["rows"]
    assert [row["gain"] for row in printed["rows"]] == [row.gain for row in result.rows]
    assert "layers=1 was not applied" in judged(folder, 0.95, layers=1)[0].notes[0]


@pytest.mark.parametrize("beta2", [0.999, 0.95])
def test_a_plain_capture_gives_the_rule_for_beta_and_nothing_safe(tmp_path, beta2):
    with attach(model := Given(SHAPE), tmp_path, "plain"):
        train(model, adam(model, beta2), 1)
    result, rows = judged(tmp_path, "plain")
    assert rows.pop("exp_avg_sq: bf16").verdict == ("unsafe" if beta2 == 0.999 else "unknown")
    assert {(row.verdict, row.update_error) for row in rows.values()} == {("unknown", None)}
    assert "judge_optimizer=True" in result.summary


def test_one_second_moment_that_flushes_is_found_outside_the_sample(tmp_path):
    def moved(start):
        optimizer, before = adam(model := Given((256, 256)), 0.95), model.weights[0].clone()
        with start(model):
            for step in range(20):
                gradient = torch.ones(256, 256)
                # The sample has every other block, and not this one.
                gradient[1, 0] = 1e-3 * (step == 17)
                optimizer.zero_grad()
                model(gradient).backward()
                optimizer.step()
        return model.weights[0] - before

    due = moved(lambda model: attach(model, tmp_path, "rare", judge_optimizer=True))
    row = judged(tmp_path, "rare")[1]["exp_avg_sq: 8bit"]
    assert row.gain == pytest.approx(1, abs=1e-4)
    assert row.verdict == "unsafe"
    assert "round to zero" in row.reason
    found = moved(lambda model: numscope.simulate(model, optimizer={"exp_avg_sq": "8bit"}))
    assert (found - due).norm() > due.norm()


def test_a_short_vector_that_freezes_is_sampled_and_weighed_by_its_size(tmp_path):
    model = Given((256, 256), 100, std=0)
    torch.nn.init.ones_(model.weights[1])
    optimizer = adam(model, 0.95, weight_decay=0)
    with attach(model, tmp_path, "gains", judge_optimizer=True):
        for _ in range(20):
            optimizer.zero_grad()
            model(1, 1).backward()
            optimizer.step()
    assert judged(tmp_path, "gains")[1]["weights: bf16"].lost_share == pytest.approx(100 / 65636)


def test_gradients_of_zero_are_no_evidence(tmp_path):
    with attach(model := Given(SHAPE), tmp_path, "zeros", judge_optimizer=True):
        train(model, adam(model, 0.95), 20, lambda step: 0.0)
    result, _ = judged(tmp_path, "zeros")
    assert result.steps_seen == 0
    assert result.summary.endswith("Every sampled gradient was zero.")


def test_moments_that_stay_in_float32_or_are_narrow_already_are_named(tmp_path):
    model = Given(SHAPE, (111, 111)).bfloat16()
    with attach(model, tmp_path, "odd", judge_optimizer=True):
        train(model, adam(model, 0.95), 20)
    result, rows = judged(tmp_path, "odd")
    packed = 64**2 / (64**2 + 111**2)
    assert rows["exp_avg: 8bit"].bytes_saved == pytest.approx(packed * (3 - 4 / 256))
    assert rows["exp_avg: bf16"].bytes_saved == 2
    assert "75% of a rank's parameters stay in float32" in result.notes[0]
    assert "already holds moments in fewer than 32 bits" in result.notes[1]


def test_another_optimizer_is_not_judged(tmp_path):
    with attach(model := Given(SHAPE), tmp_path, "other", judge_optimizer=True):
        train(model, adam(model, 0.999, torch.optim.NAdam), 20)
    result, _ = judged(tmp_path, "other")
    assert result.rows == ()
    assert "shows no step of Adam" in result.summary


def test_shadows_take_up_a_resumed_state_and_follow_a_scaler_and_skipped_parameters(tmp_path):
    def errors(run, scaler):
        model = Given(SHAPE, SHAPE, (8, 256))
        other = torch.optim.SGD([model.weights[1]])
        optimizer = torch.optim.Adam(model.weights[::2], 1e-4, weight_decay=0.1, fused=True)
        train(model, optimizer, 5)
        with attach(model, tmp_path, run, judge_optimizer=True):
            for step in range(5, 25):
                model.zero_grad()
                loss = model(*draw(model, step, math.inf if step == 9 and run == "scaled" else 1))
                scaler.scale(loss).backward()
                for weight in model.weights if step == 9 and run == "plain" else ():
                    weight.grad = None
                scaler.step(optimizer)
                scaler.step(other)
                scaler.update()
        return judged(tmp_path, run)

    result, scaled = errors("scaled", torch.amp.GradScaler("cpu"))
    assert scaled == errors("plain", torch.amp.GradScaler("cpu", enabled=False))[1]
    assert result.steps_seen == 19
    assert "leave out up to 40%" in result.notes[0]
