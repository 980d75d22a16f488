import os
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass

import fsspec
import pytest

from tests.processes import free_port, wait_until


@dataclass
class Place:
    """Where a store lies, and a way to its files that is not numscope's."""

    url: str
    fs: fsspec.AbstractFileSystem

    def glob(self, pattern):
        return sorted(self.fs.glob(f"{self.url}/{pattern}"))

    def harm(self, path, how):
        data = bytearray(self.fs.cat_file(path))
        data[len(data) // 3] ^= 1
        self.fs.rm_file(path)
        if how != "delete":
            self.fs.pipe_file(path, bytes(data if how == "flip" else data[: len(data) // 2]))
        # As a reader on another machine, which has no mirror yet.
        os.environ["NUMSCOPE_CACHE"] += "_"


@pytest.fixture(scope="session")
def s3_server():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with pytest.MonkeyPatch.context() as patch:
        # By name, as looking a host up is one of the things that need a thread at exit.
        patch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        try:
            wait_until(lambda: _listening(port) or server.poll() is not None)
            assert server.poll() is None
            fs = fsspec.filesystem("s3", use_listings_cache=False)
            fs.mkdir("bucket")
            yield fs
        finally:
            server.kill()
            server.wait()


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMSCOPE_CACHE", str(tmp_path / "mirror"))
    if request.param == "disk":
        return Place(str(tmp_path / "store"), fsspec.filesystem("file"))
    return Place(f"s3://bucket/{secrets.token_hex(4)}", request.getfixturevalue("s3_server"))


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
