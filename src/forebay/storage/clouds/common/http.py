"""Make the HTTP requests that obstore cannot, with urllib3."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from humanfriendly import parse_timespan

from forebay.storage.clouds.common.options import is_true
from forebay.storage.faults import Fault, from_connection

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, PoolManager

THREADS = 64


class HttpClient:
    """A blocking HTTP client for one host, set up from obstore's client options."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import urllib3

        connect, read = (
            value.total_seconds() if isinstance(value, timedelta) else parse_timespan(value)
            for value in (options["connect_timeout"], options["read_timeout"])
        )
        settings: dict[str, Any] = {"maxsize": THREADS, "timeout": urllib3.Timeout(connect, read)}
        if is_true(options.get("allow_invalid_certificates")):
            settings["cert_reqs"] = "CERT_NONE"
        elif pem := options.get("root_certificate"):
            settings["ca_cert_data"] = os.fsdecode(pem)
        self._settings = settings
        self._proxy = _proxy_for(url, options)
        self._headers = options.get("default_headers", {})
        self._redirects = urllib3.Retry(
            None,
            connect=0,
            read=0,
            other=0,
            redirect=10,
            status=0,
            respect_retry_after_header=False,
        )

    @cached_property
    def _pool(self) -> PoolManager:
        import urllib3

        if not self._proxy:
            return urllib3.PoolManager(**self._settings)
        proxy = self._proxy if "://" in self._proxy else f"http://{self._proxy}"
        if proxy.startswith("socks"):
            if find_spec("socks") is None:
                raise Fault("the proxy speaks SOCKS", "Run `pip install PySocks`.")
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(proxy, **self._settings)
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **self._settings)

    @contextmanager
    def open(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        redirect: bool = True,
        body: str | None = None,
    ) -> Iterator[BaseHTTPResponse]:
        from urllib3.exceptions import DecodeError, HTTPError

        try:
            reply = self._pool.request(
                method,
                url,
                body=body,
                headers={**self._headers, **headers},
                retries=self._redirects,
                redirect=redirect,
                preload_content=False,
            )
            try:
                yield reply
            finally:
                reply.close()  # A reply that was read to its end has given its connection back.
                reply.release_conn()
        except DecodeError:
            raise Fault("its Content-Encoding is damaged", "Replace it.") from None
        except HTTPError as error:
            raise from_connection(repr(getattr(error, "reason", error))) from None


def _proxy_for(url: str, options: Mapping[str, Any]) -> str | None:
    from urllib import request

    parts = urlsplit(url)
    if stated := options.get("proxy_url"):
        excluded = {"no": options.get("proxy_excludes", "")}
        is_excluded = request.proxy_bypass_environment(parts.netloc, excluded)  # type: ignore[attr-defined]
        return None if is_excluded else str(stated)
    if request.proxy_bypass(parts.netloc):
        return None
    proxies = request.getproxies()
    return proxies.get(parts.scheme, proxies.get("all"))
