"""What the tests of the three formats share."""

import gzip
import json
import shutil
import struct

import numpy as np

import forebay as fb
from tests.formats.converted.samples import FILES


def same(found, expected):
    """Equal in type and value, all the way down."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            same(found[key], value)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            same(*pair)
    else:
        assert found == expected


def holds(dataset, sample, rows):
    same(list(dataset), [sample(i) for i in range(rows)])
    assert len(dataset) == rows
    same(dataset[rows - 1], sample(rows - 1))


def batches(dataset, batch_size=4, **options):
    with fb.Loader(dataset, batch_size, output="numpy", **{"num_workers": 0} | options) as loader:
        return list(loader)


def copy(name, folder):
    """A copy of a fixture in `folder`."""
    target = folder / name.replace("/", "-")
    if name.startswith("beton"):
        folder.mkdir(exist_ok=True)
        target.write_bytes(gzip.decompress((FILES / f"{name}.gz").read_bytes()))
        return target
    return shutil.copytree(FILES / name, target)


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def patch(path, at, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, at, *values)
    path.write_bytes(data)


def blob(i, size):
    """Bytes that do not compress, of up to twice `size`."""
    rng = np.random.default_rng(i)
    return rng.bytes(int(rng.integers(2 * size)))


def pack(items):
    """A shard as both formats lay it out."""
    offsets = 4 * len(items) + 8 + np.cumsum([0, *map(len, items)])
    return np.array([len(items), *offsets], "<u4").tobytes() + b"".join(items)


def survives_damage(read, path, tries=40):
    """Whatever bytes are changed, the result is samples or one of Forebay's own errors."""
    sound, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    places = np.flatnonzero(np.frombuffer(sound, np.uint8))
    for _ in range(tries):
        data = bytearray(sound)
        for at in rng.choice(places, 3) + rng.integers(0, 2, 3):
            data[at % len(data)] = rng.integers(256)
        path.unlink()
        path.write_bytes(data)
        try:
            list(read())
        except (fb.FormatError, fb.SampleError):
            refused += 1
    assert refused
