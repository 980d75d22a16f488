"""Tells which GEMMs a module runs through TransformerEngine, and the weight of each."""

from typing import Any

import torch

from numscope.tracing.adapters import FuserAdapter, LinearAdapter
from numscope.tracing.gemms import Weight
from numscope.tracing.layers import Layer


def runs_te_gemms(layer: Layer) -> bool:
    return isinstance(layer.adapter, FuserAdapter) or getattr(layer.adapter, "te", False)


def gemm_weights(layer: Layer) -> list[list[Weight]]:
    """List the GEMMs of a call of the layer in their order, each with its weight or its experts'.

    A weight that is split into several parameters is one GEMM's, and is called `weight`.
    """
    adapter, own = layer.adapter, layer.parameters
    if isinstance(adapter, FuserAdapter):
        # A module that stands twice in a sequence is one layer, and multiplies twice.
        children = {id(child.module): child for child in layer.children}
        fused = (children.get(id(module)) for module in adapter.find_fused(layer.module))
        return [weights for child in fused if child for weights in gemm_weights(child)]
    if not (isinstance(adapter, LinearAdapter) and adapter.te):
        return []
    if adapter.grouped:
        module: Any = layer.module
        count = module.num_gemms if hasattr(module, "num_gemms") else module.num_groups
        names = ["weight" if own.get("weight") is not None else f"weight{i}" for i in range(count)]
        experts = enumerate(names, layer.first_expert)
        return [[Weight(layer, name, _held(layer, name), expert) for expert, name in experts]]
    if parts := [_held(layer, name) for name in split_names(layer)]:
        trained = (part for part in parts if getattr(part, "requires_grad", False))
        return [[Weight(layer, "weight", next(trained, parts[0]))]]
    return [[Weight(layer, name, _held(layer, name))] for name in adapter.weights]


def split_names(layer: Layer) -> list[str]:
    """Return the parameters that are joined to make the layer's `weight`, if it is split."""
    names = getattr(layer.module, "weight_names", [])
    return [] if names == ["weight"] or not runs_te_gemms(layer) else names


def weight_matrix(weight: Weight) -> Any:
    """Return the output × input matrix that the module holds, before it is cast for a GEMM."""
    layer, parameter = weight.layer, weight.parameter
    if names := split_names(layer):
        return torch.cat([_held(layer, name) for name in names])
    if weight.expert is not None and weight.name == "weight":
        return expert_matrices(parameter)[weight.expert - layer.first_expert]
    return parameter


def expert_matrices(grouped: Any) -> list[Any]:
    """Return the views that a GroupedTensor has of its parts. Sizes on the device cost a wait."""
    # Splitting stores the sizes in the object, and would change which kernels it is given to.
    return grouped.quantized_tensors or grouped.copy().split_into_quantized_tensors()


def _held(layer: Layer, name: str) -> Any:
    # FSDP1 leaves plain attributes in the place of parameters.
    return getattr(layer.module, name, None)
