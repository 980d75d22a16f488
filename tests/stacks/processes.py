"""Runs a function where TransformerEngine and Megatron are loaded.

Loading them on a CPU changes torch for the whole process, and takes many seconds. So one server
loads them, and forks a child for each call.
"""

import functools
import importlib
import os
import pickle
import signal
import sys
import tempfile
from pathlib import Path

from tests.fork_server import execute
from tests.processes import free_port, warm_python
from tests.ranks import SERVER as RANKS_SERVER
from tests.te_on_cpu import IS_REAL

PRELOADED = "tests.stacks.preloaded"
# The ranks' server hides the GPUs.
SERVER = PRELOADED if IS_REAL else f"{RANKS_SERVER} {PRELOADED}"


def on_stack(function=None, *, ranks=None):
    """Decorates a module's function, or a test, to run in a child process in an empty folder.

    Its arguments and its result are pickled. With `ranks` it runs once on each, with torchrun's
    variables set, and gives a list of results. Called from such a child, it is a plain function.
    """
    if function is None:
        return functools.partial(on_stack, ranks=ranks)

    @functools.wraps(function)
    def in_child(*args, **options):
        if PRELOADED in sys.modules:
            return function(*args, **options)
        with tempfile.TemporaryDirectory() as folder:
            call = (function.__module__, function.__name__, args, options)
            Path(folder, "call").write_bytes(pickle.dumps(call))
            done = stack_python("-c", _script("_call"), folder, cwd=folder, ranks=ranks)
            print(done.stdout, done.stderr)
            files = [Path(folder, f"result{rank}") for rank in range(ranks or 1)]
            results = [pickle.loads(file.read_bytes()) for file in files]
        if function.__name__.startswith("test_"):
            return None
        return results if ranks else results[0]

    return in_child


def stack_python(*arguments, cwd, ranks=None, **options):
    """`warm_python` with the stack loaded. With `ranks`, it runs on each as under torchrun."""
    if ranks:
        arguments = ("-c", _script("_fork_ranks"), *arguments)
        options |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        options |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return warm_python(*arguments, cwd=cwd, server=SERVER, **options)


def _script(function):
    return f"from {__name__} import {function}; {function}()"


def _fork_ranks():
    """Run the command line on each rank. If one fails, end the others with its status."""
    running = set()
    for rank in range(int(os.environ["WORLD_SIZE"])):
        if not (child := os.fork()):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            execute(sys.argv[1:])
            return
        running.add(child)
    status = 0
    while running and not status:
        child, code = os.wait()
        running.remove(child)
        status = os.waitstatus_to_exitcode(code)
    for child in running:
        os.kill(child, signal.SIGKILL)
    os._exit(status)


def _call():
    folder = sys.argv[1]
    module, name, args, options = pickle.loads(Path(folder, "call").read_bytes())
    function = getattr(importlib.import_module(module), name)
    result = function(*args, **options)
    Path(folder, f"result{os.environ.get('RANK', 0)}").write_bytes(pickle.dumps(result))
