"""The ways to sign in to a store, and credentials that renew themselves."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Callable, Generator, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from forebay.storage.faults import Fault, FaultKind
from forebay.storage.redaction import redact_message

if TYPE_CHECKING:
    from obstore.store import RetryConfig

# `Remote` repeats requests itself, so that it can count them and tell a typo from an outage.
NO_RETRIES: RetryConfig = {"max_retries": 0}
ANONYMOUS = "no credentials"
GIVEN = "the credentials in storage_options"

# A way to sign in is a credential provider, or else a dict of obstore's settings.
Way: TypeAlias = Callable[[], Any] | dict[str, Any]
Ways: TypeAlias = dict[str, Way]  # In the order to try them, each by its `Login.who`.
UNSIGNED: Ways = {ANONYMOUS: {"skip_signature": True}}


class RenewedCredentials:
    """An obstore credential provider around a blocking credential library.

    obstore cannot be told to forget credentials, so it borrows them for a moment at a time.
    `fetch(rejected)` returns them in obstore's form; `rejected` tells it not to trust its cache.
    """

    refresh_threshold = timedelta(0)  # obstore reads this.
    LOAN = timedelta(seconds=0.25)
    ASK_EVERY = 30.0  # The libraries renew minutes ahead of the expiry, but only when asked.
    ASK_AT_MOST_EVERY = 1.0  # All the requests in flight are rejected together.

    def __init__(self, fetch: Callable[[bool], dict[str, Any]]) -> None:
        self._fetch = fetch
        self._credentials: dict[str, Any] = {}
        self._failure = ""
        self._asked_at = -math.inf
        self._rejected = False

    def reject(self) -> None:
        self._rejected |= time.monotonic() - self._asked_at > self.ASK_AT_MOST_EVERY

    @property
    def is_fresh(self) -> bool:
        return not self._rejected and time.monotonic() - self._asked_at <= self.ASK_EVERY

    def __call__(self) -> Any:
        """The credentials, or this object to await them. A blocking request cannot, and fails."""
        return self._loan() if self.is_fresh else self

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        try:
            fetched = asyncio.to_thread(self._fetch, self._rejected)
            self._credentials = yield from fetched.__await__()
        except Exception as error:
            self._failure = summary(error)
            if self._rejected:  # Otherwise the old credentials may outlast the trouble.
                self._credentials = {}
        self._asked_at = time.monotonic()
        self._rejected = False
        return self._loan()

    def _loan(self) -> dict[str, Any]:
        if not self._credentials:
            raise Fault(f"signing in failed ({self._failure})", kind=FaultKind.SIGN_IN)
        return {**self._credentials, "expires_at": datetime.now(UTC) + self.LOAN}


def renewed_token(ask: Callable[[], tuple[str, float]]) -> RenewedCredentials:
    """A provider of a bearer token. `ask` gives a new one, and for how many seconds to use it."""
    token = ""
    renew_at = 0.0

    def fetch(rejected: bool) -> dict[str, Any]:
        nonlocal token, renew_at
        if rejected or time.time() >= renew_at:
            token, seconds = ask()
            renew_at = time.time() + seconds
        return {"token": token}

    return RenewedCredentials(fetch)


def summary(error: Exception) -> str:
    """A library's message, cut to one line and rid of anything that could be a token."""
    line = redact_message(str(error).strip().partition("\n")[0])
    line = re.sub(r"\?\S+|[\w+=%-]{32,}|(?<![\w/.])[\w+][\w+/=]{39,}", "...", line)
    return line[:200].rstrip(". ") or type(error).__name__


class FixedCredentials:
    """An obstore credential provider of keys that never change.

    If the keys were given as settings, obstore would mix them with those in the environment.
    """

    def __init__(self, **credentials: str | None) -> None:
        self._credentials = {name: text and text.strip() for name, text in credentials.items()}

    def __call__(self) -> Any:
        return {**self._credentials, "expires_at": None}


class Login(NamedTuple):
    """One way to sign in. Errors say that they came "using `who`"."""

    who: str
    store: Any = None  # The obstore store that makes requests as this login, if obstore makes them.
    provider: Any = FixedCredentials()  # None if obstore finds the credentials by itself.
    reader: Any = None  # The store that reads files, if that is not `store`.

    @property
    def is_ready(self) -> bool:
        """Whether the credentials come with no event loop, which a user's provider may need."""
        if isinstance(self.provider, RenewedCredentials):
            return self.provider.is_fresh
        return self.provider is None or isinstance(self.provider, FixedCredentials)


def make_logins(ways: Ways, store: Any, bucket: str, settings: Mapping[str, Any]) -> list[Login]:
    """A login for each of `ways`, with a store of the obstore class `store`."""
    logins = []
    for who, way in ways.items():
        own = way if isinstance(way, dict) else {"credential_provider": way}
        merged = {"skip_signature": False, "retry_config": NO_RETRIES, **settings, **own}
        logins.append(Login(who, store(bucket, **merged), own.get("credential_provider")))
    return logins
