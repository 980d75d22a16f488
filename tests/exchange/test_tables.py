import csv
import math

import duckdb
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from numscope.errors import InputError
from numscope.exchange.tables import export_table

pytestmark = pytest.mark.quick

NAMES = ['=HYPERLINK("x")', "+1", "-1", "@a", "\t=1", " =1", "{=1}", 'a,"b"\nc', "é", "007"]
TABLE = pa.table(
    {
        "=name": NAMES,
        "value": [-1.5, math.inf, math.nan, None, *[0.1] * 6],
        "id": [999_999_999_999_999, 2**62, *[1] * 8],
        "shape": [[2, 3]] * 10,
        "flag": [True] * 10,
    }
)


def test_xlsx_holds_text_as_text_and_numbers_as_numbers(tmp_path):
    export_table(TABLE, tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [
        (name, "s") for name in ["=name", *NAMES]
    ]
    assert [cell.value for cell in sheet[2]][1:] == [-1.5, 999_999_999_999_999, "[2, 3]", True]
    assert [cell.value for cell in sheet["B"]][2:5] == ["Infinity", "NaN", None]
    assert sheet["C3"].value == str(2**62)


def test_csv_marks_text_that_a_spreadsheet_would_run(tmp_path):
    export_table(TABLE, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        header, *found = csv.reader(file)
    assert header[0] == "'=name"
    assert [row[0] for row in found] == [f"'{name}" for name in NAMES[:6]] + NAMES[6:]
    assert found[0][1:] == ["-1.5", "999999999999999", "[2, 3]", "true"]


def test_parquet_keeps_every_value(tmp_path):
    export_table(TABLE, tmp_path / "t.parquet")
    assert repr(pq.read_table(tmp_path / "t.parquet").to_pylist()) == repr(TABLE.to_pylist())


def test_plain_duckdb_finds_a_nan_in_an_exported_table(tmp_path):
    export_table(pa.table({"loss": [2, 3, math.nan, 2.5]}), tmp_path / "t.parquet")
    assert duckdb.read_parquet(str(tmp_path / "t.parquet")).filter("isnan(loss)").shape == (1, 1)


@pytest.mark.parametrize(
    ("column", "cause"), [(pa.nulls(2**20), "1,048,575 rows"), (["x" * 2**15], "32,767 characters")]
)
def test_what_a_sheet_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, column, cause):
    (target := tmp_path / "t.xlsx").write_text("old")
    with pytest.raises(InputError, match=cause):
        export_table(pa.table({"a": column}), target)
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"
