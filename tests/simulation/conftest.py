import logging

import pytest
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import _CheckpointFrame

from numscope.simulation import simulator


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    construct = _CheckpointFrame.__init__
    yield
    left = list(simulator._installed)
    for simulation in left:
        simulation.remove()
    assert left == []
    assert _CheckpointFrame.__init__ is construct
    assert "apply" not in vars(_SingleLevelFunction)
    assert "__init__" not in vars(BackwardCFunction)
    assert "__getattribute__" not in vars(type(_SingleLevelFunction))
    assert _get_current_function_mode_stack() == []


@pytest.fixture
def warnings_of(caplog):
    """What numscope has logged so far, as one text."""
    caplog.set_level(logging.WARNING, "numscope")
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "numscope")
