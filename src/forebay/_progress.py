"""Tell the user about slow work: a bar on a terminal, an occasional log line elsewhere."""

import logging
import sys
import time
from typing import Any

log = logging.getLogger("forebay")

BAR_AFTER_S = 1.0
FIRST_LINE_S = 5.0
NEXT_LINE_S = 30.0


class Progress:
    """Reports on one piece of work. It shows and imports nothing if that ends quickly."""

    def __init__(self, task: str, unit: str, total: int | None = None) -> None:
        self._task = task
        self._unit = unit
        self._total = total
        self._done = 0
        self._started = time.monotonic()
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = BAR_AFTER_S if self._terminal else FIRST_LINE_S
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def add(self, count: int) -> None:
        self._done += count
        elapsed = time.monotonic() - self._started
        if self._bar is not None:
            self._bar.update(count)
        elif elapsed >= self._due and self._terminal:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._task, total=self._total, initial=self._done, unit=f" {self._unit}"
            )
        elif elapsed >= self._due:
            log.warning("%s: %d %s after %.0f s", self._task, self._done, self._unit, elapsed)
            self._due = elapsed + NEXT_LINE_S
