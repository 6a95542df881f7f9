"""Requests to the Hugging Face Hub, within its rate limits."""

import json
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from forebay._progress import log
from forebay.storage.clouds.common.http import HttpClient
from forebay.storage.faults import Fault, from_reply
from forebay.storage.redaction import redact

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

MOST_REDIRECTS = 5
LONGEST_GUESS_SECONDS = 60.0  # A refusal that states no wait doubles the last one, up to this.
REPORTED_FROM_SECONDS = 2.0
HOW_TO_ASK_LESS = "A token raises the limit, and fewer, larger files need fewer requests."


class Throttled(Fault):
    """A request that the Hub will not take before the time `until`, by `time.monotonic`."""

    def __init__(self, until: float) -> None:
        super().__init__("the Hub's rate limit does not lift", HOW_TO_ASK_LESS)
        self.until = until


class Quota:
    """One of the Hub's rate limits. Once it refuses a request, no other is sent until it lifts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._until = 0.0
        self._guess = 0.5

    def check(self) -> None:
        if time.monotonic() < self._until:
            raise Throttled(self._until)

    def granted(self) -> None:
        self._guess = 0.5

    def refused(self, headers: Mapping[str, str], what: str) -> Throttled:
        spent = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
        stated = spent[1] if spent else headers.get("Retry-After", "")
        with self._lock:
            if time.monotonic() >= self._until:  # The requests in flight are refused together.
                self._guess = min(2 * self._guess, LONGEST_GUESS_SECONDS)
                # A stated wait is in whole seconds, and may have been rounded down.
                seconds = int(stated) + 1 if stated.isdigit() else self._guess
                self._until = time.monotonic() + seconds
                if seconds >= REPORTED_FROM_SECONDS:
                    message = "Waiting %.0f s for the Hugging Face Hub's rate limit on %s. %s"
                    log.warning(message, seconds, what, HOW_TO_ASK_LESS)
            return Throttled(self._until)


# By endpoint, token and kind of request, since all of a user's datasets share the Hub's limits.
_quotas: dict[tuple[str, str, str], Quota] = defaultdict(Quota)


class HubClient:
    """Makes blocking requests. The token and the user's headers go to the endpoint alone."""

    def __init__(self, endpoint: str, token: str, client_options: Mapping[str, Any]) -> None:
        self.endpoint = endpoint
        self._token = token
        self._headers = client_options.get("default_headers", {})
        self._client = HttpClient(endpoint, {**client_options, "default_headers": {}})

    @contextmanager
    def open(
        self, method: str, url: str, headers: Mapping[str, str], body: str | None = None
    ) -> Iterator["BaseHTTPResponse"]:
        """One request, whose reply may be a redirect or an error."""
        sent = dict(headers)
        if url.startswith(f"{self.endpoint}/"):
            kind = "API calls" if url.startswith(f"{self.endpoint}/api/") else "downloads"
            sent = {**self._headers, **sent}
            if self._token:
                sent["Authorization"] = f"Bearer {self._token}"
        else:
            kind = f"downloads from {redact('/'.join(url.split('/')[:3]))}"
        quota = _quotas[self.endpoint, self._token, kind]
        quota.check()
        with self._client.open(method, url, sent, redirect=False, body=body) as reply:
            if reply.status == 429:
                raise quota.refused(reply.headers, kind)
            quota.granted()
            yield reply

    def follow(
        self, url: str, headers: Mapping[str, str], body: str | None = None
    ) -> tuple[str, "BaseHTTPResponse", dict[str, str]]:
        """GET, or POST a `body`. Gives the last URL, its reply and the headers of all replies."""
        seen: dict[str, str] = {}
        for _ in range(MOST_REDIRECTS):
            with self.open("GET" if body is None else "POST", url, headers, body) as reply:
                data = reply.data  # This reads the body, which the reply then keeps.
            seen |= {name.lower(): value for name, value in reply.headers.items()}
            if location := reply.get_redirect_location():
                url = urljoin(url, location)
            elif reply.status in (200, 206):
                return url, reply, seen
            else:
                fault = from_reply(reply.status, data[:4096].decode(errors="replace"))
                fault.status = reply.status
                raise fault
        raise Fault("the Hub redirects without end", "Check the endpoint.")

    def ask(self, url: str, body: str | None = None, body_type: str = "") -> tuple[Any, str | None]:
        """An API call's result, and the URL of its next page, if any."""
        headers = {} if body is None else {"Content-Type": body_type}
        url, reply, _ = self.follow(url, headers, body)
        link = re.search(r'<([^>]*)>\s*;\s*rel="?next', reply.headers.get("Link", ""))
        try:
            return json.loads(reply.data), urljoin(url, link[1]) if link else None
        except ValueError:
            raise Fault("the reply was not the Hub's", "Check the endpoint.") from None
