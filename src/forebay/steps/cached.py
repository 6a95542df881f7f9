"""The step that keeps what the steps before it make, one entry a sample, in the machine's cache."""

import io
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay.cache.cache import EntryKey, Parts
from forebay.cache.packs import NEIGHBOURS
from forebay.formats.base import Column, Columns, Stored
from forebay.samples.samples import Context, Loose, Samples, items
from forebay.steps.randomness import RepeatCheck
from forebay.steps.signatures import Digest, describe
from forebay.steps.step import Step, run_steps, spans_needed
from forebay.storage.files import ID_BYTES, Span
from forebay.usercode.fingerprints import Fingerprint

FORMAT = 1  # Raise it when entries change, or when a built-in step gives other values.
# Entries of other files have a mark in their names. Those without it may hold a deep image that was
# scaled by its own values.
_EIGHT_BITS = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")
# What was decoded from other files has a mark too. Without it, it may be one channel of a TIFF.
_NEVER_TIFF = (*_EIGHT_BITS, ".png")
# The module and class that earlier entries name. This is stored text, and must not follow a move.
_EARLIER_LOOSE = ("forebay", "dataset", "samples", "Loose")
_ALIGNMENT = 16
_COUNT = struct.Struct("<Q")


class Cached(Step):
    """Runs `steps` only for the samples that are not in the cache."""

    def __init__(self, steps: Sequence[Step], name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise UsageError(f'cache takes a name such as "v1", not {name!r}.')
        for step in steps:
            if step.random:
                raise UsageError(
                    f"{step!r} is random, and cache() would repeat one draw in every epoch. Cache "
                    "first: decode(image=fb.Resize(256)).cache().decode(image=fb.RandomCrop(224))."
                )
            if name is None and step.stage == "function" and not isinstance(step, Cached):
                raise UsageError(
                    f"cache() cannot see the files or services that your function in {step!r} "
                    'reads. Give it a name, as in cache("v1"), and change it when they change.'
                )
        self._steps = tuple(steps)
        self._name = name
        self._fingerprint = Fingerprint()
        self._check = RepeatCheck()
        self.stage = "function" if any(step.stage == "function" for step in steps) else "decode"
        described = ascii((FORMAT, name, describe(steps)))
        self.signature = xxhash.xxh3_128_hexdigest(described.encode())
        inner = [step for step in steps if isinstance(step, Cached)]
        self._decodes: bool = "('Decode'," in described or any(step._decodes for step in inner)

    def following(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        self._fingerprint.look_closely()
        return (self._after(steps),)

    def _after(self, steps: Sequence[Step]) -> "Cached":
        """With a source's own steps inside, so that their work is saved too."""
        if not steps:
            return self
        if self._steps and isinstance(inner := self._steps[0], Cached):
            whole = Cached((inner._after(steps), *self._steps[1:]), self._name)
        else:
            whole = Cached((*steps, *self._steps), self._name)
        whole._fingerprint = self._fingerprint  # It remembers the large values that it has hashed.
        whole._check = self._check
        return whole

    @property
    def writes(self) -> Sequence[str] | None:
        written = [step.writes for step in self._steps]
        return None if None in written else [name for names in written for name in names or ()]

    def __repr__(self) -> str:
        own = "cache()" if self._name is None else f"cache({self._name!r})"
        return ".".join([*map(repr, self._steps), own])

    def columns(self, before: list[str]) -> list[str] | None:
        columns: list[str] | None = before
        for step in self._steps:
            columns = None if columns is None else step.columns(columns)
        return columns

    def needs(self, samples: Samples, context: Context) -> list[Span]:
        if all(span.file.place.local for span in _spans(samples)):
            return []
        missing = context.session.cache.lacking(
            self._identify(samples, self._fingerprint.latest)[0]
        )
        if not missing:
            return []
        return spans_needed(self._steps, samples.take(np.array(missing, np.int64)), context)

    def __call__(self, samples: Samples, context: Context) -> Samples:
        entries, keys = self._identify(samples, self._fingerprint.of)
        # With keys of their own, so that it does not matter which epoch or job made an entry.
        fresh = replace(samples, keys=np.array(keys, np.uint64), places=np.arange(len(samples)))

        def fill(missing: list[int]) -> Iterator[tuple[int, Columns | Loose, Parts]]:
            made = self._make(fresh.take(np.array(missing, np.int64)), context)
            for number, at in enumerate(made.places.tolist()):
                values = made.take(slice(number, number + 1)).values
                yield at, values, _pack(values, fresh.origins.name(at))

        found = context.session.cache.get_or_fill_many(
            entries, _unpack, fill, lambda: sum(span.size for span in _spans(fresh))
        )
        if len(found) < len(samples):
            samples = samples.take(np.array(sorted(found), np.int64))
        values = _join([found[at] for at in sorted(found)]) if found else Loose()
        return Samples(values, samples.keys, samples.places, samples.origins)

    def _identify(
        self, samples: Samples, fingerprint: Callable[[object], str]
    ) -> tuple[list[EntryKey], list[int]]:
        """Each sample's entry, and a key that owes nothing to where its file is.

        Both cover the values that go in, since `label` and `path` change while a file does not.
        """
        signature = self.signature
        if self.stage == "function":
            signature = xxhash.xxh3_128_hexdigest((signature + fingerprint(self._steps)).encode())
        origins = samples.origins
        digest = Digest()
        entries = []
        keys = []
        rows = [-1] * len(samples) if origins.rows is None else origins.rows.tolist()
        each = zip(origins.which.tolist(), rows, _inputs(samples), strict=True)
        for which, row, (values, spans) in each:
            digest.hash.reset()
            digest.dump((row, values))
            keys.append(digest.hash.intdigest() >> 64)
            digest.dump((signature, entry := origins.all[which].entry, spans))
            file = origins.all[which].text.lower()
            if not file.endswith(_EIGHT_BITS):
                digest.dump("one scale")
            if self._decodes and not file.endswith(_NEVER_TIFF):
                digest.dump("all channels")
            file_id = entry[: 2 * ID_BYTES] or signature
            pack = None
            if row >= 0:  # Neighbouring rows share a pack. A whole file has no neighbours.
                neighbours = f"{signature} {entry} {row // NEIGHBOURS}".encode()
                pack = f"{file_id}-pack1-{xxhash.xxh3_128_hexdigest(neighbours)}"
            entries.append(EntryKey(f"{file_id}-{digest.hash.hexdigest()}", pack))
        return entries, keys

    def _make(self, samples: Samples, context: Context) -> Samples:
        if self.stage != "function":
            return run_steps(self._steps, samples, context).loaded(context)
        with self._fingerprint.running():
            return self._check.run(self._steps, samples, context)


def _parts(samples: Samples) -> list[tuple[int, Samples]]:
    """Joined datasets' samples are still apart, each with its dataset's number."""
    return getattr(samples, "parts", [])


def _spans(samples: Samples) -> list[Span]:
    return samples.spans() + [span for _, part in _parts(samples) for span in _spans(part)]


def _inputs(samples: Samples) -> Iterator[tuple[object, object]]:
    """For each sample, the values that it has, and where those are that it has yet to read."""
    if parts := _parts(samples):
        found = {
            place: ((number, values), spans)
            for number, part in parts
            for place, (values, spans) in zip(part.places.tolist(), _inputs(part), strict=True)
        }
        return (found[at] for at in range(len(samples)))
    columns = {"": samples.values} if isinstance(samples.values, Loose) else samples.values
    kinds = ascii([(name, getattr(column, "dtype", None)) for name, column in columns.items()])
    stored = [column for column in columns.values() if isinstance(column, Stored)]
    plain = [items(column) for column in columns.values() if not isinstance(column, Stored)]
    return (
        (
            (kinds, [column[at] for column in plain]),
            [getattr(column[at], "entry", column[at]) for column in stored],
        )
        for at in range(len(samples))
    )


def _join(parts: list[Columns | Loose]) -> Columns | Loose:
    """Samples' values side by side, with the types that the steps gave them."""
    tables = [part for part in parts if not isinstance(part, Loose)]
    if len(tables) == len(parts) and all(part.keys() == tables[0].keys() for part in tables):
        return {name: _join_column([part[name] for part in tables]) for name in tables[0]}
    return Loose(
        part[0] if isinstance(part, Loose) else {name: items(one)[0] for name, one in part.items()}
        for part in parts
    )


def _join_column(parts: list[Column]) -> Column:
    if all(type(part) is list for part in parts):
        return [part[0] for part in parts]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({(part.shape, part.dtype) for part in arrays}) > 1:
        return Loose(items(part)[0] for part in parts)
    if any(isinstance(part, np.ma.MaskedArray) for part in arrays):
        return np.ma.concatenate(arrays)  # type: ignore[no-any-return, no-untyped-call]
    order = np.argsort([-stride for stride in arrays[0].strides[1:]], kind="stable") + 1
    joined = np.concatenate([part.transpose(0, *order) for part in arrays])  # Keeps channels last.
    return joined.transpose(0, *np.argsort(order) + 1)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Keep an image channels-last. NumPy's own way is also five times as slow to load."""
        if type(value) is not np.ndarray or value.dtype.kind not in "biuf" or not value.size:
            return NotImplemented
        order = np.argsort([-stride for stride in value.strides], kind="stable")
        stored = value.transpose(order).copy()
        memory = stored.data
        strides = stored.transpose(np.argsort(order)).strides
        return np.ndarray, (value.shape, value.dtype.str, pickle.PickleBuffer(memory), 0, strides)


def _pack(values: Columns | Loose, name: str) -> list[memoryview]:
    """The number of parts and their sizes, then the parts: a pickle and its arrays' memory."""
    stream = io.BytesIO()
    buffers = list[pickle.PickleBuffer]()
    try:
        _Packer(stream, 5, buffer_callback=buffers.append).dump(_without_our_types(values))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"cache() cannot store {name}: {error}. Return arrays and plain values before it."
        ) from error
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    parts.insert(0, memoryview(sizes))
    padded = ((part, memoryview(bytes(-len(part) % _ALIGNMENT))) for part in parts)
    return [piece for pair in padded for piece in pair]


def _unpack(memory: memoryview) -> Columns | Loose:
    (count,) = _COUNT.unpack_from(memory)
    parts = []
    end = _COUNT.size * (count + 1)
    for size in struct.unpack_from(f"<{count}Q", memory, _COUNT.size):
        start = end + -end % _ALIGNMENT
        parts.append(memory[start : (end := start + size)])
    stored = _Unpacker(io.BytesIO(parts[0]), buffers=parts[1:]).load()
    if not isinstance(stored, tuple):  # Earlier entries hold the values as they are.
        return stored  # type: ignore[no-any-return]
    columns, one_by_one = stored
    if one_by_one is None:
        return Loose(columns)
    return {name: Loose(each) if name in one_by_one else each for name, each in columns.items()}


def _without_our_types(values: Columns | Loose) -> tuple[Any, list[str] | None]:
    """Plain lists and dicts, and the names of the columns that were `Loose`, or None for all."""
    if isinstance(values, Loose):
        return list(values), None
    one_by_one = [name for name, column in values.items() if isinstance(column, Loose)]
    return values | {name: list(values[name]) for name in one_by_one}, one_by_one


class _Unpacker(pickle.Unpickler):
    """Reads entries, of which earlier ones name a class of Forebay's by its place of that time."""

    def find_class(self, module: str, name: str) -> Any:
        earlier = (*module.split("."), name) == _EARLIER_LOOSE
        return Loose if earlier else super().find_class(module, name)
