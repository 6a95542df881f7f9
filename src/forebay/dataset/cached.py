"""The step that keeps what the steps before it make, one entry a sample, in the machine's cache."""

import io
import pickle
import struct
import time
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from forebay._errors import ForebayError
from forebay.cache.cache import POLL_S
from forebay.dataset.samples import Context, Loose, Samples, items
from forebay.dataset.step import Step, run_steps, spans_needed
from forebay.formats.base import Column, Columns, Stored
from forebay.storage.files import Span

FORMAT = 1  # Raise it when entries change, or when a built-in step gives other values.
CLAIMED_AT_ONCE = 8  # Few, so that jobs that want the same batch share its work.
_ALIGNMENT = 16
_COUNT = struct.Struct("<Q")


class Cached(Step):
    """Runs `steps` only for the samples that are not in the cache."""

    def __init__(self, steps: Sequence[Step], name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f'cache takes a name such as "v1", not {name!r}.')
        for step in steps:
            if step.random:
                raise ForebayError(
                    f"{step!r} is random, and cache() would repeat one draw in every epoch. Cache "
                    "first: decode(image=fb.Resize(256)).cache().decode(image=fb.RandomCrop(224))."
                )
            if name is None and step.stage == "function" and not isinstance(step, Cached):
                raise ForebayError(
                    f"cache() cannot tell when your function in {step!r} changes. Give it a name, "
                    'as in cache("v1"), and change the name whenever you change the function.'
                )
        self._steps, self._name = tuple(steps), name
        self.stage = "function" if any(step.stage == "function" for step in steps) else "decode"
        described = [getattr(step, "signature", None) or repr(step) for step in steps]
        self.signature = xxhash.xxh3_128_hexdigest(ascii((FORMAT, name, described)))

    def __repr__(self) -> str:
        own = "cache()" if self._name is None else f"cache({self._name!r})"
        return ".".join([*map(repr, self._steps), own])

    def columns(self, before: list[str]) -> list[str] | None:
        columns: list[str] | None = before
        for step in self._steps:
            columns = None if columns is None else step.columns(columns)
        return columns

    def needs(self, samples: Samples, context: Context) -> list[Span]:
        if all(span.file.place.local for span in samples.spans()):
            return []
        names, cache = self._identify(samples)[0], context.session.cache
        missing = [at for at, name in enumerate(names) if not cache.has(name)]
        return spans_needed(self._steps, samples.take(np.array(missing, np.int64)), context)

    def __call__(self, samples: Samples, context: Context) -> Samples:
        names, keys = self._identify(samples)
        found: dict[int, Columns | Loose] = {}
        if missing := _look_up(range(len(samples)), names, found, context):
            # With keys of their own, so that it does not matter which epoch or job made an entry.
            fresh = replace(samples, keys=np.array(keys, np.uint64), places=np.arange(len(samples)))
            self._fill(fresh, missing, names, found, context)
        if len(found) < len(samples):
            samples = samples.take(np.array(sorted(found), np.int64))
        return samples.holding(_join([found[at] for at in sorted(found)])) if found else samples

    def _identify(self, samples: Samples) -> tuple[list[str], list[int]]:
        """Each sample's entry, and a key that owes nothing to where its file is.

        Both cover the values that go in, since `label` and `path` change while a file does not.
        """
        origins, values = samples.origins, samples.values
        columns = {"": values} if isinstance(values, Loose) else values
        kinds = [(name, str(getattr(column, "dtype", ""))) for name, column in columns.items()]
        stored = [column for column in columns.values() if isinstance(column, Stored)]
        plain = [items(column) for column in columns.values() if not isinstance(column, Stored)]
        rows = [-1] * len(samples) if origins.rows is None else origins.rows.tolist()
        hasher = xxhash.xxh3_128()
        pickler = pickle.Pickler(SimpleNamespace(write=hasher.update), 4)
        pickler.fast = True  # Equal values then give equal bytes, whichever objects they share.
        names, keys = [], []
        for at, which in enumerate(origins.which.tolist()):
            hasher.reset()
            pickler.dump((kinds, rows[at], [column[at] for column in plain]))
            keys.append(hasher.intdigest() >> 64)
            spans = [span and span.entry for span in (column[at] for column in stored)]
            pickler.dump((self.signature, origins.all[which].entry, spans))
            names.append(f"{origins.all[which].entry[:32] or self.signature}-{hasher.hexdigest()}")
        return names, keys

    def _fill(
        self,
        samples: Samples,
        missing: list[int],
        names: list[str],
        found: dict[int, Columns | Loose],
        context: Context,
    ) -> None:
        cache, since = context.session.cache, time.monotonic()
        size = sum(span.size for span in samples.spans()) * CLAIMED_AT_ONCE // len(samples)
        while missing:
            mine: list[int] = []
            for at in missing:
                if len(mine) < CLAIMED_AT_ONCE and cache.claim(names[at]):
                    mine.append(at)
            if not mine and not cache.waited_enough(since, size):
                time.sleep(POLL_S)
                continue
            mine = mine or missing
            try:
                if still := _look_up(mine, names, found, context):
                    made = run_steps(self._steps, samples.take(np.array(still, np.int64)), context)
                    made = made.loaded(context)
                    for number, at in enumerate(made.places.tolist()):
                        found[at] = made.take(slice(number, number + 1)).values
                        cache.write(names[at], _pack(found[at], samples.origins.name(at)))
            finally:
                for at in mine:
                    cache.unclaim(names[at])
            missing, since = [at for at in missing if at not in mine], time.monotonic()


def _look_up(
    wanted: Sequence[int], names: list[str], found: dict[int, Columns | Loose], context: Context
) -> list[int]:
    """Add what the cache has to `found`, and return the rest."""
    cache = context.session.cache
    for at in wanted:
        if (data := cache.read(names[at])) is not None:
            found[at] = _unpack(data)
    return [at for at in wanted if at not in found]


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
        return np.ma.concatenate(arrays)  # type: ignore[no-any-return]
    order = np.argsort([-stride for stride in arrays[0].strides[1:]], kind="stable") + 1
    joined = np.concatenate([part.transpose(0, *order) for part in arrays])  # Keeps channels last.
    return joined.transpose(0, *np.argsort(order) + 1)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Keep an image channels-last, and out of the pickle, where it would be copied twice."""
        if type(value) is not np.ndarray or value.ndim < 3 or value.flags.c_contiguous:
            return NotImplemented
        order = np.argsort([-stride for stride in value.strides], kind="stable")
        stored = np.ascontiguousarray(value.transpose(order))
        return np.ndarray.transpose, (stored, np.argsort(order).tolist())


def _pack(values: Columns | Loose, name: str) -> list[bytes | memoryview]:
    """The number of parts and their sizes, then the parts: a pickle and its arrays' memory."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    try:
        _Packer(stream, 5, buffer_callback=buffers.append).dump(values)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ForebayError(
            f"cache() cannot store {name}: {error}. Return arrays and plain values before it."
        ) from error
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    return [piece for part in (sizes, *parts) for piece in (part, bytes(-len(part) % _ALIGNMENT))]


def _unpack(data: bytes) -> Columns | Loose:
    (count,) = _COUNT.unpack_from(data)
    memory, parts, end = memoryview(bytearray(data)), [], _COUNT.size * (count + 1)  # Writable.
    for size in struct.unpack_from(f"<{count}Q", data, _COUNT.size):
        start = end + -end % _ALIGNMENT
        parts.append(memory[start : (end := start + size)])
    return pickle.loads(parts[0], buffers=parts[1:])  # type: ignore[no-any-return]
