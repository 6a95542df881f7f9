"""Read a case as the release did, from a folder or from a store, and digest what comes out."""

import hashlib
import os
import platform
import tarfile
import threading
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np

from forebay.cli.slowstore import serving
from tests.data import loader
from tests.servers import Mock, Request

FIXTURES = Path(__file__).parent / "fixtures"
EPOCHS = 3
# A cache entry's name depends on the endpoint and on the file's ETag, which here holds its time.
# This host is never looked up: requests for it go to a proxy on a free loopback port.
ENDPOINT = "http://release-store.invalid"
BUCKET = "inputs"
MODIFIED = 1_700_000_000
PIXEL_LIBRARIES = ("pillow", "simplejpeg", "cykooz-resizer", "torchvision")


@dataclass(frozen=True)
class Case:
    """A dataset, made from a `Place`, and the options of a loader over it."""

    dataset: Callable
    options: dict = field(default_factory=dict)
    pixels: bool = False  # Whether its values come from an image decoder.


@dataclass(frozen=True)
class Place:
    """Where the inputs are: a folder, or a URL with its storage options."""

    root: str
    storage_options: dict | None = None

    def read(self, reader, names, *arguments, **options):
        if isinstance(names, str):
            source = f"{self.root}/{names}"
        else:
            source = [f"{self.root}/{name}" for name in names]
        return reader(source, *arguments, storage_options=self.storage_options, **options)


@dataclass
class Store:
    """The inputs as a bucket that has the same identity on every machine."""

    place: Place
    fetched: list[str]  # The files whose bytes were asked for.
    listed: list[str]  # The queries of the listings.


@contextmanager
def serving_inputs(inputs):
    """Serve the result of `unpack_inputs`."""
    with serving(inputs.parent, latency_ms=0) as url, Mock(("127.0.0.1", 0), Request) as proxy:
        proxy_url = f"http://127.0.0.1:{proxy.server_port}"
        options = {"endpoint": ENDPOINT, "proxy_url": proxy_url, "anon": True}
        store = Store(Place(f"s3://{BUCKET}", options), [], [])

        def forward(request):
            request.path = request.path.removeprefix(ENDPOINT)
            path, _, query = request.path.partition("?")
            if "list-type" in query:
                store.listed.append(query)
            elif request.command == "GET":
                store.fetched.append(path)
            request.forward(url)

        proxy.function = forward
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield store
        finally:
            proxy.shutdown()


def unpack(name, folder):
    with tarfile.open(FIXTURES / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def unpack_inputs(folder):
    inputs = unpack("inputs.tar.xz", folder / BUCKET)
    for path in inputs.rglob("*"):
        os.utime(path, (MODIFIED, MODIFIED))
    return inputs


def pixel_makers():
    """What decoded pixels depend on, besides Forebay."""
    return {"machine": platform.machine(), **{name: version(name) for name in PIXEL_LIBRARIES}}


def plain(value):
    """The value with each array and byte string as a hash, so that its repr is exact and short."""
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", hashlib.sha256(value).hexdigest()
    if isinstance(value, str):
        return "text", hashlib.sha256(value.encode()).hexdigest()
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        items = array.tolist() if array.dtype.kind == "O" else array.tobytes()
        return array.dtype.name, array.shape, plain(items)
    assert value is None or isinstance(value, int | float), type(value)
    return value


def digest(value):
    return hashlib.sha256(ascii(plain(value)).encode()).hexdigest()[:16]


def loaders(dataset, world_size=1, **options):
    """One loader for each rank."""
    for rank in range(world_size):
        with loader(dataset, rank=rank, world_size=world_size, **options) as batches:
            yield batches


def batch_digest(dataset, **options):
    """Of every rank's batches in the first epochs."""
    ranks = loaders(dataset, **options)
    # Without `iter`, `list` would ask for the length, and so have the rows counted.
    return digest([[list(iter(batches)) for _ in range(EPOCHS)] for batches in ranks])


def sample_ids(batches):
    """The ids in one loop, in order. Samples with no `id` are known by their path or key."""
    ids = []
    for batch in batches:
        column = next(name for name in ("id", "path", "__key__") if name in batch)
        ids += np.ravel(batch[column]).tolist()
    return ids


def ids_after(state, dataset, **options):
    """What each rank gives in the loop that follows a state."""
    ids = []
    for batches in loaders(dataset, **options):
        batches.load_state_dict(state)
        ids.append(sample_ids(batches))
    return ids


def made_entries(cache_dir):
    """A cache's entries, less the listings, which are written anew by every job."""
    entries = cache_dir.glob("*/*/entries/*/*")
    return sorted(path for path in entries if "-listing" not in path.name)
