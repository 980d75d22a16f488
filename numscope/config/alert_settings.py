"""Reads the thresholds of alerts, and webhooks. No message here repeats a URL: it is a secret."""

import math
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from numscope.config.settings import Webhook
from numscope.errors import InputError

_FORMATS = ("json", "slack", "feishu")
_FORMAT_OF_HOST = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "open.feishu.cn": "feishu",
    "open.larksuite.com": "feishu",
}


def without_urls(text: str) -> str:
    """For a webhook that was put under the wrong key."""
    return re.sub(r"(?i)https?://[^\s'\",][^\s'\"]*", "<a URL>", text)


def threshold_of(value: Any) -> float:
    text = str(value).strip().lower()
    if text in ("off", "false", "no"):
        return 0
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"Expected a number such as 0.5, or `off`, not {str(value)[:80]!r}.")


def webhook_of(value: Any) -> Webhook:
    given = dict(value) if isinstance(value, Mapping) else {"url": value}
    if "url" not in given or given.keys() - {"url", "format", "secret"}:
        raise InputError("A webhook is a URL, or has the key url, and perhaps format and secret.")
    url = str(given["url"]).strip()
    host = _host_of(url)
    if host is None:
        raise InputError(
            "A webhook's URL starts with https:// or http://, and holds no spaces, no accents and "
            "no user name. It is a secret, so it is not shown here."
        )
    chosen = str(given.get("format") or _FORMAT_OF_HOST.get(host, "json")).lower()
    if chosen not in _FORMATS:
        raise InputError(f"A webhook's format is one of: {', '.join(_FORMATS)}.")
    secret = given.get("secret")
    if secret and chosen != "feishu":
        raise InputError("Only Feishu signs messages. Remove the secret, or add `format: feishu`.")
    return Webhook(url, chosen, str(secret) if secret else None)  # type: ignore[arg-type]


def _host_of(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        plain = re.fullmatch(r"[!-~]+", url) and parts.username is None and parts.port != 0
    except ValueError:
        return None
    return parts.hostname if plain and parts.scheme in ("http", "https") else None
