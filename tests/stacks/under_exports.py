"""Switches an export on by the lines and flags at the top of its file, and watches it train."""

import contextlib
import dataclasses
import functools
import importlib
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import numscope
from numscope.analysis.planning.instructions import read_instructions
from tests import te_extension, te_on_cpu
from tests.stacks.megatron_loop import Loop
from tests.stacks.processes import on_stack


class Export(NamedTuple):
    file: str
    text: str

    def save(self):
        # Ranks share a folder, so one may import the file while another writes it.
        (draft := Path(f"{self.file}.{os.getpid()}")).write_text(self.text)
        draft.replace(self.file)
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        sys.modules.pop(Path(self.file).stem, None)
        sys.path.insert(0, ".")

    def lines(self, heading):
        """The indented lines under a heading of the instructions."""
        found, under = [], False
        for line in read_instructions(self.text):
            if not line.startswith(" "):
                under = line.startswith(heading)
            elif under:
                found.append(line.strip())
        return "\n".join(found)


def config_from_flags(words):
    """The fields of `TransformerConfig` that Megatron's parser sets from flags with values."""
    from megatron.core.quantization.utils import load_quantization_recipe
    from megatron.core.transformer import TransformerConfig

    names = {"--te-precision-config-file": "quant_recipe"}
    for field in dataclasses.fields(TransformerConfig):
        own = field.metadata.get("argparse_meta", {}).get("arg_names")
        names |= dict.fromkeys(own or [f"--{field.name.replace('_', '-')}"], field.name)
    pairs = zip(words[::2], words[1::2], strict=True)
    config = {names[flag]: int(value) if value.isdigit() else value for flag, value in pairs}
    if "quant_recipe" in config:
        config["quant_recipe"] = load_quantization_recipe(config["quant_recipe"])
    return config


class Trained(NamedTuple):
    # For each "module gemm" with a quantized operand, the kinds of its two operands.
    rounded: dict[str, set[str]]
    losses: list[float | None]
    # What training added to all the weights.
    update: torch.Tensor


def _kind(operand):
    if not hasattr(operand, "_fp8_dtype"):
        return "wide"
    scaling = type(operand).__name__.removesuffix("Storage").removesuffix("Tensor")
    return f"{scaling} {te_extension.DType(int(operand._fp8_dtype)).name[-4:]}"


@contextlib.contextmanager
def watching(models):
    """Note the GEMMs with quantized operands, under the global numbers of their blocks."""
    found, running, multiply = {}, [], te_extension.generic_gemm

    def watched(a, transpose_a, b, transpose_b, *rest, **options):
        if (kinds := {_kind(a), _kind(b)}) != {"wide"}:
            gemm = "fprop" if transpose_a else "wgrad" if transpose_b else "dgrad"
            found.setdefault(f"{running[-1]} {gemm}".strip(), set()).update(kinds)
        return multiply(a, transpose_a, b, transpose_b, *rest, **options)

    for model in models:
        for name, module in model.named_modules():
            if not isinstance(module, te_on_cpu.load().module.base.TransformerEngineBaseModule):
                continue
            if name.startswith("decoder.layers."):
                _, _, local, rest = name.split(".", 3)
                name = f"decoder.layers.{model.decoder.layers[int(local)].layer_number - 1}.{rest}"

            def enter(*_, name=name):
                running.append(name)

            def leave(_module, _inputs, output, enter=enter):
                if (output := output[0] if isinstance(output, tuple) else output).requires_grad:
                    output.register_hook(enter)

            module.register_forward_pre_hook(enter)
            module.register_forward_hook(leave)
    te_extension.generic_gemm = watched
    try:
        yield found
    finally:
        te_extension.generic_gemm = multiply


def _weights(models):
    return torch.cat([p.detach().flatten() for model in models for p in model.parameters()])


def chunks_of_gpt(**config):
    if count := config.get("virtual_pipeline_model_parallel_size"):
        return [te_on_cpu.megatron_gpt(vp_stage=stage, **config) for stage in range(count)]
    return te_on_cpu.megatron_gpt(**config)


@on_stack
def megatron(export=None, plan=None, *, flags=True, skip=(), precision="fp32", **config):
    """Three steps of Megatron's loop: plain, under an export, or under `simulate` of a plan."""
    names = {}
    if export:
        export.save()
        exec(export.lines(("In pretrain_gpt.py", "Before you build")), names)
        words = shlex.split(export.lines("Give Megatron")) if flags else []
        config = config_from_flags(words) | config

    def build(**config):
        names["model"] = chunks_of_gpt(**config)
        if export and "After" not in skip:
            exec(export.lines("After you build"), names)
        return names["model"]

    loop = Loop(precision, build=build, fused_wgrad=True, optimizer={"lr": 3e-3}, **config)
    before = _weights(loop.chunks)
    simulating = numscope.simulate(loop.model, plan) if plan else contextlib.nullcontext()
    with simulating, watching(loop.chunks) as rounded:
        losses = [iteration.loss for iteration in loop.train(3)]
    return Trained(rounded, losses, _weights(loop.chunks) - before)


@on_stack(ranks=2)
def on_two_ranks(*args, **options):
    return megatron(*args, **options)


@on_stack
def transformer_layers(export=None, plan=None, container=nn.ModuleList, numbers=(1, 2)):
    """The same for two of `te.TransformerLayer`, in a loop of the user's own."""
    te, names = te_on_cpu.load(), {}
    if export:
        export.save()
        exec(export.lines("Before you build"), names)
    torch.manual_seed(0)
    options = {"bias": False, "hidden_dropout": 0, "attention_dropout": 0}
    layers = [te.TransformerLayer(32, 64, 2, layer_number=n, **options) for n in numbers]
    stack = nn.Sequential(*layers) if container is nn.Sequential else container(layers)
    names["model"] = model = nn.ModuleDict({"layers": stack})
    names["loss_of"] = lambda x: (layers[1](layers[0](x)) - x.flip(-1)).square().mean()
    forward = "loss = loss_of(x)"
    if export:
        exec(export.lines("After you build"), names)
        forward = f"{export.lines('Around each')} {forward}"
    before, optimizer, losses = _weights([model]), torch.optim.SGD(model.parameters(), 1), []
    simulating = numscope.simulate(model, plan) if plan else contextlib.nullcontext()
    with simulating, watching([model]) as rounded:
        for _ in range(3):
            names["x"] = torch.randn(32, 1, 32, requires_grad=True)
            exec(forward, names)
            names["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(names["loss"].item())
    return Trained(rounded, losses, _weights([model]) - before)


def with_op_fuser(export):
    from megatron.core.models.gpt import gpt_layer_specs

    name = "get_gpt_layer_with_transformer_engine_spec"
    fused = functools.partial(getattr(gpt_layer_specs, name), use_te_op_fuser=True)
    with mock.patch.object(gpt_layer_specs, name, fused):
        return megatron(export)


@on_stack
def linear_without(recipe, mixes):
    """For each set of GEMMs that debug mode leaves out: the quantized GEMMs, or the error."""
    from nvdlfw_inspect import api
    from transformer_engine.common import recipe as recipes
    from transformer_engine.debug.pytorch.debug_state import TEDebugState

    te, outcomes = te_on_cpu.load(), []
    features = str(te_on_cpu.FOLDER / "transformer_engine" / "debug" / "features")
    for gemms in mixes:
        feature = {"DisableQuantizationGEMM": {"enabled": True, "gemms": list(gemms)}}
        section = {"layers": {"layer_types": ["all"]}, "transformer_engine": feature}
        TEDebugState._reset()
        api.initialize({"off": {"enabled": True, **section}}, feature_dirs=[features])
        with watching([layer := te.Linear(32, 32, bias=False)]) as rounded:
            try:
                with te.autocast(recipe=eval(recipe, {"recipe": recipes})):
                    loss = layer(torch.randn(32, 32, requires_grad=True)).sum()
                loss.backward()
                outcomes.append(set(rounded))
            except (RuntimeError, AssertionError) as error:
                outcomes.append(str(error))
        api.end_debug()
    return outcomes


@on_stack
def three_ways(train, export, plan, **options):
    """Train under the export, under `simulate` and with neither. One process is quicker."""
    config = {key: value for key, value in options.items() if key != "flags"}
    unrounded, simulated = train(**config), train(plan=plan, **config)
    return train(export, **options), simulated, unrounded


@on_stack
def errors_of(cases):
    """For each name, the error of `train(export, **options)`."""
    from megatron.core.models.gpt import GPTModel
    from nvdlfw_inspect import api
    from transformer_engine.debug.pytorch.debug_state import TEDebugState

    errors, build = {}, GPTModel.__init__
    for name, (train, export, options) in cases.items():
        TEDebugState._reset()
        try:
            train(export, **options)
            errors[name] = "It trained."
        except (ValueError, RuntimeError) as error:
            errors[name] = str(error)
        GPTModel.__init__ = build
        api.end_debug()
    return errors
