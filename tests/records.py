"""Records and runs written straight to a store, without a model."""

import dataclasses
import time

import torch

from numscope.formats import casts_for_role, parse_scheme
from numscope.kernels.reduction import Reduction
from numscope.schema.records import Run, Site, TensorRecord
from numscope.store import catalog
from numscope.store.sql.query import query_runs
from numscope.store.write.writer import RunWriter

SITE = Site(attempt=0, step=0, micro_batch=0, rank=0, module="m", role="input", execution_order=0)
WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def record_of(x, recipes=(), raw=False, **site):
    site = dataclasses.replace(SITE, **site)
    summary, errors = Reduction(
        x, casts_for_role(site.role, tuple(map(parse_scheme, recipes)))
    ).result()
    words = x.contiguous().reshape(-1).view(WORDS[x.itemsize]).numpy() if raw else None
    return TensorRecord(site, summary, errors, raw=words)


def writer_for(store, run="run", rank=0, config="{}"):
    writer = RunWriter(store)
    writer.begin(Run(run, time.time(), 1, config), rank)
    return writer


def rows(store, query, *parameters):
    """What `store.sql` gives, without the new database that it opens for a user's query."""
    found = query_runs(store.files, catalog.run_folders(store.files), query, parameters)
    return [tuple(row.values()) for row in found.to_pylist()]
