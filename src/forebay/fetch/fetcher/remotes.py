"""One open store for each place."""

import asyncio
import gc
import os
import pickle
from collections.abc import Iterable

from forebay.storage.clouds.remote import Remote
from forebay.storage.files import CLOUD_VARIABLES, Place, Span

MOST_OPEN = 64
MOST_IDLE_CONNECTIONS = 96  # In all, for the stores that no session is reading from.


class Remotes:
    """The open stores. Each keeps its connections until it is dropped, and can be reopened."""

    def __init__(self) -> None:
        self._open: dict[Place, Remote] = {}
        self._opening = asyncio.Lock()
        self._used_by: dict[bytes, set[Place]] = {}

    def use(self, session: bytes, spans: Iterable[Span]) -> None:
        if session:  # A session with no name never says that it has ended.
            self._used_by.setdefault(session, set()).update(span.file.place for span in spans)

    def leave(self, session: bytes) -> None:
        if self._used_by.pop(session, None):
            self._drop_idle()

    def if_open(self, place: Place) -> Remote | None:
        return self._open.get(place)

    async def get(self, place: Place) -> Remote:
        if (remote := self._open.get(place)) is not None:
            return remote
        async with self._opening:  # One store at a time, since each sets the environment.
            if place not in self._open:
                options, variables, nonce = pickle.loads(place.access)
                if place.scheme == "hf" and not nonce:  # This store serves every `fb.open`.
                    options["follow_commits"] = True
                for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
                    if name not in variables:
                        del os.environ[name]
                os.environ.update(variables)
                self._drop_idle()
                self._open[place] = await Remote.open(place.scheme, place.bucket, options)
                if len(self._open) > MOST_OPEN:
                    del self._open[next(iter(self._open))]
            return self._open[place]

    def _drop_idle(self) -> None:
        """Of the stores that no session uses, keep the latest, within a limit on connections."""
        used = set().union(*self._used_by.values())
        idle = [place for place in self._open if place not in used]
        connections = sum(self._open[place].connections for place in idle)
        count = len(self._open)
        for place in idle[:-1]:
            if connections > MOST_IDLE_CONNECTIONS:
                connections -= self._open.pop(place).connections
        if len(self._open) < count:
            gc.collect()  # obstore closes connections only when freed, and past requests hold it.
