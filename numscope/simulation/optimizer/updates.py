"""Rounds the gradients before each step of an optimizer, and its moments and weights after it."""

import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from numscope.config.plan import Plan
from numscope.errors import InputError
from numscope.formats.optimizer import WHY_UNPACKED, OptimizerPlan, StateFormat, is_packable
from numscope.kernels.optimizer.storage import Packed, pack, rounded
from numscope.kernels.optimizer.traffic import reduced
from numscope.kernels.transfer import is_recording
from numscope.simulation.coverage import Coverage
from numscope.simulation.optimizer.ranks import Reduction
from numscope.tracing import torch_private
from numscope.tracing.clock import StepClock, StepListener
from numscope.tracing.optimizers import (
    decays_apart,
    find_gradient,
    is_skipped,
    parameter_ids,
    unscaled_gradient,
    wraps_another,
)
from numscope.tracing.runtime import find_instances
from numscope.tracing.tensors import is_wrapper, local

# What each parameter's state is to hold once the optimizer has stepped.
_Moments = list[tuple[torch.Tensor, str, Packed]]


class OptimizerSimulation(StepListener):
    def __init__(
        self, chunks: Sequence[nn.Module], plan: Plan, clock: StepClock, coverage: Coverage
    ) -> None:
        self._chunks, self._clock, self._coverage = chunks, clock, coverage
        self._plan, self._steps = plan.optimizer, plan.steps
        self._reduction: Reduction | None = None
        self._stepping = WeakKeyDictionary[Optimizer, _Moments]()
        self._has_moments = WeakKeyDictionary[Optimizer, bool]()
        self._generators: dict[torch.device, torch.Generator] = {}
        # The step of the latest pass, and the optimizers' steps since. The clock moves on as soon
        # as the first of several optimizers has stepped.
        self._step, self._updates = clock.step.number, 0
        self.has_rounded = self._has_updated = False
        # The values whose moments were stored, over all steps, and those too odd for blocks.
        self._values = self._unpacked = 0

    def step_started(self) -> None:
        self._step, self._updates = self._clock.step.number, 0
        self._stepping.clear()
        self._warn_of_unpacked()
        if self._plan.gradients:
            self._find_reduction(self._plan.gradients)

    def before_update(self, optimizer: Optimizer | None, owns: bool) -> None:
        if optimizer is None or wraps_another(optimizer) or optimizer in self._stepping:
            return
        self._has_updated = True
        if not self._is_on:
            return
        if is_recording():
            why = "a CUDA graph would replay one step's noise on every step"
            raise _refusal(optimizer, why, "Turn CUDA graphs off")
        plan, moments, has_moments = self._plan, _Moments(), self._rounds_moments(optimizer)
        for _, _, parameter in _trained(optimizer):
            _check(optimizer, parameter, has_moments or bool(plan.weights))
        self._updates += 1
        with torch_private.Isolated():
            for index, group, parameter in _trained(optimizer):
                x = local(parameter)
                noise = self._noise(x, "before", index)
                if plan.gradients:
                    self._reduce(parameter, plan.gradients, noise)
                if plan.weights:
                    # They may be new, or have come from a float32 checkpoint.
                    x.copy_(x.bfloat16())
                if has_moments:
                    self._values += x.numel()
                    self._unpacked += 0 if is_packable(x.numel()) else x.numel()
                    found = next_moments(optimizer, group, parameter, plan, noise)
                    moments += [(parameter, key, packed) for key, packed in found]
        self._stepping[optimizer], self.has_rounded = moments, True

    def after_update(self, optimizer: Optimizer, owns: bool) -> None:
        if (moments := self._stepping.pop(optimizer, None)) is None:
            return
        with torch_private.Isolated():
            for parameter, key, packed in moments:
                x, values = local(optimizer.state[parameter][key]), packed.values()
                skipped = is_skipped(optimizer, x.device)
                x.copy_(values if skipped is None else torch.where(skipped, x, values))
            if held := self._plan.weights:
                for index, _, parameter in _trained(optimizer):
                    x = local(parameter)
                    x.copy_(rounded(x, held, self._noise(x, "after", index)))

    def close(self) -> None:
        if self._reduction:
            self._reduction.close()
        self._warn_of_unpacked()
        if self._plan and self._clock.has_trained and not self._has_updated:
            self._coverage.warn(
                "no optimizer",
                "no torch optimizer has stepped, so the plan's optimizer was NOT SIMULATED.",
            )

    def _warn_of_unpacked(self) -> None:
        moments = filter(None, (self._plan.exp_avg, self._plan.exp_avg_sq))
        if 2 * self._unpacked > self._values and any(held.has_blocks for held in moments):
            self._coverage.warn(
                "unpacked",
                f"the moments of {self._unpacked / self._values:.0%} of the parameters are NOT "
                f"ROUNDED to 8 bits: {WHY_UNPACKED}.",
            )

    @property
    def _is_on(self) -> bool:
        return self._steps is None or self._step in self._steps

    def _noise(self, x: torch.Tensor, *key: Any) -> torch.Generator:
        """Return a generator that gives every replica the same noise, also after a resume."""
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device)
        seed = zlib.crc32(repr((self._step, self._updates, key)).encode())
        return self._generators[x.device].manual_seed(seed)

    def _find_reduction(self, sent: StateFormat) -> Reduction:
        def round_own(gradient: torch.Tensor, key: tuple[int, int]) -> None:
            if self._is_on and not gradient.is_sparse:
                with torch_private.Isolated():
                    x = local(gradient)
                    x.copy_(rounded(x.float(), sent, self._noise(x, key)))

        if self._reduction is None:
            self._reduction = Reduction(self._chunks, self._plan.ranks, round_own)
            if sent.stalls_sum(ranks := self._reduction.ranks):
                self._coverage.warn(
                    "stalled sum",
                    f"in a ring of {ranks:,} ranks, a whole gradient can round away beside a "
                    f"partial sum in {sent.name}. That bias is NOT SIMULATED. With "
                    f"{sent.name}:sum=fp32 there is none.",
                )
        return self._reduction

    def _reduce(self, parameter: torch.Tensor, sent: StateFormat, noise: torch.Generator) -> None:
        reduction, x = self._find_reduction(sent), local(find_gradient(parameter))
        x.copy_(reduced(x.float(), sent, reduction.ranks, noise, reduction.rounds_terms(parameter)))

    def _rounds_moments(self, optimizer: Optimizer) -> bool:
        if not (self._plan.exp_avg or self._plan.exp_avg_sq):
            return False
        if not is_torch_adam(optimizer) and optimizer not in self._has_moments:
            own = {id(parameter) for chunk in self._chunks for parameter in chunk.parameters()}
            adams = filter(is_torch_adam, find_instances(Optimizer))
            if not any(own & parameter_ids(other) for other in adams):
                why = "only the moments of torch.optim.Adam and AdamW can be rounded"
                raise _refusal(optimizer, why, "Use one of those, or drop exp_avg and exp_avg_sq")
            name = type(optimizer).__name__
            self._coverage.warn(
                f"state of {name}", f"the state of {name} is NOT SIMULATED, but only Adam's."
            )
        return self._has_moments.setdefault(optimizer, is_torch_adam(optimizer))


def _trained(optimizer: Optimizer) -> Iterator[tuple[int, dict[str, Any], torch.Tensor]]:
    """Yield each tensor that the step will update here, with its number and its group."""
    held = ((group, x) for group in optimizer.param_groups for x in group["params"])
    for index, (group, x) in enumerate(held):
        if find_gradient(x) is not None and local(x).numel():
            yield index, group, x


def _check(optimizer: Optimizer, parameter: torch.Tensor, needs_float32: bool) -> None:
    if find_gradient(parameter).is_sparse:
        raise _refusal(optimizer, "a gradient is sparse", "Make the embedding with sparse=False")
    if is_wrapper(x := local(parameter)):
        raise _refusal(optimizer, f"it holds a {type(x).__name__}", "Give it plain tensors")
    if x.dtype is not torch.float32 and (needs_float32 or x.is_complex()):
        why = f"it holds {x.dtype} weights, so what it stores is not float32 to begin with"
        raise _refusal(optimizer, why, "Keep the model in float32, and compute under autocast")


def _refusal(optimizer: Optimizer, why: str, fix: str) -> InputError:
    return InputError(f"Cannot simulate this {type(optimizer).__name__}: {why}. {fix}.")


def is_torch_adam(optimizer: Optimizer) -> bool:
    """Return whether the optimizer steps as torch's Adam or AdamW does."""
    step = inspect.unwrap(type(optimizer).step)
    return step.__module__ in ("torch.optim.adam", "torch.optim.adamw")


def next_moments(
    optimizer: Optimizer,
    group: Mapping[str, Any],
    parameter: torch.Tensor,
    plan: OptimizerPlan,
    noise: torch.Generator,
) -> Iterator[tuple[str, Packed]]:
    """Yield each key of the parameter's state that the plan rounds, with its next value.

    Rounding what torch leaves in the state would be simpler. But torch orders the arithmetic in
    its own way, and one last bit of a block's maximum changes every value of the block.
    """
    state, (beta1, beta2) = optimizer.state.get(parameter, {}), group["betas"]
    gradient = unscaled_gradient(optimizer, local(find_gradient(parameter)))
    gradient = -gradient if group["maximize"] else gradient
    if group["weight_decay"] and not decays_apart(optimizer, group):
        gradient = gradient + group["weight_decay"] * local(parameter)

    def old(key: str) -> torch.Tensor:
        return local(state[key]) if key in state else torch.zeros_like(gradient)

    new = {}
    if plan.exp_avg:
        new["exp_avg"] = old("exp_avg").lerp(gradient, 1 - beta1)
    if plan.exp_avg_sq:
        new["exp_avg_sq"] = old("exp_avg_sq").lerp(gradient.square(), 1 - beta2)
        if group["amsgrad"]:
            new["max_exp_avg_sq"] = old("max_exp_avg_sq").maximum(new["exp_avg_sq"])
    for key, x in new.items():
        held = plan.formats[key.removeprefix("max_")]
        is_held = held.holds_moment(x.numel())
        yield key, pack(x, held, noise, key == "exp_avg") if is_held else Packed(x.shape, x)
