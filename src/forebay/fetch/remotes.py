"""One open store for each place."""

import asyncio
import os
import pickle

from forebay.storage.files import CLOUD_VARIABLES, Place
from forebay.storage.remote import Remote

MOST_OPEN = 64


class Remotes:
    def __init__(self) -> None:
        self._open: dict[Place, Remote] = {}
        self._opening = asyncio.Lock()

    async def get(self, place: Place) -> Remote:
        if (remote := self._open.get(place)) is not None:
            return remote
        async with self._opening:  # One at a time, since each brings its own environment.
            if place not in self._open:
                options, variables, _ = pickle.loads(place.access)
                for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
                    if name not in variables:
                        del os.environ[name]
                os.environ.update(variables)
                self._open[place] = await Remote.open(place.scheme, place.bucket, options)
                if len(self._open) > MOST_OPEN:
                    del self._open[next(iter(self._open))]
            return self._open[place]
