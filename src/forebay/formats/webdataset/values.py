"""How a field's ending says to decode it."""

import io
import json
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from forebay._errors import FormatError
from forebay.formats.expansion import check_expansion
from forebay.storage.compression import inflate

Decoder = Callable[[bytes], Any]

INTEGERS = ("cls", "cls2", "index", "inx", "id")
LONGEST_INTEGER = 64  # The most bytes of an integer field, with the space around it.


def is_integer(field: str) -> bool:
    return field.rpartition(".")[2] in INTEGERS


def integer(data: memoryview) -> int | None:
    """The integer in a field, or None if it holds none that fits in 64 bits."""
    try:
        value = int(bytes(data).decode("utf-8-sig"))
    except ValueError:
        return None
    return value if -(2**63) <= value < 2**63 else None


def parser(field: str, allow_pickle: bool) -> Callable[[bytes | None], Any] | None:
    """The function that decodes a field, or None for a field that stays as it is."""
    ending = field.removesuffix(".gz").rpartition(".")[2]
    zipped = field.endswith(".gz")
    decode = _DECODERS.get(ending)
    if ending in INTEGERS:  # Those that hold integers were read with the headers, unless zipped.
        decode = int if zipped else bytes.decode
    elif ending in ("npy", "npz"):
        decode = partial(_arrays, allow_pickle)
    elif allow_pickle:
        decode = _PICKLES.get(ending, decode)
    return partial(_parse, decode, zipped) if decode or zipped else None


def _parse(decode: Decoder | None, zipped: bool, data: object) -> Any:
    if not isinstance(data, bytes):  # The sample lacks the field.
        return data
    try:
        data = inflate(data, "gzip", "the member") if zipped else data
        return data if decode is None else decode(data)
    except FormatError as error:  # It is one bad sample, not a bad file.
        raise ValueError(str(error).partition(". ")[0]) from None


def _arrays(allow_pickle: bool, data: bytes) -> Any:
    found = np.load(io.BytesIO(data), allow_pickle=allow_pickle)
    if not isinstance(found, np.lib.npyio.NpzFile):
        return found
    members = found.zip.infolist() if found.zip else []
    check_expansion("the member", len(data), sum(member.file_size for member in members))
    return dict(found)


def _torch(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), json.loads),
}
_PICKLES: dict[str, Decoder] = {
    **dict.fromkeys(("pkl", "pickle", "pyd"), pickle.loads),
    "pth": _torch,
}
