"""An option that an analysis declares reaches Python, the command line and the API."""

import inspect
import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from fastapi.testclient import TestClient

import numscope
from numscope.analysis.engine import Result, Scope, public_analysis
from numscope.analysis.registry import ANALYSES, Analysis
from numscope.api.app import create_app
from numscope.cli.analyses.commands import program
from numscope.config.options import Count, Option
from numscope.errors import InputError
from tests import command_line
from tests.analysis.stores import write_run

pytestmark = pytest.mark.quick


@dataclass(frozen=True, kw_only=True)
class Repeated(Result):
    rows: tuple[int, ...]


@public_analysis
def repeat(scope: Scope, *, times: Annotated[int, Option("How often", Count)] = 1) -> Repeated:
    """The covered steps, repeated."""
    return Repeated(**scope.header(), rows=scope.steps * times)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setitem(ANALYSES, "repeat", Analysis("repeat", repeat))
    write_run(tmp_path, range(2))
    return numscope.open(tmp_path)


def test_python_gets_the_option_after_the_store_and_the_run(store):
    assert list(inspect.signature(repeat).parameters) == ["store", "run", "times", "where"]
    assert repeat(store, "run", times="2").rows == (0, 1, 0, 1)
    with pytest.raises(InputError, match="Bad times"):
        repeat(store, times=-1)


def test_the_command_gets_a_flag(store, tmp_path, request):
    # The commands are built once, from the analyses that are registered then.
    program.cache_clear()
    request.addfinalizer(program.cache_clear)
    flags = "--times", 3, "--steps", 1, "--json", "--store", tmp_path
    assert json.loads(command_line.numscope("analyze", "repeat", *flags)[0])["rows"] == [1, 1, 1]


def test_the_route_gets_a_parameter(store):
    client = TestClient(create_app(store), "http://localhost")
    assert client.get("/api/repeat?times=3&steps=1").json()["rows"] == [1, 1, 1]


def test_other_things_than_a_store_and_a_filter_are_refused(store):
    with pytest.raises(InputError, match=r"what numscope\.open gives"):
        repeat("a folder")
    with pytest.raises(InputError, match=r"takes an analysis\.Filter"):
        repeat(store, where={"steps": 1})
