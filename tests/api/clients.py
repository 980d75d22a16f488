"""Clients and servers in the test's own process, which has loaded the libraries already."""

import contextlib
import functools
import tempfile
import threading

import uvicorn
from fastapi.testclient import TestClient

import numscope
from numscope.api import server
from numscope.api.app import create_app
from numscope.store.read.store import create_store


@functools.cache
def _shared_client():
    with tempfile.TemporaryDirectory() as folder:
        store = create_store(folder)
    return store, TestClient(create_app(store), "http://localhost")


def client_for(folder):
    """Point the one shared application at a store, as building its routes takes long."""
    store, client = _shared_client()
    vars(store).update(vars(numscope.open(folder)))
    return client


@contextlib.contextmanager
def served(folder):
    """Run a real server on a thread, and give its URL."""
    app = create_app(numscope.open(folder))
    running = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=3))
    with server.listen(0) as listener:
        thread = threading.Thread(target=running.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread.start()
        try:
            yield url
        finally:
            running.should_exit = True
            thread.join()


def view(client, name, status=200, **options):
    response = client.get(f"/api/views/{name}", params=options)
    assert response.status_code == status, response.text
    assert len(response.content) <= 2_000_000
    return response.json()
