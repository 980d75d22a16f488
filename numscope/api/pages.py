"""The dashboard's files."""

import functools
import gzip
import importlib.metadata
import json
import mimetypes
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from numscope import web
from numscope.display.glossary import TERMS

# Plotly sets styles inline. Nothing may come from, or go to, another host.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:"
# A browser asks whether its copy still holds, or an upgrade would mix old modules with new.
_ASK_FIRST = {"Cache-Control": "no-cache"}


class _Static(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_ASK_FIRST)
        return response


def add_pages(app: FastAPI) -> None:
    # Some systems call it plain text, and browsers then refuse it as a module.
    mimetypes.add_type("text/javascript", ".js")

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        headers = _ASK_FIRST | {"Content-Security-Policy": _POLICY}
        return FileResponse(web.STATIC / "index.html", headers=headers)

    @app.get("/plotly.min.js", include_in_schema=False)
    def plotly(request: Request) -> Response:
        tag = f'W/"{importlib.metadata.version("plotly")}"'
        headers = _ASK_FIRST | {"ETag": tag, "Vary": "Accept-Encoding"}
        if tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        if "gzip" in request.headers.get("accept-encoding", ""):
            headers["Content-Encoding"] = "gzip"
            return Response(_packed_plotly(), 200, headers, "text/javascript")
        return FileResponse(web.plotly_script(), headers=headers, media_type="text/javascript")

    @app.get("/glossary.js", include_in_schema=False)
    def glossary() -> Response:
        terms = json.dumps([vars(term) for term in TERMS.values()])
        return Response(f"export default {terms};", 200, _ASK_FIRST, "text/javascript")

    app.mount("/static", _Static(directory=web.STATIC))


@functools.cache
def _packed_plotly() -> bytes:
    # A higher level saves a tenth of the size, and takes over twice as long.
    return gzip.compress(web.plotly_script().read_bytes(), 3)
