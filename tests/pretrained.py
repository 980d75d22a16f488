"""Real models and real text."""

import functools
from pydoc_data.topics import topics

import torch

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def token_batches(name, count, rows, length):
    from transformers import AutoTokenizer

    text = topics["specialnames"][: 8 * count * rows * length]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    return tokens[: count * rows * length].reshape(count, rows, length)


@functools.cache
def real_tensors():
    """A weight, an input and a gradient of SmolLM2's layer with the largest outliers."""
    model, found = load(SMOLLM2).requires_grad_(False), {}
    layer = model.model.layers[11].mlp.down_proj.requires_grad_()

    def keep(module, args, output):
        found["activation"] = args[0].detach()[0]
        output.register_hook(lambda gradient: found.update(gradient=gradient[0]))

    layer.register_forward_hook(keep)
    [tokens] = token_batches(SMOLLM2, 1, 1, 128)
    model(tokens, labels=tokens).loss.backward()
    found["weight"] = layer.weight.detach()
    width = {"activation": 1536, "gradient": 512, "weight": 512}
    return {name: x[:128, : width[name]].contiguous() for name, x in found.items()}
