"""How a run is doing: its first NaN, its alerts, its latest scalars and its ranks' heartbeats."""

import json
from dataclasses import dataclass

from numscope.schema.live import Heartbeat
from numscope.schema.records import Event, Run, Scalar, Watched
from numscope.store.board import Board
from numscope.store.reader import Store

MAX_ALERTS = 100


@dataclass(frozen=True)
class Health:
    run: str
    # Whether it was attached with `watch`.
    watched: bool
    # For each attempt that had one, the earliest of all ranks.
    first_nonfinite: tuple[Event, ...]
    # The tensor of the last of those, on the steps up to it.
    lead_up: tuple[Watched, ...]
    # The latest, oldest first. Where several ranks raised one, the lowest rank's.
    alerts: tuple[Event, ...]
    skipped_steps: int
    # Each name's latest value, on the lowest rank that has it.
    scalars: tuple[Scalar, ...]
    heartbeats: tuple[Heartbeat, ...]


def health(store: Store, run: str | None = None) -> Health:
    found = store._run(run)

    def rows(query: str, *parameters: object) -> list[dict]:
        return store._sql(query, parameters, [found]).to_pylist()

    firsts = [
        Event(**row) for row in rows("SELECT * EXCLUDE (run) FROM first_nonfinite ORDER BY attempt")
    ]
    [skipped] = rows(
        "SELECT count(DISTINCT (attempt, step)) AS steps FROM events WHERE kind = 'skipped_step'"
    )
    return Health(
        run=found.run,
        watched=bool(json.loads(found.config).get("watch")),
        first_nonfinite=tuple(firsts),
        lead_up=lead_up_to(store, found, firsts[-1]) if firsts else (),
        alerts=tuple(Event(**row) for row in reversed(rows(_ALERTS, MAX_ALERTS))),
        skipped_steps=skipped["steps"],
        scalars=tuple(Scalar(**row) for row in rows(_SCALARS)),
        heartbeats=tuple(Board(store._files, found.run).heartbeats()),
    )


def lead_up_to(store: Store, run: Run, event: Event) -> tuple[Watched, ...]:
    """What the flight recorder has of the event's tensor, on the steps up to it."""
    place = event.attempt, event.rank, event.step, event.execution_order
    rows = store._sql(_LEAD_UP, place, [run]).to_pylist()
    return tuple(Watched(**row) for row in reversed(rows))


_LEAD_UP = """
    WITH own AS (FROM watched WHERE attempt = $1 AND rank = $2 AND step <= $3)
    SELECT own.* EXCLUDE (run) FROM own
    JOIN (FROM own WHERE step = $3 AND execution_order = $4) AS bad
        ON (own.module, own.role, own.name) IS NOT DISTINCT FROM (bad.module, bad.role, bad.name)
    ORDER BY own.step DESC LIMIT 20
"""
_ALERTS = """
    SELECT * EXCLUDE (run) FROM events WHERE alert AND kind <> 'first_nonfinite'
    QUALIFY 1 = row_number() OVER (
        PARTITION BY attempt, step, kind, CASE WHEN kind = 'heartbeat_stopped' THEN rank END
        ORDER BY rank
    )
    ORDER BY attempt DESC, step DESC, time DESC LIMIT ?
"""
_SCALARS = """
    SELECT unnest(arg_max(
        {'attempt': attempt, 'step': step, 'rank': rank, 'name': name, 'value': value},
        (attempt, step, -rank)
    )) FROM scalars GROUP BY scalars.name ORDER BY scalars.name
"""
