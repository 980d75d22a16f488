"""Loads the slow libraries once, then forks a child for each command that comes to its socket.

The child runs its command as `python` would, and ends with its exit handlers, its traceback and
its status. Or it loads one more module and becomes another server. See `processes.Forked`.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

# Not numscope, whose imports a child may want to run itself, nor DuckDB, which starts threads.
PRELOADED = ["torch", "torch._dynamo", "numba", "pyarrow.parquet", "pyarrow.compute", "dask.base"]
# Arrow imports it in every process that writes.
PRELOADED += ["pandas"]
# With Python's 700, the collector takes a quarter of the time of imports and of torch.compile.
OBJECTS_PER_COLLECTION = 50_000


def next_command(address, modules, owner):
    """Return only in a child. A client is sent its child's id, and later its status."""
    running, listener = {}, socket.socket(socket.AF_UNIX)
    # Clients connect as soon as the address exists, and wait while the modules load.
    listener.bind(f"{address}.new")
    listener.listen()
    Path(f"{address}.new").rename(address)
    for name in modules:
        importlib.import_module(name)
    sys.stdout.flush()
    # A child's collections would else copy every page that it shares with the server.
    gc.freeze()
    with contextlib.suppress(ProcessLookupError, KeyboardInterrupt):
        while Path(address).exists():
            os.kill(owner, 0)
            listener.settimeout(0.01 if running else 1)
            with contextlib.suppress(TimeoutError):
                client = listener.accept()[0]
                with client.makefile() as lines:
                    command = json.loads(lines.readline())
                if not (child := os.fork()):
                    for connection in (listener, client, *running.values()):
                        connection.close()
                    return command
                # A server ends by itself.
                if "arguments" in command:
                    running[child] = client
                send(client, child)
            for child in list(running):
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    with running.pop(child) as client:
                        send(client, os.waitstatus_to_exitcode(status))
    for child in running:
        os.kill(child, signal.SIGKILL)
    os._exit(0)


def send(client, number):
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % number)


def run(set_by_imports, arguments, cwd, environment, stdout, stderr):
    os.setsid()
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    gc.enable()
    execute(arguments)


def execute(arguments):
    """Run a script, `-m` or `-c` in this process, for at most ten minutes."""
    signal.alarm(600)
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], str(Path.cwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).absolute().parent)
        runpy.run_path(arguments[0], run_name="__main__")


def main(address, owner):
    status, before = 1, dict(os.environ)

    # It is the first exit handler, so it runs last. Freeing every module would take a second.
    @atexit.register
    def skip_the_teardown():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    gc.disable()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    command = {"address": address, "modules": PRELOADED}
    while "arguments" not in command:
        command = next_command(**command, owner=int(owner))
    try:
        run(dict(os.environ.items() - before.items()), **command)
        status = 0
    except SystemExit as ended:
        status = ended.code if isinstance(ended.code, int) else int(ended.code is not None)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
