"""A webhook server on loopback."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "T0SECRET9/b7-token"


@contextlib.contextmanager
def receiver(*replies):
    """Replies are (status, body, headers), or an Event to wait for. The last one repeats."""
    replies = list(replies or [(200, "ok", {})])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.append((time.monotonic(), self.path, body))
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            if isinstance(reply, threading.Event):
                reply.wait(60)
                reply = 200, "ok", {}
            with contextlib.suppress(OSError):
                self.send_response(reply[0])
                for key, value in reply[2].items():
                    self.send_header(key, value)
                self.end_headers()
                self.wfile.write(reply[1].encode())

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/hook/{TOKEN}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result
