"""What a step is, and the one function that runs steps, in any thread or process."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, ClassVar

from forebay._errors import SampleError
from forebay.formats.base import Stored
from forebay.formats.columns.recoding import Numbering, Scaling
from forebay.samples.samples import Context, Samples
from forebay.storage.files import Span

SKIP_ADVICE = 'Replace the file, or pass on_error="skip" to Loader to train without it.'


class Step:
    """Changes what is in samples. It is pickled to the workers once, and its `repr` is shown.

    The plan knows a step only by what it declares here.
    """

    stored_name: ClassVar[str]  # Its name in the names of cache entries. Never change it.
    reads: Sequence[str] | None = None  # The columns that it looks at. None means all.
    writes: Sequence[str] | None = None  # The columns that it changes. None means any.
    bulk = False  # Whether it is vectorised, and so runs in a thread, on many batches at once.
    stage = "decode"  # Where its time counts in `Loader.stats()`: "decode" or "function".
    random = False  # Whether it is known to draw from the samples' keys.
    keeps_results = False  # Whether it is `cache()`.
    attaches = False  # Whether it adds files to the samples, or holds a step that does.
    loads_all = False  # Whether it reads all bytes that are still in files, as it passes them on.
    follows_images = False  # Whether it moves annotations, for which it needs no image's pixels.
    stands_for = 1  # How many of the user's calls it stands for, which decides later draws.

    @property
    def categories(self) -> dict[str, Sequence[Any]]:
        """For each column of numbers that it makes, the value that each number stands for."""
        return {}

    def __call__(self, samples: Samples, context: Context) -> Samples:
        raise NotImplementedError

    def columns(self, before: list[str]) -> list[str] | None:
        """The columns after this step, or None if only running it can tell."""
        return before

    def touches(self, column: str) -> bool:
        """Whether it may look at this column or change it."""
        return self.reads is None or self.writes is None or column in (*self.reads, *self.writes)

    def narrowed_to(self, wanted: Set[str]) -> "Step | None":
        """What to run in its place where only these columns are used later. None for nothing."""
        return self if self.writes is None or wanted & set(self.writes) else None

    def columns_needed(self, wanted: Set[str] | None) -> Set[str] | None:
        """The columns that it must be given, so that it can give these. None means all."""
        if wanted is None or self.reads is None or self.writes is None:
            return None
        return wanted - set(self.writes) | set(self.reads)

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        """The bytes that it will read of these stored samples. They are only a hint."""
        return samples.spans(self.reads)

    def heads_to_fetch(self, samples: Samples) -> list[Span]:
        """The bytes that `spans_to_fetch` will itself have to read. They too are only a hint."""
        return []

    def functions(self) -> Sequence[object]:
        """The user's code that it calls. Finding that lists no files."""
        return ()

    def located(self, samples: Samples, context: Context) -> Samples:
        """These stored samples, with a note of the files that it will attach to them."""
        return samples

    def file_versions(self, samples: Samples) -> list[str]:
        """If it `attaches`: for each located sample, a text that changes when its files do."""
        raise NotImplementedError

    def untouched(self, samples: Samples) -> Samples | None:
        """What later steps get unchanged of these stored samples, or None if that is unknown."""
        if self.reads is None or self.writes is None:
            return None
        return samples.without([*self.reads, *self.writes])

    def recodings(self) -> Mapping[str, Numbering | Scaling]:
        """The changes to stored columns that a table could make for it, as blocks are decoded."""
        return {}

    def after_recoding(self, columns: Sequence[str]) -> Sequence["Step"]:
        """What is left to run once the table has changed these columns."""
        raise NotImplementedError

    def expanded(self) -> tuple["Step", ...]:
        """The steps that a plan runs for it. They may depend on what the user has changed."""
        return (self,)

    def placed_after(self, steps: Sequence["Step"]) -> tuple["Step", ...]:
        """What to run where this is the user's first step, and these are the source's own."""
        return (*steps, self)


def never_skipped(message: str) -> SampleError:
    """For a sound file that needs an option. Skipping all such files would bias the data."""
    error = SampleError(message)
    error.skippable = False  # type: ignore[attr-defined]
    return error


def name_value(samples: Samples, column: str, at: int) -> str:
    """One sample's value in a column, as a message names it."""
    where = samples.origins.name(at)
    columns = samples.columns("decode")
    span = columns[column][at] if isinstance(columns.get(column), Stored) else None
    if isinstance(span, Span) and span.size == span.file.size and span.file.url not in where:
        return f"{span.file.url}, the {column!r} of {where}"
    if "__key__" in columns:  # A member of a WebDataset shard.
        return f"{columns['__key__'][at]}.{column} in {where}"
    return where if column == "image" else f"{column!r} of {where}"


def pruned(steps: Sequence[Step]) -> tuple[tuple[Step, ...], Set[str] | None]:
    """The steps that the last one's result depends on, and the columns that they must be given."""
    kept: list[Step] = []
    wanted: Set[str] | None = None
    for given in reversed(steps):
        if (step := given if wanted is None else given.narrowed_to(wanted)) is not None:
            kept.insert(0, step)
            wanted = step.columns_needed(wanted)
    return tuple(kept), wanted


def all_within(steps: object) -> Iterator[Step]:
    """These steps, and those inside them, as in a joined or a cached dataset."""
    if isinstance(steps, Step):
        yield steps
        yield from all_within(tuple(vars(steps).values()))
    elif isinstance(steps, tuple):
        for step in steps:
            yield from all_within(step)


def columns_after(steps: Sequence[Step], columns: list[str] | None) -> list[str] | None:
    for step in steps:
        columns = None if columns is None else step.columns(columns)
    return columns


def expanded(steps: Sequence[Step]) -> list[Step]:
    return [each for step in steps for each in step.expanded()]


def chain(own: Sequence[Step], users: Sequence[Step]) -> tuple[Step, ...]:
    """A source's own steps, then the user's."""
    users = expanded(users)
    return (*users[0].placed_after(own), *users[1:]) if users else tuple(own)


def steps_that_make(steps: Sequence[Step], columns: Sequence[str]) -> tuple[Step, ...]:
    """The steps up to the last one that may change any of these columns."""
    kept = list(steps)
    while kept and (written := kept[-1].writes) is not None and not set(written) & set(columns):
        kept.pop()
    return tuple(kept)


def run_steps(steps: Sequence[Step], samples: Samples, context: Context) -> Samples:
    for step in steps:
        if len(samples):
            samples = step(samples, context)
    return samples


def categories_after(
    steps: Sequence[Step], categories: dict[str, Sequence[Any]]
) -> dict[str, Sequence[Any]]:
    for step in steps:
        categories = categories | step.categories
    return categories


def any_attaches(steps: Sequence[Step]) -> bool:
    return any(step.attaches for step in steps)


def located(steps: Sequence[Step], samples: Samples, context: Context) -> Samples:
    """The stored samples, with notes of the files to attach, as far as stored columns name them."""
    left: Samples | None = samples
    for at, step in enumerate(steps):
        if left is None or not any_attaches(steps[at:]):
            break
        found = step.located(left, context)
        samples = found if left is samples else replace(samples, notes=found.notes)
        left = step.untouched(found) if any_attaches(steps[at + 1 :]) else None
    return samples


def untouched_by(steps: Sequence[Step], samples: Samples) -> Samples | None:
    """The columns in memory that all of these steps leave as they are."""
    for step in steps:
        if (left := step.untouched(samples)) is None:
            return None
        samples = left
    columns = samples.columns("attach")
    return samples.without([name for name in columns if isinstance(columns[name], Stored)])


def file_versions(steps: Sequence[Step], samples: Samples) -> list[str]:
    each = [step.file_versions(samples) for step in steps if step.attaches]
    return list(map(" ".join, zip(*each, strict=True))) if each else [""] * len(samples)


def spans_needed(steps: Sequence[Step], samples: Samples, context: Context) -> list[Span]:
    """The bytes to fetch ahead. Each step is asked about the columns that reach it unchanged."""
    spans = []
    samples = located(steps, samples, context)
    for at, step in enumerate(steps):
        spans += step.spans_to_fetch(samples, context)
        if step.loads_all and not any_attaches(steps[at + 1 :]):
            return spans
        if (left := step.untouched(samples)) is None:
            return spans
        samples = left
    return spans + samples.spans()
