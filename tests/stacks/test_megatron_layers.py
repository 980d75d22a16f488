"""Megatron's GPT of TransformerEngine layers, against unfused layers and under parallelism."""

import collections
import os
import re
import sys
import zlib
from unittest import mock

import pytest
import torch

import numscope
from numscope import analysis, capture
from tests import te_on_cpu
from tests.capture.loops import LINEAR_ROLES, bits, captured, value, values_of
from tests.stacks.megatron_loop import Loop, _prepare_megatron
from tests.stacks.processes import on_stack
from tests.te_on_cpu import DEVICE

SETTINGS = {"recipes": ["fp8"], "strict": True, "every": 1}
EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_ffn_hidden_size": 32}
EXPERTS |= {"moe_router_dtype": "fp32"}
ATTENTION = ("self_attention.linear_qkv", "self_attention.linear_proj")
DENSE = (*ATTENTION, "mlp.linear_fc1", "mlp.linear_fc2")


def unfused_name(name, expert=None):
    """What Megatron's own layers call a parameter or a module of TransformerEngine's."""
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
    if expert is not None and "local_experts" not in name:
        name = name.replace("experts.", f"experts.local_experts.{expert}.")
    return re.sub(r"experts\.(linear_fc.)\.weight(\d)", r"experts.local_experts.\2.\1.weight", name)


def seeded_gpt(**config):
    """Each weight depends only on its name, and a rank takes its own part."""
    from megatron.core import parallel_state

    model = te_on_cpu.megatron_gpt(**{"num_layers": 1} | config)
    size = model.config.tensor_model_parallel_size
    first = parallel_state.get_expert_model_parallel_rank() * 2
    for name, parameter in model.named_parameters():
        name = re.sub(r"(?<=experts\.)\d", lambda e: str(int(e[0]) + first), unfused_name(name))
        dim = 1 if re.search("linear_(proj|fc2)", name) else 0
        parts = size if re.search("linear_|word_embeddings|output_layer", name) else 1
        shape = [n * (parts if axis == dim else 1) for axis, n in enumerate(parameter.shape)]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        whole = 0.2 * torch.randn(shape, generator=generator) + ("norm" in name)
        part = parallel_state.get_tensor_model_parallel_rank() % parts
        parameter.data.copy_(whole.chunk(parts, dim)[part])
    return model


def one_step(model, sequences=slice(None)):
    tokens = torch.randint(64, (4, 32), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    tokens = tokens[sequences]
    positions = torch.arange(32, device=DEVICE).expand_as(tokens)
    model(tokens, positions, None, labels=(tokens + 1) % 64).sum().backward()


def linear_records(sink):
    records = (record for record in sink.tensors if record.site.tokens is not None)
    return {
        (r.site.micro_batch, unfused_name(r.site.module, r.site.expert), r.site.role): r
        for r in records
    }


def linear_scores(sink):
    return {
        (row.micro_batch, unfused_name(row.module, row.expert), row.gemm): row.score
        for row in sink.sensitivity
    }


def linear_names(experts):
    names = [*ATTENTION, "mlp.router"] if experts else list(DENSE)
    names += [f"mlp.experts.local_experts.{e}.linear_fc{i}" for e in range(experts) for i in (1, 2)]
    return [*(f"decoder.layers.0.{name}" for name in names), "output_layer"]


RECOMPUTED = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
TRAINED = {
    "dense": {"precision": "bf16", "fused_wgrad": True},
    "experts": {"precision": "bf16", "fused_wgrad": True, **EXPERTS, **RECOMPUTED},
    "dense in FP8": {"precision": "bf16", "fp8": "hybrid", **RECOMPUTED},
}


def train_with_and_without_capture(config):
    results = []
    for attached in (False, True):
        loop = Loop(build=seeded_gpt, **config)
        session = attached and capture.attach(loop.model, sink := capture.MemorySink(), **SETTINGS)
        iterations = loop.train(2)
        results.append((iterations, [bits(p).tolist() for p in loop.chunks[0].parameters()]))
    session.close()
    sites = (record.site for record in sink.tensors if record.site.tokens is not None)
    return {
        "is identical": results[0] == results[1],
        "records": collections.Counter((unfused_name(s.module, s.expert), s.role) for s in sites),
        "scores": collections.Counter(
            (unfused_name(row.module, row.expert), row.gemm) for row in sink.sensitivity
        ),
        "missed": sink.missed,
        "not captured": [weight.name for weight in session.coverage() if not weight.captured],
    }


def compare_with_unfused(config):
    """The fused model adds its wgrads into `main_grad`, over two micro-batches."""
    found = []
    for fused in (True, False):
        own = config | ({} if fused else {"moe_grouped_gemm": False})
        loop = Loop("fp32", build=seeded_gpt, fused=fused, fused_wgrad=fused, **own)
        with captured(loop.model, raw=True, **SETTINGS) as sink:
            loop.step()
        values = {key: values_of(r).flatten() for key, r in linear_records(sink).items()}
        found.append((values, linear_scores(sink)))
    return found


def route_through_transformer_engine():
    """Megatron 0.16 finds `te_general_gemm` only in older releases of TransformerEngine."""
    from megatron.core.transformer.moe import moe_utils

    extension = sys.modules["megatron.core.extensions.transformer_engine"]

    def te_general_gemm(a, b, out_dtype, **options):
        return extension.general_gemm(a, b, out_dtype=out_dtype, **options)

    found = []
    for function in (te_general_gemm, None):
        model = seeded_gpt(**EXPERTS)
        with (
            mock.patch.object(moe_utils, "te_general_gemm", function),
            captured(model, include=["*router"], raw=True, **SETTINGS) as sink,
        ):
            one_step(model)
        values = {key: values_of(r).flatten() for key, r in linear_records(sink).items()}
        found.append((values, linear_scores(sink)))
    return found


def attend_to_packed_sequences():
    from megatron.core.packed_seq_params import PackedSeqParams

    block = seeded_gpt().decoder.layers[0].self_attention
    attention, mask_type = block.core_attention, block.attn_mask_type
    inputs = [torch.randn(32, 4, 8, device=DEVICE, requires_grad=True) for _ in range(3)]
    edges = torch.tensor([0, 12, 32], dtype=torch.int32, device=DEVICE)
    packed = PackedSeqParams("thd", edges, edges, max_seqlen_q=20, max_seqlen_kv=20)
    with captured(attention, raw=True, **SETTINGS) as sink:
        output = attention(*inputs, None, mask_type, packed_seq_params=packed)
        output.square().sum().backward()
    expected = {"query": inputs[0], "output": output, "grad_key": inputs[1].grad}
    return {
        role: (value(sink, "", role), x.detach().view(32, 4, 8).transpose(0, 1).cpu())
        for role, x in expected.items()
    }


SEQUENCE = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
# On its first step delayed scaling has the same scales on every rank.
FP8 = {"fp8": "e4m3"}
MODES = {
    "tensor": {"tensor_model_parallel_size": 2},
    "sequence": SEQUENCE,
    "sequence, experts": SEQUENCE | EXPERTS,
    "expert": {"expert_model_parallel_size": 2, **EXPERTS},
    "sequence, FP8": SEQUENCE | FP8,
}


def capture_step(store, run, config, sequences=slice(None)):
    _prepare_megatron()
    tied = {"share_embeddings_and_output_weights": True}
    model = seeded_gpt(gpt=tied, gradient_accumulation_fusion=True, **config)
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
    with capture.attach(model, store=store, run=run, **SETTINGS):
        one_step(model, sequences)


def capture_without_megatron(store, run, group):
    """An MLP of TransformerEngine's modules, and one of its ops, under its own parallelism."""
    te, rank, size = te_on_cpu.load(), *((group.rank(), 2) if group else (0, 1))
    own = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True} if group else {}
    ops = [
        te.ops.Linear(32, 32, bias=False, tensor_parallel_group=group, **options)
        for mode in ("column", "row")
        for options in [{"tensor_parallel_mode": mode, "sequence_parallel": True} if group else {}]
    ]
    model = torch.nn.Sequential(te.LayerNormMLP(32, 64, **own), te.ops.Sequential(*ops))
    torch.manual_seed(0)
    for weight, dim in zip(
        (p for p in model.parameters() if p.dim() > 1), (0, 1, 0, 1), strict=True
    ):
        shape = [n * (size if axis == dim else 1) for axis, n in enumerate(weight.shape)]
        weight.data.copy_(torch.randn(shape).chunk(size, dim)[rank])
    x = torch.randn(32, 2, 32).chunk(size)[rank].to(DEVICE).requires_grad_()
    with capture.attach(model, store=store, run=run, **SETTINGS):
        model(x).square().sum().backward()


@on_stack
def run_alone(store):
    found = {"packed": attend_to_packed_sequences()}
    found |= {name: train_with_and_without_capture(config) for name, config in TRAINED.items()}
    found |= {
        "unfused dense": compare_with_unfused({}),
        "unfused experts": compare_with_unfused(EXPERTS),
    }
    found["router"] = route_through_transformer_engine()
    for run, config in {"dense": {}, "experts": EXPERTS, "FP8": FP8}.items():
        capture_step(store, run, config)
    capture_without_megatron(store, "library", None)
    return found


@on_stack(ranks=2)
def run_on_ranks(store):
    for index, (mode, config) in enumerate(MODES.items()):
        half = 2 * int(os.environ["RANK"])
        sequences = slice(half, half + 2) if mode == "expert" else slice(None)
        capture_step(store, f"mode{index}", config, sequences)
    capture_without_megatron(store, "library-on-ranks", torch.distributed.group.WORLD)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def alone(folder):
    return run_alone(folder)


@pytest.fixture(scope="module")
def store(folder, alone):
    if te_on_cpu.IS_REAL and torch.cuda.device_count() < 2:
        pytest.skip("It needs two GPUs.")
    run_on_ranks(folder)
    return numscope.open(folder)


@pytest.mark.parametrize("name", TRAINED)
def test_training_is_bit_identical(alone, name):
    assert alone[name]["is identical"]


@pytest.mark.parametrize("name", TRAINED)
def test_every_linear_layer_has_six_roles_and_its_scores(alone, name):
    names, calls = linear_names(TRAINED[name].get("num_moe_experts", 0)), 2 * 2
    assert alone[name]["records"] == {(n, role): calls for n in names for role in LINEAR_ROLES}
    gemms = ("fprop", "dgrad", "wgrad")
    assert alone[name]["scores"] == {(n, gemm): calls for n in names for gemm in gemms}
    assert alone[name]["missed"] == []
    assert all("embedding" in weight for weight in alone[name]["not captured"])


@pytest.mark.parametrize(("name", "layers"), [("unfused dense", 5), ("unfused experts", 12)])
def test_records_and_scores_equal_those_of_unfused_layers(alone, name, layers):
    (values, scores), (expected_values, expected_scores) = alone[name]
    assert len(values) == 2 * layers * len(LINEAR_ROLES)
    torch.testing.assert_close(values, expected_values, rtol=1e-4, atol=1e-5)
    assert len(scores) == 2 * layers * 3
    assert scores == pytest.approx(expected_scores, rel=2e-3)


def test_a_router_that_calls_transformer_engine_has_the_same_records(alone):
    (values, scores), (expected_values, expected_scores) = alone["router"]
    assert sorted(role for _, _, role in values) == sorted(LINEAR_ROLES)
    torch.testing.assert_close(values, expected_values)
    assert len(scores) == 3
    assert scores == pytest.approx(expected_scores, rel=1e-3)


def test_attention_to_packed_sequences_is_recorded_heads_first(alone):
    for role, (found, expected) in alone["packed"].items():
        assert torch.equal(found, expected), role


def merged(store, run):
    query = "SELECT * FROM merged_tensors WHERE run = ?"
    found = collections.defaultdict(list)
    for row in store.sql(query, [run]).to_pylist():
        found[row["module"], row["role"], row["name"], row["expert"]].append(row)
    return found


RUNS = {mode: f"mode{index}" for index, mode in enumerate(MODES)} | {"library": "library-on-ranks"}
ALONE = {"sequence, FP8": "FP8", "sequence, experts": "experts", "expert": "experts"}
ALONE |= {"tensor": "dense", "sequence": "dense", "library": "library"}
# The tensors that are one rank's term of a sum, which have no counterpart in one process.
PARTIAL_SUMS = {
    "sequence, experts": r"router grad_weight|experts.linear_fc(1 grad_input|2 output)",
    "expert": r"(qkv|proj|router|output_layer) grad_weight",
    "library": r"1.0 grad_input|1.1 output",
}


@pytest.mark.parametrize("mode", RUNS)
def test_merged_statistics_equal_those_of_one_process(store, mode):
    found, expected = merged(store, RUNS[mode]), merged(store, ALONE[mode])
    assert found.keys() == expected.keys()
    for key, rows in found.items():
        if re.search(PARTIAL_SUMS.get(mode, "^$"), " ".join(key[:2])):
            assert {row["rank"] for row in rows} == {0, 1}, key
            continue
        [row], [wanted] = rows, expected[key]
        assert row["numel"] == wanted["numel"], key
        for name in ("amax", "rms", "std"):
            assert row[name] == pytest.approx(wanted[name], rel=1e-4), (key, name)


@pytest.mark.parametrize("mode", RUNS)
def test_odd_rank_stays_quiet(store, mode):
    result = analysis.odd_rank(store, run=RUNS[mode])
    assert result.first is None
    # No other rank has the same experts to compare with, and the answer says so.
    assert result.outcome == ("unknown" if mode == "expert" else "equal")
    assert all(row.compared for row in result.rows)


@pytest.mark.parametrize("mode", ["sequence, experts", "expert"])
def test_verdicts_on_ranks_are_those_of_one_process(store, mode):
    found, expected = (analysis.verdicts(store, run=run) for run in (RUNS[mode], ALONE[mode]))
    linears = {module for module, role, *_ in merged(store, "experts") if role == "weight"}
    assert {each.module for each in found.verdicts if each.verdict != "unknown"} == linears
    errors = (result.recipes[0].gradient_error for result in (found, expected))
    assert next(errors) == pytest.approx(next(errors), rel=0.1)


def test_sequence_shards_are_each_ranks_own(store):
    query = """
        SELECT role, placement, shape[1] FROM tensors
        WHERE run = ? AND rank = 1 AND module LIKE '%linear_fc' || ? AND tokens > 0
    """

    def placements(mode, layer):
        rows = store.sql(query, [RUNS[mode], layer]).to_pylist()
        return {role: tuple(rest) for role, *rest in map(dict.values, rows)}

    assert placements("sequence", "1")["input"] == ("replicate", 32)
    assert placements("sequence", "1")["grad_input"] == ("local", 16)
    assert placements("sequence", "2")["output"] == ("local", 16)
    assert placements("sequence, FP8", "1")["input"] == ("local", 16)
    assert placements("sequence, FP8", "2")["grad_output"] == ("local", 16)


@pytest.mark.parametrize("mode", MODES)
def test_scores_on_ranks_add_up_to_those_of_one_process(store, mode):
    query = """
        SELECT module, sum(score) AS score FROM sensitivity
        WHERE run = ? AND gemm = 'wgrad' GROUP BY module
    """
    found, expected = (
        dict(map(dict.values, store.sql(query, [run]).to_pylist()))
        for run in (RUNS[mode], ALONE[mode])
    )
    # Each rank has scales of its own, and so other rounding errors of the same size.
    assert found == pytest.approx(expected, rel=0.35)
