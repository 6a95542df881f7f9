"""Decode the same values with the kernel's two sets of loops, and without the kernel."""

import os
import platform
from contextlib import contextmanager
from unittest import mock

import numpy as np

import forebay as fb
from tests.decoders.pictures import batches

# Elsewhere the path without the kernel resizes with Pillow.
LEVELS_APART = 0 if platform.machine() == "x86_64" else 2


@contextmanager
def kernel(setting, alone=False):
    """With `alone`, whatever the kernel refuses fails, so that no comparison is with itself."""
    refuse = mock.Mock(side_effect=AssertionError("the kernel has refused it"))
    with mock.patch.dict(os.environ, FOREBAY_KERNEL=setting):
        if not alone:
            yield
            return
        with (
            mock.patch("simplejpeg.decode_jpeg", refuse),
            mock.patch("imagecodecs.jpeg_decode", refuse),
            mock.patch("forebay.decoders.resample._resize_library", refuse),
        ):
            yield


def decoded(values, transform=None, **options):
    dataset = fb.from_sequence([{"image": value} for value in values])
    return images_of(dataset.decode(image=transform, **options))


def images_of(dataset, column="image", **options):
    def as_list(samples):
        return [sample[column] for sample in samples]

    return [
        image for batch in batches(dataset, 16, collate_fn=as_list, **options) for image in batch
    ]


def differences(ours, theirs):
    """The numbers of the images that differ."""

    def same(one, other):
        return one.shape == other.shape and np.abs(one - other.astype(int)).max() <= LEVELS_APART

    return [at for at, pair in enumerate(zip(ours, theirs, strict=True)) if not same(*pair)]


def assert_same_every_way(values, transform=None, alone=True, **options):
    with kernel("0"):
        expected = decoded(values, transform, **options)
    for setting in ("1", "portable"):
        with kernel(setting, alone):
            assert differences(decoded(values, transform, **options), expected) == [], setting


def outcome(data, transform, **options):
    """One file's pixels, or its error's text."""
    try:
        return fb.from_sequence([{"image": data}]).decode(image=transform, **options)[0]["image"]
    except fb.ForebayError as error:
        return str(error)


def has_same_outcome(data, transform=None):
    options = {"max_pixels": 10**7}
    with kernel("0"):
        expected = outcome(data, transform, **options)
    with kernel("1"):
        found = outcome(data, transform, **options)
    if isinstance(expected, str) or isinstance(found, str):
        return type(found) is type(expected) and found == expected
    return not differences([found], [expected])
