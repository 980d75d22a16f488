"""Serves the application: on loopback, or with a token on any other address."""

import gc
import os
import socket

import uvicorn

from numscope.api.access import token_for
from numscope.api.app import create_app
from numscope.display import progress
from numscope.errors import InputError
from numscope.store.read.store import Store
from numscope.store.without_pandas import do_without_pandas

HOST = "127.0.0.1"
# Requests that wait for an analysis are then cut off, and it is cancelled.
SHUTDOWN_SECONDS = 3


def listen(port: int, host: str = HOST) -> socket.socket:
    """Open the server's socket. Port 0 takes any that is free."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        reason = os.strerror(error.errno) if getattr(error, "errno", 0) > 0 else error  # type: ignore[union-attr, arg-type]
        raise InputError(
            f"Cannot listen on {host[:200]} port {port}: {reason}. Choose another with --port or "
            "--host."
        ) from None
    # asyncio sets this only on sockets of its own. Without it, each body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    store: Store,
    listener: socket.socket,
    token: str | None = None,
    scheduler: str | None = None,
    heartbeat: float | None = None,
) -> None:
    do_without_pandas()
    with listener:
        address, port = listener.getsockname()[:2]
        needed = token_for(address, token)
        app = create_app(store, needed, scheduler, heartbeat)
        host = {"0.0.0.0": HOST, "::": "::1"}.get(address, address)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        # A token of the user's own stays out of the logs.
        if needed:
            url += f"?token={'YOUR_TOKEN' if token else needed}"
        print(f"The dashboard is at {url} (Ctrl-C stops it)", flush=True)
        config = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        # Collections would walk all that is loaded by now, many times during the first answers.
        gc.freeze()
        # The page shows the progress of its own requests.
        with progress.showing(None):
            uvicorn.Server(config).run([listener])
