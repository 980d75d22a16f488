"""Maps of where the large values of raw tensors lie: in a matrix, and in attention's heads."""

from dataclasses import dataclass

import numpy as np

from numscope.analysis.distributions.outliers import Profile, as_matrix, outliers
from numscope.analysis.engine import raw
from numscope.analysis.engine.filters import items
from numscope.analysis.engine.groups import by_depth, six_digits
from numscope.analysis.engine.interface import Page, public_analysis
from numscope.analysis.engine.outline import run_outline
from numscope.analysis.engine.scope import Scope
from numscope.errors import NotFoundError
from numscope.store.read.run import RunReader
from numscope.store.read.segments import find_tensor

MAP_SHAPE = 128, 256
MAX_HEADS, MAX_ATTENTIONS = 256, 200
_ATTENTION = "component = 'attention_core' AND len(shape) > 2"


@dataclass(frozen=True)
class MagnitudeMap:
    """The largest finite magnitude in each cell of `cell` rows and columns."""

    cell: tuple[int, int]
    amax: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class HeadProfile:
    module: str
    tensor_id: int
    # Of its finite values.
    heads: Profile
    non_finite: int


@dataclass(frozen=True)
class HeadsResult(Page):
    role: str
    step: int
    rank: int
    micro_batch: int | None
    factor: float
    attentions: tuple[HeadProfile, ...]


@public_analysis
def heads(scope: Scope) -> HeadsResult:
    """The largest magnitude in each head of each attention, on one step, rank and micro-batch."""
    query = f"""SELECT role, step, rank, micro_batch FROM chosen
        WHERE {raw.TRUE_VALUES} AND {_ATTENTION}
        ORDER BY role <> 'query', step DESC, rank, micro_batch, execution_order LIMIT 1"""
    if not (first := scope.scan(query).to_pylist()):
        raise no_raw_tensor(scope, "tensor of attention, such as query, key, value or probs,")
    role, step, rank, micro_batch = first[0].values()
    place = {"steps": step, "ranks": rank, "micro_batches": micro_batch}
    narrow = scope.filtered(components=["attention_core"], roles=[role], **place)
    result = outliers.on(narrow, size=MAX_HEADS, top=1)
    rows = {
        r.module: HeadProfile(str(r.module), r.tensor_id, r.heads, r.non_finite)
        for r in result.rows
        if r.heads
    }
    notes = result.notes
    if len(rows) > MAX_ATTENTIONS:
        notes += (f"Only the first {MAX_ATTENTIONS} attentions are shown. Filter by layer.",)
    shown = tuple(rows[module] for module in by_depth(map(str, rows))[:MAX_ATTENTIONS])
    return HeadsResult(result.run, notes, role, step, rank, micro_batch, result.factor, shown)


def no_raw_tensor(scope: Scope, what: str) -> NotFoundError:
    if not run_outline(scope.run).has_raw:
        return NotFoundError(
            f"This needs raw tensors, and run {scope.run.name!r} has none. {raw.ADVICE} For a "
            "run that is still going: numscope trigger --raw"
        )
    filtered = any(items(scope.where, name) for name in ("steps", "roles", "modules", "ranks"))
    advice = "Widen the filter." if filtered else raw.ADVICE
    return NotFoundError(f"No {what} that is covered has its values stored. {advice}")


def magnitude_map(run: RunReader, tensor_id: int) -> MagnitudeMap:
    segment, row = find_tensor(run.files, tensor_id)
    x = as_matrix(segment.tensor(row), row)
    height, width = (-(-size // most) for size, most in zip(x.shape, MAP_SHAPE, strict=True))
    stride, cells = height * max(1, raw.CHUNK_VALUES // (height * x.shape[1])), []
    for top in range(0, len(x), stride):
        own = x[top : top + stride].float().abs().nan_to_num(0, 0, 0).numpy()
        own = np.maximum.reduceat(own, np.arange(0, own.shape[1], width), 1)
        cells += np.maximum.reduceat(own, np.arange(0, len(own), height), 0).tolist()
    return MagnitudeMap((height, width), tuple(tuple(map(six_digits, own)) for own in cells))
