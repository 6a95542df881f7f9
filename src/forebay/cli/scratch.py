"""A temporary cache, for commands that must start cold and leave the user's own as it is."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forebay._settings import configure

ANY_SIZE = 1 << 60
SETTLE_S = 0.5
MOST_TRIES = 10


@contextmanager
def scratch(command: str) -> Iterator[Path]:
    """A folder that holds this process's cache from now on, and is removed at the end."""
    folder = Path(tempfile.mkdtemp(prefix=f"forebay-{command}-"))
    configure(cache_dir=folder / "cache", cache_limit=ANY_SIZE)
    try:
        yield folder
    except BaseException:
        for _ in range(MOST_TRIES):  # Downloads that were under way make the folder again.
            shutil.rmtree(folder, ignore_errors=True)
            time.sleep(SETTLE_S)
            if not os.path.exists(folder):
                break
        raise
    shutil.rmtree(folder, ignore_errors=True)
