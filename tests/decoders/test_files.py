"""Image files as they really come: odd colours, turned, deep, huge and damaged."""

import io
import random
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import simplejpeg
import tifffile
from PIL import Image, ImageOps

import forebay as fb
from tests.decoders.pictures import batches, decode, encode, images, last, photo, pillow, psnr
from tests.servers import write


def test_odd_colour_modes_and_wrong_extensions_share_a_batch_and_match_pillow(tmp_path):
    image = Image.fromarray(photo())
    files = {
        "a/cmyk.jpg": encode(image.convert("CMYK"), "JPEG"),
        "a/grey.JPEG": encode(image.convert("L"), "JPEG"),
        "a/progressive.jpg": encode(image, "JPEG", progressive=True),
        "b/alpha.png": encode(image.convert("RGBA")),
        "b/lossy.webp": encode(image, "WEBP"),
        "b/palette.png": encode(image.convert("P")),
        "b/png.jpg": encode(image),
        "b/raw.ppm": encode(image, "PPM"),
    }
    write(tmp_path, files | {"b/notes.txt": "not an image"})
    (batch,) = batches(fb.read_images(tmp_path))
    assert batch["path"] == list(files) and batch["label"].tolist() == [0] * 3 + [1] * 5
    assert np.array_equal(last(batch["image"]), [pillow(data) for data in files.values()])
    (batch,) = batches(fb.read_images(tmp_path, mode="L"))
    grey = np.array([pillow(data, "L") for data in files.values()])
    assert np.abs(batch["image"][:, 0].astype(int) - grey).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "CMYK", "PNG", "WEBP", "TIFF", "FAX"])
def test_every_path_stands_an_image_upright_unless_told_not_to(kind, orientation):
    image, exif = Image.fromarray(photo(101, 67)), Image.Exif()
    image = image.convert({"CMYK": "CMYK", "FAX": "1"}.get(kind, "RGB"))
    format = {"CMYK": "JPEG", "FAX": "TIFF"}.get(kind, kind)
    options = {"compression": "group4"} if kind == "FAX" else {}
    exif[0x0112] = orientation
    data = encode(image, format, exif=exif, **options)
    theirs = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    assert np.array_equal(decode(data), theirs)
    assert np.array_equal(decode(data, lambda image: image), theirs)
    assert np.array_equal(decode(data, exif=False), pillow(encode(image, format, **options)))
    for transform in (
        fb.RandomCrop(30, flip=True),
        fb.RandomResizedCrop(48, flip=True),
        [fb.Resize(50), fb.RandomCrop(21)],
    ):
        assert psnr(decode(data, transform), decode(encode(theirs), transform)) > 55


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0", b"Exif\0\0garbage!" * 3, b"Exif\0\0II*\0\xff\xff\0\0"]
)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_garbage_exif_leaves_the_image_as_stored(format, exif):
    stored = pillow(encode(photo(), format))
    assert np.array_equal(decode(encode(photo(), format, exif=exif)), stored)


def tiff(pixels, **options):
    tifffile.imwrite(stream := io.BytesIO(), pixels, **options)
    return stream.getvalue()


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("save", [imagecodecs.png_encode, tiff])
def test_a_16_bit_ramp_is_scaled_or_kept_but_never_clipped(save, bands):
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256, 1).repeat(bands, 2)
    data = bytes(save(ramp.squeeze()))
    assert np.array_equal(decode(data), np.broadcast_to(ramp >> 8, (256, 256, 3)))
    kept = decode(data, mode=None)
    assert kept.dtype == np.uint16 and np.array_equal(kept, ramp)


def test_floats_and_signed_integers_are_scaled_alike_in_every_crop():
    ramp = np.linspace(-100, 410, 256, dtype=np.float32)[None].repeat(4, 0)
    mode = ("RGB", -100, 410)
    assert decode(tiff(ramp), mode=mode)[0, :, 0].tolist() == list(range(256))
    assert decode(tiff(ramp), fb.CenterCrop(2), mode=mode)[0, :, 0].tolist() == [127, 128]
    signed = np.array([[-32768, 0, 32767]], np.int16)
    assert decode(tiff(signed))[0, :, 0].tolist() == [0, 128, 255]


def test_mode_none_keeps_a_palette_masks_indices():
    mask = Image.fromarray(indices := np.arange(12, dtype=np.uint8).reshape(3, 4))
    mask.putpalette(list(range(255, 219, -1)))
    assert np.array_equal(decode(encode(mask), mode=None)[:, :, 0], indices)


def test_a_column_may_hold_structs_pil_images_or_arrays():
    pixels, crop = photo(), fb.CenterCrop(40)
    expected = decode(data := encode(pixels), crop)
    for value in (
        {"bytes": data, "path": "a.png"},
        Image.open(io.BytesIO(data)),
        pixels.transpose(2, 0, 1).copy(),
        np.frombuffer(data, np.uint8),
    ):
        assert np.array_equal(decode(value, crop), expected)


@pytest.mark.parametrize(
    ("value", "advice"),
    [("a.png", "type str"), (photo(), r"\(H, W, C\)"), ({"bytes": None, "path": "a"}, "the path")],
)
def test_a_column_of_something_else_is_an_error_even_when_skipping(value, advice):
    with pytest.raises(fb.ForebayError, match=advice):
        batches(fb.from_sequence([{"image": value}]).decode(image=None), on_error="skip")


JPEG = encode(photo(), "JPEG", quality=90)
DAMAGED = {
    "empty.jpg": b"",
    "page.jpg": b"<html>Not found</html>",
    "header.jpg": JPEG[:100],
    "cut.jpg": JPEG[:-1000],
    "cut-and-closed.jpg": JPEG[:-1000] + b"\xff\xd9",
    "quirky-and-cut.jpg": JPEG[:20] + b"\0\0" + JPEG[20:-1000] + b"\xff\xd9",
    "hole.jpg": JPEG[:2000] + JPEG[4000:],
    "progressive.jpg": encode(photo(), "JPEG", progressive=True)[:-1000],
    "cmyk.jpg": encode(Image.fromarray(photo()).convert("CMYK"), "JPEG")[:-1000] + b"\xff\xd9",
    "deep.jpg": bytes(imagecodecs.jpeg8_encode(photo().astype(np.uint16), bitspersample=12))[:-300],
    "cut.png": encode(photo())[:-5000],
    "cut.webp": encode(photo(), "WEBP")[:-500],
    "cut.tif": tiff(photo())[:-5000],
    "header.tif": tiff(photo())[:30],
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named_in_every_epoch_wherever_the_crop_is(tmp_path, name):
    write(tmp_path, {name: DAMAGED[name]})
    for _ in range(2):
        with pytest.raises(fb.SampleError, match=f'(?s)cannot decode .*{name}: .*on_error="skip"'):
            batches(fb.read_images(tmp_path, fb.CenterCrop(16)))


def test_skipping_leaves_the_other_images_with_their_own_paths(tmp_path):
    files = {f"{n:03}.png": encode(np.full((8, 8), n, np.uint8)) for n in range(200)}
    write(tmp_path, files | {"000.png": b"", "003.png": b"junk"})
    batch = batches(fb.read_images(tmp_path, fb.CenterCrop(4)), on_error="skip")[0]
    numbers = [int(path[:3]) for path in batch["path"]]
    assert numbers[:3] == [1, 2, 4] and batch["image"][:, 0, 0, 0].tolist() == numbers


@pytest.mark.parametrize(
    "data",
    [
        JPEG + b"trailer",
        JPEG[:-2],
        JPEG[:20] + b"\0\0" + JPEG[20:],
        JPEG[:-2] + bytes(50) + JPEG[-2:],
    ],
)
def test_harmless_quirks_in_a_jpeg_change_nothing(data):
    assert np.array_equal(decode(data), pillow(JPEG))
    assert psnr(decode(data, fb.Resize(16)), decode(JPEG, fb.Resize(16))) == np.inf


@pytest.mark.filterwarnings("ignore:Truncated File Read")
def test_damage_at_random_gives_an_image_or_a_sample_error():
    rng, outcomes = random.Random(0), set()
    small = photo(40, 30)
    originals = [encode(small, format) for format in ("JPEG", "PNG", "WEBP", "BMP", "GIF")]
    originals += [tiff(small, tile=(16, 16), compression="zlib"), tiff(small, rowsperstrip=4)]
    for original in originals * 40:
        data = bytearray(original)
        for _ in range(3):
            data[rng.randrange(min(300, len(data)))] = rng.randrange(256)
        try:
            outcomes.add(decode(bytes(data), fb.Resize((8, 8)), max_pixels=10**6).shape)
        except fb.SampleError:
            outcomes.add("error")
    assert outcomes == {(8, 8, 3), "error"}


def test_a_jpeg_seen_before_gives_the_same_pixels(tmp_path):
    rng = random.Random(0)
    for number, sampling in enumerate(["444", "422", "420", "440", "411", "Gray"] * 6):
        pixels = photo(rng.randint(70, 400), rng.randint(70, 400), number)
        (tmp_path / f"{number}.jpg").write_bytes(
            simplejpeg.encode_jpeg(pixels, 90, "RGB", sampling)
        )
    for turn, transform in enumerate([fb.RandomCrop(33), *map(fb.RandomResizedCrop, (12, 30, 90))]):
        for file in list(tmp_path.iterdir()):  # Under another name, it has not been seen.
            file.rename(tmp_path / f"{turn}{file.name}")
        first, again = (images(fb.read_images(tmp_path, transform)) for _ in range(2))
        assert np.array_equal(first, again)


def blank_png(width, height, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((width // 8 + 1) * rows), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("error")
def test_200_megapixels_load_and_pillows_own_limit_is_untouched():
    limit = Image.MAX_IMAGE_PIXELS
    assert decode(blank_png(16000, 12500, 12500), fb.CenterCrop(8)).shape == (8, 8, 3)
    assert limit == Image.MAX_IMAGE_PIXELS < 100_000_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_a_low_limit_in_pillow_does_not_apply(monkeypatch, format):
    options = {"compression": "group4"} if format == "TIFF" else {}
    data = encode(Image.fromarray(photo()).convert("1"), format, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(data, fb.CenterCrop(50)).shape == (50, 50, 3)


def test_too_many_pixels_are_refused_from_the_header():
    frame = JPEG.index(b"\xff\xc0")
    for data in (blank_png(80000, 80000, 1), JPEG[: frame + 5] + b"\xf0\0" * 2 + JPEG[frame + 9 :]):
        with pytest.raises(fb.SampleError, match=r"limit of 500,000,000.*max_pixels="):
            decode(data)
    with pytest.raises(fb.SampleError, match="200 x 150"):
        decode(tiff(photo()), max_pixels=1000)


def test_decoding_jpegs_imports_neither_torch_nor_tifffile(tmp_path):
    write(tmp_path, {"a.jpg": JPEG})
    program = (
        "import sys, forebay as fb; fb.read_images(sys.argv[1], fb.Resize(8))[0];"
        "unwanted = {'torch', 'tifffile', 'imagecodecs', 'pyarrow', 'forebay.blocks.table'}\n"
        "print(unwanted & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"set()"
