"""Seconds that this thread has spent on things that `Loader.stats()` tells apart from decoding."""

import threading


class _Spent(threading.local):
    """Running totals, one set a thread."""

    fetching = 0.0
    function = 0.0
    starting = 0.0  # Importing torch, and handing workers their code.


spent = _Spent()
