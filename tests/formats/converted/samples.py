"""The samples in the fixtures. Each function gives row `i` as Forebay should read it back."""

import io
from decimal import Decimal
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

FILES = Path(__file__).parent / "files"
ROWS = 7
PLAIN_ROWS = 300  # More than one of LitData's groups of 256.
EARLY_LITDATA = ("0.2.16", "0.2.30")  # Each laid its files out a little otherwise.
NUMBERS = [f"{kind}int{bits}" for kind in ("u", "") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]


def pixels(i, bands=3):
    """A smooth picture, as (H, W, C), whose size depends on `i`."""
    y, x, band = np.ogrid[: 8 + i % 3, : 10 + i % 4, :bands]
    return (20 + 4 * x + 3 * y + 30 * band + 5 * (i % 9)).astype(np.uint8)


def planes(i, bands=3):
    return pixels(i, bands).transpose(2, 0, 1)


@cache
def picture(i, extension):
    """An image file. It is kept with the fixtures, since encoders change between versions."""
    path = FILES / "pictures" / f"{i % 3}.{extension}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(i % 3)).save(path, optimize=True)
    return path.read_bytes()


def opened(data):
    return Image.open(io.BytesIO(data))


def tree(i):
    return {"id": i, "tags": ["é", None, i / 4][: i % 4], "more": {"ok": i % 2 == 0}}


def small(i):
    return {"id": i, "text": "猫" * i, "blob": bytes(range(i))}


def extreme(name, i):
    dtype = np.dtype(name)
    return dtype.type(i / 4 - 1 if dtype.kind == "f" else np.iinfo(dtype).max - i).item()


def mds(i):
    return {name: extreme(name, i) for name in NUMBERS} | {
        "int": -i * 10**12,
        "bytes": bytes(range(i)),
        "str": "naïve " * i,
        "str_int": 10**30 + i,
        "str_float": i / 7,
        "str_decimal": Decimal(f"{i}.10"),
        "json": tree(i),
        "jpeg": picture(i, "jpg"),
        "png": picture(i, "png"),
        "pil": planes(i, (3, 1, 4)[i % 3]),
        "jpeg_array": [picture(i + k, "jpg") for k in range(1 + i % 2)],
        "list[jpeg]": [picture(i, "jpg")] * (i % 2),
        "list[png]": [picture(i, "png")] * (i % 3),
        "list[pil]": [planes(i), planes(i + 1)],
        "ndarray": np.arange(2 * i + 2).reshape(2, -1).astype(NUMBERS[i * 3 % 11]),
        "ndarray:int16": np.arange(300 if i == 2 else i + 1, dtype=np.int16),
        "ndarray:float32:2,3": np.arange(6, dtype=np.float32).reshape(2, 3) + i,
    }


def pickled(i):
    return {"id": i, "thing": frozenset({i, "a"})}


def litdata(i):
    return {
        "id": i,
        "float": i / 7,
        "bool": i % 2 == 0,
        "str": "naïve " * i,
        "bytes": bytes(range(i)),
        "jpeg": picture(i, "jpg"),
        "png": picture(i, "png"),
        "jpegs": [picture(i, "jpg"), picture(i + 1, "jpg")],
        "pil": planes(i),
        "numpy": np.arange(2 * i + 2, dtype=np.int16).reshape(2, -1),
        "vector": np.arange(3, dtype=np.float32) + i,
        "tensor": np.arange(6, dtype=np.float64).reshape(3, 2) - i,
        "tokens": np.arange(i + 1, dtype=np.int32),
        "words": ["a", "é"][: i % 3],
        "integers": [i, -(2**40)],
        "floats": [i / 3, 0.5],
        "flags": [True, i > 2],
        "records": [{"n": i, "x": 0.5, "s": "é", "b": True, "none": None}] * 2,
        "trees": [tree(i), [1, "two"]],
        "nested": {"pair": (i, "x" * i), "array": np.full(2, i, np.uint8)},
    }


def pair(i):
    return {"field0": picture(i, "png"), "field1": i}


def framed(i):
    return {"id": i, "x": np.full(2, i, np.int16)}


def plain(i):
    """Only the last chunk has a value in `late`."""
    return {
        "id": i,
        "text": f"row {i}",
        "blob": bytes([i % 256]) * (i % 3),
        "score": i / 2,
        "even": i % 2 == 0,
        "list": list(range(i % 3)),
        "struct": {"a": i, "b": "b"},
        "late": "now" if i == PLAIN_ROWS - 1 else None,
    }


def early(i):
    """The codes of the last three types have changed since."""
    kinds = ("float32", "complex64", "complex128", "bool")
    row = np.arange(i, i + 4) % 3
    return {"id": i, "text": "é" * i, "tensor": row.reshape(2, 2)} | {
        f"{kind} {len(shape)}": row.astype(kind).reshape(shape)
        for kind in kinds
        for shape in ([4], [2, 2])
    }


def tokens(i):
    return np.arange(100 * i, 100 * i + 5 + i, dtype=np.uint16)


def beton(i):
    return {
        "raw": planes(i),
        "bytes": bytes(range(i + 1)),
        "int": -i * 10**12,
        "float": i / 7,
        "json": tree(i),
        "array": np.arange(6, dtype=np.int16).reshape(2, 3) + i,
        "a_sixteen_letter": np.arange(3, dtype=np.float32) - i,
    }
