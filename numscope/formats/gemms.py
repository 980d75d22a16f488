"""The three products of a layer, and the axis along which each blocks its operands."""

from enum import StrEnum


class Gemm(StrEnum):
    FPROP = "fprop"
    DGRAD = "dgrad"
    WGRAD = "wgrad"


# The left and the right operand of each.
OPERAND_ROLES = {
    Gemm.FPROP: ("input", "weight"),
    Gemm.DGRAD: ("grad_output", "weight"),
    Gemm.WGRAD: ("grad_output", "input"),
}

# Blocks run along the axis that a product sums over. Activations and their gradients are
# tokens × features; weights are output × input features.
OPERAND_AXES: dict[str, dict[Gemm, int]] = {
    "input": {Gemm.FPROP: -1, Gemm.WGRAD: 0},
    "weight": {Gemm.FPROP: -1, Gemm.DGRAD: 0},
    "grad_output": {Gemm.DGRAD: -1, Gemm.WGRAD: 0},
    # Attention has two products, query · keyᵀ and probs · value. In each, the left operand stands
    # where a linear layer has its input, and the right one where it has its weight.
    "query": {Gemm.FPROP: -1, Gemm.WGRAD: 0},
    "key": {Gemm.FPROP: -1, Gemm.DGRAD: 0},
    "grad_scores": {Gemm.DGRAD: -1, Gemm.WGRAD: 0},
    "probs": {Gemm.FPROP: -1, Gemm.WGRAD: 0},
    "value": {Gemm.FPROP: 0, Gemm.DGRAD: -1},
}

RESULT_OF = {
    "output": Gemm.FPROP,
    "grad_input": Gemm.DGRAD,
    "grad_weight": Gemm.WGRAD,
    "grad_query": Gemm.DGRAD,
    "grad_key": Gemm.WGRAD,
    "grad_probs": Gemm.DGRAD,
    "grad_value": Gemm.WGRAD,
}

PARAMETER_ROLES = ("param", "param_grad", "param_state")
ROLES = (*OPERAND_AXES, *RESULT_OF, *PARAMETER_ROLES)

_GOES_IN = {"input", "weight", "query", "key", "value", "grad_output"}


def direction_and_phase(role: str) -> tuple[str, str] | tuple[None, None]:
    """Which pass has a tensor of this role, and whether before or after its module."""
    if role == "custom" or role in PARAMETER_ROLES:
        return None, None
    direction = "backward" if role.startswith("grad_") else "forward"
    return direction, "pre" if role in _GOES_IN else "post"
