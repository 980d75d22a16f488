"""One declaration of an option serves Python, files, the command line and the API."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import pytest
import typer
from typer.testing import CliRunner

from numscope.cli.options import add_flags
from numscope.config.documents import Document
from numscope.config.options import (
    Option,
    checked,
    declared_options,
    options_with_defaults,
    read_keywords,
    record_spec,
    setting,
)
from numscope.config.specs import GLOBS
from numscope.config.values import integer, parse_size
from numscope.errors import InputError
from tests.processes import warm_python


@checked
def sweep(
    *,
    blocks: Annotated[tuple[int, ...], Option("Block sizes", integer(ge=1, le=64), 3)] = (16, 32),
    order: Annotated[Literal["depth", "worst"], Option("Of the rows")] = "depth",
    exact: Annotated[bool, Option("Read raw tensors")] = False,
    **others,
):
    return {"blocks": blocks, "order": order, "exact": exact, **others}


@dataclass(frozen=True)
class Snapshots:
    keep: int = setting(2, "Snapshots to keep", ge=1)
    level: float | None = setting(None, "The loss to fall back at", gt=0)
    exclude: tuple[str, ...] = setting((), "Globs", GLOBS)


@pytest.mark.quick
def test_a_function_gets_its_options_parsed():
    found = sweep(blocks="8, 1e1", order=None, exact="no", other=1)
    assert found == {"blocks": (8, 10), "order": "depth", "exact": False, "other": 1}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"blocks": 65}, "Bad blocks: Input should be less than or equal to 64, not '65'"),
        ({"blocks": "1,2,3,4"}, "at most 3 values"),
        ({"blocks": [True]}, "no true or false"),
        ({"order": "wost"}, "'depth' or 'worst', not 'wost'. Did you mean 'worst'"),
        ({"exact": "maybe"}, "Expected true or false"),
    ],
)
def test_a_bad_argument_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        sweep(**given)


@pytest.mark.quick
def test_a_command_gets_a_flag_for_each_option():
    def command(**options):
        print(json.dumps(sweep(**options)))

    app = typer.Typer()
    app.command()(add_flags(command, options_with_defaults([sweep])))
    printed = CliRunner().invoke(app, "--blocks 1,2 --blocks 3 --exact").output
    assert json.loads(printed) == {"blocks": [1, 2, 3], "order": "depth", "exact": True}
    assert "Block sizes. Default: 16,32." in CliRunner().invoke(app, "--help").output


def test_the_apis_schema_has_the_limits():
    schema = pydantic.TypeAdapter(declared_options(sweep)["blocks"].item).json_schema()
    assert schema == {"type": "integer", "minimum": 1, "maximum": 64}


@pytest.mark.quick
@pytest.mark.parametrize(
    "values",
    [{"keep": 0}, {"level": "nan"}, {"kep": 1, "level": 0}, {"exclude": ["a", ["b"]]}],
    ids=str,
)
def test_a_file_and_keywords_are_refused_in_the_same_words(values):
    with pytest.raises(InputError) as of_keywords:
        read_keywords(Snapshots, values)
    with pytest.raises(InputError) as of_file:
        Document(values, is_file=True).read(record_spec(Snapshots))
    assert str(of_file.value) == str(of_keywords.value)


@pytest.mark.parametrize("unit", ["b", "k", "kB", "MB", "GiB", "tib", "Mbit", "gibit", "e"])
def test_sizes_have_the_units_of_pydantic(unit):
    size = f"3 {unit}"
    assert parse_size(size) == pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size)


WITHOUT_PYDANTIC = """
import json, sys
from unittest import mock
assert "numscope" not in sys.modules
sys.modules["pydantic"] = sys.modules["pydantic_core"] = None
import torch
import numscope
from numscope import capture
from numscope.errors import InputError
from numscope.cli.doctor import doctor

model, messages = torch.nn.Sequential(torch.nn.Linear(32, 32)), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
keywords = {"raw_budget": "1MB", "layers": {"0": {"steps": "0-"}}, "alerts": {"stall": "off"}}
with capture.attach(model, "store", every=1, recipes="fp8", **keywords):
    pass
with numscope.simulate(model, {"layers": {"0": {"fprop": "fp8"}}}, weights={"*": {"bits": 4}}):
    pass
with numscope.simulate(model, "mxfp8") as simulation:
    for call in (
        lambda: capture.attach(model, evry=1),
        lambda: capture.attach(model, layers={"0": {"steps": "5-2"}}),
        lambda: numscope.simulate(model, layers={"0": {"fprop": "mxfp-4"}}),
        lambda: simulation.adaptive(optimizer, window=0),
    ):
        try:
            call()
        except InputError as error:
            messages.append(str(error))
    simulation.adaptive(optimizer, window=3, fallback="fp16")
# Typer parses flags with pydantic, so this calls the command. Kernels have their own tests.
with mock.patch("numscope.kernels.doctor.check_devices", return_value=[]):
    doctor("store")
print(json.dumps(messages))
"""


def test_keywords_are_checked_without_pydantic(tmp_path):
    printed = warm_python("-c", WITHOUT_PYDANTIC, cwd=tmp_path).stdout
    unknown, span, recipe, limit = json.loads(printed.splitlines()[-1])
    assert "Unknown key 'evry'. Did you mean 'every'?" in unknown
    assert "Bad steps: Expected a number from 0" in span
    assert "Bad fprop: Unknown recipe 'mxfp-4'. Did you mean 'mxfp4'?" in recipe
    assert "Bad window: Input should be greater than or equal to 1" in limit
