"""Runs TransformerEngine's own Python, and Megatron's layers on top of it, on a CPU.

`make test` installs the pure-Python wheel into `FOLDER`. `load()` imports it from there, with
`te_extension` in place of the compiled part. It changes torch for the whole process, so tests
use it through `tests.stacks.processes`. The files `tests/stacks/extension_*.py` add more kernels.

On a machine with a GPU and an installed TransformerEngine, nothing is replaced or edited.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch

from tests import te_extension

FOLDER = Path(__file__).parent.parent / ".venv" / "transformer-engine"
# Counting the devices does not start CUDA, which a forked child could then not use.
IS_REAL = bool(torch.cuda.device_count() and importlib.util.find_spec("transformer_engine"))
DEVICE = "cuda" if IS_REAL else "cpu"

# Edits to TransformerEngine's source as it is imported. They change where tensors lie, no more.
_EDITS = {
    r'"cuda", torch\.cuda\.current_device\(\)': '"cpu"',
    r'"cuda"': '"cpu"',
    r"\.is_cuda\b": ".is_cpu",
    r"torch\.cuda\.is_available\(\)": "True",
}
_GPU_ONLY = re.compile(r"(onnx|onnxscript|transformer_engine\.\w+\.(triton|onnx_extensions))(\.|$)")
_BLACKWELL = types.SimpleNamespace(major=10, minor=0, multi_processor_count=148)


class _EditedSource(importlib.machinery.SourceFileLoader):
    def source_to_code(self, data, path):
        text = data.decode()
        for pattern, replacement in _EDITS.items():
            text = re.sub(pattern, replacement, text)
        if self.name == "transformer_engine.common":
            text = "def load_framework_extension(framework): pass"
        return super().source_to_code(text, path)

    def path_stats(self, path):
        # A change to this file must make the cached bytecode stale.
        return {**super().path_stats(path), "mtime": Path(__file__).stat().st_mtime}


class _Mocked(importlib.abc.Loader):
    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if _GPU_ONLY.match(name):
            return importlib.machinery.ModuleSpec(name, _Mocked(), is_package=True)
        if name.partition(".")[0] != "transformer_engine":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _EditedSource(name, spec.origin)
        return spec


@functools.cache
def load():
    """Returns `transformer_engine.pytorch`."""
    if IS_REAL:
        # Else its float32 GEMMs would differ from torch's by far more than their order of sums.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        return importlib.import_module("transformer_engine.pytorch")
    # It looks at the machine's devices and packages, so it comes before they are disguised.
    import torch._dynamo

    assert FOLDER.is_dir(), "TransformerEngine is missing. `make test` installs it."
    torch._dynamo.config.disable = True
    os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0")
    sys.path.append(str(FOLDER))
    sys.meta_path.insert(0, _Finder())
    sys.modules["transformer_engine_torch"] = te_extension
    for path in sorted(Path(__file__).with_name("stacks").glob("extension_*.py")):
        kernels = vars(importlib.import_module(f"tests.stacks.{path.stem}"))
        vars(te_extension).update({name: kernels[name] for name in kernels if name[0] != "_"})
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_device_properties = lambda device=None: _BLACKWELL
    torch.cuda.get_device_capability = lambda device=None: (_BLACKWELL.major, _BLACKWELL.minor)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = lambda device=None: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor

    import transformer_engine.pytorch as te
    from transformer_engine.pytorch import distributed, quantization
    from transformer_engine.pytorch.cpp_extensions import gemm

    for module in (distributed, te.module.layernorm_mlp):
        _use_the_cpus_generator(module)
    quantization._compute_fp8_block_scaling_support = lambda: (True, "")
    gemm.get_cublas_workspace = lambda device, overlap, grouped: (
        [torch.empty(1)] if grouped else torch.empty(1)
    )
    return te


def _use_the_cpus_generator(module):
    module._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    module._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


@functools.cache
def _load_megatron():
    load()
    from megatron.core import tensor_parallel

    backend = "nccl" if IS_REAL else "gloo"
    if "RANK" not in os.environ and not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    elif not torch.distributed.is_initialized():
        torch.distributed.init_process_group(backend)
    if IS_REAL:
        torch.cuda.set_device(torch.distributed.get_rank())
        return

    def on_cpu(make):
        def made(*args, **options):
            cuda = options.get("device") == "cuda"
            return make(*args, **options | ({"device": "cpu"} if cuda else {}))

        return made

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    _use_the_cpus_generator(tensor_parallel.random)


@functools.lru_cache(maxsize=1)
def _make_groups(tensor, pipeline, virtual, expert, expert_tensor):
    from megatron.core import parallel_state, tensor_parallel

    if parallel_state.model_parallel_is_initialized():
        parallel_state.destroy_model_parallel()
    experts = {"expert_model_parallel_size": expert, "expert_tensor_parallel_size": expert_tensor}
    parallel_state.initialize_model_parallel(tensor, pipeline, virtual, **experts)
    if IS_REAL:
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def start_megatron(tensor=1, pipeline=1, virtual=None, expert=1, expert_tensor=None):
    """Make the process groups for these sizes of each kind of parallelism, unless they exist."""
    _load_megatron()
    _make_groups(tensor, pipeline, virtual, expert, expert_tensor)


def megatron_gpt(
    pre_process=None, post_process=None, vp_stage=None, gpt=None, fused=True, **config
):
    """Megatron's GPT of TransformerEngine layers, for 64 token ids and up to 32 positions.

    `config` goes to `TransformerConfig`, and `gpt` to `GPTModel`. Under pipelining it gives this
    rank's stage, or its chunk `vp_stage`. Call it as `model(tokens, positions, None, labels=...)`.
    Unless it is `fused`, it is made of Megatron's own layers.
    """
    start_megatron(
        config.get("tensor_model_parallel_size", 1),
        config.get("pipeline_model_parallel_size", 1),
        config.get("virtual_pipeline_model_parallel_size"),
        config.get("expert_model_parallel_size", 1),
        config.get("expert_tensor_parallel_size"),
    )
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend

    small = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "attention_backend": AttnBackend.unfused,
        "use_cpu_initialization": True,
        "pipeline_dtype": config.get("params_dtype", torch.float32),
    }
    settings = TransformerConfig(**small | config)
    layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=settings.num_moe_experts, moe_grouped_gemm=settings.moe_grouped_gemm
    )
    if not fused:
        options = {"num_experts": settings.num_moe_experts, "normalization": settings.normalization}
        layer = gpt_layer_specs.get_gpt_layer_local_spec(**options)
    stage = {"ignore_virtual": vp_stage is None, "vp_stage": vp_stage}
    if pre_process is None:
        pre_process = parallel_state.is_pipeline_first_stage(**stage)
    if post_process is None:
        post_process = parallel_state.is_pipeline_last_stage(**stage)
    options = {"pre_process": pre_process, "post_process": post_process, "vp_stage": vp_stage}
    options |= {"vocab_size": 64, "max_sequence_length": 32}
    return GPTModel(settings, layer, **options | (gpt or {})).to(DEVICE)
