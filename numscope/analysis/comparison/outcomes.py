"""How a comparison concludes: whether two things differ, and which difference came first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numscope.analysis.engine import Result
from numscope.analysis.engine.tasks.grouping import Grouping
from numscope.config.options import Count, Option
from numscope.formats.roles import RoleKind, role_named

Outcome = Literal["equal", "different", "unknown"]
_START, _FORWARD, _BACKWARD, _GRADIENTS, _END = range(5)
OtherStep = Annotated[int | None, Option("The step to compare with", Count)]
OtherRank = Annotated[int | None, Option("The rank to compare with", Count)]
OtherMicroBatch = Annotated[int | None, Option("The micro-batch to compare with", Count)]


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    # Unknown if no difference was found, but something could not be compared.
    outcome: Outcome
    # The outcome in a sentence, with the reasons if it is unknown.
    summary: str


def conclude(difference: str | None, doubts: Sequence[str], equal: str) -> tuple[Outcome, str]:
    """Choose the outcome and its sentences. A difference that was seen stands, whatever was not."""
    if difference:
        return "different", difference
    if doubts:
        return "unknown", " ".join(["It cannot tell whether they differ.", *doubts])
    return "equal", equal


def execution_ranks(pooled: pa.Table) -> np.ndarray:
    """Give each row of a `Pooling` by module and role its place in a step, from 0.

    Each rank counts its own tensors, so pipeline stages go by the first rank that has the layer:
    upwards in the forward pass, and downwards in the backward pass.
    """
    phases = np.array([_phase(role) for role in pooled["role"].to_pylist()], np.int64)
    homes = pooled.append_column(
        "home", pc.coalesce(pooled["layer"].cast(pa.string()), pooled["module"])
    )
    layers, stages = Grouping(homes, ["home"]), np.zeros(len(pooled), np.int64)
    stages[layers.order] = layers.spread(layers.reduce(np.minimum, "first_rank")["first_rank"])
    order = np.lexsort(
        (
            pooled["execution_order"].to_numpy(),
            np.where(phases == _BACKWARD, -stages, stages),
            phases,
        )
    )
    return np.argsort(order)


def _phase(name: str) -> int:
    """A parameter is read late, but is what the step began with. Its state is from the end."""
    if (role := role_named(name)).kind is RoleKind.PARAMETER:
        return {"param": _START, "param_grad": _GRADIENTS}.get(name, _END)
    return _BACKWARD if role.is_backward else _FORWARD
