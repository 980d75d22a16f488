"""Posts an alert once: builds each service's payload, and reads its reply."""

import base64
import dataclasses
import hmac
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from numscope.config.webhooks import Webhook
from numscope.schema.records import Event

TIMEOUT_SECONDS = 5.0
# Feishu refuses a body over 20 KB, and a character takes up to 12 bytes of JSON.
MAX_TEXT = 1500
_FEISHU_RATE_LIMIT = 11232


@dataclass(frozen=True)
class Failure:
    """`reason` holds no part of the URL."""

    reason: str
    may_pass: bool
    wait_seconds: float = 0.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which urllib would follow with a GET, and take for a delivery."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def post(webhook: Webhook, run: str, event: Event) -> Failure | None:
    body = json.dumps(build_payload(webhook, run, event)).encode()
    headers = {"Content-Type": "application/json", "User-Agent": "numscope"}
    request = urllib.request.Request(webhook.url, body, headers)
    try:
        try:
            reply = urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            text = reply.read(4096).decode(errors="replace")
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        return Failure(_without_secrets(f"{type(cause).__name__}: {cause}", webhook), True)
    return _failure_in(webhook, reply.status, text, reply.headers.get("Retry-After", ""))


def build_payload(webhook: Webhook, run: str, event: Event) -> dict[str, Any]:
    text = f"numscope: {event.kind} in run {run}. {event.message}"[:MAX_TEXT]
    if webhook.format == "slack":
        # In both services, <...> in a module's name would mention people.
        escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return {"text": escaped, "mrkdwn": False}
    if webhook.format == "feishu":
        payload = {"msg_type": "text", "content": {"text": text.replace("<", "\uff1c")}}
        return payload | (feishu_signature(webhook.secret, time.time()) if webhook.secret else {})
    return {"run": run, **dataclasses.asdict(event), "text": text}


def feishu_signature(secret: str, now: float) -> dict[str, str]:
    """Sign as Feishu asks: the time and the secret are the key, and the message is empty."""
    digest = hmac.digest(f"{int(now)}\n{secret}".encode(), b"", "sha256")
    return {"timestamp": str(int(now)), "sign": base64.b64encode(digest).decode()}


def _failure_in(webhook: Webhook, status: int, text: str, retry_after: str) -> Failure | None:
    delivered, may_pass = 200 <= status < 300, status in (408, 429) or status >= 500
    if webhook.format == "feishu":
        # It refuses with status 200, and a code in the body.
        try:
            code = json.loads(text)["code"]
        except (ValueError, KeyError, TypeError):
            code = None
        delivered, may_pass = delivered and code == 0, may_pass or code == _FEISHU_RATE_LIMIT
    if delivered:
        return None
    reason = f"HTTP {status} {_without_secrets(text, webhook)[:200]}".strip()
    return Failure(reason, may_pass, float(retry_after) if retry_after.isdecimal() else 0.0)


def _without_secrets(text: str, webhook: Webhook) -> str:
    """Remove the URL's parts from a text. Error pages repeat the path, and TLS errors the host."""
    parts = urlsplit(webhook.url)
    words = [parts.hostname, webhook.secret, *re.split(r"[/?&=]", f"{parts.path}?{parts.query}")]
    for word in sorted(filter(None, words), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z_]){re.escape(word)}(?![A-Za-z_])", "…", text)
    return " ".join(text.split())
