"""Runs with sensitivity scores."""

import json

import numscope
from numscope import capture
from numscope.schema.naming import describe
from numscope.schema.records import Sensitivity
from tests.capture.loops import language_loss, train
from tests.records import writer_for


def scored(model, folder, recipes=("mxfp8", "mxfp4"), loss_of=language_loss, **settings):
    settings = {"sensitivity": True, "roles": ["output"], "every": 1, **settings}
    with capture.attach(model, folder, recipes=list(recipes), strict=True, **settings):
        train(model, loss_of=loss_of)
    return numscope.open(folder)


def recipes_of(planned):
    return {(choice.module, choice.gemm): choice.recipe for choice in planned.choices}


def wide_llama():
    """Its sizes suit every target."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=3,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def write_scores(folder, modules, recipes=("mxfp8",), steps=(0,), more=(), probed=(), **fields):
    """A run whose modules each have three GEMMs of 32 × 32 × 32, written without a model."""
    shared = {"attempt": 0, "micro_batch": 0, "rank": 0, "module_type": "Linear", "name": "weight"}
    shared |= {"call": 0, "expert": None, "shard": 0, "product": "linear", "labelled_tokens": 32}
    shared |= {"tokens": 32, "in_features": 32, "out_features": 32, "signal": 1.0}
    shared |= {"error_ratio": 0.01, **fields}
    records = [
        Sensitivity(
            **shared, step=step, module=module, layer=describe(module).layer, gemm=gemm,
            recipe=recipe, score=0.001 * (1 + index), probe_score=probed[index] if probed else None,
        )
        for step in steps
        for index, module in enumerate(modules(step) if callable(modules) else modules)
        for gemm in ("fprop", "dgrad", "wgrad")
        for recipe in recipes
    ]  # fmt: skip
    writer = writer_for(folder, config=json.dumps({"include": None, "exclude": []}))
    writer.write([*records, *more])
    return numscope.open(folder)
