"""TransformerEngine's multi-tensor kernels, which Megatron's optimizers and clipping call."""

import torch

from tests.te_extension import _kernel


@_kernel
def multi_tensor_scale(_chunk, _overflow, tensors, scale):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source.float() * scale)


@_kernel
def multi_tensor_l2norm(_chunk, _overflow, tensors, _per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in tensors[0]])
    return norms.norm().reshape(1), norms


@_kernel
def multi_tensor_adam(_chunk, _overflow, tensors, lr, beta1, beta2, eps, step, *options):
    """`tensors` are gradients, weights, both moments, and perhaps master weights."""
    decoupled, corrects_bias, decay = options
    first, second = (1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2))
    for gradient, weight, mean, square, *master in zip(*tensors, strict=True):
        values = (master[0] if master else weight).float()
        gradient = gradient.float() + (0 if decoupled else decay * values)
        mean.copy_(beta1 * mean + (1 - beta1) * gradient)
        square.copy_(beta2 * square + (1 - beta2) * gradient**2)
        update = mean / first / ((square / second).sqrt() + eps)
        values = values - lr * (update + (decay * values if decoupled else 0))
        for target in (weight, *master):
            target.copy_(values)
