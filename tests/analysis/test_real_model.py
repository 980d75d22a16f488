"""Every analysis against brute force on the raw tensors of distilgpt2."""

import functools
import math

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013

import numscope
from numscope import analysis
from numscope.analysis import Filter
from numscope.formats.roles import ROLES
from tests.analysis import oracles
from tests.analysis.oracles import ATTENTION, LINEAR, all_values, decibels, distinct, mx, total
from tests.marks import thorough

# For float32 tensors, whose fingerprints are rounded. docs/reference/analysis.md states these.
SQNR_DB, SHARE_POINTS, QUANTILE = 0.1, 0.1, 2**-7
ROUNDING = {"rel": 1e-10, "abs": 0}
OPERANDS = 3 + 6
# Of the linear layer, of attention's products, and at the edge of the attention module.
RECORDED = 6 + 11 + 2


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for run in ("bf16", "fp32"):
        oracles.capture_distilgpt2(folder, run, autocast=run == "bf16")
    return numscope.open(folder)


@pytest.fixture(scope="module")
def raw(store):
    return functools.cache(lambda run: oracles.tensors_by_place(store, run))


def summed_axis(row):
    return ROLES[row.role].axes[row.gemm]


def assert_errors(row, expected, exact):
    if exact:
        names = ("nonzero", "underflows", "overflows", "subnormals")
        assert [getattr(row, name) for name in names] == [expected[name] for name in names]
    near = {"abs": 1e-9 if exact else SQNR_DB}
    assert row.sqnr_db == approx(decibels(expected["signal"], expected["noise"]), **near)
    for name in ("underflow", "overflow", "subnormal"):
        share = 100 * expected[f"{name}s"] / expected["nonzero"]
        assert getattr(row, f"{name}_pct") == approx(share, abs=1e-9 if exact else SHARE_POINTS)


@pytest.mark.parametrize(
    ("run", "exact"), [("bf16", False), thorough("fp32", False), thorough("fp32", True)]
)
def test_per_tensor_recipes_that_capture_did_not_measure(store, raw, run, exact):
    recipes = {"fp8": "e4m3", "fp8_e5m2": "e5m2", "e4m3": "e4m3", "fp8:element=e2m1": "e2m1"}
    result = analysis.overflow(store, run, recipes=list(recipes), exact=exact)
    assert len(result.rows) == OPERANDS * len(recipes)
    assert result.steps == (0, 1, 2)
    for row in result.rows:
        own = distinct(raw(run)[row.module, row.role])
        amaxes = [t["x"].abs().max().item() * (row.recipe != "e4m3") for t in own]
        each = list(
            map(oracles.cast_errors, (t["x"] for t in own), [recipes[row.recipe]] * 9, amaxes)
        )
        assert (row.tensors, row.exact) == (len(own), run == "bf16" or exact)
        assert_errors(row, total(each), row.exact)
        if row.exact:
            sqnrs = [decibels(e["signal"], e["noise"]) for e in each]
            worst = own[int(np.argmin(sqnrs))]
            assert row.lowest_sqnr_db.value == approx(min(sqnrs), abs=1e-9)
            assert (row.lowest_sqnr_db.tensor_id, row.lowest_sqnr_db.step) == (
                worst["tensor_id"],
                worst["step"],
            )


@pytest.mark.parametrize("run", ["bf16", thorough("fp32")])
def test_fp16_on_every_role(store, raw, run):
    rows = analysis.overflow(store, run, recipes="fp16").rows
    assert len(rows) == len(raw(run)) == RECORDED
    for row in rows:
        own = distinct(raw(run)[row.module, row.role])
        assert_errors(row, total(oracles.cast_errors(t["x"], "fp16") for t in own), exact=True)


@pytest.mark.parametrize("run", ["bf16", "fp32"])
def test_mx_rules_and_blocks_equal_torchao(store, raw, run):
    where = Filter(steps=1, roles="input,grad_output,key,probs")
    result = analysis.mx_scaling(store, run, rules="floor,ceil,even", blocks="16,64", where=where)
    assert len(result.rows) == 2 * 5
    for row in result.rows:
        own = [t["x"] for t in raw(run)[row.module, row.role] if t["step"] == 1]
        settings = [(rule, block) for block in (16, 64) for rule in ("floor", "ceil", "even")]
        for choice, (rule, block) in zip(row.choices, settings, strict=True):
            x = torch.stack(own).double()
            y = torch.stack([mx(one, summed_axis(row), rule, block) for one in own])
            assert choice.recipe == f"mxfp4:block={block}:rule={rule}"
            expected = decibels(x.square().sum(), (x - y).square().sum())
            assert choice.sqnr_db == approx(expected, abs=1e-9)
            lost = ((x != 0) & (y == 0)).sum().item() / (x != 0).sum().item()
            assert choice.underflow_pct == approx(100 * lost, **ROUNDING)
        assert row.best.sqnr_db == max(choice.sqnr_db for choice in row.choices)


def test_verdicts_of_a_block_recipe_from_raw_tensors(store, raw):
    limits = analysis.Thresholds(sqnr_db=(17, 15), underflow_pct=100, overflow_pct=100)
    result = analysis.verdicts(store, "bf16", limits, recipes="mxfp4", where=Filter(modules=LINEAR))
    operands = {
        "fprop": {"input": -1, "weight": -1},
        "dgrad": {"grad_output": -1, "weight": 0},
        "wgrad": {"grad_output": 0, "input": 0},
    }
    [verdict] = result.verdicts
    assert [own.gemm for own in verdict.gemms] == list(operands)
    for own in verdict.gemms:
        sqnr, tensor_id = min(
            (decibels(x.square().sum(), (x - mx(t["x"], axis)).square().sum()), t["tensor_id"])
            for role, axis in operands[own.gemm].items()
            for t in distinct(raw("bf16")[LINEAR, role])
            for x in [t["x"].double()]
        )
        grade = "unsafe" if sqnr < 15 else "marginal" if sqnr < 17 else "safe"
        assert (own.verdict, own.tensor_id) == (grade, tensor_id)
        assert f"SQNR {sqnr:.1f} dB" in own.reason


@pytest.mark.parametrize("run", ["bf16", "fp32"])
def test_delayed_scaling_replays_the_maxima(store, raw, run):
    where = Filter(roles="input,grad_output,grad_scores")
    result = analysis.delayed_scaling(store, run, histories="1,3", margins="0,2", where=where)
    assert len(result.rows) == 4
    assert not any("sampled" in note for note in result.notes)
    for row in result.rows:
        own, name = raw(run)[row.module, row.role], "e5m2" if "grad" in row.role else "e4m3"
        amaxes = [t["x"].abs().max().item() for t in own]
        for choice, (margin, history) in zip(
            row.choices, [(0, 1), (0, 3), (2, 1), (2, 3)], strict=True
        ):
            found = total(
                oracles.cast_errors(t["x"], name, max(amaxes[:i][-history:]), margin)
                for i, t in enumerate(own)
                if t["step"] > 0
            )
            near = {"abs": 1e-9 if run == "bf16" else SQNR_DB}
            assert choice.sqnr_db == approx(decibels(found["signal"], found["noise"]), **near)
            assert choice.overflow_pct == approx(
                100 * found["overflows"] / found["nonzero"], **near
            )
    assert any(row.choices[0].overflow_pct > 0 for row in result.rows)


@pytest.mark.parametrize(
    ("run", "element"), [("bf16", "e4m3"), ("bf16", "e2m1"), ("bf16", "fp16"), ("fp32", "e4m3")]
)
def test_the_sweep(store, raw, run, element):
    where = Filter(roles="probs,grad_output,query", micro_batches=1)
    rows = analysis.scaling(store, run, element=element, where=where).rows
    assert len(rows) == 4
    for row in rows:
        x = all_values([t for t in raw(run)[row.module, row.role] if t["micro_batch"] == 1])
        amax, errors = np.abs(x).max(), []
        for point in row.points:
            elements, over = oracles.cast(x / 2.0**point.exponent, element)
            y = elements * 2.0**point.exponent
            errors.append(mse := np.square(x - y).mean())
            lost = 100 * ((x != 0) & (y == 0)).sum() / (x != 0).sum()
            shares = lost, 100 * over.sum() / (x != 0).sum()
            assert (point.underflow_pct, point.overflow_pct) == approx(shares, **ROUNDING)
            near = {"abs": 1e-9 if run == "bf16" else SQNR_DB}
            assert point.sqnr_db == approx(decibels(np.square(x).mean(), mse), **near)
            assert point.psnr_db == approx(decibels(amax**2, mse), **near)
            if run == "bf16":
                cosine = x @ y / np.linalg.norm(x) / np.linalg.norm(y) if y.any() else 0
                misses = np.abs(x - y)
                expected = mse, misses.mean(), misses.max(), cosine
                found = point.mse, point.mean_error, point.max_error, point.cosine or 0
                assert found == approx(expected, **ROUNDING)
        best = errors[row.points.index(row.best)]
        assert best == approx(min(errors), rel=1e-12 if run == "bf16" else 0.01, abs=0)
        assert row.points[0].overflow_pct > 0
        assert row.points[-1].underflow_pct == 100


@pytest.mark.parametrize("run", ["bf16", "fp32"])
def test_the_loss_scale(store, raw, run):
    result = analysis.loss_scale(store, run, where=Filter(steps=2), margin=3)
    own = [t for (_, role), found in raw(run).items() if role.startswith("grad_") for t in found]
    x = torch.from_numpy(all_values([t for t in own if t["step"] == 2])).float()
    assert (x * result.largest.scale).half().isfinite().all()
    assert not (x * result.largest.scale * 2).half().isfinite().all()
    assert (result.recommended.scale, result.amax) == (result.largest.scale / 8, x.abs().max())
    x = x[x != 0]
    for row in result.rows[::3]:
        half = (x * row.scale).half()
        shares = [100 * flags.sum().item() / len(x) for flags in (half == 0, half.isinf())]
        assert row.underflow_pct == approx(shares[0], **ROUNDING)
        assert row.overflow_pct == approx(shares[1], abs=1e-9 if run == "bf16" else SHARE_POINTS)


@pytest.mark.parametrize("run", ["bf16", thorough("fp32")])
def test_distributions(store, raw, run):
    shares = (0, 0.001, 0.25, 0.5, 0.875, 1)
    where = Filter(roles=sorted({role for _, role in raw(run)}), steps="1-")
    logarithmic = analysis.distribution(store, run, quantiles=shares, where=where).rows
    zoom = {"histogram": "linear", "bins": 7, "low": -0.01, "high": 0.03}
    linear = analysis.distribution(store, run, where=where, **zoom).rows
    assert len(logarithmic) == RECORDED
    for row, zoomed in zip(logarithmic, linear, strict=True):
        x = all_values([t for t in raw(run)[row.module, row.role] if t["step"] > 0])
        centred, magnitudes = x - x.mean(), np.abs(x[x != 0])
        kurtosis = np.square(centred**2).mean() / x.var() ** 2
        spread = math.log2(magnitudes.max() / magnitudes.min())
        assert (row.numel, row.zeros, row.min, row.max) == (
            len(x),
            count_true(x == 0),
            x.min(),
            x.max(),
        )
        found = row.variance, row.kurtosis, row.dynamic_range
        assert found == approx((x.var(), kurtosis, spread), **ROUNDING)
        assert row.mean == approx(x.mean(), abs=1e-12 * row.rms)
        near = {"rel": 0 if row.exact else QUANTILE, "abs": 0}
        for quantiles, values in ((row.quantiles, x), (row.magnitude_quantiles, np.abs(x))):
            assert quantiles == approx(np.quantile(values, shares, method="inverted_cdf"), **near)
        assert (
            list(row.histogram.counts) == np.histogram(magnitudes, row.histogram.edges)[0].tolist()
        )
        assert sum(row.histogram.counts) == len(magnitudes)
        bins = zoomed.histogram
        expected = [
            count_true(x < -0.01),
            *np.histogram(x, 7, (-0.01, 0.03))[0],
            count_true(x > 0.03),
        ]
        near = {"abs": 0 if row.exact else 0.01 * len(x)}
        assert [bins.below, *bins.counts, bins.above] == approx(expected, **near)
        assert row.exact == (raw(run)[row.module, row.role][0]["dtype"] == "bfloat16")


def count_true(flags):
    return int(flags.sum())


@pytest.mark.parametrize("run", ["bf16", thorough("fp32")])
def test_drift(store, raw, run):
    rows = analysis.drift(store, run, where=Filter(roles="input,probs,grad_output")).rows
    assert len(rows) == 5
    for row in rows:
        own = raw(run)[row.module, row.role]
        x = [all_values([t for t in own if t["step"] == step]) for step in row.steps]
        assert row.from_first == approx([oracles.distance(x[0], later) for later in x], abs=1e-12)
        assert row.from_previous[2] == approx(oracles.distance(x[1], x[2]), abs=1e-12)
        assert row.rms == approx([np.sqrt(np.square(own).mean()) for own in x], **ROUNDING)
        assert row.largest_jump == row.from_previous[row.largest_jump_step] > 0


@pytest.mark.parametrize("run", ["bf16", thorough("fp32")])
def test_outliers(store, raw, run):
    rows = analysis.outliers(store, run, where=Filter(steps=0), factor=3, size=10).rows
    assert len(rows) == 2 * OPERANDS - 1
    for row in rows:
        x = store.tensor(row.tensor_id).double()
        if row.module == ATTENTION:
            assert row.heads.largest[0].index == x.abs().amax((0, 2, 3)).argmax()
            x = x.permute(0, 2, 1, 3).flatten(2)
        x = x.reshape(-1, x.shape[-1])
        for profile, dim in ((row.channels, 0), (row.tokens, 1)):
            amax, energy = x.abs().amax(dim), x.square().sum(dim)
            median = amax[amax > 0].quantile(0.5).item()
            assert (profile.outliers, profile.count) == (count_true(amax > 3 * median), len(amax))
            assert [o.amax for o in profile.largest] == amax.topk(5).values.tolist()
            top = profile.largest[0]
            expected = top.amax / median, 100 * float(energy[top.index] / energy.sum())
            assert (top.ratio, top.energy_pct) == approx(expected, **ROUNDING)
            assert list(profile.amax) == [run.max() for run in amax.split(profile.stride)]
    assert sum(row.channels.outliers for row in rows) > 0


@pytest.mark.parametrize("run", ["bf16", "fp32"])
def test_the_map_of_blocks(store, run):
    where = Filter(steps=2, micro_batches=0, roles="input,weight,value")
    rows = analysis.block_loss(store, run, recipe="mxfp4:rule=floor", where=where, size=5).rows
    assert len(rows) == 6
    for row in rows:
        x = store.tensor(row.tensor_id)
        signal, noise = (
            torch.nn.functional.avg_pool2d(part.square().flatten(0, -2)[None], row.block)[0]
            for part in (x.double(), x.double() - mx(x, summed_axis(row), "floor"))
        )
        assert row.block == ((32, 1) if summed_axis(row) == 0 else (1, 32))
        pool = {"kernel_size": row.cell, "ceil_mode": True}
        worst = -10 * torch.nn.functional.max_pool2d((noise / signal)[None], **pool)[0].log10()
        sums = torch.nn.functional.avg_pool2d(noise[None], divisor_override=1, **pool)[0]
        assert np.array(row.sqnr_db_map) == approx(worst.numpy(), **ROUNDING)
        assert np.array(row.error_pct_map) == approx((100 * sums / sums.sum()).numpy(), **ROUNDING)
        place = row.largest_error.row // row.block[0], row.largest_error.column // row.block[1]
        assert noise[place] == noise.max()


@pytest.mark.parametrize("run", ["bf16", "fp32"])
def test_the_error_of_every_product(store, raw, run):
    products = {
        (LINEAR, "output"): ("input", -1, "weight", -1, "btk,nk->btn"),
        (LINEAR, "grad_input"): ("grad_output", -1, "weight", 0, "btn,nk->btk"),
        (LINEAR, "grad_weight"): ("grad_output", 0, "input", 0, "btn,btk->nk"),
        (ATTENTION, "scores"): ("query", -1, "key", -1, "bhqd,bhkd->bhqk"),
        (ATTENTION, "grad_query"): ("grad_scores", -1, "key", 0, "bhqk,bhkd->bhqd"),
        (ATTENTION, "grad_key"): ("grad_scores", 0, "query", 0, "bhqk,bhqd->bhkd"),
        (ATTENTION, "output"): ("probs", -1, "value", 0, "bhqk,bhkd->bhqd"),
        (ATTENTION, "grad_probs"): ("grad_output", -1, "value", -1, "bhqd,bhkd->bhqk"),
        (ATTENTION, "grad_value"): ("grad_output", 0, "probs", 0, "bhqd,bhqk->bhkd"),
    }
    result = analysis.gemm_error(store, run, recipes="mxfp4:rule=floor", where=Filter(steps=1))
    assert {(row.module, row.role) for row in result.rows} == set(products)
    for row in result.rows:
        left, left_axis, right, right_axis, formula = products[row.module, row.role]
        signal = noise = 0
        for index in (2, 3):
            a, b = (raw(run)[row.module, role][index]["x"] for role in (left, right))
            a, b = (x.reshape(1, 32, -1) if x.shape == (32, 768) else x for x in (a, b))
            true = torch.einsum(formula, a.double(), b.double())
            rounded = torch.einsum(formula, mx(a, left_axis, "floor"), mx(b, right_axis, "floor"))
            signal, noise = signal + true.square().sum(), noise + (true - rounded).square().sum()
            # The formula is the model's own, but for a bias.
            if row.role != "scores" and (row.module, row.role) != (LINEAR, "output"):
                seen = raw(run)[row.module, row.role][index]["x"].double().reshape(true.shape)
                assert (seen - true).norm() < 0.01 * true.norm()
        assert (row.products, row.sqnr_db) == (2, approx(decibels(signal, noise), **ROUNDING))


def test_comparing_two_precisions(store, raw):
    where = Filter(roles=sorted({role for _, role in raw("bf16")}), steps=0)
    result = analysis.compare(store, "bf16", other_run="fp32", where=where)
    by_value = analysis.compare(store, "bf16", other_run="fp32", where=where, elementwise=True)
    assert result.first.module == ATTENTION
    assert result.first.role == "input"
    assert len(result.rows) == RECORDED
    for row, subtracted in zip(result.rows, by_value.rows, strict=True):
        a, b = (
            all_values([t for t in raw(run)[row.module, row.role] if t["step"] == 0])
            for run in ("bf16", "fp32")
        )
        rms = [np.sqrt(np.square(x).mean()) for x in (a, b)]
        amax = max(np.abs(a).max(), np.abs(b).max())
        changes = [abs(rms[0] - rms[1]) / max(rms), abs(a.mean() - b.mean()) / max(rms)]
        changes += [abs(a.min() - b.min()) / amax, abs(a.max() - b.max()) / amax]
        assert row.difference == approx(max(oracles.distance(a, b), *changes), rel=1e-9)
        relative = np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))
        assert subtracted.difference == approx(relative, **ROUNDING)
