"""The step that moves samples on to fresh seeds."""

from collections.abc import Set
from dataclasses import replace

from forebay.order.hashing import derive, hash_each
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step

_NEXT_KEYS = derive("decode")


class NextKeys(Step):
    """Gives later steps fresh seeds, as a random `Decode` does. It stands in for a pruned one."""

    stored_name = "NextKeys"
    reads = ()
    writes = ()
    bulk = True

    def __call__(self, samples: Samples, context: Context) -> Samples:
        return self.untouched(samples)

    def narrowed_to(self, wanted: Set[str]) -> Step:
        return self

    def untouched(self, samples: Samples) -> Samples:
        return replace(samples, keys=hash_each(samples.keys, _NEXT_KEYS))
