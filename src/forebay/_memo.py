"""Find a value once in a process."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Values that are found once in a process, by whichever thread asks first."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, name: str, find: Callable[[], T]) -> T:
        if name not in self.values:
            if self._pid != os.getpid():  # A thread of the parent may have held it at the fork.
                self._lock = threading.RLock()
                self._pid = os.getpid()
            with self._lock:
                if name not in self.values:
                    self.values[name] = find()
        return self.values[name]  # type: ignore[no-any-return]

    def here(self, name: str, find: Callable[[], T]) -> T:
        """Like `get`, for what a fork must not share, such as threads and connections."""
        return self.get(f"{name} {os.getpid()}", find)
