"""docker-compose.yml: what Compose makes of it, and each service's own command as a process."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.marks import thorough
from tests.processes import ROOT, free_port, started, wait_until, warm_python

TOKEN = "0123456789abcdef"
S3 = {
    "NUMSCOPE_S3": "s3://numscope/store",
    "AWS_ENDPOINT_URL": "http://s3:8333",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
}


def tool(name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"this needs {name} on PATH")
    return name


def services(*arguments, **variables):
    command = [tool("docker-compose"), *arguments, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)["services"]


def test_compose_accepts_it_and_only_the_dashboard_is_published():
    assert list(services()) == ["dashboard", "scheduler", "worker"]
    found = services("--profile", "s3", NUMSCOPE_WORKERS="5", NUMSCOPE_DATA="/runs")
    ports = {name: own["ports"] for name, own in found.items() if "ports" in own}
    assert [(name, p["host_ip"], p["target"]) for name, [p] in ports.items()] == [
        ("dashboard", "127.0.0.1", 8000)
    ]
    assert [(own["user"], "test" in own["healthcheck"]) for own in found.values()] == [
        ("1000:1000", True)
    ] * 4
    assert found["worker"]["deploy"]["replicas"] == 5
    mounts = [found[name]["volumes"][0] for name in ("dashboard", "worker")]
    assert {(mount["source"], mount["target"]) for mount in mounts} == {("/runs", "/data")}


@pytest.mark.parametrize("service", ["dashboard", "worker"])
def test_temporary_credentials_are_passed_on(service):
    environment = services(AWS_SESSION_TOKEN="dummy")[service]["environment"]
    assert environment["AWS_SESSION_TOKEN"] == "dummy"


def test_the_image_is_sent_what_it_copies():
    sent = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    copied = " ".join(re.findall(r"^COPY (.+) \S+", (ROOT / "Dockerfile").read_text(), re.M))
    assert sorted(copied.split()) == sorted(name for name in sent if (ROOT / name).exists())


class Host:
    """Stands in for the containers: names become loopback, ports free ones, and mounts folders."""

    def __init__(self, folder):
        self._folder, self._ports = folder, {}

    def translated(self, text):
        text = re.sub(r"0\.0\.0\.0|(?<=//)(scheduler|s3)(?=:)", "127.0.0.1", text)
        text = re.sub(r"\b[89]\d\d\d\b", lambda port: self._port(port[0]), text)
        return re.sub(r"/data\b|/var/tmp\b", str(self._folder), text)

    def _port(self, number):
        # SeaweedFS also listens 10,000 above each of its ports.
        while number not in self._ports:
            with contextlib.suppress(OSError), socket.socket() as probe:
                if (port := free_port() - 20_000) > 1024:
                    with socket.create_server(("127.0.0.1", port)):
                        probe.bind(("127.0.0.1", port + 10_000))
                    self._ports[number] = str(port)
        return self._ports[number]

    def environment(self, service):
        given = service.get("environment", {})
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return {name: self.translated(v) for name, v in given.items() if v} | {"PATH": path}

    @contextlib.contextmanager
    def up(self, service):
        command = map(self.translated, [*(service["entrypoint"] or ()), *service["command"]])
        check = list(map(self.translated, service["healthcheck"]["test"][1:]))
        environment = self.environment(service)

        def healthy():
            return subprocess.run(check, env=environment, capture_output=True).returncode == 0

        assert not healthy()
        with started(*command, env=environment, cwd=self._folder) as process:
            # Each check starts a Python.
            wait_until(lambda: time.sleep(0.5) or process.poll() is not None or healthy())
            assert process.poll() is None
            yield


@pytest.mark.parametrize("profile", ["volume", thorough("s3")])
def test_each_services_own_command_runs_and_they_answer_together(tmp_path, monkeypatch, profile):
    variables = S3 if profile == "s3" and tool("weed") and tool("wget") else {}
    found = services("--profile", profile, NUMSCOPE_TOKEN=TOKEN, **variables)
    (tmp_path / "data").mkdir()
    host = Host(tmp_path / "data")
    monkeypatch.setenv("NUMSCOPE_CACHE", str(tmp_path / "cache"))
    with contextlib.ExitStack() as stack:
        for name in ("s3", "scheduler", "worker", "dashboard"):
            if name in found:
                stack.enter_context(host.up(found[name]))
        # In a process of its own, as a process keeps its connection to S3.
        training = "from tests.analysis.stores import write_run; write_run(None, range(2))"
        warm_python("-c", training, cwd=tmp_path, **host.environment(found["worker"]))
        url = host.translated("http://127.0.0.1:8000/api/overflow?recipes=hif8")
        with httpx.Client(trust_env=False, timeout=120) as client:
            assert client.get(url).status_code == 401
            answer = client.get(url, headers={"authorization": f"Bearer {TOKEN}"}).json()
        # On the same store: another's writers have other ids, and so add in another order.
        alone = {"NUMSCOPE_CACHE": str(tmp_path / "other cache"), "NUMSCOPE_SCHEDULER": ""}
        command = ["-m", "numscope", "analyze", "overflow", "--recipes", "hif8", "--json"]
        environment = host.environment(found["worker"]) | alone
        printed = warm_python(*command, cwd=tmp_path, **environment).stdout
    assert answer["rows"] == json.loads(printed)["rows"] != []
