"""Sharding, communication, the bubble and the search."""

import dataclasses
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numscope.analysis.cost.estimate import estimate_cost, search_layouts
from numscope.analysis.cost.layout import stage_layers
from numscope.errors import InputError
from tests.analysis.cost.configs import DEEPSEEK_LITE, LLAMA_1B, LLAMA_8B, SMALL

PARAMETERS, NORMS = 8_030_261_248, 65 * 4096
ROUTED = 26 * 64 * 3 * 1408 * 2048


def first_stage(values, **options):
    return estimate_cost(values, **options).stages[0]


@pytest.mark.parametrize(("zero", "each"), [(0, 16), (1, 4 + 12 / 8), (2, 2 + 14 / 8), (3, 16 / 8)])
def test_zero_shards_the_optimizer_then_gradients_then_weights(zero, each):
    held = first_stage(LLAMA_8B, dp=8, zero=zero).memory_bytes
    assert held["weights"] + held["gradients"] + held["optimizer"] == each * PARAMETERS


def test_tp_cuts_everything_but_the_norms():
    whole, cut = (first_stage(LLAMA_8B, tp=tp).memory_bytes for tp in (1, 4))
    assert cut["weights"] == 2 * ((PARAMETERS - NORMS) // 4 + NORMS)
    assert all(4 * cut[name] == whole[name] for name in whole if "activation" in name)


def test_experts_are_cut_by_ep_and_then_by_what_is_left_of_dp():
    held = first_stage(DEEPSEEK_LITE, dp=32, ep=8, zero=1).memory_bytes
    rest = 15_706_484_224 - ROUTED
    assert held["gradients"] == 2 * (rest + ROUTED // 8) + 2 * 26 * 64 * 2048
    assert held["optimizer"] == 12 * (rest // 32 + ROUTED // 8 // 4)


def test_a_pipeline_repeats_a_tied_embedding_and_holds_more_activations_early():
    stages = estimate_cost(LLAMA_1B, pp=4, global_batch=16).stages
    assert sum(s.memory_bytes["weights"] for s in stages) == 2 * (1_235_814_400 + 128256 * 2048)
    kept = [stage.memory_bytes["mlp_activations"] for stage in stages]
    assert kept == [count * kept[-1] for count in (4, 3, 2, 1)]


def test_even_stages_have_the_textbook_bubble():
    tiny_head = LLAMA_8B | {"vocab_size": 8}
    seconds = estimate_cost(tiny_head, pp=4, global_batch=12).stages[1].seconds
    busy = sum(seconds.values()) - seconds["bubble"] - seconds["optimizer"]
    assert seconds["bubble"] / busy == pytest.approx((4 - 1) / 12, rel=0.01)


def test_all_to_all_is_split_between_the_nodes_links_and_the_network():
    size = 26 * 4 * 4096 * 6 * 2048 * 2
    near, far = (first_stage(DEEPSEEK_LITE, dp=32, ep=ep).seconds for ep in (8, 32))
    assert near["ep_within_nodes"] == pytest.approx(size * 7 / 8 / 450e9)
    assert near["ep_between_nodes"] == 0
    assert far["ep_within_nodes"] == pytest.approx(size * 7 / 32 / 450e9)
    assert far["ep_between_nodes"] == pytest.approx(size * 24 / 32 / 50e9)


@pytest.mark.quick
def test_gradients_and_tensor_parallelism_cost_their_rings():
    size = 2 * PARAMETERS
    ring = size * 7 / 8 / 450e9 + size / 8 / 2 / 50e9
    for zero, passes in enumerate((2, 2, 3 + 1, 3 * 3)):
        seconds = first_stage(LLAMA_8B, dp=16, zero=zero, global_batch=48).seconds
        assert seconds["dp"] == pytest.approx(passes * ring)
    collectives = 32 * 10 + 2 + 3
    wanted = collectives * 2 * 4096 * 4096 * 3 / 4 / 450e9
    assert first_stage(LLAMA_8B, tp=4).seconds["tp"] == pytest.approx(wanted)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (DEEPSEEK_LITE, {"dp": 4, "ep": 8}, "DP must be a multiple of EP"),
        (DEEPSEEK_LITE, {"dp": 6, "ep": 6}, "does not divide the 64 routed experts"),
        (LLAMA_8B, {"dp": 2, "ep": 2}, "has none"),
        (LLAMA_8B, {"tp": 16}, "8 key-value heads"),
        (LLAMA_8B, {"tp": 2, "sequence": 33}, "33 tokens"),
        (LLAMA_8B, {"pp": 33}, "32 layers"),
        (LLAMA_8B, {"gpus": 12, "tp": 8}, "no multiple of TP 8"),
        (LLAMA_8B, {"gpus": 8, "tp": 2, "dp": 2}, "is not 8 GPUs"),
        (LLAMA_8B, {"dp": 8, "global_batch": 12}, "no multiple of DP 8"),
        (LLAMA_8B, {"zero": 4}, "from 0 to 3"),
        (LLAMA_8B, {"tp": 0}, "tp is a whole number"),
        (LLAMA_8B, {"reserve": 10}, "share"),
        (SMALL["gpt2"], {"sequence": 49}, "from 1 to 48"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_reason(values, options, message):
    with pytest.raises(InputError, match=message):
        estimate_cost(values, **options)


@given(st.integers(1, 100), st.integers(1, 100))
def test_stages_share_out_every_layer_evenly(one, other):
    stages = stage_layers(max(one, other), min(one, other))
    assert [layer for stage in stages for layer in stage] == list(range(max(one, other)))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1


@settings(max_examples=40)
@given(
    st.sampled_from(["llama", "mixtral", "qwen2_moe", "deepseek_v3"]),
    st.fixed_dictionaries(dict.fromkeys(("tp", "pp", "ep", "micro_batch"), st.integers(1, 2))),
    st.integers(0, 3),
)
def test_every_layout_does_the_same_flops_in_one_step_time(kind, sizes, zero):
    options = {"sequence": 16, "global_batch": 8}
    sizes = sizes | {"ep": 1} if kind == "llama" else sizes
    cost = estimate_cost(SMALL[kind], "fp8", dp=2, zero=zero, **sizes, **options)
    done = sum(sum(s.flops.values()) * (s.last_rank - s.first_rank + 1) for s in cost.stages)
    assert done == sum(first_stage(SMALL[kind], **options).flops.values())
    for stage in cost.stages:
        assert sum(stage.seconds.values()) == pytest.approx(cost.step_seconds)


def test_the_search_lists_just_the_layouts_that_fit_fastest_first():
    values, options = DEEPSEEK_LITE | {"num_hidden_layers": 3}, {"gpus": 4, "global_batch": 4}
    options |= {"reserve": 0.8}
    expected, sizes = {}, (1, 2, 4)
    for tp, pp, ep, micro_batch, recompute in itertools.product(*[sizes] * 4, (False, True)):
        layout = {"tp": tp, "pp": pp, "ep": ep, "micro_batch": micro_batch, "zero": 1}
        try:
            cost = estimate_cost(values, recompute=recompute, **layout, **options)
        except InputError:
            continue
        if cost.fits:
            expected[cost.layout] = cost.peak_bytes, pytest.approx(cost.step_seconds)
    found = search_layouts(values, zero=1, **options)
    assert 0 < len(found.layouts) < found.possible
    assert {c.layout: (c.peak_bytes, c.step_seconds) for c in found.layouts} == expected
    times = [round(candidate.step_seconds, 8) for candidate in found.layouts]
    assert times == sorted(times)


def test_the_search_keeps_what_is_given():
    found = search_layouts(LLAMA_8B, gpus=16, global_batch=16, tp=2, dp=4, zero=1)
    assert {dataclasses.astuple(c.layout)[:5] for c in found.layouts} == {(2, 2, 1, 4, 1)}
    free = search_layouts(LLAMA_8B, gpus=16, global_batch=16, tp=2, dp=4)
    assert {candidate.layout.zero for candidate in free.layouts} == {0, 1, 2, 3}
    with pytest.raises(InputError, match="DP must be a multiple of EP"):
        search_layouts(DEEPSEEK_LITE, gpus=4, global_batch=4, tp=1, pp=1, ep=8)
