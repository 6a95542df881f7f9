"""The step that runs built-in transforms on the images that `Decode` has just made."""

from dataclasses import dataclass

import numpy as np

from forebay._errors import SampleError, UsageError
from forebay.order.hashing import Draws, derive, hash_each
from forebay.samples.samples import Context, Samples
from forebay.steps.step import SKIP_ADVICE, Step
from forebay.transforms.base import PixelStep

_AUGMENT_KEYS = derive("augment")


@dataclass(frozen=True)
class Augment(Step):
    """Changes a column's images in place. Only a plan makes one, right after its `Decode`."""

    column: str
    transforms: tuple[PixelStep, ...]
    stored_name = "Augment"
    random = True

    def __post_init__(self) -> None:
        vars(self).update(reads=[self.column], writes=[self.column])

    def __call__(self, samples: Samples, context: Context) -> Samples:
        images = samples.columns("decode")[self.column]
        keys = hash_each(samples.keys, _AUGMENT_KEYS).tolist()

        def change(at: int) -> None:
            draw = Draws(keys[at])
            for crop in images[at] if images[at].ndim == 4 else [images[at]]:
                pixels = crop.transpose(1, 2, 0)
                result = np.ascontiguousarray(pixels)
                try:
                    for transform in self.transforms:
                        result = transform._run(result, draw)
                except UsageError:
                    raise
                except ValueError as error:
                    name = samples.origins.name(at)
                    raise SampleError(
                        f"cannot transform {name}: {error}.\n{SKIP_ADVICE}"
                    ) from error
                pixels[...] = result

        return samples.each(context, change)[0]
