"""Copies, terms of sums, attempts, loss scales and padding; and what the data cannot answer."""

import math
import secrets

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numscope
from numscope import analysis, capture
from numscope.analysis import Filter
from numscope.analysis.engine import raw
from numscope.analysis.precision import gemm_error
from numscope.errors import InputError, NotFoundError, StoreError
from numscope.store.maintenance.removal import prune_raw
from tests.capture.loops import mlp, tiny, tokens, train, train_mlp
from tests.marks import thorough
from tests.records import record_of, rows, writer_for


def stored(folder, *records):
    """Each record is a segment of its own."""
    writer = writer_for(folder)
    for record in records:
        writer.write([record])
    return numscope.open(folder)


def half(*values):
    return torch.tensor(values, dtype=torch.bfloat16)


def captured(folder, run, steps=3, autocast=torch.bfloat16, **settings):
    with capture.attach(model := mlp(), folder, run, strict=True, **settings):
        train_mlp(model, steps, 2, autocast=autocast)
    return numscope.open(folder)


def test_the_variance_of_two_shards_is_that_of_all_their_values(tmp_path):
    shards = [
        record_of(half(*values), role="weight", rank=rank, placement="shard(0)", shard=rank)
        for rank, values in enumerate([(-6, -4), (4, 6)])
    ]
    [row] = analysis.distribution(stored(tmp_path, *shards)).rows
    assert (row.variance, row.numel, row.mean) == (26, 4, 0)


def test_copies_count_once_also_on_a_chosen_rank(tmp_path):
    site = {"role": "weight", "placement": "replicate", "shard": 0}
    copies = [
        record_of(half(1, 2), rank=rank, micro_batch=batch, **site)
        for rank in range(2)
        for batch in range(2)
    ]
    store = stored(tmp_path, *copies)
    for where in (None, Filter(ranks=1), Filter(micro_batches=1)):
        assert [row.numel for row in analysis.distribution(store, where=where).rows] == [2]


def test_terms_of_a_sum_are_never_pooled(tmp_path):
    site = {"role": "grad_weight", "placement": "partial"}
    store = stored(tmp_path, *(record_of(half(r + 1), rank=r, shard=r, **site) for r in (0, 1)))
    assert [(r.rank, r.max) for r in analysis.distribution(store, by=[]).rows] == [(0, 1), (1, 2)]
    assert [row.rank for row in analysis.overflow(store, recipes="fp16").rows] == [0, 1]


def test_a_later_attempt_replaces_a_step_that_was_already_analysed(tmp_path):
    store = stored(tmp_path, record_of(half(1), step=0), record_of(half(100), step=1))
    assert analysis.distribution(store).rows[0].max == 100
    stored(tmp_path, record_of(half(2), step=1, attempt=1))
    assert analysis.distribution(store).rows[0].max == 2
    assert analysis.distribution(store, where=Filter(attempt=0)).rows[0].max == 100
    [(failed,)] = rows(store, "select tensor_id from tensors where max = 100")
    assert analysis.distribution(store, where=Filter(tensor_ids=failed)).rows[0].numel == 1


def test_evaluation_passes_count_until_training_begins(tmp_path):
    store = stored(tmp_path, record_of(half(9), training=False, direction="forward"))
    assert analysis.distribution(store).rows[0].max == 9
    stored(tmp_path, record_of(half(1), step=1, direction="forward"))
    assert analysis.distribution(store).rows[0].max == 1
    assert analysis.distribution(store, where=Filter(training=False)).rows[0].max == 9


def test_a_loss_scale_is_undone_where_steps_are_compared(tmp_path):
    x = half(2**-10, 2**-30, -(2**-12))
    gradients = [
        record_of(x * scale, role="grad_output", step=step, loss_scale=scale)
        for step, scale in enumerate((8.0, 1024.0))
    ]
    store = stored(tmp_path, *gradients)
    assert analysis.drift(store).rows[0].from_first == (0, 0)
    assert analysis.compare(store, where=Filter(steps=0), other_step=1).first is None
    assert analysis.distribution(store).rows[0].amax == 1
    assert analysis.loss_scale(store).largest.exponent == 25
    skipped = record_of(x / 0, role="grad_output", step=2, loss_scale=2.0**20)
    result = analysis.loss_scale(stored(tmp_path, skipped))
    assert (result.largest.exponent, result.recommended.scale) == (19, 2**17)


def test_encodings_pool_by_value(tmp_path):
    x = torch.tensor([1.0, 3.0])
    store = stored(tmp_path, record_of(x.half()), record_of(2 * x.bfloat16(), step=1))
    [row] = analysis.distribution(store, quantiles=[0.25, 0.5, 0.75, 1]).rows
    assert row.quantiles == (1, 2, 3, 6)
    assert row.exact is True


def test_tensors_with_nothing_in_them_give_answers(tmp_path):
    odd = [half(), half(math.nan, math.inf), half(0, -0.0), torch.tensor(3.0), torch.arange(3)]
    records = [
        record_of(x, raw=True, module=str(i), step=step, rank=rank)
        for i, x in enumerate(odd)
        for step, rank in ((0, 0), (0, 1), (1, 0))
    ]
    writer_for(tmp_path).write(records)
    store = numscope.open(tmp_path)
    for kind in ("log", "linear"):
        found = analysis.distribution(store, histogram=kind, quantiles=[0.5]).rows
        assert [(r.mean, r.quantiles) for r in found] == [(None, ())] * 2 + [(0, (0,)), (3, (3,))]
    errors = analysis.overflow(store, recipes="fp8,mxfp4,fp8_delayed").rows
    assert {row.module for row in errors if row.sqnr_db} == {"3"}
    assert [row.module for row in analysis.scaling(store).rows] == ["3"]
    assert {row.distance for row in analysis.drift(store).rows} == {0}
    assert (
        analysis.compare(store, where=Filter(ranks=0), other_rank=1, elementwise=True).first is None
    )
    assert analysis.odd_rank(store).first is None
    assert [len(row.channels.largest) for row in analysis.outliers(store).rows][::3] == [0, 0, 1]
    assert len(analysis.block_loss(store).rows) == 3 * 3 * 2


@pytest.mark.parametrize(
    ("settings", "recipe", "words"),
    [
        ({}, "mxfp4", "no fingerprint keeps.*raw=True"),
        ({}, "fp8:rounding=stochastic", "no fingerprint keeps"),
        ({"autocast": None}, "fp16", "too coarse.*'fp16' in `recipes`"),
        ({"autocast": None}, "bf16", "too coarse"),
        ({"raw": True, "raw_recipe": "mxfp8"}, "mxfp4", "rounded already"),
    ],
)
def test_what_cannot_be_answered_is_refused_with_what_to_capture(tmp_path, settings, recipe, words):
    store = captured(tmp_path, "run", recipes=["fp8"], **settings)
    with pytest.raises(InputError, match=words):
        analysis.overflow(store, recipes=["fp8", recipe])
    for needs_raw in (
        analysis.outliers,
        analysis.block_loss,
        analysis.gemm_error,
        analysis.mx_scaling,
    ):
        with pytest.raises(InputError, match="Capture with raw=True"):
            needs_raw(store)


def test_a_partial_answer_says_so_and_follows_the_raw_tensors_that_are_left(tmp_path):
    store = captured(tmp_path, "run", recipes=[], raw=["0"], raw_micro_batches=[1])
    result = analysis.verdicts(store, recipes="mxfp4")
    assert {v.module: v.verdict for v in result.verdicts} == {"0": "unknown", "2": "unknown"}
    assert result.gaps[0].modules == ("2",)
    found = analysis.overflow(store, recipes="mxfp4").rows
    assert {(r.role, r.tensors, r.unmeasured) for r in found} == {
        ("input", 3, 3),
        ("weight", 3, 0),
        ("grad_output", 3, 3),
    }
    prune_raw(store, "run", None)
    with pytest.raises(InputError, match="cannot be measured"):
        analysis.verdicts(store, recipes="mxfp4")


def figures(result):
    names = ("module", "role", "expert", "recipe", "gemm", "tensors", "underflows", "overflows")
    return [(*(getattr(r, name) for name in names), round(r.sqnr_db, 8)) for r in result.rows]


@pytest.mark.parametrize("architecture", ["llama", thorough("mixtral")])
def test_later_answers_equal_those_of_capture(tmp_path, architecture):
    own = numscope.define_recipe("mine", exponent_bits=3, mantissa_bits=2, block=8)
    recipes = [
        "te_nvfp4",
        "te_delayed",
        "deepseek",
        "int4:group=tensor",
        "fp8_rowwise",
        "hif8",
        own,
    ]
    include = ["*.0.self_attn*", "*.0.mlp*", "*norm"]
    for run, measured in (("then", recipes), ("later", [])):
        model = tiny(architecture)
        with capture.attach(model, tmp_path, run, recipes=measured, raw=True, include=include):
            train(model, 2, autocast=torch.bfloat16)
    store = numscope.open(tmp_path)
    expected = figures(analysis.overflow(store, "then"))
    assert len(expected) > 100
    assert figures(analysis.overflow(store, "later", recipes=recipes, exact=True)) == expected
    assert analysis.overflow(store, "then", recipes="Mine").recipes == ("mine",)
    # Grouped-query attention and experts find both of their operands.
    errors = analysis.gemm_error(store, "later", recipes="bf16")
    assert errors.notes == ()
    assert max(row.relative_error for row in errors.rows) < 2**-8
    assert len(errors.rows) == 6 + 3 * 7


def test_a_preset_is_put_together_from_captured_recipes(tmp_path):
    store = captured(tmp_path, "run", autocast=None, recipes=["fp8", "fp8_e5m2"])
    plain = {(r.module, r.role, r.recipe): r.sqnr_db for r in analysis.overflow(store).rows}
    found = analysis.overflow(store, recipes="te_current").rows
    assert len(found) == 6
    assert all(row.exact for row in found)
    for row in found:
        recipe = "fp8_e5m2" if row.role == "grad_output" else "fp8"
        assert row.sqnr_db == plain[row.module, row.role, recipe]


def test_sampled_steps_and_merged_micro_batches_are_marked(tmp_path):
    store = captured(tmp_path, "sampled", steps=5, every=2, recipes=[])
    result = analysis.delayed_scaling(store, where=Filter(steps=2))
    assert result.rows[0].exact is False
    assert "steps were sampled" in result.notes[-1]
    store = captured(tmp_path, "merged", merge_micro_batches=True, recipes=[])
    found = analysis.overflow(store, "merged", recipes="fp8,e4m3").rows
    inexact = {(row.recipe, row.role) for row in found if not row.exact}
    assert inexact == {("fp8", "input"), ("fp8", "grad_output")}


def test_padding_is_in_a_recipes_errors_as_the_gemm_saw_it(tmp_path):
    def loss_of(model, seed):
        mask = torch.ones(2, 12, dtype=torch.long).index_fill(1, torch.arange(8, 12), 0)
        return model(input_ids=tokens(seed), attention_mask=mask, labels=tokens(seed)).loss

    runs = {"then": {"recipes": ["fp8"]}, "raw": {"raw": True}, "neither": {}}
    for run, own in runs.items():
        model, settings = tiny("llama"), {"recipes": [], "skip_padding": True} | own
        with capture.attach(model, tmp_path, run, include="lm_head", roles="input", **settings):
            train(model, 1, loss_of=loss_of, autocast=torch.bfloat16)
    store = numscope.open(tmp_path)
    then, kept, neither = (analysis.overflow(store, run, recipes="fp8") for run in runs)
    assert figures(kept) == figures(then)
    assert kept.rows[0].exact is True
    assert neither.rows[0].exact is False
    assert "skip_padding" in neither.notes[0]


@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 2**16 - 1), min_size=1, max_size=40),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_bit_patterns_measure_as_their_tensor_does(tmp_path_factory, bits, dtype):
    x = torch.from_numpy(np.array(bits, np.uint16)).view(dtype)
    recipes = [
        "fp8",
        "fp8:variant=torchao",
        "hif8",
        "fp16:shift=3",
        "int8:compute=dtype:group=tensor",
    ]
    store = stored(tmp_path_factory.mktemp("store"), record_of(x))
    expected = numscope.measure(x, recipes)
    for row in analysis.overflow(store, recipes=recipes).rows:
        own = expected.pop(row.recipe)
        for name in ("nonzero", "underflows", "overflows", "subnormals", "sqnr_db"):
            assert getattr(row, name) == pytest.approx(getattr(own, name), abs=1e-9)
    assert not expected


def test_filters_choose_what_sql_does(tmp_path):
    with capture.attach(model := tiny("llama"), tmp_path, recipes=[]):
        train(model, 3)
    store = numscope.open(tmp_path)
    cases = {
        "step >= 1 and micro_batch = 0": Filter(steps=range(1, 9), micro_batches=[0]),
        "layer = 1 and component = 'mlp'": Filter(layers="1-", components="MLP"),
        "module like '%_proj' and role = 'input'": Filter(modules="*_proj", roles="input,inpt"),
    }
    for condition, where in cases.items():
        result = analysis.distribution(store, where=where, by=[])
        query = f"select count(*), sum(numel) from distinct_tensors where {condition}"
        assert [(row.tensors, row.numel) for row in result.rows] == rows(store, query)
    assert "matches roles=inpt" in result.notes[0]
    with pytest.raises(NotFoundError, match=r"Did you mean 'lm_head'.*steps=0-2"):
        analysis.overflow(store, where=Filter(modules=["lm_hed", "x'y"]))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"steps": "5-1"}, "Bad steps: Expected a number from 0"),
        ({"ranks": []}, "The list is empty"),
        ({"layers": range(0, 10**9, 2)}, "at most 1,000"),
        ({"modules": "*a" * 7}, "at most 6 stars"),
        ({"roles": "in\0put"}, "NUL"),
    ],
)
def test_bad_filters_are_refused(fields, words):
    with pytest.raises(InputError, match=words):
        Filter(**fields)


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
def test_a_damaged_fingerprint_is_an_error_not_a_number(tmp_path, harm):
    store = stored(tmp_path, record_of(torch.randn(999).bfloat16()))
    [shard] = tmp_path.glob("runs/run/fingerprints/*/c.0")
    data = bytearray(shard.read_bytes())
    data[40] ^= 1
    shard.unlink()
    if harm != "delete":
        shard.write_bytes(data if harm == "flip" else data[:10])
    with pytest.raises(StoreError, match="numscope runs verify"):
        analysis.overflow(store, recipes="fp8")


def test_fingerprints_that_straddle_chunks_are_read_whole(tmp_path):
    generator = torch.Generator().manual_seed(0)
    every = torch.arange(2**16).to(torch.uint16).view(torch.bfloat16)
    sizes = torch.randint(2**16, (40,), generator=generator).tolist()
    tensors = [every[torch.randperm(2**16, generator=generator)[:size]] for size in sizes]
    writer_for(tmp_path).write([record_of(x, step=step) for step, x in enumerate(tensors)])
    for steps in (list(range(40)), [3, 4, 17, 39]):
        options = {"where": Filter(steps=steps), "by": "step", "recipes": "e5m2"}
        found = analysis.overflow(numscope.open(tmp_path), **options).rows
        expected = [numscope.measure(tensors[step], "e5m2")["e5m2"].overflows for step in steps]
        assert [row.overflows for row in found] == expected


def test_tensors_that_are_worked_on_in_pieces_give_the_same_answers(tmp_path, monkeypatch):
    store = captured(tmp_path, "run", steps=1, recipes=["mxfp4:block=2"], raw=True)

    def answers():
        monkeypatch.setenv("NUMSCOPE_CACHE", str(tmp_path / secrets.token_hex(4)))
        maps = analysis.block_loss(store, recipe="mxfp4:block=2").rows
        return [
            *(row.sqnr_db for row in analysis.gemm_error(store).rows),
            *(row.largest_error.error_pct for row in maps),
            *(row.channels.largest[0].energy_pct for row in analysis.outliers(store).rows),
        ]

    whole = answers()
    for module in (gemm_error, raw):
        monkeypatch.setattr(module, "CHUNK_VALUES", 8)
    assert answers() == pytest.approx(whole, rel=1e-12)


@pytest.mark.parametrize(("is_operand", "covered"), [(True, True), (False, False), (None, True)])
def test_what_capture_knew_of_an_operand_goes_before_the_guess(tmp_path, is_operand, covered):
    # Without tokens, a tensor of a pass is guessed to be of a module that multiplies nothing.
    site = {"direction": "forward" if is_operand else None, "is_operand": is_operand}
    store = stored(tmp_path, record_of(half(1)), record_of(half(1), module="asked", **site))
    assert ("asked" in {r.module for r in analysis.overflow(store, recipes="fp8").rows}) == covered
    assert ("asked" in {row.module for row in analysis.scaling(store).rows}) == covered


def test_an_exclude_pattern_that_matches_no_module_is_named(tmp_path):
    store = stored(tmp_path, *(record_of(half(1), module=name) for name in ("a.up", "b", "head")))
    result = analysis.distribution(store, where=Filter(exclude=["*.up", "haed", "b"]))
    assert [row.module for row in result.rows] == ["head"]
    assert result.notes == (
        "The exclude pattern 'haed' matches no module of the run, so it leaves nothing out. "
        "Did you mean 'head'?",
    )
