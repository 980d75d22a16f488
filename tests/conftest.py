import atexit
import ctypes
import gc
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import processes
from tests.fork_server import OBJECTS_PER_COLLECTION

gc.set_threshold(OBJECTS_PER_COLLECTION)
# Triton's bindings report frozen objects as leaks.
atexit.register(gc.unfreeze)
# Freed memory is kept. Else every large tensor's pages are faulted in anew, in half of its time.
if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(M_MMAP_MAX, 0)
# No test cuts the power, and many would wait for the disk longer than they compute.
os.fsync = os.fstat

# Without a GPU, Triton's interpreter runs the same kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in [name for name in os.environ if name.startswith("NUMSCOPE_")]:
    del os.environ[name]
# Whether progress shows depends on time, and no test may.
os.environ["NUMSCOPE_PROGRESS"] = "0"
os.environ["NUMSCOPE_CACHE"] = tempfile.mkdtemp(prefix="numscope-cache-")
atexit.register(shutil.rmtree, os.environ["NUMSCOPE_CACHE"], ignore_errors=True)
processes.initial_environment = dict(os.environ)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Workers take whole files, in order. A long file that came last would leave the others idle.
LONGEST = (
    *("test_distributed", "test_processes", "test_h100_build", "test_compile", "test_backends"),
    *("test_deployment", "test_frameworks", "test_pretrained", "test_commands", "test_service"),
    *("test_browser", "test_execution", "test_loop_matrix", "test_real_model.py"),
)
# Files of a second or two, with which the workers end together.
SHORTEST = ("config", "display", "formats", "schema", "tracing")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """One worker compiles the bytecode of a fresh install, and the others then read it."""
    gc.disable()
    is_worker = hasattr(session.config, "workerinput")
    try:
        with processes.first_to("collect") if is_worker else nullcontext():
            return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def old_objects_are_frozen():
    """Else each full collection, and each search for an optimizer, walks every library's."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: (item.path.parent.name in SHORTEST) - item.path.name.startswith(LONGEST)
    )
