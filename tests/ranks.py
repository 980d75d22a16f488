"""Ranks over gloo that start in a moment: they are forked from a process with torch loaded.

Under torchrun each would first spend ten seconds on imports. Tests of how a job is launched or
ends use `tests.processes.torchrun`.
"""

import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.processes import free_port

PRELOADED = [
    *("torch._dynamo", "numba", "pytest", "pyarrow.parquet", "pyarrow.compute"),
    *(f"torch.distributed.{name}" for name in ("fsdp", "pipelining", "tensor.parallel")),
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("auto", "llama", "gpt2", "deepseek_v2", "mixtral")
    ),
    *("numscope.capture", "numscope.simulation", "numscope.store.write.writer", "numscope.cli.app"),
    "numscope.kernels.cpu.backend",
]


def _rank(command, cwd, environment, output):
    # A collection would else copy every page that is shared with the parent.
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with Path(output).open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def on_ranks(script, *arguments, cwd, ranks=2):
    """All that they printed. If one fails, the others are ended and the test fails."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command, running = [str(script), *map(str, arguments)], {}
    with tempfile.NamedTemporaryFile("r") as output:
        try:
            for rank in map(str, range(ranks)):
                with mock.patch.dict(os.environ, shared):
                    own = {**os.environ, "RANK": rank, "LOCAL_RANK": rank}
                    process = context.Process(target=_rank, args=(command, cwd, own, output.name))
                    process.start()
                running[process.sentinel] = process
            while running:
                ended = multiprocessing.connection.wait(list(running), 600)
                assert ended, f"The ranks hang: {output.read()[-8000:]}"
                for process in map(running.pop, ended):
                    process.join()
                    assert process.exitcode == 0, output.read()[-8000:]
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return output.read()
