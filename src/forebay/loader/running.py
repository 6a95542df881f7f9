"""What a loader has started in this process, and how that ends."""

import os
import threading
import time
import weakref

from forebay.loader.engine import Engine
from forebay.loader.stats.meter import Meter
from forebay.loader.stream import BatchStream
from forebay.order.schedule import Position, Schedule

CLOSING_S = 2.0  # How long `close` waits for threads that are in the middle of a read.


class Running:
    """A loader's engine and stream. Neither refers to the loader, so dropping it closes them."""

    def __init__(self, engine: Engine, loader: object) -> None:
        self.engine = engine
        self.close = weakref.finalize(loader, self._close)
        self.stream: BatchStream | None = None
        self.loop: object = None  # Identifies the `for` loop that last took from the stream.
        self._ending: list[threading.Thread] = []

    def stop_stream(self) -> None:
        stream = self.stream
        self.stream = None
        self.loop = None
        self._ending = [thread for thread in self._ending if thread.is_alive()]
        if stream is not None:
            self._ending += stream.close()

    def aim(self, schedule: Schedule, start: Position, meter: Meter) -> None:
        """Keep the stream if its next batch is the one after `start`, or else start another."""
        stream = self.stream
        if stream is None or stream.schedule != schedule or not stream.goes_on_from(start):
            self.stop_stream()
            self.stream = BatchStream(self.engine, schedule, start, meter)

    def _close(self) -> None:
        if self.engine.pid == os.getpid():
            self.stop_stream()
            self.engine.close()
            deadline = time.monotonic() + CLOSING_S
            for thread in self._ending:
                if thread is not threading.current_thread():
                    thread.join(max(0.0, deadline - time.monotonic()))
