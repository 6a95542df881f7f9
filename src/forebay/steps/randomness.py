"""Find out whether users' functions are random, by watching what they draw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forebay._errors import UsageError
from forebay.order.hashing import derive, hash_each
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step, run_steps
from forebay.usercode.digests import digest_of
from forebay.usercode.seeding import Watch, watching

# The first samples that draw are made again this often in all, and each later one once.
FIRST_TRIALS = 64
_BEFORE_CACHE = (
    "and cache() would repeat one draw in every epoch. Put the random part after cache(). If one "
    "fixed draw is what you want, seed a generator inside the function, from the sample."
)


class RepeatCheck:
    """Runs steps whose results are to be kept, and raises if a draw changes those results.

    A draw alone proves nothing: a function may seed itself, and albumentations draws even for
    a transform that always applies. So samples that draw are made again with other seeds.
    """

    stored_name = "RepeatCheck"

    def __init__(self) -> None:
        self._first = True
        self._trials = FIRST_TRIALS

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatCheck, ()

    def run(
        self, steps: Sequence[Step], samples: Samples, context: Context, advice: str = _BEFORE_CACHE
    ) -> Samples:
        everything = np.arange(len(samples))
        watch = Watch(entropy=self._first)
        made = _watched(steps, samples.take(everything), context, watch)
        expected = _digests(made) if watch.drew else {}
        trial = 0
        while watch.drew and trial * len(samples) < self._trials:
            keys = hash_each(samples.keys, derive("trial", trial))
            again = replace(samples.take(everything), keys=keys)
            watch = Watch(entropy=self._first, low_draws=trial == 1)
            spare = Context(context.session, context.skip)
            found = _digests(_watched(steps, again, spare, watch))
            for at, place in enumerate(samples.places.tolist()):
                if found.get(place) != expected.get(place):
                    raise UsageError(
                        f"{'.'.join(map(repr, steps))} is random: it gave two results for "
                        f"{samples.origins.name(at)}, {advice}"
                    )
            trial += 1
        if watch.drew:
            self._trials = 1
        self._first = False
        return made


def _watched(steps: Sequence[Step], samples: Samples, context: Context, watch: Watch) -> Samples:
    token = watching.set(watch)
    try:
        return run_steps(steps, samples, context).loaded(context)
    finally:
        watching.reset(token)


def _digests(samples: Samples) -> dict[int, bytes]:
    return dict(zip(samples.places.tolist(), map(digest_of, samples), strict=True))
