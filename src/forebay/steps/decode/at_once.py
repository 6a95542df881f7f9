"""Decode one column's usual images many at a time, with little Python for each.

Reading, opening and planning are each done for a run of samples, and then the kernel is called
once. This reports no error: what it leaves is decoded one by one, which tells what is wrong.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from forebay._errors import ForebayError
from forebay.decoders.jpeg import MAGIC, Jpeg
from forebay.decoders.opening import open_picture
from forebay.decoders.picture import Picture, Pixels
from forebay.decoders.render import KernelPlan, kernel_jobs, plan_for_kernel
from forebay.decoders.stored import read_by_tiles
from forebay.kernel.jobs import KernelJob, has_kernel, run_jobs
from forebay.samples.samples import Context, Samples
from forebay.steps.decode.batch import ImageBatch
from forebay.steps.decode.checks import MOST_COORDINATES
from forebay.steps.decode.entry_points import use_entry_points
from forebay.steps.decode.recipes import Recipe
from forebay.storage.files import Span

RUN_BYTES = 4 << 20  # Of files that are read together.
MOST_LEFT_BYTES = 16 << 20  # Of files that were read and are left. It stops at that.


@dataclass
class AtOnce:
    """A column whose recipe has only built-in transforms, and gives images of one size."""

    column: str
    recipe: Recipe
    samples: Samples
    values: list[Any]  # The spans that it reads and leaves are replaced by their bytes.
    batch: ImageBatch
    context: Context

    def decode(self) -> dict[int, Pixels]:
        """The crops of the samples that it could decode, by number."""
        done: dict[int, Pixels] = {}
        left_bytes = 0
        for run in self._runs() if has_kernel() else ():
            self.context.working_on(f"the images from {self.samples.origins.name(run[0])} on")
            with suppress(ValueError, TypeError, ForebayError):
                read = self._read(run)
                done |= self._render(self._open(run, read))
                for at in read.keys() - done.keys():
                    self.values[at] = read[at]
                    left_bytes += len(read[at])
            if left_bytes > MOST_LEFT_BYTES:
                break
        return done

    def _runs(self) -> Iterator[range]:
        start = size = 0
        for stop, value in enumerate(self.values, 1):
            size += value.size if type(value) is Span else 0
            if size > RUN_BYTES or stop == len(self.values):
                yield range(start, stop)
                start = stop
                size = 0

    def _read(self, run: range) -> dict[int, bytes]:
        values = self.values
        stored = [at for at in run if type(values[at]) is Span and not read_by_tiles(values[at])]
        read = self.context.session.read_samples([values[at] for at in stored])
        return dict(zip(stored, read, strict=True))

    def _open(self, run: range, read: Mapping[int, bytes]) -> dict[int, Picture]:
        options = self.recipe.options
        pictures: dict[int, Picture] = {}
        for at in run:
            value = read.get(at, self.values[at])
            if type(value) is dict:  # As Hugging Face stores images.
                value = value.get("bytes")
            if type(value) is bytes and value.startswith(MAGIC):
                pictures[at] = Jpeg(value, options)
            elif (
                type(value) is np.ndarray and value.ndim == 3 and value.shape[2] > MOST_COORDINATES
            ):
                pictures[at] = open_picture(value, options)
        use_entry_points(pictures, self.samples.origins, self.column, self.context.session.cache)
        return pictures

    def _render(self, pictures: Mapping[int, Picture]) -> dict[int, Pixels]:
        crops = {}
        jobs: list[KernelJob] = []
        for at, plan in self._plans(pictures).items():
            if plan is not None:
                crops[at] = kernel_jobs(pictures[at], plan, partial(self.batch.place, at), jobs)
        results = iter(run_jobs(jobs))
        return {
            at: out
            for at, out in crops.items()
            if pictures[at].note_results(list(islice(results, len(out))))
        }

    def _plans(self, pictures: Mapping[int, Picture]) -> dict[int, KernelPlan | None]:
        """Where nothing is drawn, pictures that are alike share a plan."""
        recipe = self.recipe
        keys = self.samples.keys.tolist()
        shared: dict[object, KernelPlan | None] = {}
        plans = {}
        for at, picture in pictures.items():
            kind = type(picture), picture.width, picture.height, picture.orientation
            if not picture.kernel_bands:
                continue
            if recipe.random or kind not in shared:
                shared[kind] = plan_for_kernel(
                    picture, recipe.plans(picture, recipe.draws(keys[at]))
                )
            plans[at] = shared[kind]
        return plans
