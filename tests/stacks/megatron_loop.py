"""Megatron's training loop on a CPU: its real wrappers, optimizers and schedules.

`megatron.training` is not on PyPI, so `Loop` makes the calls of its `setup_model_and_optimizer`,
`train` and `train_step`, in their order. Use it under `on_stack`.
"""

import functools
import itertools
import os
import sys
import types
from typing import NamedTuple

import torch

from tests import te_on_cpu
from tests.te_extension import _kernel

TOKENS, SEQUENCES = 32, 2


class Iteration(NamedTuple):
    """What Megatron logs. Only the last stage has a loss, and a skipped iteration has no norm."""

    loss: float | None
    skipped: bool
    grad_norm: float | None
    # The factor that this iteration's loss was multiplied by.
    loss_scale: float


class Loop:
    """`model` is the list of wrapped chunks, and `optimizer` is Megatron's.

    `precision` is fp32, bf16 or fp16. `optimizer` goes to `OptimizerConfig`, `ddp` to
    `DistributedDataParallelConfig`, and `config` to `build`, which returns a GPT or its chunks.
    """

    arguments = None

    def __init__(
        self,
        precision="bf16",
        *,
        distributed=False,
        fused_wgrad=False,
        micro_batches=2,
        optimizer=None,
        ddp=None,
        build=te_on_cpu.megatron_gpt,
        **config,
    ):
        from megatron.core import distributed as parallel
        from megatron.core import tensor_parallel
        from megatron.core.enums import ModelType
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer.module import Float16Module

        _prepare_megatron()
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        kinds = {"bf16": precision == "bf16", "fp16": precision == "fp16", "params_dtype": dtype}
        torch.manual_seed(0)
        built = build(
            **kinds, pipeline_dtype=dtype, gradient_accumulation_fusion=fused_wgrad, **config
        )
        self.chunks = built if isinstance(built, list) else [built]
        self.config, self.micro_batches, self.iteration = self.chunks[0].config, micro_batches, 0
        sharding = {"use_distributed_optimizer": distributed}
        ddp = {"grad_reduce_in_fp32": precision != "fp16", **sharding, **(ddp or {})}
        ddp = parallel.DistributedDataParallelConfig(**ddp)
        self.model = []
        for chunk in self.chunks:
            chunk.model_type = ModelType.encoder_or_decoder
            for parameter in chunk.parameters():
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
            cast = chunk if precision == "fp32" else Float16Module(self.config, chunk)
            self.model.append(parallel.DistributedDataParallel(self.config, ddp, cast))
        settings = {"lr": 1e-3, "initial_loss_scale": 1024, **kinds, **sharding}
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(**settings | (optimizer or {})), self.model
        )
        self.config.grad_scale_func = self.optimizer.scale_loss
        self.config.finalize_model_grads_func = parallel.finalize_model_grads

    def resume_at(self, iteration):
        """Count in global arguments from here on, as `megatron.training` does after `--load`."""
        self.iteration, self.arguments = iteration, types.SimpleNamespace(iteration=iteration)
        module = types.SimpleNamespace(get_args=lambda: self.arguments)
        sys.modules["megatron.training.global_vars"] = module

    def step(self, loss_factor=1.0):
        """Train one iteration. A huge `loss_factor` forces an overflow."""
        if self.arguments:
            self.arguments.curr_iteration = self.iteration
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self._run_schedule(loss_factor, forward_only=False)
        loss_scale = self.optimizer.get_loss_scale().item()
        updated, grad_norm, _ = self.optimizer.step()
        self.iteration += 1
        return Iteration(loss, not updated, grad_norm, loss_scale)

    def train(self, steps):
        return [self.step() for _ in range(steps)]

    def evaluate(self):
        for chunk in self.model:
            chunk.eval()
        with torch.no_grad():
            loss = self._run_schedule(1.0, forward_only=True)
        for chunk in self.model:
            chunk.train()
        return loss

    def batches(self):
        """Yield this iteration's tokens and labels. Each data-parallel rank has its own."""
        from megatron.core import parallel_state

        rank = parallel_state.get_data_parallel_rank()
        for number in itertools.count(rank * self.micro_batches):
            generator = torch.Generator().manual_seed(1000 * self.iteration + number)
            tokens = torch.randint(64, (SEQUENCES, TOKENS), generator=generator)
            tokens = tokens.to(te_on_cpu.DEVICE)
            yield tokens, (tokens + 1) % 64

    def _run_schedule(self, loss_factor, forward_only):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def loss_func(losses):
            total = losses.float().sum()
            count = torch.tensor(losses.numel(), dtype=torch.int, device=losses.device)
            return total * loss_factor, count, {"lm loss": total.detach() / count}

        def forward_step(batches, model):
            tokens, labels = next(batches)
            positions = torch.arange(TOKENS, device=tokens.device).expand_as(tokens)
            return model(tokens, positions, None, labels=labels), loss_func

        batches = [self.batches() for _ in self.model]
        losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches if len(batches) > 1 else batches[0],
            model=self.model,
            num_microbatches=self.micro_batches,
            seq_length=TOKENS,
            micro_batch_size=SEQUENCES,
            forward_only=forward_only,
        )
        return sum(each["lm loss"].item() for each in losses) / len(losses) if losses else None


@functools.cache
def _prepare_megatron():
    from megatron.core.tensor_parallel import layers

    @_kernel
    def add_wgrad(x, grad_output, main_grad):
        main_grad += grad_output.float().T @ x.float()

    # Apex's kernel, with which Megatron's output layer adds to `main_grad`.
    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=add_wgrad, wgrad_gemm_accum_fp16=add_wgrad
    )
    layers._grad_accum_fusion_available = True
    os.environ["NVTE_MASKED_SOFTMAX_FUSION"] = "0"
    if te_on_cpu.IS_REAL:
        return
    name_type = torch.Tensor.type

    def as_on_cuda(tensor, *args, **options):
        """Megatron's optimizers sort parameters by the name that `type()` gives on a GPU."""
        result = name_type(tensor, *args, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = as_on_cuda


def stages(tensor=1, pipeline=1, virtual=None, expert=1, **config):
    """A `build` that regroups the ranks, and gives this rank's chunks of one and the same GPT."""
    from megatron.core import parallel_state

    te_on_cpu.start_megatron()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor, pipeline, virtual, expert_model_parallel_size=expert
    )
    config |= {"tensor_model_parallel_size": tensor, "expert_model_parallel_size": expert}
    config |= {"pipeline_model_parallel_size": pipeline, "batch_p2p_comm": False}
    config |= {"virtual_pipeline_model_parallel_size": virtual, "deallocate_pipeline_outputs": True}
    config |= {"gpt": {"share_embeddings_and_output_weights": True}}
    numbers = range(virtual) if virtual else [None]
    chunks = [te_on_cpu.megatron_gpt(vp_stage=number, **config) for number in numbers]
    # Else every stage would draw the first layer's weights.
    for chunk in chunks if tensor == expert == 1 else ():
        seeded = [(layer.layer_number, layer) for layer in chunk.decoder.layers]
        seeded += [(0, getattr(chunk, name, None)) for name in ("embedding", "output_layer")]
        for seed, module in seeded:
            torch.manual_seed(seed)
            for parameter in module.parameters() if module else ():
                if parameter.dim() > 1:
                    parameter.data.normal_(std=0.05)
    return chunks
