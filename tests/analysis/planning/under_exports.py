"""Trains under the exports in the current folder, on TransformerEngine's own Python.

It is a script, as `te_on_cpu` needs a process to itself. It writes outcomes.json.
"""

import contextlib
import functools
import importlib
import itertools
import json
import runpy
from pathlib import Path

import torch
from torch import nn

from tests import te_extension, te_on_cpu

te = te_on_cpu.load()
api = importlib.import_module("nvdlfw_inspect.api")
recipes = importlib.import_module("transformer_engine.common.recipe")
FEATURES = str(te_on_cpu.FOLDER / "transformer_engine" / "debug" / "features")
TOKENS = torch.randint(64, (2, 32), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(32).expand(2, 32)


def gpt(**config):
    torch.manual_seed(0)
    return te_on_cpu.megatron_gpt(**config)


def gpt_loss(model):
    # As Megatron's schedules do.
    model.set_is_first_microbatch()
    return model(TOKENS, POSITIONS, None, labels=TOKENS).mean()


def losses(model):
    optimizer, found = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        (loss := gpt_loss(model)).backward()
        optimizer.step()
        found.append(loss.item())
    return found


def quantized_gemms(model, loss_of):
    """The GEMMs of one step that multiplied quantized operands, as "module gemm"."""
    found, running, multiply = set(), [], te_extension.generic_gemm

    def watched(a, transpose_a, b, transpose_b, *rest, **options):
        if hasattr(a, "_fp8_dtype") or hasattr(b, "_fp8_dtype"):
            gemm = "fprop" if transpose_a else "wgrad" if transpose_b else "dgrad"
            found.add(f"{running[-1]} {gemm}")
        return multiply(a, transpose_a, b, transpose_b, *rest, **options)

    for name, module in model.named_modules():
        if isinstance(module, te.module.base.TransformerEngineBaseModule):

            def enter(*_, name=name):
                running.append(name)

            def leave(_module, _inputs, output, enter=enter):
                (output[0] if isinstance(output, tuple) else output).register_hook(enter)

            module.register_forward_pre_hook(enter)
            module.register_forward_hook(leave)
    te_extension.generic_gemm = watched
    try:
        loss_of(model).backward()
    finally:
        te_extension.generic_gemm = multiply
    return sorted(found)


def megatrons_yaml(**config):
    gpt()
    from megatron.core.quantization.utils import load_quantization_recipe

    return gpt(quant_recipe=load_quantization_recipe("megatron.yaml"), **config)


def by_hand():
    """The plan, with TransformerEngine's own autocast and none of Megatron's weight cache."""
    model = gpt(disable_parameter_transpose_cache=True)
    for name, module in model.named_modules():
        if name.startswith("decoder.layers.1.") and ".linear_" in name:
            module.forward = in_mxfp8(module.forward)
    return model


def in_mxfp8(function):
    def call(*arguments, **keywords):
        with te.autocast(recipe=recipes.MXFP8BlockScaling()):
            return function(*arguments, **keywords)

    return call


def second_stage():
    model = gpt(num_layers=1)
    model.decoder.layers[0].layer_number = 2
    return model


def apply_megatrons(model):
    return runpy.run_path("megatron_plan.py")["apply"](model)


def transformer_layers(container, numbers):
    options = {"fuse_qkv_params": True, "bias": False, "hidden_dropout": 0, "attention_dropout": 0}
    layers = [te.TransformerLayer(32, 64, 2, layer_number=n, **options) for n in numbers]
    stack = nn.Sequential(*layers) if container is nn.Sequential else container(layers)
    return nn.ModuleDict({"layers": stack})


@in_mxfp8
def layers_loss(model):
    x = torch.randn(32, 1, 32, requires_grad=True)
    for layer in model["layers"]:
        x = layer(x)
    return x.square().mean()


def under_te_yaml(file, build, loss_of, infer=True):
    api.initialize(file, feature_dirs=[FEATURES])
    model = build()
    if infer:
        api.infer_and_assign_layer_names(model)
    return quantized_gemms(model, loss_of)


def under_te_module(file, build, loss_of):
    plan = runpy.run_path(file)
    plan["initialize"]()
    return quantized_gemms(plan["apply"](build()), loss_of)


def numbered():
    return transformer_layers(nn.ModuleList, (1, 2))


def unnumbered():
    return transformer_layers(nn.ModuleList, (None, None))


def sequential():
    return transformer_layers(nn.Sequential, (1, 2))


def in_megatrons_mxfp8():
    return gpt(fp8="e4m3", fp8_recipe="mxfp8")


def delayed(**config):
    return under_te_module("delayed.py", lambda: gpt(fp8="hybrid", **config), gpt_loss)


def trained_in_an_outer_autocast():
    plan = runpy.run_path("te.py")
    plan["initialize"]()
    model = plan["apply"](gpt())
    model.forward = in_mxfp8(model.forward)
    return losses(model)


def linear_without(gemms, recipe):
    feature = {"DisableQuantizationGEMM": {"enabled": True, "gemms": list(gemms)}}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": feature}
    api.initialize({"off": section}, feature_dirs=[FEATURES])

    def loss_of(layer):
        with te.autocast(recipe=recipe):
            return layer(torch.randn(32, 32, requires_grad=True)).sum()

    return quantized_gemms(te.Linear(32, 32, bias=False), loss_of)


CASES = {
    "losses by hand": lambda: losses(by_hand()),
    "losses of megatron's yaml": lambda: losses(megatrons_yaml()),
    "losses of megatron's module": lambda: losses(apply_megatrons(gpt())),
    "megatron's module": lambda: quantized_gemms(apply_megatrons(gpt()), gpt_loss),
    "megatron's module in an fp8 run": lambda: quantized_gemms(
        apply_megatrons(gpt(fp8="hybrid", fp8_recipe="tensorwise")), gpt_loss
    ),
    "megatron's module on a stage": lambda: quantized_gemms(
        apply_megatrons(second_stage()), gpt_loss
    ),
    "megatron's module on another model": lambda: apply_megatrons(gpt(num_layers=1)),
    "te's yaml": lambda: under_te_yaml("te.yaml", in_megatrons_mxfp8, gpt_loss),
    "te's yaml without names": lambda: under_te_yaml(
        "te.yaml", in_megatrons_mxfp8, gpt_loss, infer=False
    ),
    "te's module": lambda: under_te_module("te.py", in_megatrons_mxfp8, gpt_loss),
    "te's module without autocast": lambda: under_te_module("te.py", gpt, gpt_loss),
    "losses of te's module": trained_in_an_outer_autocast,
    "delayed by default": delayed,
    "delayed as scored": lambda: delayed(fp8_amax_history_len=1024, fp8_amax_compute_algo="max"),
}
for build in (numbered, unnumbered, sequential):
    for file, run in (("layers.yaml", under_te_yaml), ("layers.py", under_te_module)):
        CASES[f"{file} {build.__name__}"] = functools.partial(run, file, build, layers_loss)
for name, recipe in (
    ("mxfp8", recipes.MXFP8BlockScaling()),
    ("te_current", recipes.Float8CurrentScaling()),
):
    for count in (1, 2):
        for off in itertools.combinations(("fprop", "dgrad", "wgrad"), count):
            CASES[f"{name} without {' '.join(off)}"] = functools.partial(
                linear_without, off, recipe
            )


@contextlib.contextmanager
def fresh_debug_state():
    from transformer_engine.debug.pytorch.debug_state import TEDebugState

    TEDebugState._reset()
    yield
    api.end_debug()


if __name__ == "__main__":
    outcomes = {}
    for name, case in CASES.items():
        with fresh_debug_state():
            try:
                outcomes[name] = case()
            except (ValueError, RuntimeError) as error:
                outcomes[name] = f"{type(error).__name__}: {error}"
    Path("outcomes.json").write_text(json.dumps(outcomes))
