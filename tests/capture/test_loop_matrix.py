"""Each architecture under each kind of loop: the same bits, and each record exactly once."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from numscope.formats import DEFAULT_RECIPES
from tests.capture.loops import (
    ARCHITECTURES,
    assert_counts,
    captured_identically,
    expected_counts,
    language_loss,
    tiny,
    tokens,
    train,
)
from tests.marks import thorough

pytestmark = pytest.mark.parametrize(
    "architecture", [name if name == "llama" else thorough(name) for name in ARCHITECTURES]
)


def check(
    architecture, run, attention="sdpa", prepare=lambda model: None, recipes=("mxfp8",), **expected
):
    def build():
        model = tiny(architecture, attention)
        prepare(model)
        return model

    sink = captured_identically(build, run, recipes=recipes)
    assert_counts(sink.tensors, expected_counts(build(), **expected))
    return sink


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gradient_accumulation(architecture, attention):
    check(architecture, train, attention, recipes=DEFAULT_RECIPES)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_autocast(architecture, attention):
    sink = check(architecture, functools.partial(train, autocast=torch.bfloat16), attention)
    seen = {
        (record.site.direction is None, record.summary.dtype)
        for record in sink.tensors
        if record.site.component in ("attention", "attention_core")
    }
    assert seen == {(False, "bfloat16"), (True, "float32")}


def _save_products(context, op, *args, **kwargs):
    products = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if op in products else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, _save_products),
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(architecture, kind):
    def prepare(model):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=CHECKPOINTS[kind])

    check(architecture, train, prepare=prepare)


def test_all_forward_passes_before_any_backward(architecture):
    def prepare(model):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})

    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for loss in [language_loss(model, seed) for seed in range(2)]:
            loss.backward()
        optimizer.step()

    check(architecture, run, prepare=prepare, steps=1)


def test_several_optimizers(architecture):
    class Both:
        def __init__(self, model):
            matrices = [p for p in model.parameters() if p.dim() == 2]
            others = [p for p in model.parameters() if p.dim() != 2]
            self.all = [torch.optim.SGD(matrices, lr=0.1), torch.optim.AdamW(others, fused=True)]

        def step(self):
            for optimizer in self.all:
                optimizer.step()
                optimizer.zero_grad()

        def zero_grad(self):
            pass

    check(architecture, lambda model: train(model, optimizer=Both(model)))


@pytest.mark.parametrize("through_data", [False, True])
def test_no_optimizer(architecture, through_data):
    def run(model):
        for step in range(2):
            for micro_batch in range(2):
                language_loss(model, 2 * step + micro_batch).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                if through_data:
                    parameter.grad.data.zero_()
                else:
                    parameter.grad = None

    def build():
        return tiny(architecture)

    sink = captured_identically(build, run)
    passes = [record for record in sink.tensors if record.site.micro_batch is not None]
    assert_counts(passes, expected_counts(build(), parameters=False))


def test_grad_scaler_with_a_skipped_step(architecture):
    def run(model):
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 64.0)
        for step in range(3):
            with torch.autocast("cpu", torch.float16):
                loss = language_loss(model, step)
            scaler.scale(loss * (1e30 if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    sink = check(architecture, run, steps=3, micro_batches=1)
    scales = {
        (r.site.step, r.site.direction, r.site.loss_scale) for r in sink.tensors if r.site.direction
    }
    forward = {(step, "forward", None) for step in range(3)}
    assert scales == forward | {(0, "backward", 64), (1, "backward", 64), (2, "backward", 32)}


def test_evaluation_between_steps(architecture):
    def run(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            with torch.no_grad():
                model.eval()(tokens(9))
            train(model.train(), steps=1, optimizer=optimizer)
            with torch.inference_mode():
                model(tokens(9))

    check(architecture, run)


def test_calling_forward_directly(architecture):
    def loss_of(model, seed):
        return model.forward(input_ids=tokens(seed), labels=tokens(seed)).loss

    check(architecture, functools.partial(train, loss_of=loss_of))


def test_modules_called_twice(architecture):
    class Siamese(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = tiny(architecture)

        def forward(self, seed):
            return language_loss(self.tower, seed) + language_loss(self.tower, seed + 100)

    run = functools.partial(train, loss_of=lambda model, seed: model(seed), autocast=torch.bfloat16)
    assert_counts(captured_identically(Siamese, run).tensors, expected_counts(Siamese(), calls=2))
