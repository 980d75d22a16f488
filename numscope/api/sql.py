"""Read-only SQL on the store's tables, for programs and for the dashboard."""

import asyncio
import io
import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from numscope.api.answers import PAGE_BYTES, answer, encode, readable
from numscope.errors import InputError, StoreError
from numscope.exchange.tables import write_csv_rows
from numscope.store.read.store import Store
from numscope.store.sql.sandbox import Limits, run_untrusted

LIMITS = Limits()
MAX_RUNNING = 2
MAX_WAITING = 62
PAGE_ROWS = 1000

_SHAPE = 'Send JSON such as {"query": "select * from runs"}.'
_CSV: dict[str, Any] = {"content": {"text/csv": {}}}
_BODY = {"type": "object", "required": ["query"], "properties": {"query": {"type": "string"}}}


@dataclass(frozen=True)
class SqlAnswer:
    columns: list[str]
    rows: list[dict[str, Any]]
    truncated: bool


def sql_router(store: Store, limits: Limits = LIMITS) -> APIRouter:
    router = APIRouter()
    running = asyncio.Semaphore(MAX_RUNNING)
    admitted = 0

    async def run(query: str) -> bytes:
        nonlocal admitted
        if admitted >= MAX_RUNNING + MAX_WAITING:
            raise HTTPException(
                429, f"{admitted} queries are running or waiting. Try again.", {"Retry-After": "1"}
            )
        admitted += 1
        try:
            async with running:
                return await run_in_threadpool(run_untrusted, store.files, query, limits)
        except InputError as error:
            raise HTTPException(400, readable(error)) from None
        except StoreError as error:
            raise HTTPException(500, str(error)) from None
        finally:
            admitted -= 1

    # The body is read by hand, so that any content type will do. The Gate limits its size.
    @router.post(
        "/api/sql",
        response_model=SqlAnswer,
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": _BODY}}}},
    )
    async def sql(request: Request) -> Response:
        """Run one SELECT statement. The answer has `columns`, `rows` and `truncated`."""
        return Response(
            await run(_parse_query(await request.body())), media_type="application/json"
        )

    @router.get("/api/views/sql", response_model=SqlAnswer)
    async def view_sql(query: str) -> Response:
        """The same, with only as many rows as a page shows."""
        return answer(await run_in_threadpool(_first_rows, await run(query)))

    @router.get("/api/views/sql.csv", response_class=Response, responses={200: _CSV})
    async def view_sql_csv(query: str) -> Response:
        """The same as CSV. A result that would be cut short is refused."""
        text = await run_in_threadpool(_as_csv, await run(query), limits)
        headers = {"Content-Disposition": 'attachment; filename="numscope.csv"'}
        return Response(text, headers=headers, media_type="text/csv")

    return router


def _first_rows(body: bytes) -> SqlAnswer:
    whole = SqlAnswer(**json.loads(body))
    room = PAGE_BYTES - len(encode(whole.columns)) - 100
    sizes = itertools.accumulate(len(encode(row)) + 1 for row in whole.rows[:PAGE_ROWS])
    rows = whole.rows[: sum(size <= room for size in sizes)]
    return SqlAnswer(whole.columns, rows, whole.truncated or len(rows) < len(whole.rows))


def _as_csv(body: bytes, limits: Limits) -> str:
    whole, file = SqlAnswer(**json.loads(body)), io.StringIO()
    if whole.truncated:
        raise InputError(
            f"The result has over {limits.rows:,} rows. Filter it, or run `numscope sql --csv`."
        )
    # JSON has made text of it, which would be kept from looking like a formula.
    rows = ([-math.inf if v == "-Infinity" else v for v in row.values()] for row in whole.rows)
    write_csv_rows(whole.columns, rows, file)
    return file.getvalue()


def _parse_query(body: bytes) -> str:
    try:
        query = json.loads(body)["query"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise HTTPException(400, f"The request has no query. {_SHAPE}") from None
    if not isinstance(query, str):
        raise HTTPException(400, f"The query is not text. {_SHAPE}")
    return query
