"""Products with a weight in many forms, each beside the linear layers that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as functional
from torch import nn


def random(seed, *shape):
    """Values of many sizes, so that blocks along another axis would round them differently."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.rand(shape, generator=generator) ** 3


class Product(nn.Module):
    def __init__(self, multiply, weight):
        super().__init__()
        self.multiply, self.weight = multiply, nn.Parameter(weight)

    def forward(self, x):
        return self.multiply(x, self.weight)


@dataclass
class Form:
    multiply: Callable
    x_shape: tuple
    weight_shape: tuple
    # Each makes groups × rows × columns, as an einops pattern or a function.
    of_input: str | Callable
    of_weight: str | Callable
    of_output: str | Callable
    overlaps: bool = False

    def build(self):
        return Product(self.multiply, random(1, *self.weight_shape))

    def run(self, model):
        """Return the input, the output and its gradient, after a backward pass."""
        x = random(0, *self.x_shape).requires_grad_()
        output = model(x)
        output.backward(gradient := random(2, *output.shape).to(output.dtype))
        return x, output, gradient


def stacked(how, tensor):
    from einops import rearrange

    return rearrange(tensor, how) if isinstance(how, str) else how(tensor)


def as_linear_layers(form):
    """Return each group's nn.Linear, input and output's gradient."""
    model = form.build()
    x, output, gradient = form.run(model)
    twins = []
    for rows, weight, of_output, wanted in zip(
        stacked(form.of_input, x.detach()),
        stacked(form.of_weight, model.weight.detach()),
        stacked(form.of_output, gradient),
        stacked(form.of_output, output),
        strict=True,
    ):
        layer = nn.Linear(*weight.shape[::-1], bias=False)
        layer.weight.data.copy_(weight)
        torch.testing.assert_close(layer(rows), wanted)
        twins.append((layer, rows.contiguous().requires_grad_(), of_output.contiguous()))
    return twins


def einsum(equation):
    return lambda x, weight: torch.einsum(equation, x, weight)


def convolution(x_shape, weight_shape, groups=1, overlaps=True, **options):
    convolve = getattr(functional, f"conv{len(weight_shape) - 2}d")
    depth = torch.Size(weight_shape[1:]).numel()

    def by_group(y):
        y = y if len(x_shape) == len(weight_shape) else y[None]
        return stacked("b g f ... -> g (b ...) f", y.unflatten(1, (groups, -1)))

    def patches(x):
        # A kernel with a single 1 copies one value of each patch.
        ones = torch.eye(depth).repeat(groups, 1).view(-1, *weight_shape[1:])
        return by_group(convolve(x, ones, groups=groups, **options))

    return Form(
        lambda x, weight: convolve(x, weight, groups=groups, **options),
        x_shape,
        weight_shape,
        patches,
        lambda weight: weight.view(groups, -1, depth),
        by_group,
        overlaps,
    )


ROWS, COLUMNS = "b t f -> 1 (b t) f", "b f t -> 1 (b t) f"
AS_IS, TURNED = "o i -> 1 o i", "i o -> 1 o i"
BY_EXPERT = "e t f -> e t f"
# Weights are square wherever they can be, so that no shape tells which way they lie.
X, SQUARE = (2, 20, 40), (40, 40)
FORMS = {
    "einsum": Form(einsum("bti,oi->bto"), X, SQUARE, ROWS, AS_IS, ROWS),
    "einsum, turned": Form(einsum("...i,io"), X, SQUARE, ROWS, TURNED, ROWS),
    "einsum, weight first, of a cast": Form(
        lambda x, w: torch.einsum("io, bit -> bot", [w.double().float(), x]),
        *((1, 40, 40), SQUARE, COLUMNS, TURNED, COLUMNS),
    ),
    "einsum into heads": Form(
        einsum("bti,ihd->bhtd"),
        *(X, (40, 5, 8), ROWS, "i h d -> 1 (h d) i", "b h t d -> 1 (b t) (h d)"),
    ),
    "einsum out of heads": Form(
        einsum("bhtd,ohd->bto"),
        *((2, 5, 20, 8), (40, 5, 8), "b h t d -> 1 (b t) (h d)", "o h d -> 1 o (h d)", ROWS),
    ),
    "einsum of experts": Form(
        einsum("tei,eio->eto"),
        (40, 2, 40),
        (2, *SQUARE),
        "t e f -> e t f",
        "e i o -> e o i",
        BY_EXPERT,
    ),
    "tensordot": Form(
        lambda x, w: torch.tensordot(x, w, ([1], [1])), (1, 40, 40), SQUARE, COLUMNS, AS_IS, ROWS
    ),
    "weight on the left": Form(lambda x, w: w @ x, (1, 40, 40), SQUARE, COLUMNS, AS_IS, COLUMNS),
    "cast on the left, turned": Form(
        lambda x, w: torch.mm(w.double().float().T, x),
        *(SQUARE, SQUARE, "f t -> 1 t f", TURNED, "f t -> 1 t f"),
    ),
    "expanded weight": Form(
        lambda x, w: torch.bmm(x, w.expand(2, -1, -1)), X, SQUARE, ROWS, TURNED, ROWS
    ),
    "experts on the left": Form(
        lambda x, w: torch.bmm(w, x),
        *((2, *SQUARE), (2, *SQUARE), "e f t -> e t f", "e o i -> e o i", "e f t -> e t f"),
    ),
    "patch embedding": convolution((2, 3, 16, 17), (48, 3, 4, 4), overlaps=False, stride=4),
    "conv1d, strided": convolution((2, 12, 41), (36, 12, 3), stride=2, padding=1),
    "conv1d, same, no batch": convolution((10, 40), (40, 10, 4), padding="same"),
    "conv2d, dilated, in groups": convolution(
        (2, 12, 7, 9), (72, 6, 2, 3), 2, stride=(1, 2), padding=(0, 2), dilation=(2, 1)
    ),
    "conv3d": convolution((1, 3, 4, 4, 5), (36, 3, 2, 3, 2), padding=(0, 1, 0)),
}
