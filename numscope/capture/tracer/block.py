"""The `with` block that records a trace."""

import collections
import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torch import distributed, nn

from numscope.capture.agent import is_disabled
from numscope.capture.tracer.calls import CallTracer
from numscope.capture.tracer.recording import Recording, TraceSettings
from numscope.config.options import read_keywords
from numscope.config.settings import Settings
from numscope.errors import InputError
from numscope.schema.jobs import Details
from numscope.schema.traces import Ending
from numscope.store import layout
from numscope.store.filesystem import Location
from numscope.store.write.traces import TraceWriter
from numscope.tracing import torch_private
from numscope.tracing.layers import Layers, model_chunks

_traces_begun = collections.Counter[str]()


@contextlib.contextmanager
def trace(
    model: nn.Module | Sequence[nn.Module],
    store: Location = None,
    run: str = "trace",
    **settings: Any,
) -> Iterator[None]:
    """Record every module's inputs, outputs and gradients in this block, for `numscope diff`.

    No result of the model changes. The trace replaces an earlier one of the same name. `settings`
    are `passes`, `budget`, `include`, `exclude`, `weights` and `strict`.
    See docs/reference/diff.md.
    """
    if is_disabled():
        yield
        return
    chunks = model_chunks(model, "trace")
    layout.run_folder(run)
    if not isinstance(store, str | os.PathLike | None):
        raise InputError(f"A trace's store is a folder or an s3:// URL, not {str(store)[:80]}.")
    chosen = read_keywords(TraceSettings, settings)
    layers = Layers(chunks, Settings(include=chosen.include, exclude=chosen.exclude))
    layers.check_patterns()
    job, rank, world_size = _find_job(run)
    details = Details(run, layers.roots[0].class_name, "", world_size, None, None)
    recording = Recording(TraceWriter(store, details, asdict(chosen), job, rank), chosen, rank)
    ending: Ending = "raised"
    try:
        with CallTracer(layers, recording).following():
            yield
        ending = "closed"
    finally:
        recording.close(ending)


def _find_job(run: str) -> tuple[str, int, int]:
    """Return a token that all ranks share, the rank and the world's size. No rank waits."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return "0", int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    topic = hashlib.sha256(run.encode()).hexdigest()[:16]
    _traces_begun[topic] += 1
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"numscope/trace/{restart}/{topic}/{_traces_begun[topic]}"
    job = torch_private.default_store().compare_set(key, "", secrets.token_hex(4)).decode()
    return job, distributed.get_rank(), distributed.get_world_size()
