"""An einsum, a convolution or a weight on the left is recorded as the linear layers that it is."""

import pytest
import torch

from tests.capture.loops import LINEAR_ROLES, captured, captured_identically, find, values_of
from tests.products import FORMS, as_linear_layers

RECIPES = ["mxfp4", "fp8"]


def scores_of(sink, module, expert=None):
    rows = [row for row in sink.sensitivity if (row.module, row.expert) == (module, expert)]
    return {
        (row.gemm, row.recipe, column): getattr(row, column)
        for row in rows
        for column in ("tokens", "in_features", "out_features", "score", "signal", "error_ratio")
    }


def errors_of(record):
    return {(error.recipe, error.axis): error.error_energy for error in record.errors}


@pytest.mark.parametrize("name", FORMS)
def test_roles_errors_and_scores_equal_those_of_linear_layers(name):
    form = FORMS[name]
    sink = captured_identically(form.build, form.run, raw=True, recipes=RECIPES)
    assert sink.missed == []
    twins = as_linear_layers(form)
    for group, (layer, x, gradient) in enumerate(twins):
        expert = group if len(twins) > 1 else None
        with captured(layer, raw=True, recipes=RECIPES) as wanted:
            layer(x).backward(gradient)
        for role in LINEAR_ROLES:
            if role == "grad_input" and form.overlaps:
                continue
            [own], [other] = find(sink, "", role, expert=expert), find(wanted, "", role)
            assert own.site.tokens == other.site.tokens
            assert own.summary.shape[-1] == other.summary.shape[-1]
            torch.testing.assert_close(values_of(own).flatten(0, -2), values_of(other))
            assert errors_of(own) == pytest.approx(errors_of(other)), role
        assert len(scores_of(wanted, "")) == 3 * len(RECIPES) * 6
        # Only the first layer that backward reaches draws a larger sample of tokens.
        assert scores_of(sink, "", expert) == pytest.approx(scores_of(wanted, ""), rel=1e-4)
