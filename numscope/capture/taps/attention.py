"""Attention written out: a product of two activations, a softmax of it, and a product by that."""

from dataclasses import dataclass

import torch

from numscope.capture import torch_private
from numscope.capture.frames import Frame
from numscope.capture.taps import gradients
from numscope.capture.taps.gradients import Gradient
from numscope.capture.visits import Visit


@dataclass
class Scores:
    """A product that will prove to be query · keyᵀ if a softmax follows."""

    query: torch.Tensor
    key: torch.Tensor
    result: torch.Tensor
    since: int
    # Taken at once, as masking in place moves the result to another node.
    node: torch.autograd.graph.Node | None

    def fits(self, probs: torch.Tensor) -> bool:
        queries, keys = self.result.shape[-2:]
        # A sink adds one column to the scores.
        return probs.shape[-2:] in ((queries, keys), (queries, keys + 1))


@dataclass
class Softmaxed:
    visit: Visit | None
    queries: int


def take_softmaxed(frame: Frame, left: torch.Tensor) -> Softmaxed | None:
    """The softmax that gave `left`, if its product is attention's second."""
    pending, frame.softmaxed = frame.softmaxed, None
    return pending if pending and left.shape[-2] == pending.queries else None


def note_scores(frame: Frame, scores: Scores) -> None:
    # Relative positions add products of their own before the softmax.
    frame.scores = [*frame.scores[-3:], scores]


def scores_behind(innermost: Frame, probs: torch.Tensor) -> tuple[Frame, Scores] | None:
    # The softmax may be a module of its own, below the one that multiplies.
    frame: Frame | None = innermost
    while frame and not frame.scores:
        frame = frame.parent
    return next(((frame, s) for s in frame.scores if s.fits(probs)), None) if frame else None


def tap_activations(
    frame: Frame, left: torch.Tensor, right: torch.Tensor, output: torch.Tensor, since: int
) -> None:
    pending = take_softmaxed(frame, left)
    if pending is None:
        note_scores(frame, Scores(left, right, output, since, output.grad_fn))
    elif visit := pending.visit:
        visit.record("probs", left, dtype=output.dtype)
        visit.record("value", right, dtype=output.dtype)
        visit.record("output", output)
        shapes = output.shape, left.shape, right.shape

        def record_gradients(*found: Gradient) -> None:
            roles = ("grad_output", "grad_probs", "grad_value")
            for role, gradient, shape in zip(roles, found, shapes, strict=True):
                visit.record(role, gradient, shape=shape)

        gradients.on_product(visit, output.grad_fn, since, record_gradients)


def tap_softmax(innermost: Frame, probs: torch.Tensor) -> None:
    behind = scores_behind(innermost, probs)
    if behind is None:
        if probs.dim() >= 4 and (visit := innermost.visit(innermost.layer, "softmax")):
            if visit.layer.records_passes(visit.batch.step):
                message = "Its softmax looks like attention, but no matmul gave the scores."
                visit.recorder.faults.miss("unsupported", message, visit.layer.name)
            visit.recorder.faults.notice(
                "attention_not_captured",
                f"The softmax in {visit.layer.name or 'the model'} looks like attention, but no "
                "matmul gave its scores, so that attention is NOT CAPTURED.",
                module=visit.layer.name,
            )
        return
    frame, scores = behind
    frame.multiplied = True
    found = frame.visit(frame.layer, "attention")
    visit = found and found.of_product("attention")
    frame.scores, frame.softmaxed = [], Softmaxed(visit, probs.shape[-2])
    if visit is None:
        return
    gradients.miss_if_hidden(frame, visit)
    dtype = scores.result.dtype
    visit.record("query", scores.query, dtype=dtype)
    visit.record("key", scores.key, dtype=dtype, transposed=True)
    with torch_private.Isolated():
        shapes = scores.result.shape, scores.query.shape, scores.key.transpose(-2, -1).shape

    def record_gradients(of_scores: Gradient, of_query: Gradient, of_key: Gradient) -> None:
        visit.record("grad_scores", of_scores, shape=shapes[0])
        visit.record("grad_query", of_query, shape=shapes[1])
        visit.record("grad_key", of_key, transposed=True, shape=shapes[2])

    gradients.on_product(visit, scores.node, scores.since, record_gradients)
