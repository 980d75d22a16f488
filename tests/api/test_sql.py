import concurrent.futures
import subprocess

import duckdb
import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient

import numscope
from numscope.api import sql
from numscope.api.access import Gate
from numscope.errors import InputError
from numscope.schema.records import Scalar
from numscope.schema.tables import TABLES
from numscope.store import catalog
from numscope.store.maintenance.compaction import compact
from numscope.store.sql import sandboxed
from numscope.store.sql.sandbox import Limits
from numscope.store.sql.snapshot import take_snapshot
from tests.records import record_of, writer_for


@pytest.fixture
def store(tmp_path):
    writer = writer_for(tmp_path / "store")
    for step in range(3):
        record = record_of(torch.tensor([1.0, 3.0]), ["fp8"], raw=True, step=step)
        writer.write([record, Scalar(0, step, 0, "loss", float("nan"))])
        if step == 1:
            compact(numscope.open(tmp_path / "store"))
    (tmp_path / "secret.csv").write_text("word\nswordfish\n")
    return numscope.open(tmp_path / "store")


def client_of(store, **limits):
    app = FastAPI()
    app.add_middleware(Gate, token=None)
    app.include_router(sql.sql_router(store, Limits(**limits)))
    return TestClient(app, "http://localhost")


def ask(store, query, **limits):
    return client_of(store, **limits).post("/api/sql", json={"query": query})


def locked(store):
    snapshot = take_snapshot(store.files, catalog.run_folders(store.files), list(TABLES))
    return sandboxed.locked_connection(snapshot, Limits())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_answer_is_valid_json_with_every_column(store):
    query = "select t.step, s.step, mean, value from merged_tensors t join scalars s using (step)"
    assert ask(store, f"{query} order by 1 desc limit 1;").json() == {
        "columns": ["step", "step_1", "mean", "value"],
        "rows": [{"step": 2, "step_1": 2, "mean": 2.0, "value": "NaN"}],
        "truncated": False,
    }


def test_the_sandbox_sees_the_same_tables_as_python(store):
    connection = locked(store)
    for table in TABLES:
        query = f"select * from {table} order by all"
        sandboxed.check_statement(connection, query)
        found = connection.sql(query).to_arrow_table().to_pylist()
        assert repr(found) == repr(store.sql(query).to_pylist())


REACHING_OUT = [
    "select * from read_csv('{folder}/secret.csv')",
    "select * from '{folder}/secret.csv'",
    "select * from read_text('{folder}/store/numscope.json')",
    "select (select content from read_blob('{folder}/secret.csv'))",
    "select * from glob('{folder}/*')",
    "from query('from read_csv(''{folder}/secret.csv'')')",
    "copy tensors to '{folder}/out.csv'",
    "with x as (copy runs to '{folder}/store/numscope.json') select 1",
    "select 1; copy runs to '{folder}/secret.csv'",
    "attach '{folder}/out.db'",
    "export database '{folder}/out'",
    "set enable_external_access = true",
]


@pytest.mark.parametrize("wall", ["parser", "database"])
def test_each_wall_alone_keeps_every_file_unread_and_unchanged(store, tmp_path, wall):
    before, connection = contents(tmp_path), locked(store)
    for query in (text.format(folder=tmp_path) for text in REACHING_OUT):
        if wall == "parser":
            with pytest.raises(InputError):
                sandboxed.check_statement(connection, query)
        else:
            with pytest.raises(duckdb.Error, match=r"disabled|locked"):
                connection.execute(query).fetchall()
    assert contents(tmp_path) == before


def test_only_queries_on_the_stores_tables_pass(store):
    connection = locked(store)
    for query in [
        "with recursive n(i) as (select 1 union all select i + 1 from n where i < 3) from n",
        "select * from range(3), unnest([1, 2]) except select 1, 2",
        "describe Tensors",
    ]:
        sandboxed.check_statement(connection, query)
    for query, cause in [
        ("drop view tensors", "Only one SELECT"),
        ("from duckdb_settings()", "not allowed"),
        ("from pg_catalog.pg_settings", "no table"),
        ("from tensor", "Did you mean 'tensors'"),
        ("selec 1", "Parser Error"),
    ]:
        with pytest.raises(InputError, match=cause):
            sandboxed.check_statement(connection, query)


@pytest.mark.parametrize(
    ("query", "limits", "cause"),
    [
        ("with x as (copy runs to 'out.csv') select 1", {}, "Only one SELECT"),
        ("select amx from tensors", {}, "amx"),
        (" ", {}, "empty"),
        ("select sum(hash(range)) from range(1000000000000)", {"seconds": 2}, "time limit of 2 s"),
        ("select len(range(200000000))", {"memory_bytes": 2**30}, "1,024 MB of memory"),
        ("select repeat('x', 2000)", {"answer_bytes": 1000}, "larger than 1,000 bytes"),
    ],
)
def test_a_refusal_names_its_cause(store, query, limits, cause):
    response = ask(store, query, **limits)
    assert response.status_code == 400
    assert cause in response.json()["detail"]


def test_rows_past_the_limit_are_left_off_and_never_computed(store):
    answer = ask(store, "from range(1000000000000)", rows=3).json()
    assert answer["rows"] == [{"range": i} for i in range(3)]
    assert answer["truncated"] is True


def test_a_malformed_or_large_request_is_refused(store):
    client = client_of(store)
    for body in (b"", b"[]", b'{"sql": "x"}', b'{"query": 1}', b"\xff", b'{"query": "\\ud800"}'):
        assert client.post("/api/sql", content=body).status_code == 400
    assert client.post("/api/sql", json={"query": "-" * 2**16}).status_code == 413


def test_queries_past_the_queue_are_turned_away(store, monkeypatch):
    monkeypatch.setattr(sql, "MAX_WAITING", 0)
    slow = {"query": "select sum(hash(range)) from range(1000000000000)"}
    with client_of(store, seconds=2) as client, concurrent.futures.ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda _: client.post("/api/sql", json=slow), range(3))
        assert sorted(answer.status_code for answer in answers) == [400, 400, 429]


def test_a_damaged_file_is_the_servers_fault_and_is_named(store, tmp_path):
    part = max((tmp_path / "store/runs/run/tensors").iterdir())
    part.unlink()
    response = ask(store, "select count(*) from tensors")
    assert response.status_code == 500
    assert part.name in response.json()["detail"]


def test_a_query_runs_on_a_node_with_many_cpus_and_large_stacks(store, monkeypatch):
    run = subprocess.run

    def on_a_large_node(command, env, **options):
        # DuckDB counts the CPUs by this variable.
        raised = ["sh", "-c", 'ulimit -S -s 524288; exec "$@"', "sh", *command]
        return run(raised, env=env | {"SLURM_CPUS_ON_NODE": "224"}, **options)

    monkeypatch.setattr(subprocess, "run", on_a_large_node)
    assert ask(store, "select count(*) as n from merged_tensors").json()["rows"] == [{"n": 3}]
