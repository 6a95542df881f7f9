"""Keep the objects that were used last, within a budget."""

import os
import threading
from collections import OrderedDict
from typing import Any

MOST_KEPT = 16384  # Each may be a memory map, of which a process can have 65,530.

# One for every `Kept`, so that a fork can replace it: a thread of the parent may have held it.
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class Kept:
    """The objects that were used last, up to a number and a cost."""

    def __init__(self, most_cost: int = 0, most_items: int = MOST_KEPT) -> None:
        self._most_items = most_items
        self._most_cost = most_cost
        self._cost = 0
        self._items: OrderedDict[object, tuple[Any, int]] = OrderedDict()

    def get(self, key: object) -> Any:
        with _lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: object, item: object, cost: int = 0) -> None:
        with _lock:
            self._cost += cost - self._items.pop(key, (None, 0))[1]
            self._items[key] = item, cost
            while len(self._items) > 1 and (
                self._cost > self._most_cost or len(self._items) > self._most_items
            ):
                self._cost -= self._items.popitem(last=False)[1][1]
