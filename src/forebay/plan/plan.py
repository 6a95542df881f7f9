"""What is read for a dataset and which steps run: for loaders, loops, commands and Ray."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from forebay.blocks.pipeline import Pipeline
from forebay.blocks.routes import Route
from forebay.blocks.scan import scan
from forebay.blocks.source import Reader, Source
from forebay.fetch.client import Session
from forebay.order.hashing import Indices, Keys
from forebay.samples.samples import Context, Samples
from forebay.steps.step import Step, all_within, chain, run_steps


class Plan(NamedTuple):
    """A source that reads only the columns that are used, and every step to run on its samples."""

    source: Source
    steps: tuple[Step, ...]

    @property
    def bulk(self) -> bool:
        """Whether all steps are vectorised, so that no worker is needed."""
        return all(step.bulk for step in self.steps)

    @property
    def fusions(self) -> list[Any]:
        """What has become of each recipe of torchvision's."""
        return [
            fusion for step in all_within(self.steps) if (fusion := getattr(step, "fusion", None))
        ]

    def stored(self, reader: Reader, index: int, keys: Keys | None = None) -> Samples:
        """One sample before the steps, by its number in file order."""
        addresses = self.source.addresses(np.array([index]))
        if keys is None:
            keys = np.zeros(1, np.uint64) if self.bulk else _random_keys(addresses)
        return reader.take(addresses, keys)

    def run(self, samples: Samples, context: Context) -> Samples:
        return run_steps(self.steps, samples, context).loaded(context)

    def scan(self, route: Route, session: Session, at_once: int) -> Iterator[Samples]:
        """The finished samples along a route, made in this thread. It closes the route's reader."""
        context = Context(session)
        with route.reader:
            for samples in scan(route, self.steps, context, at_once, _random_keys):
                yield self.run(samples, context)


def make_plan(pipeline: Pipeline) -> Plan:
    """Leave out the steps and columns that nothing uses, and put the source's own steps first."""
    source, steps = pipeline.pruned().recoded()
    return Plan(source, chain(source.steps, steps))


def _random_keys(addresses: Indices) -> Keys:
    """Outside a loader, `random.seed` decides the random steps."""
    return np.array([random.getrandbits(64) for _ in addresses], np.uint64)
