"""Routes, jobs, paging and access."""

import concurrent.futures
import json
import math
import os
import re
import ssl
import sys
import threading
import time

import httpx
import pytest
import torch
from fastapi.testclient import TestClient

import numscope
from numscope.analysis.engine.tasks import map_reduce
from numscope.analysis.registry import ANALYSES
from numscope.api import access, answers, jobs
from numscope.api.app import create_app
from numscope.errors import InputError
from numscope.schema import json_text
from tests.analysis.stores import OPTIONS, step_records, write_run
from tests.api.clients import client_for, served
from tests.marks import thorough
from tests.processes import python, wait_until
from tests.records import record_of, rows, writer_for

TOKEN = "0123456789abcdef"
SLOW = "scaling", "delayed-scaling", "drift"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    odd = [torch.tensor(x) for x in ([1.0, 2.0], [math.nan, math.inf])]
    writer_for(folder, "odd").write([record_of(x, ["e4m3"], step=i) for i, x in enumerate(odd)])
    write_run(folder, range(3), with_adam=True)
    return folder


def client_of(folder, **options):
    return TestClient(create_app(numscope.open(folder), **options), "http://localhost")


@pytest.fixture(scope="module")
def client(folder):
    with client_of(folder) as client:
        yield client


def strict(response):
    assert response.status_code in (200, 202), response.text
    return json.loads(response.text, parse_constant=pytest.fail)


def finished(client, job):
    """Asks ever less often, or many clients would keep the server busy with nothing else."""
    for pause in [0.02, 0.05, 0.1, 0.2, 0.4, *[1] * 90]:
        if (found := strict(client.get(f"/api/jobs/{job['id']}")))["state"] not in (
            "queued",
            "running",
        ):
            return found
        time.sleep(pause)
    return pytest.fail("The job does not end.")


@pytest.mark.parametrize("name", [thorough(name) if name in SLOW else name for name in ANALYSES])
def test_python_the_route_and_the_job_agree(client, folder, name):
    entry, options = ANALYSES[name], OPTIONS.get(name, {}) | {"layers": "1"}
    expected = json_text.plain(entry.function(numscope.open(folder), **entry.arguments(options)))
    expected |= {"total": len(expected[entry.rows]), "next_offset": None}
    path = "verdicts" if name == "verdict" else name
    assert expected["total"] > 0
    assert strict(client.get(f"/api/{path}", params=options)) == expected
    job = strict(client.post(f"/api/jobs/{path}", json=options))
    assert finished(client, job)["state"] == "done"
    assert strict(client.get(f"/api/jobs/{job['id']}/result")) == expected


@pytest.mark.quick
def test_infinities_are_text(client):
    assert strict(client.get("/api/overflow?run=odd"))["rows"][0]["sqnr_db"] == "Infinity"
    found = strict(client.get("/api/compare?run=odd&steps=0&other_step=1"))
    assert found["first"]["difference"] == "Infinity"


@pytest.mark.parametrize("limit", [4, 1000])
def test_pages_end_by_count_or_by_size_and_miss_nothing(client, monkeypatch, limit):
    whole, found, offset = strict(client.get("/api/overflow?by=module&by=step"))["rows"], [], 0
    monkeypatch.setattr(answers, "PAGE_BYTES", 6000)
    while offset is not None:
        page = client.get(f"/api/overflow?by=module,step&limit={limit}&offset={offset}")
        assert len(page.content) <= 6000
        assert len(strict(page)["rows"]) <= limit
        found, offset = found + strict(page)["rows"], strict(page)["next_offset"]
    assert found == whole
    assert len(whole) == 2 * 3 * 4
    runs = client.get("/api/runs?limit=1")
    assert len(runs.json()) == 1
    assert runs.headers["x-total-count"] == "2"
    assert runs.links["next"]["url"] == "?offset=1&limit=1"


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("overflow?recipes=mxfp-4", 400, "Did you mean 'mxfp4'"),
        ("overflow?run=odd&recipes=mxfp4", 400, "raw=True"),
        ("overflow?steps=x", 400, "Bad steps"),
        ("overflow?steps=99", 404, "steps=0-2"),
        ("overflow?step=1", 422, "Bad step: There is no such option"),
        ("distribution?low=nan", 422, "Bad low"),
        ("verdicts?sqnr_db=1,2", 400, "Write 2,1"),
        ("jobs/nothing", 404, "no job"),
        ("runs?" + "x" * 9000, 414, "at most 8,192"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_get_the_cause(client, path, status, words):
    response = client.get(f"/api/{path}")
    assert response.status_code == status
    assert words in response.json()["detail"]


@pytest.mark.parametrize(
    "body", [{"bins": True}, {"low": False}, {"steps": True}, {"tensor_ids": [1, True]}]
)
def test_true_is_no_number(client, body):
    found = client.post("/api/jobs/distribution", json=body)
    assert found.status_code == 422
    assert re.search(f"{next(iter(body))}.*no true or false", found.text)
    with pytest.raises(InputError, match="no true or false"):
        ANALYSES["distribution"].arguments(body)


def test_bad_bodies_get_the_cause(client):
    headers = {"content-type": "application/json"}
    bodies = [b'{"low": NaN}', b'{"run": "\\ud800"}', b'{"\\ud800": 1}', b"[" * 50_000, b"\xff"]
    bodies += [b" " * 70_000, iter([b" " * 40_000] * 2)]
    found = [client.post("/api/jobs/distribution", content=b, headers=headers) for b in bodies]
    assert [r.status_code // 100 for r in found] == [4] * 7
    assert [r.status_code for r in found[-2:]] == [413, 413]
    job = strict(client.post("/api/jobs/overflow", json={"recipes": ["nope"]}))
    assert "Unknown recipe" in finished(client, job)["error"]
    assert client.get(f"/api/jobs/{job['id']}/result").status_code == 400


def test_jobs_report_progress_wait_their_turn_and_stop_when_cancelled(tmp_path, monkeypatch):
    write_run(tmp_path, range(10))
    gate, begun, task = threading.Semaphore(3), [], map_reduce._task
    monkeypatch.setattr(
        map_reduce, "_task", lambda *a: (begun.append(1), gate.acquire(), task(*a))[2]
    )
    monkeypatch.setattr(jobs, "MAX_RUNNING", 1)
    monkeypatch.setattr(jobs, "MAX_WAITING", 1)
    with client_of(tmp_path) as client:
        try:
            first, second, third = (client.post("/api/jobs/drift") for _ in range(3))
            url, waiting = (f"/api/jobs/{strict(job)['id']}" for job in (first, second))
            wait_until(lambda: client.get(url).json()["done"] == 3)
            assert (client.get(url).json()["total"], third.status_code) == (20, 429)
            assert client.get(waiting).json()["state"] == "queued"
            assert client.get(f"{url}/result").status_code == 409
            assert [client.delete(u).json()["state"] for u in (waiting, url)] == ["cancelled"] * 2
        finally:
            gate.release(100)
    assert 3 < len(begun) < 20


def test_an_answer_follows_the_run(tmp_path):
    write_run(tmp_path, [0])
    client = client_for(tmp_path)
    assert client.get("/api/verdicts").json()["steps"] == [0]
    write_run(tmp_path, [1])
    assert client.get("/api/verdicts").json()["steps"] == [0, 1]
    assert client.get("/api/health").json()["status"] == "ok"
    (tmp_path / "numscope.json").unlink()
    assert client.get("/api/health").status_code == 503


def test_without_a_token_only_the_names_of_loopback_are_answered(client):
    hosts = ["localhost:1", "127.0.0.1", "[::1]:80", "example.test", "localhost.example.test", ""]
    statuses = [client.get("/api/runs", headers={"host": host}).status_code for host in hosts]
    assert statuses == [200] * 3 + [400] * 3
    foreign = {"sec-fetch-site": "cross-site"}
    assert client.post("/api/jobs/drift", headers=foreign).status_code == 403
    assert client.get("/", headers=foreign | {"sec-fetch-dest": "document"}).status_code == 200


def test_any_other_address_gets_a_token():
    assert [access.token_for(address, None) for address in ("127.0.0.1", "::1")] == [None, None]
    generated = {access.token_for(address, "") for address in ("0.0.0.0", "::", "192.0.2.1")}
    assert [len(token) for token in generated] == [32] * 3
    assert access.token_for("0.0.0.0", TOKEN) == TOKEN
    with pytest.raises(InputError, match="16 to 200"):
        access.token_for("0.0.0.0", "short")


@pytest.mark.quick
def test_a_token_guards_all_but_the_health_route(folder):
    with client_of(folder, token=TOKEN) as client:
        guarded = ["/", "/?token=wrong", "/api/runs", "/static/app.js", "/openapi.json"]
        assert {client.get(path).status_code for path in guarded} == {401}
        assert client.post("/api/sql", json={"query": "select 1"}).status_code == 401
        assert client.get("/api/health").status_code == 200
        for given, status in ((TOKEN, 200), (TOKEN[:-1], 401)):
            headers = {"authorization": f"Bearer {given}", "host": "proxy.test"}
            assert client.get("/api/runs", headers=headers).status_code == status
        page = client.get(f"/?token={TOKEN}&run=odd")
        assert page.status_code == 200
        assert str(page.url) == "http://localhost/?run=odd"
        assert client.get("/api/runs").status_code == 200


def test_schemathesis_finds_no_server_error_and_no_answer_off_its_schema(folder, tmp_path):
    [(tensor_id,)] = rows(numscope.open(folder), "select max(tensor_id) from tensors")
    # Without real names, nearly every request would end at "no such run".
    real = {"run": ["run", "odd"], "recipe": ["mxfp4", "te_nvfp4", "te_delayed", "int4"]}
    config = "".join(f"[dictionaries.{k}]\nvalues = {json.dumps(v)}\n" for k, v in real.items())
    config += f'[parameters]\n"path.tensor_id" = {tensor_id}\n'
    for name, words in {"run": "run", "other_run": "run", "recipe": "recipe"}.items():
        config += f'"query.{name}" = {{dictionary = "{words}", probability = 0.9}}\n'
    (tmp_path / "schemathesis.toml").write_text(config)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    examples = int(os.environ.get("API_TEST_EXAMPLES", "4"))
    phases = "fuzzing" if examples <= 4 else "coverage,fuzzing"
    with served(folder) as url:
        program = os.path.dirname(sys.executable) + "/schemathesis"  # noqa: PTH120
        options = ["--checks", checks, "--phases", phases, "--max-examples", examples, "--seed", 1]
        done = python(program, "run", f"{url}openapi.json", *options, cwd=tmp_path)
    print(done.stdout[-3000:])
    assert "Tested: 59" in done.stdout


@pytest.mark.parametrize("clients", [10, thorough(20)])
def test_many_clients_get_no_error_while_a_run_is_written(tmp_path, clients):
    write_run(tmp_path, range(2))
    paths = ["outliers", "verdicts", "overflow?recipes=hif8", "distribution", "drift", "scaling"]
    paths += ["loss-scale", "odd-rank", "compare?ranks=0&other_rank=1", "delayed-scaling"]
    answered, steps = threading.Event(), [0, 1]
    # Each client would else load every certificate.
    no_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def write():
        writers = [writer_for(tmp_path, rank=rank) for rank in range(2)]
        # Ever more slowly, or on a slow machine the run would grow as fast as it is analysed.
        while not answered.wait(0.25 * len(steps)):
            for rank, writer in enumerate(writers):
                writer.write(list(step_records(len(steps), rank)))
            steps.append(len(steps))

    def ask(number):
        seen, query = [], {"query": "select count(distinct step) as steps from tensors"}
        with httpx.Client(base_url=url, trust_env=False, timeout=120, verify=no_tls) as client:
            seen.append(strict(client.post("api/sql", json=query))["rows"][0]["steps"])
            seen.append(len(strict(client.get(f"api/{paths[number % len(paths)]}"))["steps"]))
            assert finished(client, strict(client.post("api/jobs/overflow")))["state"] == "done"
            seen.append(len(strict(client.get("api/verdicts"))["steps"]))
        return seen

    with served(tmp_path) as url, concurrent.futures.ThreadPoolExecutor(clients + 1) as pool:
        writing = pool.submit(write)
        try:
            found = list(pool.map(ask, range(clients)))
        finally:
            answered.set()
        writing.result()
        last = httpx.get(f"{url}api/verdicts", trust_env=False, timeout=120).json()
    assert [seen for seen in found if seen[0] > seen[-1]] == []
    assert len({seen[-1] for seen in found}) > 1
    assert last["steps"] == steps


def test_no_route_passes_over_an_option(client):
    started = [job["id"] for job in client.get("/api/jobs").json()]
    refused = client.post("/api/jobs/overflow?run=other")
    assert refused.status_code == 422
    assert [job["id"] for job in client.get("/api/jobs").json()] == started
    assert "JSON body" in refused.json()["detail"]
    for path in ("run-health", "runs", "jobs", "drift"):
        assert client.get(f"/api/{path}?rnu=other").status_code == 422
    for path in ("api/drift?run=run&limit=1", "api/runs?limit=1", "api/health?t=1", "?run=run"):
        assert client.get(f"/{path}").status_code == 200
