"""Where in raw tensors the large values lie: by channel, token, block and head."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from numscope import analysis
from numscope.analysis.distributions.outliers import PIECE, Outliers, Profile, as_matrix
from numscope.analysis.engine import raw
from numscope.analysis.engine.filters import Filter, items
from numscope.analysis.precision.block_loss import BlockLoss
from numscope.config.options import RunName
from numscope.errors import InputError, NotFoundError
from numscope.store.read.store import Store
from numscope.web.views.grids import shortened
from numscope.web.views.metrics import RecipeName, recipe_named
from numscope.web.views.selection import Selection, by_depth
from numscope.web.views.subject import Like, ModuleName, Neighbours, TensorId, choose, neighbours_of

MAP_SHAPE, BLOCK_MAP_SIDE, PROFILE = (128, 256), 80, 1024
MAX_HEADS, MAX_ATTENTIONS = 256, 200
_ATTENTION = "component = 'attention_core' AND len(shape) > 2"


@dataclass(frozen=True)
class MagnitudeMap:
    """The largest finite magnitude in each cell of `cell` rows and columns."""

    cell: tuple[int, int]
    amax: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class OutliersPage:
    run: str
    notes: tuple[str, ...]
    tensor: dict[str, Any]
    neighbours: Neighbours
    factor: float
    profiles: Outliers
    magnitudes: MagnitudeMap
    recipe: str
    blocks: tuple[BlockLoss, ...]


@dataclass(frozen=True)
class Attention:
    module: str
    tensor_id: int
    # Of its finite values.
    heads: Profile
    non_finite: int


@dataclass(frozen=True)
class HeadsPage:
    run: str
    notes: tuple[str, ...]
    role: str
    step: int
    rank: int
    micro_batch: int | None
    factor: float
    attentions: tuple[Attention, ...]


def outliers(
    store: Store,
    run: RunName = None,
    *,
    tensor: TensorId = None,
    like: Like = None,
    module: ModuleName = None,
    recipe: RecipeName = None,
    where: Filter | None = None,
) -> OutliersPage:
    """Maps of one raw tensor: its channels, its tokens, and a recipe's loss in its blocks."""
    found = store._run(run)
    selection = Selection(store, found, where)
    if not (row := choose(selection, tensor, like, module, raw.TRUE_VALUES)):
        raise _no_raw(selection, "tensor")
    own, recipe = Filter(tensor_ids=row["tensor_id"]), recipe_named(found, recipe) or "mxfp4"
    profiles = analysis.outliers(store, found.run, where=own, size=PROFILE)
    notes, blocks = profiles.notes, tuple[BlockLoss, ...]()
    if tensor not in (None, row["tensor_id"]):
        notes += ("The chosen tensor's values were not kept. This is the nearest whose were.",)
    try:
        maps = analysis.block_loss(store, found.run, recipe=recipe, where=own, size=BLOCK_MAP_SIDE)
        blocks = maps.rows
    except InputError as error:
        notes += (str(error),)
    return OutliersPage(
        run=found.run,
        notes=notes,
        tensor=row,
        neighbours=neighbours_of(selection, row, raw.TRUE_VALUES),
        factor=profiles.factor,
        profiles=profiles.rows[0],
        magnitudes=_magnitudes(as_matrix(store.tensor(row["tensor_id"]), row)),
        recipe=recipe,
        blocks=blocks,
    )


def heads(store: Store, run: RunName = None, *, where: Filter | None = None) -> HeadsPage:
    """The largest magnitude in each head of each attention, on one step, rank and micro-batch."""
    found = store._run(run)
    selection = Selection(store, found, where)
    query = f"""SELECT role, step, rank, micro_batch FROM chosen
        WHERE {raw.TRUE_VALUES} AND {_ATTENTION}
        ORDER BY role <> 'query', step DESC, rank, micro_batch, execution_order LIMIT 1"""
    if not (first := selection.rows(query)):
        raise _no_raw(selection, "tensor of attention, such as query, key, value or probs,")
    role, step, rank, micro_batch = first[0].values()
    narrow = dataclasses.replace(
        selection.where,
        components=["attention_core"],
        roles=[role],
        steps=step,
        ranks=rank,
        micro_batches=micro_batch,
    )
    result = analysis.outliers(store, found.run, where=narrow, size=MAX_HEADS, top=1)
    rows = {
        r.module: Attention(str(r.module), r.tensor_id, r.heads, r.non_finite)
        for r in result.rows
        if r.heads
    }
    notes = result.notes
    if len(rows) > MAX_ATTENTIONS:
        notes += (f"Only the first {MAX_ATTENTIONS} attentions are shown. Filter by layer.",)
    shown = tuple(rows[module] for module in by_depth(map(str, rows))[:MAX_ATTENTIONS])
    return HeadsPage(found.run, notes, role, step, rank, micro_batch, result.factor, shown)


def _no_raw(selection: Selection, what: str) -> NotFoundError:
    if not selection.outline.has_raw:
        return NotFoundError(
            f"This needs raw tensors, and run {selection.run.run!r} has none. {raw.ADVICE} For a "
            "run that is still going: numscope trigger --raw"
        )
    filtered = any(items(selection.where, name) for name in ("steps", "roles", "modules", "ranks"))
    advice = "Widen the filter." if filtered else raw.ADVICE
    return NotFoundError(f"No {what} that is covered has its values stored. {advice}")


def _magnitudes(x: raw.Tensor) -> MagnitudeMap:
    height, width = (-(-size // most) for size, most in zip(x.shape, MAP_SHAPE, strict=True))
    stride, cells = height * max(1, PIECE // (height * x.shape[1])), []
    for top in range(0, len(x), stride):
        own = x[top : top + stride].float().abs().nan_to_num(0, 0, 0).numpy()
        own = np.maximum.reduceat(own, np.arange(0, own.shape[1], width), 1)
        cells += np.maximum.reduceat(own, np.arange(0, len(own), height), 0).tolist()
    return MagnitudeMap((height, width), tuple(tuple(map(shortened, row)) for row in cells))
