"""The kernel gives the pixels that libjpeg-turbo and cykooz.resizer give, bit for bit."""

import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image

import forebay as fb
from tests.decoders.pictures import encode, photo
from tests.kernel.jpegs import SAMPLINGS, jpeg, mutations, picture, turned
from tests.kernel.ways import (
    assert_same_every_way,
    decoded,
    differences,
    has_same_outcome,
    kernel,
    outcome,
)

FILTERS = ("bilinear", "bicubic", "lanczos")


def crop(size, **options):
    return fb.RandomResizedCrop(size, flip=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_size_modulo_16_at_any_quality_and_restart_interval(sampling):
    rng = random.Random(sampling)
    files = [
        jpeg(
            rng, 32 + wider, 32 + taller, sampling, rng.randint(1, 100), rng.choice([0, 0, 1, 2, 7])
        )
        for wider, taller in itertools.product(range(16), repeat=2)
    ]
    assert_same_every_way(files)
    assert_same_every_way(files, fb.RandomCrop((13, 19), flip=True))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_reduced_scale(sampling):
    rng = random.Random(sampling)
    files = [
        jpeg(rng, 130 + more, 150 - more, sampling, rng.randint(1, 100), rng.choice([0, 5]))
        for more in range(16)
    ]
    for side in (30, 15, 7):  # A half, a quarter and an eighth.
        assert_same_every_way(files, fb.Resize((side, side)))
        assert_same_every_way(files, crop(side * 3 // 4, scale=(0.5, 1), crops=3))


def test_every_quality():
    rng = random.Random(0)
    assert_same_every_way([jpeg(rng, 50, 40, "4:2:0", quality) for quality in range(1, 101)])


@pytest.mark.parametrize("restart", [0, 1, 4, 24, 25, 63, 1000, 60_000])
def test_photos_with_several_entry_points_a_row(restart):
    rng = random.Random(restart)
    files = [jpeg(rng, 500, 375, kind, 97, restart) for kind in ("4:4:4", "4:2:0", "grey")]
    assert_same_every_way(files, crop(224, crops=4))
    assert_same_every_way(files, [fb.Resize(256), fb.CenterCrop(224)])


@pytest.mark.parametrize("mode", ["RGB", "L", None])
def test_every_exif_turn_in_every_mode(mode):
    rng = random.Random(0)
    kinds = itertools.product(range(1, 9), ("grey", "4:2:0"))
    files = [jpeg(rng, 171, 125, kind, exif=turned(turn)) for turn, kind in kinds]
    for transform in (None, crop((50, 70)), crop(20), fb.RandomCrop(60, flip=True)):
        assert_same_every_way(files, transform, mode=mode)


@pytest.mark.parametrize(
    "transforms",
    [
        [fb.CenterCrop(150)],
        [fb.CenterCrop(150), fb.Resize(40, flip=True)],
        [crop(60), fb.Resize((33, 90))],
        [crop(40, interpolation="nearest")],
        [crop(40), lambda image: image.rotate(90), crop(30)],
    ],
)
def test_padding_second_resizes_and_functions_start_from_the_kernels_pixels(transforms):
    rng = random.Random(0)
    assert_same_every_way([jpeg(rng, 120, 97, kind) for kind in SAMPLINGS], transforms)


@pytest.mark.slow
@pytest.mark.parametrize("interpolation", FILTERS)
def test_resizing_arrays_in_any_layout(interpolation):
    rng = random.Random(interpolation)
    arrays = []
    for _ in range(40):
        pixels = picture(rng, *(rng.choice([1, 2, 9, 31, 64, 250, 700]) for _ in "xy"))
        last = pixels.transpose(2, 0, 1)
        arrays += [last, last.copy(), last[1], last[::-1, ::-1, ::-1], last[:, ::2].swapaxes(1, 2)]
    for size in ((1, 1), (7, 100), (64, 31), (130, 9)):
        assert_same_every_way(arrays, crop(size, interpolation=interpolation))
    assert_same_every_way(arrays, fb.Resize((64, 64), interpolation=interpolation))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_the_kernel_resizes_other_formats(format):
    clear = Image.fromarray(photo(90, 70)).convert("RGBA")
    assert_same_every_way([encode(photo(), format), encode(clear, format)], crop(48), mode=None)


def test_the_jpeg_tiles_and_strips_of_a_tiff():
    def tiff(pixels, **options):
        tifffile.imwrite(stream := io.BytesIO(), pixels, compression="jpeg", **options)
        return stream.getvalue()

    pixels = photo(300, 210)
    ycbcr = Image.fromarray(pixels).convert("YCbCr")
    files = [
        tiff(pixels, tile=(64, 64)),
        tiff(pixels, tile=(32, 128), subsampling=(1, 1)),
        tiff(pixels, rowsperstrip=48),
        tiff(pixels[:, :, 0], tile=(64, 64)),
        encode(ycbcr, "TIFF", compression="jpeg", strip_size=30_000),  # Its tables stand apart.
    ]
    for transform in (None, fb.RandomCrop(100, crops=4)):
        assert_same_every_way(files, transform)


def test_a_batch_may_mix_files_that_the_kernel_takes_with_those_that_it_does_not():
    usual = encode(photo(), "JPEG")
    files = [
        usual,
        encode(photo(), "JPEG", progressive=True),
        encode(Image.fromarray(photo()).convert("CMYK"), "JPEG"),
        encode(photo(), "JPEG", keep_rgb=True),
        encode(photo(7, 5), "JPEG"),
        usual[:-2],  # It lacks only its end mark.
        usual[:-2] + b"junk" + usual[-2:],
        encode(photo()),
    ]
    assert_same_every_way(files * 3, crop(32), alone=False)


@pytest.mark.slow
def test_damaged_files_give_the_same_error_or_the_same_pixels():
    transforms = itertools.cycle([None, fb.CenterCrop(8), fb.Resize((5, 5))])
    files = list(mutations(seed=0, count=2200))
    assert [
        at for at, data in enumerate(files) if not has_same_outcome(data, next(transforms))
    ] == []
    errors = sum(isinstance(outcome(data, None, max_pixels=10**7), str) for data in files[:300])
    assert 50 < errors < 250  # Both outcomes were compared.


def test_damage_outside_the_crop_is_found_and_can_be_skipped(tmp_path):
    sound = jpeg(random.Random(0), 300, 300, "4:4:4")
    for number in range(20):
        (tmp_path / f"{number:02}.jpg").write_bytes(sound)
    (tmp_path / "07.jpg").write_bytes(sound[:-300] + sound[-2:])
    dataset = fb.read_images(tmp_path, fb.CenterCrop(16))
    with pytest.raises(fb.SampleError, match=r"07\.jpg: the JPEG ends early"):
        list(fb.Loader(dataset, 20, output="numpy", num_workers=0))
    (batch,) = fb.Loader(dataset, 20, output="numpy", num_workers=0, on_error="skip")
    assert batch["path"] == [f"{number:02}.jpg" for number in range(20) if number != 7]
    assert (batch["image"] == dataset[0]["image"]).all()


@pytest.mark.slow
def test_the_corpus(corpus):
    files = [path for path in (corpus / "images").rglob("*") if path.suffix in (".jpg", ".jpeg")]
    files += [path for path in (corpus / "tiff").rglob("*.*") if b"\xff\xda" in path.read_bytes()]
    assert len(files) > 20
    for transform in (None, fb.Resize((9, 9)), [fb.Resize(64), fb.CenterCrop(50)]):
        assert [f.name for f in files if not has_same_outcome(f.read_bytes(), transform)] == []


def test_threads_decode_at_once():
    rng = random.Random(0)
    files = [jpeg(rng, 400, 300, "4:2:0") for _ in range(24)]
    expected = decoded(files, fb.Resize(100))
    with kernel("1", alone=True), ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda data: outcome(data, fb.Resize(100)), files))
    assert differences(found, expected) == []


def test_an_array_is_never_written_to():
    pixels = photo().transpose(2, 0, 1).copy()
    before = pixels.copy()
    decoded([pixels] * 8, fb.RandomCrop(100, flip=True))
    assert np.array_equal(pixels, before)
