"""Whose weight an operand is."""

from dataclasses import dataclass
from typing import Any

import torch

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.layers import Layer
from numscope.capture.visits import Visit


@dataclass(frozen=True)
class Weight:
    layer: Layer
    name: str | None
    parameter: Any
    # Set for one expert's slice of a fused 3-D parameter.
    expert: int | None = None

    def visit(self, frame: Frame) -> Visit | None:
        frame.multiplied = True
        visit = frame.visit(self.layer, (self.name, self.expert))
        if visit and visit.recorder.uses:
            visit.recorder.uses.note_product(self.layer, self.name, self.parameter)
        return visit and visit.of_product(
            "linear",
            parameter_name=self.name and self.layer.full_name(self.name),
            parameter=self.parameter,
            expert=self.expert,
        )


def weight_of(frame: Frame, operand: torch.Tensor, may_be_derived: bool) -> Weight | None:
    """`may_be_derived`: the op takes a weight here, so a cast or a computed one counts too."""
    layer, base = frame.layer, torch_private.base_of(operand)
    candidates = [frame.originals.get(id(tensor), tensor) for tensor in (operand, base)]
    for owner in (layer, *layer.children):
        for name, parameter in torch_private.own_parameters(owner.module).items():
            if any(parameter is candidate for candidate in candidates) and parameter.dim() > 1:
                return Weight(owner, name, parameter, _expert_of(operand, base))
    owners = [owner for candidate in candidates for owner in frame.layers.owners(candidate)]
    if layer.is_linear and operand.dim() == 2 and (may_be_derived or owners):
        # Parametrized, a view of FSDP's flat parameter, or another layer's, passed in.
        parameter = torch_private.own_parameters(layer.module).get("weight")
        if parameter is not None and parameter.numel() != operand.numel():
            return Weight(layer, None, None)
        return Weight(layer, "weight", base if parameter is None else parameter)
    if owners and base.dim() > 1:
        return Weight(*owners[0], base, _expert_of(operand, base))
    if may_be_derived:
        # Routers multiply in float32, by a cast of their weight. FSDP's views are plain attributes.
        held = {**vars(layer.module), **torch_private.own_parameters(layer.module)}
        alike = [
            (name, value)
            for name, value in held.items()
            if isinstance(value, torch.Tensor)
            and value.dim() == operand.dim() > 1
            and sorted(value.shape) == sorted(operand.shape)
        ]
        same = [pair for pair in alike if pair[1].untyped_storage() is base.untyped_storage()]
        if len(same or alike) == 1:
            return Weight(layer, *(same or alike)[0])
    return None


def _expert_of(operand: torch.Tensor, base: torch.Tensor) -> int | None:
    if base.dim() != 3 or operand.dim() != 2:
        return None
    return int(operand.storage_offset() - base.storage_offset()) // base.stride(0)
