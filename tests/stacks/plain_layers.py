"""Puts `nn.Linear` layers with the same weights in the place of TransformerEngine's."""

import torch
from torch import nn


def linear(weight, bias=None):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight, layer.bias = weight, bias
    return layer


def rms_norm(x, weight, eps=1e-5):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


class Plain(nn.Linear):
    """Megatron calls it. The parameters keep their order, by which a probe seeds its moves."""

    def __init__(self, fused):
        nn.Module.__init__(self)
        self.bias = None
        for name, parameter in fused.named_parameters():
            self.register_parameter(name, parameter)

    def forward(self, x):
        is_normed = hasattr(self, "layer_norm_weight")
        return super().forward(rms_norm(x, self.layer_norm_weight) if is_normed else x), None


class PlainExperts(nn.ModuleList):
    def __init__(self, fused):
        super().__init__(map(linear, fused.parameters()))

    def forward(self, x, splits):
        rows = zip(self, x.split(list(splits)), strict=True)
        return torch.cat([expert(own) for expert, own in rows]), None


def with_plain_layers(gpt):
    """Change one of Megatron's GPTs that has RMSNorm, no biases and no tensor parallelism."""
    from transformer_engine import pytorch as te

    for module in list(gpt.modules()):
        for name, child in module.named_children():
            if isinstance(child, te.Linear | te.LayerNormLinear):
                setattr(module, name, Plain(child))
            elif isinstance(child, te.GroupedLinear):
                setattr(module, name, PlainExperts(child))
    return gpt
