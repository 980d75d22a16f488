"""`POST /api/sql`: read-only SQL on the store's tables."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from numscope.api.answers import readable
from numscope.errors import InputError, StoreError
from numscope.store.reader import Store
from numscope.store.sandbox import Limits, run_untrusted

LIMITS = Limits()
MAX_RUNNING = 2
MAX_WAITING = 62

_SHAPE = 'Send JSON such as {"query": "select * from runs"}.'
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

    # The body is read by hand, so that any content type will do. The Gate limits its size.
    @router.post(
        "/api/sql",
        response_model=SqlAnswer,
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": _BODY}}}},
    )
    async def sql(request: Request) -> Response:
        """Run one SELECT statement. The answer has `columns`, `rows` and `truncated`."""
        nonlocal admitted
        query = _query_of(await request.body())
        if admitted >= MAX_RUNNING + MAX_WAITING:
            raise HTTPException(
                429, f"{admitted} queries are running or waiting. Try again.", {"Retry-After": "1"}
            )
        admitted += 1
        try:
            async with running:
                body = await run_in_threadpool(run_untrusted, store, query, limits)
        except InputError as error:
            raise HTTPException(400, readable(error)) from None
        except StoreError as error:
            raise HTTPException(500, str(error)) from None
        finally:
            admitted -= 1
        return Response(body, media_type="application/json")

    return router


def _query_of(body: bytes) -> str:
    try:
        query = json.loads(body)["query"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise HTTPException(400, f"The request has no query. {_SHAPE}") from None
    if not isinstance(query, str):
        raise HTTPException(400, f"The query is not text. {_SHAPE}")
    return query
