"""The step that keeps what the steps before it make, one entry a sample, in the machine's cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from forebay._errors import UsageError
from forebay.cache.cache import EntryKey
from forebay.cache.entries import Parts
from forebay.cache.packs import NEIGHBOURS
from forebay.formats.base import Stored
from forebay.samples.samples import Context, Loose, Samples, items
from forebay.steps.cached_values import CachedSample, join_values, pack_values, unpack_values
from forebay.steps.randomness import RepeatCheck
from forebay.steps.signatures import Digest, describe
from forebay.steps.step import (
    Step,
    any_attaches,
    categories_after,
    columns_after,
    expanded,
    file_versions,
    located,
    run_steps,
    spans_needed,
    untouched_by,
)
from forebay.storage.files import ID_BYTES, Span, total_size
from forebay.usercode.fingerprints import Fingerprint

FORMAT = 1  # Raise it when entries change, or when a built-in step gives other values.
# The entries of files with other endings have a mark in their names, so that earlier entries do not
# serve: those may hold an image of more than 8 bits that was scaled by its own values.
_EIGHT_BITS = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")
# The same, for earlier entries that may hold only one channel of a TIFF.
_NEVER_TIFF = (*_EIGHT_BITS, ".png")


class Cached(Step):
    """Runs `steps` only for the samples that are not in the cache."""

    stored_name = "Cached"
    keeps_results = True
    loads_all = True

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

    def placed_after(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        self._fingerprint.look_closely()
        return (self._after(steps),)

    def _after(self, steps: Sequence[Step]) -> "Cached":
        """This step with a source's own steps inside it, so that their work is saved too."""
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
    def writes(self) -> Sequence[str] | None:  # type: ignore[override]
        written = [step.writes for step in self._steps]
        return None if None in written else [name for names in written for name in names or ()]

    def __repr__(self) -> str:
        own = "cache()" if self._name is None else f"cache({self._name!r})"
        return ".".join([*map(repr, self._steps), own])

    def columns(self, before: list[str]) -> list[str] | None:
        return columns_after(self._steps, before)

    @property
    def inner(self) -> tuple[Step, ...]:
        return self._steps

    def around(self, steps: Sequence[Step]) -> "Cached":
        return Cached(steps, self._name)

    @property
    def categories(self) -> dict[str, Sequence[Any]]:
        return categories_after(self._steps, {})

    @property
    def attaches(self) -> bool:  # type: ignore[override]
        return any_attaches(self._steps)

    def located(self, samples: Samples, context: Context) -> Samples:
        return located(self._steps, samples, context)

    def file_versions(self, samples: Samples) -> list[str]:
        return file_versions(self._steps, samples)

    def untouched(self, samples: Samples) -> Samples | None:
        left = untouched_by(self._steps, samples)
        return left and replace(left, keys=samples.keys)

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        if not self.attaches and all(span.file.place.local for span in _spans(samples)):
            return []
        entries, _ = self._identify(samples, self._fingerprint.latest)
        if not (missing := context.session.cache.lacking(entries)):
            return []
        lacking = samples.take(np.array(missing, np.int64))
        return spans_needed(expanded(self._steps), lacking, context)

    def __call__(self, samples: Samples, context: Context) -> Samples:
        samples = self.located(samples, context)
        entries, keys = self._identify(samples, self._fingerprint.of)
        # The steps get seeds of the samples' own, so that any epoch or job makes the same entry.
        fresh = replace(samples, keys=np.array(keys, np.uint64), places=np.arange(len(samples)))

        def fill(missing: list[int]) -> Iterator[tuple[int, CachedSample, Parts]]:
            made = self._make(fresh.take(np.array(missing, np.int64)), context)
            for number, at in enumerate(made.places.tolist()):
                one = made.take(slice(number, number + 1))
                notes = {name: one.notes[name][0] for name in one.notes.keys() - fresh.notes.keys()}
                kept = CachedSample(one.values, notes)
                yield at, kept, pack_values(kept, fresh.origins.name(at))

        found = context.session.cache.get_or_fill_many(
            entries, unpack_values, fill, lambda: total_size(_spans(fresh))
        )
        if len(found) < len(samples):
            samples = samples.take(np.array(sorted(found), np.int64))
        each = [found[at] for at in sorted(found)]
        values = join_values([one.values for one in each]) if found else Loose()
        names = {name for one in each for name in one.notes}
        notes = {**samples.notes, **{name: [one.notes.get(name) for one in each] for name in names}}
        return Samples(values, samples.keys, samples.places, samples.origins, notes=notes)

    def _identify(
        self, samples: Samples, fingerprint: Callable[[object], str]
    ) -> tuple[list[EntryKey], list[int]]:
        """Each sample's entry, and a seed that does not depend on where its file is.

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
        attached = self.file_versions(samples)
        each = zip(origins.which.tolist(), rows, _inputs(samples), attached, strict=True)
        for which, row, (values, spans), versions in each:
            digest.hash.reset()
            digest.dump((row, values))
            keys.append(digest.hash.intdigest() >> 64)
            origin = origins.all[which]
            digest.dump((signature, origin.entry, spans))
            if versions:
                digest.dump(versions)
            file = origin.text.lower()
            if not file.endswith(_EIGHT_BITS):
                digest.dump("one scale")
            if self._decodes and not file.endswith(_NEVER_TIFF):
                digest.dump("all channels")
            file_id = origin.entry[: 2 * ID_BYTES] or signature
            pack = None
            if row >= 0:  # Neighbouring rows share a pack. A whole file has no neighbours.
                neighbours = f"{signature} {origin.entry} {row // NEIGHBOURS}".encode()
                pack = f"{file_id}-pack1-{xxhash.xxh3_128_hexdigest(neighbours)}"
            entries.append(EntryKey(f"{file_id}-{digest.hash.hexdigest()}", pack))
        return entries, keys

    def _make(self, samples: Samples, context: Context) -> Samples:
        steps = expanded(self._steps)
        if self.stage != "function":
            return run_steps(steps, samples, context).loaded(context)
        with self._fingerprint.running():
            return self._check.run(steps, samples, context)


def _parts(samples: Samples) -> list[tuple[int, Samples]]:
    """The samples of a concat or a mix by dataset, each with its number. Empty for others."""
    return getattr(samples, "parts", [])


def _spans(samples: Samples) -> list[Span]:
    return samples.spans() + [span for _, part in _parts(samples) for span in _spans(part)]


def _inputs(samples: Samples) -> Iterator[tuple[object, object]]:
    """For each sample, its values in memory, and the names of the spans that are yet to be read."""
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
