"""Rounds the backward GEMMs of linear layers whose autograd.Function writes them out."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from numscope.formats import Gemm
from numscope.simulation.calls import SimulatedCall
from numscope.simulation.checks import refusal
from numscope.simulation.gemms import ProductGemms, as_given, autocast
from numscope.simulation.replacements import as_stored
from numscope.tracing.adapters import MEGATRON, ZERO3, LinearAdapter
from numscope.tracing.stack import Frame

# Megatron's router, where it multiplies through torch.
_ROUTER = "RouterGatingLinearFunction"


class CustomBackward:
    """The Function computes `grad_output @ weight` and `grad_output.t() @ input`.

    Megatron and ZeRO-3 do so in the order of `expected`. In a registered layer, the two products
    are told apart by the layer's `weight`.
    """

    def __init__(
        self, name: str, call: SimulatedCall, expected: list[Gemm], weight: Tensor | None = None
    ) -> None:
        self._name, self._call, self._expected, self._weight = name, call, expected, weight
        self._gemms = ProductGemms(call)

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        gemm = self._identify(left, right)
        if gemm is None:
            raise refusal(self._call.key.module, f"{self._name} has a product that is not known")
        self.take(gemm)
        if gemm is Gemm.DGRAD:
            gradient, weight = autocast(left, as_stored(self._call, right, transposed=False))
            with as_given(left.device):
                rows = self._gemms.dgrad(gradient.reshape(-1, gradient.shape[-1]), weight.t())
                return rows.view(*gradient.shape[:-1], weight.shape[-1])
        gradient, x = autocast(left, right)
        with as_given(left.device):
            return self._gemms.wgrad(gradient.t(), x, by_columns=True).t()

    def take(self, gemm: Gemm) -> SimulatedCall:
        """Note that the GEMM is run now, and return its call."""
        self._expected = [other for other in self._expected if other is not gemm]
        return self._call

    def check_complete(self) -> None:
        for gemm in self._expected:
            if gemm in self._call.recipes:
                why = f"{self._name} computes its {gemm} where torch does not see it"
                raise refusal(self._call.key.module, why, f"Set its {gemm} to none")

    def _identify(self, left: Tensor, right: Tensor) -> Gemm | None:
        if self._weight is None:
            return next(iter(self._expected), None)
        if right.is_set_to(self._weight):
            return Gemm.DGRAD
        is_wgrad = (*left.shape[:-1], *right.shape[1:]) == self._weight.shape
        return Gemm.WGRAD if is_wgrad else None


def find_custom_backward(
    name: str, frame: Frame | None, calls: list[SimulatedCall], wanted: Sequence[bool]
) -> CustomBackward | None:
    """Recognize a Function by its `name`. `wanted` says which of its arguments need a gradient."""
    if len(calls) != 1 or not calls[0].is_active:
        return None
    adapter, weight = frame and frame.layer.adapter, None
    is_megatron = name.startswith(MEGATRON.nodes)
    if name == _ROUTER:
        due = True, True
    elif is_megatron or name.startswith(ZERO3.nodes):
        # Megatron computes dgrad whether or not it is wanted.
        due = is_megatron or wanted[0], wanted[1]
    elif frame and isinstance(adapter, LinearAdapter) and f"{name}Backward" in adapter.nodes:
        weight = frame.layer.parameters["weight"]
        if (index := adapter.input_index or 0) >= len(wanted):
            raise refusal(
                frame.layer.name, f"{name} has no tensor {index}", "Correct `input_index`"
            )
        due = wanted[index], weight.requires_grad
    else:
        return None
    return CustomBackward(
        name, calls[0], [*itertools.compress((Gemm.DGRAD, Gemm.WGRAD), due)], weight
    )
