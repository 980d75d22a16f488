"""Patches are undone, and the search for live objects disturbs no thread."""

import threading
import time

import torch
from torch import nn

from numscope.tracing.runtime import find_instances, patched
from tests.capture.loops import mlp


def test_a_patch_leaves_an_inherited_attribute_inherited():
    class Child(nn.Linear):
        pass

    with patched(Child, "forward", print):
        assert Child.forward is print
    assert "forward" not in vars(Child)


def test_a_search_for_optimizers_does_not_break_another_threads_tuples():
    optimizer, errors, done = torch.optim.SGD(mlp().parameters()), [], threading.Event()

    def build_tuples():
        while not done.is_set():
            try:
                tuple(time.sleep(0) for _ in range(200))
            except SystemError as error:
                errors.append(error)

    # Enough that a search in Python would have to give up the interpreter on the way.
    crowd = [[] for _ in range(300_000)]
    (thread := threading.Thread(target=build_tuples)).start()
    found = [optimizer in find_instances(torch.optim.Optimizer) for _ in range(10)]
    done.set(), thread.join(), crowd.clear()
    assert all(found)
    assert errors == []
