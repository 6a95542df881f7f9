"""What a value step is, and the one function that runs steps, in any thread or process."""

from collections.abc import Sequence

from forebay.samples.samples import Context, Samples
from forebay.storage.files import Span

SKIP_ADVICE = 'Replace the file, or pass on_error="skip" to Loader to train without it.'


class Step:
    """Changes what is in samples. It is pickled to the workers once, and its `repr` is shown."""

    bulk = False  # Whether it is vectorised, so that a thread can do many batches in one call.
    stage = "decode"  # Where its time counts in `Loader.stats()`: "decode" or "function".
    random = False  # Whether it is known to draw from the samples' keys.

    @property
    def writes(self) -> Sequence[str] | None:
        """The columns that it changes, where it is known to leave the others as they are."""
        return None

    def __call__(self, samples: Samples, context: Context) -> Samples:
        raise NotImplementedError

    def needs(self, samples: Samples, context: Context) -> list[Span]:
        """The bytes to fetch ahead when this is the first step. They are only a hint."""
        return samples.spans()

    def columns(self, before: list[str]) -> list[str] | None:
        """The columns after this step, or None if only running it can tell."""
        return before

    def following(self, steps: Sequence["Step"]) -> tuple["Step", ...]:
        """What to run where this is the user's first step, and these are the source's own."""
        return (*steps, self)


def chain(own: Sequence[Step], users: Sequence[Step]) -> tuple[Step, ...]:
    """A source's own steps, then the user's."""
    return (*users[0].following(own), *users[1:]) if users else tuple(own)


def steps_behind(steps: Sequence[Step], columns: Sequence[str]) -> tuple[Step, ...]:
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


def spans_needed(steps: Sequence[Step], samples: Samples, context: Context) -> list[Span]:
    return steps[0].needs(samples, context) if steps else samples.spans()
