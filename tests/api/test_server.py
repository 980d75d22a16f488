"""The real server."""

import math
import socket

import httpx
import pytest
import torch

import numscope
from numscope import capture
from numscope.api import server
from tests import command_line
from tests.capture.loops import mlp, tiny, train, train_mlp
from tests.processes import serving
from tests.records import rows

HOSTILE = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, older, model = tmp_path_factory.mktemp("store"), mlp(), tiny("llama")
    with capture.attach(older, folder, HOSTILE, recipes=["fp8"]) as cap:
        train_mlp(older)
        cap.record(HOSTILE, torch.full((3,), math.nan))
    with capture.attach(model, folder, "latest"):
        train(model)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with serving(folder) as url:
        yield url


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


def test_the_api_gives_valid_json_and_names_bad_requests(client, folder):
    assert [run["run"] for run in client.get("api/runs").json()] == [HOSTILE, "latest"]
    [(all_nan,)] = rows(numscope.open(folder), "select tensor_id from tensors where nans = 3")
    response = client.get(f"api/tensors/{all_nan}")
    assert "NaN" not in response.text
    assert (response.json()["tensor"]["mean"], response.json()["histogram"]["counts"]) == (None, [])
    assert client.get("api/overflow").json()["run"] == "latest"
    assert client.post("api/sql", json={"query": "select count(*) from runs"}).status_code == 200
    missing = client.get("api/verdicts", params={"run": "lates"})
    assert missing.status_code == 404
    assert "Did you mean 'latest'" in missing.json()["detail"]
    statuses = [client.get(f"api/tensors/{bad}").status_code for bad in (1, -1, 10**30, "x")]
    assert statuses == [404, 404, 404, 422]
    assert client.get("api/runs", headers={"Host": "elsewhere.example"}).status_code == 400


def test_a_port_that_is_taken_is_refused(url, folder):
    port = url.rstrip("/").rpartition(":")[2]
    _, err = command_line.numscope("serve", "--store", folder, "--port", port, status=2)
    assert "Choose another with --port" in err


def test_plotly_is_compressed_and_cached(client):
    first = client.get("plotly.min.js")
    assert int(first.headers["content-length"]) < 2_000_000 < len(first.content)
    plain = client.get("plotly.min.js", headers={"Accept-Encoding": "identity"})
    assert plain.content == first.content
    again = client.get("plotly.min.js", headers={"If-None-Match": first.headers["etag"]})
    assert again.status_code == 304


def test_a_connection_holds_back_no_small_answer():
    with (
        server.listen(0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
