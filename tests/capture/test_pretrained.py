import types

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import numscope
from numscope import capture
from tests import pretrained
from tests.capture.loops import LINEAR_ROLES, bits, train
from tests.tensor_statistics import assert_statistics_of


def trained(name, before):
    model, batches = pretrained.load(name).train(), pretrained.token_batches(name, 3, 1, 24)
    with before(model):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        train(model, 3, 1, lambda _, i: model(batches[i], labels=batches[i]).loss, None, optimizer)
    return model, [bits(p).view(torch.int32) for p in model.parameters()]


@pytest.mark.parametrize(
    ("name", "checked"),
    [
        (pretrained.DISTILGPT2, ["*.h.0.*", "*.h.5.mlp.c_proj"]),
        pytest.param(
            pretrained.SMOLLM2,
            ["*.layers.0.*_proj", "*.layers.11.mlp.*", "*.layers.29.*_proj"],
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_three_steps_of_a_real_model(tmp_path, name, checked):
    _, plain = trained(name, lambda model: torch.enable_grad())
    # The default recipes run on each kind of layer. In the other blocks they would only take time.
    measured = {pattern: {} for pattern in (*checked, "*.0.*", "lm_head")} | {"*": {"recipes": []}}
    settings = {"raw": checked, "raw_steps": 2, "layers": measured, "strict": True}
    model, captured = trained(name, lambda model: capture.attach(model, tmp_path, **settings))
    assert all(torch.equal(*pair) for pair in zip(captured, plain, strict=True))

    store = numscope.open(tmp_path)
    linears = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    found = store.sql("select * from tensors where direction is not null").to_pylist()
    assert sorted(
        (r["step"], r["module"], r["role"]) for r in found if r["module"] in linears
    ) == sorted(
        (step, module, role) for step in range(3) for module in linears for role in LINEAR_ROLES
    )
    with_values = [row for row in found if row["has_raw"]]
    assert len(with_values) >= 30
    for row in with_values:
        summary = types.SimpleNamespace(**row | {"shape": tuple(row["shape"])})
        assert_statistics_of(store.tensor(row["tensor_id"]), summary)
