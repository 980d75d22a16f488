"""Raw tensors in a task. torch is loaded only when one is read."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from numscope.analysis.engine.filters import Filter
from numscope.analysis.engine.scope import Scope
from numscope.errors import InputError
from numscope.formats import OperandCast, Recipe, Scaling
from numscope.formats.roles import RoleKind, role_names
from numscope.schema.records import QuantizationStats
from numscope.store.read.segments import Segment
from numscope.store.read.store import Store

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = Any

Row = Mapping[str, Any]
Record = TypeVar("Record")

COLUMNS = ["tensor_id", "module", "role", "component", "dtype", "shape", "raw_recipe"]
COLUMNS += ["raw_array", "raw_offset", "raw_length", "raw_crc32c"]
TRUE_VALUES = "has_raw AND raw_recipe IS NULL AND contains(dtype, 'float') AND numel > 0"
MAX_NUMBERS = 10**7
ADVICE = "Capture with raw=True, or raw=[globs of modules], and without a raw_recipe."


def operand_scope(
    store: Store, run: str | None, where: Filter | None, copies: bool = False
) -> Scope:
    """The tensors that a recipe would round."""
    scope = Scope(store, run, where, OPERANDS, copies)
    # A filter that matches nothing at all has a better message of its own.
    if not scope.pieces and Scope(store, run, where).pieces:
        raise InputError(
            f"Nothing that is covered in run {scope.run.run!r} is a GEMM's operand. Choose roles "
            "such as input, weight and grad_output."
        )
    return scope


def raw_scope(every: Scope) -> Scope:
    """Those of its tensors whose true values are stored. A note says if there are others."""
    scope = every.narrowed(TRUE_VALUES)
    if not scope.pieces:
        raise InputError(
            f"This needs raw tensors, and run {scope.run.run!r} has the true values of none that "
            f"is covered. {ADVICE}"
        )
    if (count := tensor_count(scope)) < (total := tensor_count(every)):
        scope.notes.append(f"Only {count:,} of {total:,} tensors have their true values stored.")
    return scope


def tensor_count(scope: Scope) -> int:
    return sum(int.from_bytes(piece.chosen).bit_count() for piece in scope.pieces)


def check_size(scope: Scope, numbers_each: int) -> None:
    """For a result with a row for each tensor."""
    if (count := tensor_count(scope)) * numbers_each > MAX_NUMBERS:
        raise InputError(
            f"{count:,} tensors would give over {MAX_NUMBERS:,} numbers. Choose fewer, by steps, "
            "modules or tensor_ids, or lower `size`."
        )


def has_true_values(rows: pa.Table) -> np.ndarray:
    return rows["has_raw"].to_numpy() & rows["raw_recipe"].is_null().to_numpy()


def is_floating(rows: pa.Table) -> np.ndarray:
    return pc.match_substring(rows["dtype"], "float").to_numpy()


# False for a module that was included although it multiplies no matrices, such as a norm.
MULTIPLIED = """CASE
    WHEN source IS NOT NULL THEN NOT regexp_matches(module, '(norm|embedding)[^.]*$')
        AND role NOT IN ('scores', 'unscaled_scores')
    ELSE direction IS NULL OR tokens IS NOT NULL OR component IS NOT DISTINCT FROM 'attention_core'
END"""
OPERANDS = f"role NOT IN {role_names(RoleKind.RESULT, RoleKind.PARAMETER)} AND {MULTIPLIED}"


def is_multiplied(rows: pa.Table) -> np.ndarray:
    """`MULTIPLIED`, in a task."""
    named = pc.match_substring_regex(rows["module"], "(norm|embedding)[^.]*$").to_numpy()
    named = named | pc.is_in(rows["role"], pa.array(["scores", "unscaled_scores"])).to_numpy()
    seen = rows["direction"].is_null().to_numpy() | rows["tokens"].is_valid().to_numpy()
    seen |= pc.equal(rows["component"], "attention_core").fill_null(False).to_numpy()
    return np.where(rows["source"].is_valid().to_numpy(), ~named, seen)


def has_heads(row: Row) -> bool:
    return row["component"] == "attention_core" and len(row["shape"]) > 2


def errors_of(
    segment: Segment, row: Row, uses: Mapping[OperandCast, float]
) -> tuple[QuantizationStats, ...]:
    """As capture would have measured them. A delayed recipe scales by the maximum beside it."""
    import torch

    from numscope.kernels.delayed import AmaxHistory
    from numscope.kernels.heads import reduce_heads
    from numscope.kernels.reduction import Reduction

    histories = {use: AmaxHistory() for use in uses if use.recipe.scaling is Scaling.DELAYED}
    for use in histories:
        Reduction(torch.tensor([uses[use]], dtype=torch.float32), (use,), histories)
    reduce = reduce_heads if has_heads(row) else Reduction
    return reduce(segment.tensor(row), tuple(uses), histories).result()[1]


def rounded(x: Tensor, recipe: Recipe, axis: int, heads: bool) -> Tensor:
    """With `heads`, the last two dimensions are a matrix whose blocks end where it does."""
    from numscope.kernels.gemm import round_along

    matrices = x if heads or x.dim() < 2 else x.flatten(0, -2)
    return round_along(matrices, recipe, -1 if axis else -2).reshape(x.shape)


def refuse_delayed(recipes: Iterable[Recipe]) -> None:
    if delayed := [recipe.name for recipe in recipes if recipe.scaling is Scaling.DELAYED]:
        raise InputError(
            f"{delayed[0]} scales by earlier steps, and this looks at each tensor alone. Use fp8, "
            "or the delayed-scaling analysis."
        )


def packed(records: Iterable[Any]) -> pa.Table:
    """Finished rows of a result, as a task's table."""
    rows = [json.dumps(dataclasses.asdict(record)) for record in records]
    return pa.table({"json": pa.array(rows, pa.large_string())})


def unpacked(rows: pa.Table | None, kind: type[Record]) -> list[Record]:
    texts = rows["json"].to_pylist() if rows else []
    return [_adapter(kind).validate_python(json.loads(text)) for text in texts]  # type: ignore[arg-type]


_adapter = functools.cache(pydantic.TypeAdapter)
