"""Where alerts are posted. No message here repeats a URL: it is a secret."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from numscope.errors import InputError

Format = Literal["json", "slack", "feishu"]
_FORMAT_OF_HOST = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "open.feishu.cn": "feishu",
    "open.larksuite.com": "feishu",
}


@dataclass(frozen=True, repr=False)
class Webhook:
    """It has no repr, which would show the URL."""

    url: str
    format: Format = "json"
    # For a Feishu bot that checks signatures.
    secret: str | None = None


def parse_webhook(value: Any) -> Webhook:
    """Parse a URL, or the keys of a `Webhook`."""
    given = dict(value) if isinstance(value, Mapping) else {"url": value}
    if "url" not in given or given.keys() - {"url", "format", "secret"}:
        raise InputError("A webhook is a URL, or has the key url, and perhaps format and secret.")
    url = str(given["url"]).strip()
    host = _checked_host(url)
    if host is None:
        raise InputError(
            "A webhook's URL starts with https:// or http://, and holds no spaces, no accents and "
            "no user name. It is a secret, so it is not shown here."
        )
    chosen = str(given.get("format") or _FORMAT_OF_HOST.get(host, "json")).lower()
    if chosen not in get_args(Format):
        raise InputError(f"A webhook's format is one of: {', '.join(get_args(Format))}.")
    secret = given.get("secret")
    if secret and chosen != "feishu":
        raise InputError("Only Feishu signs messages. Remove the secret, or add `format: feishu`.")
    return Webhook(url, chosen, str(secret) if secret else None)  # type: ignore[arg-type]


def _checked_host(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        plain = re.fullmatch(r"[!-~]+", url) and parts.username is None and parts.port != 0
    except ValueError:
        return None
    return parts.hostname if plain and parts.scheme in ("http", "https") else None
