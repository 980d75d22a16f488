"""The model's counts against transformers' own models, and against real steps of them."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from numscope.analysis.cost.estimate import estimate_cost
from numscope.analysis.cost.from_config import FAMILIES, read_config
from tests.analysis.cost.configs import DEEPSEEK_LITE, LLAMA_1B, LLAMA_8B, SMALL, build

BATCH, SEQUENCE = 2, 32


def meta_model(values):
    with torch.device("meta"):
        return build(values)


def small_stage(values, **options):
    return estimate_cost(values, sequence=SEQUENCE, micro_batch=BATCH, **options).stages[0]


def activations(stage):
    return sum(size for name, size in stage.memory_bytes.items() if "activation" in name)


def loss_and_saved_bytes(model):
    tokens = torch.randint(200, (BATCH, SEQUENCE), generator=torch.Generator().manual_seed(0))
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return loss, sum(storage.nbytes() for storage in saved.values())


@pytest.mark.parametrize(
    ("values", "count"),
    [(LLAMA_1B, 1_235_814_400), (LLAMA_8B, 8_030_261_248), (DEEPSEEK_LITE, 15_706_484_224)],
)
def test_parameters_equal_those_of_the_users_models(values, count):
    assert estimate_cost(values).parameters == meta_model(values).num_parameters() == count


@pytest.mark.parametrize("kind", FAMILIES)
def test_parameters_and_names_follow_every_switch(kind, tmp_path):
    rng = random.Random(kind)
    switches = {
        "tie_word_embeddings": (True, False),
        "attention_bias": (True, False),
        "mlp_bias": (True, False),
        "qkv_bias": (True, False),
        "head_dim": (8, 40),
        "n_inner": (None, 72),
        "q_lora_rank": (None, 56),
        "v_head_dim": (8, 40),
        "n_shared_experts": (1, 3),
        "first_k_dense_replace": (0, 5),
        "decoder_sparse_step": (1, 2),
    }
    for _ in range(6):
        chosen = {key: rng.choice(pair) for key, pair in switches.items() if rng.random() < 0.7}
        model = meta_model(values := SMALL[kind] | chosen)
        model.config.save_pretrained(tmp_path)
        read = read_config(values)
        assert read.parameters == read_config(tmp_path).parameters == model.num_parameters(), chosen
        assert {matrix.modules[0] for matrix in read.matrices} == {
            name
            for name, module in model.named_modules()
            if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
        }


@pytest.mark.parametrize("kind", FAMILIES)
def test_bytes_equal_those_of_a_real_mixed_precision_step(kind):
    model = build(SMALL[kind], dtype=torch.bfloat16)
    loss, saved = loss_and_saved_bytes(model)
    loss.backward()
    weights = list(model.parameters())
    masters = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    for master, weight in zip(masters, weights, strict=True):
        master.grad = weight.grad.float()
    (adam := torch.optim.AdamW(masters)).step()
    moments = [state[key] for state in adam.state.values() for key in ("exp_avg", "exp_avg_sq")]

    stage = small_stage(SMALL[kind])
    print(f"{kind}: activations are {activations(stage) / saved:.3f} of the real ones")
    assert stage.memory_bytes["weights"] == sum(weight.nbytes for weight in weights)
    assert stage.memory_bytes["gradients"] == sum(weight.grad.nbytes for weight in weights)
    assert stage.memory_bytes["optimizer"] == sum(tensor.nbytes for tensor in masters + moments)
    assert activations(stage) == pytest.approx(saved, rel=0.05)


def test_recomputed_activations_are_those_of_gradient_checkpointing():
    model = build(SMALL["llama"], dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    stage = small_stage(SMALL["llama"], recompute=True)
    assert activations(stage) == pytest.approx(loss_and_saved_bytes(model)[1], rel=0.05)


def test_fused_activations_are_those_of_kernels_that_keep_only_their_inputs():
    def fuse(function):
        return lambda *inputs: checkpoint(function, *inputs, use_reentrant=True)

    swiglu = fuse(lambda gate, up: torch.nn.functional.silu(gate) * up)
    model = build(SMALL["llama"], dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.forward = fuse(module.forward)
        elif name.endswith("mlp"):
            module.forward = lambda x, m=module: m.down_proj(swiglu(m.gate_proj(x), m.up_proj(x)))
    stage = small_stage(SMALL["llama"], fused=True)
    assert activations(stage) == pytest.approx(loss_and_saved_bytes(model)[1], rel=0.05)


@pytest.mark.parametrize("kind", ["llama", "qwen2_moe", "deepseek_v3", "gpt2"])
def test_flops_equal_torchs_count(kind):
    model = build(SMALL[kind], attn_implementation="eager", experts_implementation="eager")
    tokens = torch.randint(200, (BATCH, SEQUENCE))
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    counts = counter.get_flop_counts()["Global"]
    flops, aten = small_stage(SMALL[kind]).flops, torch.ops.aten
    assert flops["gemms"] == counts[aten.mm] + counts.get(aten.addmm, 0)
    # Eager attention has six products of every score; a flash kernel seven, of the causal ones.
    causal = (SEQUENCE + 1) / (2 * SEQUENCE)
    assert flops["attention"] == pytest.approx(counts[aten.bmm] * 7 / 6 * causal, rel=1e-3)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v2", "gpt2"])
def test_the_kv_cache_equals_transformers(kind):
    model = build(SMALL[kind], dtype=torch.bfloat16).eval()
    cache = model(torch.randint(200, (BATCH, SEQUENCE)), use_cache=True).past_key_values
    real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert small_stage(SMALL[kind]).kv_cache_bytes == {"values": real, "scales": 0}
