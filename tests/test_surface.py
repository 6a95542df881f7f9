"""Programs and stored data keep working. Only ever add to what is pinned here."""

import inspect
import struct
from pathlib import Path

import typer
import xxhash

import forebay as fb
import forebay.ray
from forebay.cli.main import app
from tests.data import blobs, entries, loader
from tests.servers import read

PINNED = Path(__file__).with_name("surface.txt")


def describe(name, value):
    if not callable(value) or value is fb.Dataset:  # Only readers make one.
        return name
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name}: {value.__base__.__name__}"
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def surface():
    for module in (fb, forebay.ray):
        for name in sorted(module.__all__):
            yield describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in (fb.Dataset, fb.Loader, type(loader([1]).stats())):
        for name, value in sorted(vars(kind).items()):
            if not name.startswith("_"):
                yield describe(f"{kind.__name__}.{name}", value)
    yield f"stats: {' '.join(loader([1]).stats())}"
    yield from commands("forebay", typer.main.get_command(app))


def commands(name, command):
    yield " ".join([name, *sorted(flag for each in command.params for flag in each.opts)])
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", inner)


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_a_cache_entry_of_format_1_keeps_its_name_and_bytes(store, cache_dir):
    (data,) = blobs(store.root / "data", 1).values()
    read("s3://data")
    (entry,) = [path for path in entries(cache_dir) if path.name.endswith("-0-1000")]
    status = (store.root / "data" / "0000.bin").stat()
    version = f"{status.st_mtime_ns:016x}{status.st_size:016x}"
    assert entry.parts[-4:] == ("v1", "entries", entry.name[:2], entry.name)
    identity = f"{store.url}/data/0000.bin\0{len(data)}\0{version}"
    assert entry.name == f"{xxhash.xxh3_128_hexdigest(identity.encode())}-0-1000"
    checksum = xxhash.xxh3_64_intdigest(entry.name.encode() + data)
    assert entry.read_bytes() == data + b"forebay1" + struct.pack("<QQ", 1000, checksum)
