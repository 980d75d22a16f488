import json

import pytest
import torch

from numscope.schema.tables import TABLES
from tests.command_line import numscope
from tests.records import record_of, writer_for

QUERY = "select module, amax, 'inf'::double as x from tensors"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMSCOPE_STORE", str(tmp_path))
    writer_for(tmp_path).write([record_of(torch.tensor([-2.5]), module="=[b]\x1b,é")])


@pytest.mark.quick
def test_a_result_prints_as_a_table_csv_or_json():
    table = numscope("sql", QUERY)[0]
    assert table.split() == ["module", "amax", "x", "=[b]\\x1b,é", "2.5", "inf"]
    assert numscope("sql", QUERY, "--csv")[0] == 'module,amax,x\r\n"\'=[b]\x1b,é",2.5,Infinity\r\n'
    found = json.loads(numscope("sql", QUERY, "--json")[0])
    assert found == [{"module": "=[b]\x1b,é", "amax": 2.5, "x": "Infinity"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_query_can_come_from_a_file_as_editors_save_it(encoding):
    text = "-- é\r\nselect 'é' as a;\r\n".encode(encoding)
    assert json.loads(numscope("sql", "-", "--json", stdin=text)[0]) == [{"a": "é"}]


def test_a_long_table_says_that_it_was_cut():
    out, err = numscope("sql", "from range(2001)")
    assert len(out.splitlines()) == 2001
    assert "2,000 of 2,001" in err


def test_every_table_is_listed():
    names = {row["name"] for row in json.loads(numscope("sql", "show tables", "--json")[0])}
    assert names == set(TABLES)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["select amx from tensors"], "amax"),
        (["from tensor"], "tensors"),
        ([QUERY, "--csv", "--json"], "Choose one"),
        ([QUERY, "--store", "nowhere"], "no store"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(arguments, cause):
    assert cause in numscope("sql", *arguments, status=2)[1]
