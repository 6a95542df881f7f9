"""Keep the objects that were used last, within a budget."""

import threading
from collections import OrderedDict
from typing import Any

MOST_KEPT = 16384  # Each may be a memory map, of which a process can have 65,530.


class Kept:
    """The objects that were used last, up to a number and a cost."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._items: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: object) -> Any:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: object, item: object, cost: int) -> None:
        with self._lock:
            self._bytes += cost - self._items.pop(key, (None, 0))[1]
            self._items[key] = item, cost
            while len(self._items) > 1 and (
                self._bytes > self._most_bytes or len(self._items) > MOST_KEPT
            ):
                self._bytes -= self._items.popitem(last=False)[1][1]
