"""Ranks over gloo that start in a moment: they are forked from a process with torch loaded.

Under torchrun each would first spend ten seconds on imports. Tests of how a job is launched or
ends use `tests.processes.torchrun`.
"""

import contextlib
import functools
import tempfile
from unittest import mock

from torch._C._profiler import RecordScope
from torch.autograd import profiler

from tests.processes import Forked, free_port, wait_until

SERVER = "tests.preloaded"
# Without TransformerEngine, which `tests.stacks.processes` adds.
MEGATRON = "megatron.core.models.gpt.gpt_layer_specs"


def fork_script(*arguments, cwd, output, errors=None, imports="", **environment):
    """Start a script in a process of its own, which appends what it prints to the file `output`.

    `imports` names more modules, with spaces between them, to load once for all such processes.
    """
    files = {"stdout": output, "stderr": errors or output}
    return Forked(*arguments, cwd=cwd, server=f"{SERVER} {imports}", **files, **environment)


def on_ranks(*arguments, cwd, ranks=2, **options):
    """All that they printed. If one fails, the others are ended and the test fails."""
    options |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options |= {"WORLD_SIZE": str(ranks), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with tempfile.NamedTemporaryFile("r") as output, contextlib.ExitStack() as stack:
        options |= {"cwd": cwd, "output": output.name}
        jobs = [
            stack.enter_context(fork_script(*arguments, RANK=rank, LOCAL_RANK=rank, **options))
            for rank in map(str, range(ranks))
        ]

        def have_ended():
            statuses = {job.exitcode for job in jobs}
            assert statuses <= {0, None}, f"{statuses}: {output.read()[-8000:]}"
            return statuses == {0}

        wait_until(have_ended, 660)
        return output.read()


@contextlib.contextmanager
def collectives():
    """A list that gets the name of each collective of the block, as the block ends."""
    # Back ends record theirs in this scope. Recording every op too would double the time.
    enable = functools.partial(profiler._enable_profiler, scopes={RecordScope.USER_SCOPE})
    found = []
    with (
        mock.patch.object(profiler, "_enable_profiler", enable),
        profiler.profile(use_kineto=True) as seen,
    ):
        yield found
    names = (event.name() for event in seen.kineto_results.events())
    found += sorted(name for name in names if name.startswith(("gloo:", "nccl:")))
