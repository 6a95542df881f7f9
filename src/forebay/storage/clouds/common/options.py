"""Read `storage_options`, which users spell as obstore, fsspec or boto taught them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from forebay.storage.faults import Fault

CLIENT = {
    *("allow_http", "allow_invalid_certificates", "root_certificate", "verify"),
    *("connect_timeout", "read_timeout", "timeout", "default_headers", "user_agent"),
    *("http1_only", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "randomize_addresses"),
}
GROUPS = ("client_options", "client_kwargs", "config", "config_kwargs", "s3")
ALIASES = {
    "anon": "skip_signature",
    "anonymous": "skip_signature",
    "endpoint_url": "endpoint",
    "headers": "default_headers",
}

CONNECT_SECONDS = 4  # Long enough for two lost SYN packets.
STALL_SECONDS = 15  # A request fails after this long with no byte, but never for being slow.


def normalize(
    given: Mapping[str, Any], names: Collection[str], aliases: Mapping[str, str]
) -> dict[str, Any]:
    """Flatten `given` and respell its keys as `names`. Options set to None are left out."""
    known = {name: name for name in (*names, *CLIENT)}
    known |= {alias: name for alias, name in {**ALIASES, **aliases}.items() if name in known}
    options: dict[str, Any] = {}
    for spelling, value in given.items():
        name = re.sub("^(aws|google|azure_storage|azure)_", "", str(spelling).lower())
        if name in GROUPS and isinstance(value, Mapping):
            options |= normalize(value, names, aliases)
        elif name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean {near[0]!r}?" if near else f"Known: {', '.join(sorted(known))}."
            raise Fault(f"storage_options has an unknown option {spelling!r}", fix)
        elif value is not None:
            options[known[name]] = value
    return options


def is_true(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def take_client_options(options: dict[str, Any]) -> dict[str, Any]:
    """Move the HTTP client's settings out of `options`, and add our defaults."""
    client = {"connect_timeout": CONNECT_SECONDS, "read_timeout": STALL_SECONDS, "timeout": 86400}
    merged: dict[str, Any] = {**client, "allow_http": True}
    merged |= {name: options.pop(name) for name in CLIENT & options.keys()}
    for name in client:
        if isinstance(merged[name], int | float):
            merged[name] = timedelta(seconds=merged[name])
    verify = merged.pop("verify", True)
    if verify is False:
        merged["allow_invalid_certificates"] = True
    elif verify is not True:
        merged["root_certificate"] = Path(verify).expanduser().read_bytes()
    return merged


def checked_endpoint(url: str, scheme: str = "https") -> str:
    """`url` with a scheme and no final slash. obstore panics on one that is malformed."""
    url = url.strip().rstrip("/")
    url = url if "://" in url else f"{scheme}://{url}"
    try:
        parts = urlsplit(url)
        _ = parts.port
        if parts.hostname and re.fullmatch(r"https?://[\w.:/\[\]%~-]+", url, re.ASCII):
            return url
    except ValueError:
        pass
    raise Fault("the endpoint is not a valid URL", "Write it as https://host:port.")
