"""A run with model parallelism costs and plans as the same model does in one process."""

import functools
from collections import Counter

import pytest
import torch

import numscope
from numscope import analysis, capture
from numscope.errors import InputError
from numscope.schema.naming import any_expert_glob
from tests.marks import thorough
from tests.stacks.megatron_loop import Loop
from tests.stacks.processes import on_stack
from tests.stacks.under_exports import chunks_of_gpt

SETTINGS = {"run": "run", "recipes": ["te_block"], "sensitivity": "both", "strict": True}
DENSE = {"num_layers": 4, "add_bias_linear": True, "num_query_groups": 2}
DENSE |= {"gpt": {"share_embeddings_and_output_weights": True}}
MOE = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_shared_expert_intermediate_size": 64}
MODELS = {"dense": DENSE, "moe": MOE, "ungrouped": MOE | {"moe_grouped_gemm": False}}
TP, EP = {"tensor_model_parallel_size": 2}, {"expert_model_parallel_size": 2}
SP, PP = TP | {"sequence_parallel": True}, {"pipeline_model_parallel_size": 2}


@on_stack
def captured(store, **config):
    """Returns the count of this rank's parameters."""
    loop = Loop(build=chunks_of_gpt, micro_batches=2 if PP.keys() <= config.keys() else 1, **config)
    with capture.attach(loop.model, store, **SETTINGS):
        loop.step()
    return sum(p.numel() for chunk in loop.chunks for p in chunk.parameters())


@on_stack(ranks=2)
def on_two_ranks(function, *args, **options):
    function(*args, **options)


@on_stack
def llama_on_a_mesh(store, cut):
    from torch.distributed.tensor import parallel
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes))
    if cut:
        torch.distributed.init_process_group("gloo")
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        styles = {f"*.{name}_proj": parallel.ColwiseParallel() for name in [*"qkv", "gate", "up"]}
        styles |= {f"*.{name}_proj": parallel.RowwiseParallel() for name in ("o", "down")}
        for layer in model.model.layers:
            parallel.parallelize_module(layer, mesh, styles)
    optimizer, tokens = torch.optim.SGD(model.parameters()), torch.randint(64, (2, 16))
    with capture.attach(model, store, **SETTINGS):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()


@functools.cache
def answers(folder):
    """The cost of one layout, and each GEMM's share of a plan's FLOPs."""
    store, shares = numscope.open(folder), Counter()
    for choice in analysis.plan(
        store, recipes="none,te_block", low_share=0.5, attention=True
    ).choices:
        shares[any_expert_glob(choice.module), choice.product, choice.gemm] += choice.flops_share
    return analysis.estimate_cost(store, "te_block", tp=2, pp=2, zero=1), shares


def assert_same_answers(folder, alone):
    assert answers(folder)[0] == answers(alone)[0]
    assert answers(folder)[1] == pytest.approx(answers(alone)[1], rel=1e-9)


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    stores = {}

    def store_of(model):
        if model not in stores:
            stores[model] = tmp_path_factory.mktemp(model)
            parameters = captured(stores[model], **MODELS[model])
            assert answers(stores[model])[0].parameters == parameters
        return stores[model]

    return store_of


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("moe", SP),
        ("moe", EP),
        thorough("moe", PP),
        thorough("moe", SP | EP | {"expert_tensor_parallel_size": 1}),
        thorough("moe", SP | {"expert_tensor_parallel_size": 1}),
        thorough("ungrouped", EP),
        thorough("dense", TP),
        thorough("dense", PP | {"virtual_pipeline_model_parallel_size": 2}),
        thorough("dense", {"distributed": True}),
    ],
)
def test_megatrons_ranks_give_the_answers_of_one_process(in_one_process, model, layout, tmp_path):
    on_two_ranks(captured, tmp_path, **MODELS[model], **layout)
    assert_same_answers(tmp_path, in_one_process(model))
    if PP.keys() <= layout.keys():
        plan = {"layers": {"*.linear_qkv": "te_block"}}
        with pytest.raises(InputError, match=r"pipelined.*Export to a \.py file"):
            analysis.export_plan(numscope.open(tmp_path), plan=plan, target="megatron")


@pytest.mark.thorough
def test_torchs_tensor_parallelism_gives_the_answers_of_one_process(tmp_path):
    llama_on_a_mesh(tmp_path / "one", cut=False)
    on_two_ranks(llama_on_a_mesh, tmp_path / "two", cut=True)
    assert_same_answers(tmp_path / "two", tmp_path / "one")
