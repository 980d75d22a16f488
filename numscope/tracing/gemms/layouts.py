"""Lays the tensors of an einsum or a convolution out as those of linear layers, one a group."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

ALL = slice(None)


class Matrices(NamedTuple):
    """One of an op's tensors, as a matrix for each group."""

    # Returns the chosen groups as groups × the rows' axes × the columns' axes.
    view: Callable[[Tensor, slice], Tensor]
    rows: tuple[int, ...]
    columns: int

    def of_group(self, group: int, x: Tensor, span: range | None = None) -> Tensor:
        """Return one group's matrix. With `span`, copy only those of its flattened rows."""
        seen = self.view(x, slice(group, group + 1))[0]
        if span is None:
            return seen.reshape(*self.rows, self.columns)
        # torch.unravel_index would wait for the device.
        flat = torch.arange(span.start, span.stop, device=x.device)
        places = (flat // math.prod(self.rows[i + 1 :]) % n for i, n in enumerate(self.rows))
        return seen[tuple(places)].reshape(len(span), self.columns)

    def stack(self, x: Tensor) -> Tensor:
        seen = self.view(x, ALL)
        return seen.reshape(len(seen), math.prod(self.rows), self.columns)


class Layout(NamedTuple):
    """Inputs and outputs become tokens × features, and weights output × input features."""

    groups: int
    input: Matrices
    weight: Matrices
    output: Matrices
    grad_input: Matrices
    grad_weight: Matrices
    # Gives a stack of outputs the op's own shape.
    restore: Callable[[Tensor], Tensor]
    pads_evenly: bool = True


# A tensor's axes, each named by a letter or, inside an ellipsis, by its place from the right.
Labels = Sequence[str | int]


def parse_einsum(equation: str, dims: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Label the axes of each operand, which has so many `dims`, and those of the result."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spans = [count - len(term.replace("...", "")) for term, count in zip(terms, dims, strict=True)]
    if not arrow:
        letters = Counter(filter(str.isalpha, given))
        wanted = "..." + "".join(sorted(letter for letter in letters if letters[letter] == 1))
    return list(map(_labels, terms, spans)), _labels(wanted, max(spans))


def _labels(term: str, span: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *range(-span if dots else 0, 0), *after]


def einsum_layout(
    x: Tensor, of_x: Labels, weight: Tensor, of_weight: Labels, result: Labels
) -> Layout | None:
    """Return None if the product is no GEMM: it sums over nothing, or over one operand alone."""
    if len(set(of_x)) < len(of_x) or len(set(of_weight)) < len(of_weight):
        return None
    in_x, in_weight = (
        dict(zip(labels, t.shape, strict=True)) for labels, t in ((of_x, x), (of_weight, weight))
    )
    # An expanded weight is one matrix that all share, and not one for each.
    shared = [
        axis
        for axis, label in enumerate(of_weight)
        if weight.stride(axis) == 0 and label in in_x and label in result
    ]
    sizes = in_weight | {k: n for k, n in in_x.items() if n != 1 or k not in in_weight}
    owned = [
        k for axis, k in enumerate(of_weight) if in_weight[k] == sizes[k] and axis not in shared
    ]
    both = [k for k in owned if in_x.get(k) == sizes[k]]
    groups, inputs = [k for k in both if k in result], [k for k in both if k not in result]
    outputs = [k for k in owned if k in result and k not in both]
    tokens = [k for k in of_x if k in result and k not in owned]
    lone = [k for k in sizes if k not in result and k not in inputs and sizes[k] != 1]
    if lone or not inputs or not outputs:
        return None
    count, depth, width = (math.prod(sizes[k] for k in ks) for ks in (groups, inputs, outputs))
    rows = tuple(sizes[k] for k in tokens)

    def view_of(labels: Labels, *wanted: str | int) -> Callable[[Tensor, slice], Tensor]:
        # Any other axis has one value.
        order = [labels.index(k) for k in (*groups, *wanted)]
        order += [axis for axis in range(len(labels)) if axis not in order]
        shape = count, *(sizes[k] for k in wanted)
        return lambda t, chosen: t.permute(order).reshape(shape)[chosen]

    matrix = view_of(of_weight, *outputs, *inputs)
    first = tuple(slice(1) if axis in shared else ALL for axis in range(len(of_weight)))
    made = [*groups, *tokens, *outputs]

    def weight_view(t: Tensor, chosen: slice, is_gradient: bool = False) -> Tensor:
        if shared:
            t = t.sum(shared, keepdim=True) if is_gradient else t[first]
        seen = matrix(t, chosen)
        return seen.reshape(len(seen), width, depth)

    def restore(stack: Tensor) -> Tensor:
        return stack.reshape([sizes[k] for k in made]).permute([made.index(k) for k in result])

    activation = Matrices(view_of(of_x, *tokens, *inputs), rows, depth)
    return Layout(
        count,
        activation,
        Matrices(weight_view, (width,), depth),
        Matrices(view_of(result, *tokens, *outputs), rows, width),
        activation,
        Matrices(functools.partial(weight_view, is_gradient=True), (width,), depth),
        restore,
    )


def as_batched_matmul(
    labels: Sequence[Labels], result: Labels
) -> tuple[int, list[list[int]]] | None:
    """If an einsum is one matmul for each head, return which operand is on its left.

    Beside that, return the matmul's order of the axes of the result, the left and the right.
    """
    heads = [k for k in result if all(k in own for own in labels)]
    free = [k for k in result if k not in heads]
    summed = [k for k in labels[0] if k not in result]
    if not heads or (len(free), len(summed)) != (2, 1):
        return None
    side = int(free[0] in labels[1])
    if labels[side][-1] == summed[0] and list(result[-2:]) != free:
        # Probabilities keep their scores' order of heads, whatever the result's.
        heads = [k for k in labels[side] if k in heads]
    wanted = [[*heads, *last] for last in (free, (free[0], *summed), (*summed, free[1]))]
    pairs = list(zip((result, labels[side], labels[1 - side]), wanted, strict=True))
    if any(Counter(own) != Counter(order) for own, order in pairs):
        return None
    return side, [[own.index(k) for k in order] for own, order in pairs]


Sizes = int | Sequence[int]


def convolution_layout(
    x: Tensor,
    weight: Tensor,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Layout:
    """Each patch is a token. Its features run as in `F.unfold`: by channel, then by position."""
    kernel, space = weight.shape[2:], weight.dim() - 2
    batch, extent, channel = x.shape[: -space - 1], x.shape[-space:], x.dim() - space - 1
    strides, dilations = _each(stride, space), _each(dilation, space)
    reach = [d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True)]
    if isinstance(padding, str):
        margins = [((r - 1) // 2, r // 2) if padding == "same" else (0, 0) for r in reach]
    else:
        margins = [(p, p) for p in _each(padding, space)]
    padded = zip(extent, margins, reach, strides, strict=True)
    places = [(n + sum(margin) - r) // s + 1 for n, margin, r, s in padded]
    pads = [p for margin in reversed(margins) for p in margin]

    def by_group(t: Tensor, chosen: slice) -> Tensor:
        return t.unflatten(channel, (groups, -1)).movedim(channel, 0)[chosen]

    def channels_last(t: Tensor, chosen: slice) -> Tensor:
        return by_group(t, chosen).movedim(channel + 1, -1)

    def patches(t: Tensor, chosen: slice) -> Tensor:
        t = functional.pad(by_group(t, chosen), pads) if any(pads) else by_group(t, chosen)
        for axis, (r, s, d) in enumerate(zip(reach, strides, dilations, strict=True)):
            t = t.unfold(channel + 2 + axis, r, s)[..., ::d]
        return t.movedim(channel + 1, -space - 1)

    def restore(stack: Tensor) -> Tensor:
        spread = stack.reshape(groups, *rows, width).movedim(-1, channel + 1)
        return spread.movedim(0, channel).flatten(channel, channel + 1)

    rows, width, depth = (*batch, *places), len(weight) // groups, weight.shape[1:].numel()
    unfolded = Matrices(patches, rows, depth)
    matrix = Matrices(lambda t, chosen: t.reshape(groups, width, depth)[chosen], (width,), depth)
    # Where patches overlap, the op gives only the sum of their gradients.
    are_apart = not any(pads) and all(s >= r for s, r in zip(strides, reach, strict=True))
    summed = Matrices(channels_last, (*batch, *extent), weight.shape[1])
    output = Matrices(channels_last, rows, width)
    return Layout(
        groups,
        unfolded,
        matrix,
        output,
        unfolded if are_apart else summed,
        matrix,
        restore,
        all(before == after for before, after in margins),
    )


def _each(sizes: Sizes, count: int) -> Sequence[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * count if len(given) == 1 else given
