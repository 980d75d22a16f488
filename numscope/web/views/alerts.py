"""A run's events, where its first NaN arose, and the stored tensor that is nearest to an event."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

from numscope.analysis.engine import non_finite
from numscope.analysis.engine.filters import Filter
from numscope.errors import InputError, NotFoundError
from numscope.schema.records import Event, Run
from numscope.store.attempts import CURRENT
from numscope.store.read.store import Store
from numscope.web.views.selection import condition, kept_sql, outline_of
from numscope.web.views.versions import remembered

MAX_EVENTS = 200
MAX_MESSAGE = 1000
# A trigger captures the two steps after its alert's.
_NEXT_STEPS = 3
_COLUMNS = f"* EXCLUDE (run) REPLACE (left(message, {MAX_MESSAGE}) AS message)"

_REDONE = """
    SELECT tensor_id, attempt, step FROM tensors
    WHERE attempt > ? AND step >= ? AND rank = ? AND module = ? AND role = ?
    ORDER BY attempt, step, execution_order LIMIT 1
"""
_MOST_GROWN = """
    WITH peaks AS (
        SELECT step, module, role, name, expert, arg_max(tensor_id, amax) AS tensor_id,
            max(amax / coalesce(nullif(loss_scale, 0), 1)) AS amax
        FROM tensors WHERE rank = $1 AND {} AND (step, attempt) IN (($2, $3), ($4, $5))
        GROUP BY ALL
    )
    SELECT now.tensor_id, now.amax / old.amax AS growth FROM peaks AS now JOIN peaks AS old
        ON (now.module, now.role, now.name, now.expert)
            IS NOT DISTINCT FROM (old.module, old.role, old.name, old.expert)
    WHERE now.step = $4 AND old.step = $2 AND old.amax > 0 AND now.amax > 0
    ORDER BY starts_with(now.role, 'grad_') OR now.role = 'param_grad', growth DESC LIMIT 1
"""


@dataclass(frozen=True)
class Origin:
    """Of the first NaN or inf. An `alert` or a `tensor_id` leads to its tensor, if there is one."""

    message: str
    attempt: int
    step: int
    alert: str | None
    tensor_id: int | None
    # A resume or a rollback has run its step again.
    superseded: bool = False


@dataclass(frozen=True, kw_only=True)
class Mark:
    # Names the event to the tensor view.
    key: str
    step: int
    attempt: int
    rank: int
    kind: str
    message: str
    alert: bool


def key_of(event: Event) -> str:
    return f"{event.attempt}-{event.step}-{event.rank}-{event.kind}"


def marks_of(store: Store, run: Run, where: Filter | None) -> tuple[Mark, ...]:
    """By step. Of too many, NaNs and alerts stay, the earliest and the latest first."""
    where = where or Filter()
    attempt = "true" if where.attempt is None else f"attempt = {where.attempt}"
    query = f"""
        FROM (
            SELECT {_COLUMNS} FROM events WHERE {attempt} AND {condition(where, "steps", "ranks")}
            QUALIFY 1 = row_number() OVER (
                PARTITION BY attempt, step, kind,
                    if(kind IN ('heartbeat_stopped', 'stalled'), rank, 0)
                -- As in `first_nonfinite.sql`.
                ORDER BY micro_batch NULLS LAST, starts_with(role, 'grad_'), inherited,
                    execution_order, rank
            )
        )
        ORDER BY kind <> 'first_nonfinite', NOT alert, least(
            row_number() OVER (PARTITION BY kind ORDER BY attempt, step),
            row_number() OVER (PARTITION BY kind ORDER BY attempt DESC, step DESC)
        )
        LIMIT {MAX_EVENTS}
    """
    events = [Event(**row) for row in store._sql(query, None, [run]).to_pylist()]
    events.sort(key=lambda event: (event.attempt, event.step, event.time))
    fields = ("step", "attempt", "rank", "kind", "message")
    return tuple(
        Mark(
            key=key_of(event),
            alert=bool(event.alert) or event.kind == "first_nonfinite",
            **{name: getattr(event, name) for name in fields},
        )
        for event in events
    )


def origin_of(store: Store, run: Run) -> Origin | None:
    if origin := _origin(store, run, CURRENT):
        return origin
    origin = _origin(store, run, f"NOT ({CURRENT})")
    return origin and dataclasses.replace(origin, superseded=True)


def _origin(store: Store, run: Run, only: str) -> Origin | None:
    def first(source: str, kind: str) -> Event | None:
        query = f"""SELECT {_COLUMNS} FROM {source} WHERE kind = ? AND {only}
            ORDER BY attempt, step, rank LIMIT 1"""
        return next((Event(**row) for row in store._sql(query, [kind], [run]).to_pylist()), None)

    if event := first("first_nonfinite", "first_nonfinite"):
        return Origin(event.message, event.attempt, event.step, key_of(event), None)
    loss = first("events", "nonfinite_loss") or first("events", "nonfinite_weights")
    row = _first_non_finite(store, run, only)
    if loss and not (row and (row["attempt"], row["step"]) <= (loss.attempt, loss.step)):
        later = f" The first captured one is on step {row['step']}." if row else ""
        tensor_id = row["tensor_id"] if row else None
        return Origin(loss.message + later, loss.attempt, loss.step, None, tensor_id)
    if not row:
        return None
    advice = "" if json.loads(run.config).get("watch") else " Attach with watch=True to be sure."
    message = non_finite.described(row) + advice
    return Origin(message, row["attempt"], row["step"], None, row["tensor_id"])


def event_named(store: Store, run: Run, key: str) -> Event:
    if not (match := re.fullmatch(r"(\d{1,15})-(-?\d{1,15})-(\d{1,15})-(\w{1,80})", key, re.ASCII)):
        raise InputError("An alert is named attempt-step-rank-kind, as in 0-212-3-loss_spike.")
    query = f"""SELECT {_COLUMNS} FROM events
        WHERE (attempt, step, rank, kind) = (?, ?, ?, ?) ORDER BY time LIMIT 1"""
    for row in store._sql(query, [*map(int, match.groups()[:3]), match[4]], [run]).to_pylist():
        return Event(**row)
    raise NotFoundError(f"Run {run.run!r} has no event {key}. Choose one in the timeline.")


def tensor_of(store: Store, run: Run, event: Event) -> tuple[int | None, str]:
    """And how it stands to the event, whose own step may not have been captured."""

    def rows(query: str, *parameters: Any) -> list[dict[str, Any]]:
        return store._sql(query, parameters, [run]).to_pylist()

    own = f"attempt = {event.attempt} AND rank = {event.rank}"
    later = rows(
        f"SELECT DISTINCT step FROM tensors WHERE {own} AND step >= {event.step} "
        f"ORDER BY step LIMIT {_NEXT_STEPS}"
    )
    if not later:
        for row in rows(_REDONE, event.attempt, event.step, event.rank, event.module, event.role):
            return row["tensor_id"], (
                f"Attempt {event.attempt} ended before it was captured. This is the same tensor on "
                f"step {row['step']} of attempt {row['attempt']}."
            )
        return None, "Its attempt captured no step from that one on, so there is no tensor to show."
    first, last = later[0]["step"], later[-1]["step"]
    near = f"{own} AND step BETWEEN {first} AND {last}"
    for row in rows(
        f"""SELECT tensor_id, step FROM tensors WHERE {near} AND module = ? AND role = ?
        ORDER BY step, nans + infs = 0, micro_batch IS DISTINCT FROM ?,
            if(nans + infs > 0, execution_order, 0), amax DESC
        LIMIT 1""",
        *(event.module, event.role, event.micro_batch),
    ):
        if row["step"] == event.step:
            return row["tensor_id"], "This is the tensor that the event names."
        return row["tensor_id"], (
            f"It was not captured on step {event.step}. This is the same tensor on step "
            f"{row['step']}, the next on which it was."
        )
    if broken := _first_non_finite(store, run, f"{own} AND step = {first}"):
        return broken["tensor_id"], f"This is the first captured NaN or inf of step {first}."
    attempts = outline_of(store, run).attempts
    for before in [step for step in attempts if step < event.step][-1:]:
        earlier = min(attempts[before], event.attempt)
        for row in rows(
            _MOST_GROWN.format(kept_sql(store, run)),
            event.rank,
            before,
            earlier,
            first,
            event.attempt,
        ):
            return row["tensor_id"], (
                f"The event names no captured tensor. This one's largest magnitude grew the most "
                f"from step {before} to step {first}: {row['growth']:.3g}×."
            )
    return None, "The event names no captured tensor, and no earlier step is there to compare."


def _first_non_finite(store: Store, run: Run, only: str) -> dict[str, Any] | None:
    return _first_captured(store, run, f"{kept_sql(store, run)} AND {only}")


_first_captured = remembered("tensors")(non_finite.first_captured)
