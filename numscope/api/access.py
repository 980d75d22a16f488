"""Decides who may ask, and how much, before any route runs."""

import hashlib
import ipaddress
import re
import secrets
from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from numscope.errors import InputError

MAX_REQUEST_BYTES = 64 * 2**10
MAX_URL_BYTES = 8 * 2**10
HEALTH = "/api/health"

_TOKEN = re.compile(r"[A-Za-z0-9._~-]{16,200}")
_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([^:\[\]]+))(?::[0-9]*)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def token_for(address: str, given: str | None) -> str | None:
    """Choose the token of a server on this address. Only on loopback may it go without one."""
    if given and not _TOKEN.fullmatch(given):
        raise InputError(
            "A token is 16 to 200 letters, digits and any of . _ ~ -. Make one with "
            "`openssl rand -hex 24`, or leave it out to have one generated."
        )
    return given or (None if is_loopback(address) else secrets.token_urlsafe(24))


@dataclass
class Gate:
    """Middleware that refuses requests which are too large, or come from someone not allowed."""

    app: ASGIApp
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        if refusal := self._refusal(request):
            return await refusal(scope, receive, send)
        # FastAPI would take in all of a body before any check.
        body, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body, more = body + message.get("body", b""), message.get("more_body", False)
            if len(body) > MAX_REQUEST_BYTES:
                return await _too_large()(scope, receive, send)
        read: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return read.pop() if read else await receive()

        return await self.app(scope, again, send)

    def _refusal(self, request: Request) -> Response | None:
        path, headers = request.scope["path"], request.headers
        if len(path) + len(request.scope["query_string"]) > MAX_URL_BYTES:
            return _error(414, f"A URL has at most {MAX_URL_BYTES:,} bytes. Start a job instead.")
        if int(headers.get("content-length", "0")) > MAX_REQUEST_BYTES:
            return _too_large()
        # Such a page cannot read the answer, but could keep the server busy.
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and (request.method != "GET" or headers.get("sec-fetch-dest") != "document"):
            return _error(403, "Pages of other sites may not call this server.")
        if self.token:
            return None if path == HEALTH else self._without_token(request, self.token)
        # A page on another site could else reach this port through a name that it controls.
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if not host or not is_loopback(host[1] or host[2]):
            return _error(
                400,
                "Without a token, this server answers only to localhost and 127.0.0.1. Behind a "
                "proxy, start it with NUMSCOPE_TOKEN set.",
            )
        return None

    def _without_token(self, request: Request, token: str) -> Response | None:
        def fits(given: str | None) -> bool:
            return secrets.compare_digest((given or "").encode(errors="replace"), token.encode())

        # Browsers share cookies among a host's ports, so each token has a name of its own.
        cookie = f"numscope-{hashlib.sha256(token.encode()).hexdigest()[:6]}"
        if request.scope["path"] == "/" and fits(request.query_params.get("token")):
            rest = [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
            # Relative, for a proxy's prefix. It takes the token out of the address bar.
            response = RedirectResponse(f"./?{urlencode(rest)}" if rest else "./", 303)
            response.set_cookie(
                cookie, token, httponly=True, secure=request.scope["scheme"] == "https"
            )
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if (scheme.lower() == "bearer" and fits(bearer)) or fits(request.cookies.get(cookie)):
            return None
        return _error(
            401,
            "This server needs its token. Open /?token=TOKEN, or send the header "
            "`Authorization: Bearer TOKEN`.",
            {"WWW-Authenticate": "Bearer"},
        )


def _too_large() -> Response:
    return _error(413, f"A request has at most {MAX_REQUEST_BYTES:,} bytes. Shorten it.")


def _error(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)
