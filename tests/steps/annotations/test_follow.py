import io

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import forebay as fb
from tests.data import photos
from tests.decoders.pictures import batches, encode, photo
from tests.servers import write
from tests.steps.annotations.scenes import (
    BOXES,
    HEIGHT,
    WIDTH,
    assert_aligned,
    extent,
    samples,
    scene,
    with_exif,
)

FOLLOW = {"mask": fb.Mask(), "boxes": fb.Boxes(along=["labels"])}
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
TRANSFORMS = {
    "none": None,
    "crop": fb.RandomCrop(48, flip=True),
    "padded": fb.RandomCrop(96, padding=20, flip=True),
    "resized": fb.RandomResizedCrop(56, (0.3, 1), flip=True),
    "letterbox": fb.Letterbox(100, flip=True),
    "two": [fb.Resize(60, flip=True), fb.CenterCrop(70), fb.Resize(50)],
    "flips": [fb.RandomVerticalFlip(), fb.RandomCrop(64), fb.RandomHorizontalFlip(0.7)],
    "colour first": [fb.GaussianBlur(3, 0.1), fb.RandomCrop(64), fb.RandomVerticalFlip()],
    "torchvision": v2.Compose(
        [v2.RandomCrop(64), v2.RandomVerticalFlip(), v2.RandomHorizontalFlip(), *TO_FLOATS]
    ),
}


def one_batch(dataset, **options):
    return batches(dataset, **options)[0]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_masks_and_boxes_follow_their_image(name):
    batch = one_batch(samples().decode(image=TRANSFORMS[name], **FOLLOW))
    assert_aligned(batch)
    assert batch["mask"].dtype == np.int64 and batch["mask"].shape[1:] == batch["image"].shape[2:]
    assert {(each.dtype.name, each.shape[1]) for each in batch["boxes"]} == {("float32", 4)}


@pytest.mark.parametrize("seed", range(20))
def test_they_agree_with_torchvision(seed):
    rng = np.random.default_rng(seed)
    width, height, *sides = rng.integers(20, 200, 6).tolist()
    # With odd padding, torchvision's boxes lie a pixel beside its own image and mask.
    sides[2:] = [
        cut + (cut > side) * ((cut - side) % 2)
        for side, cut in zip(sides[:2], sides[2:], strict=True)
    ]
    mask = rng.integers(0, 300, (height, width))
    corners = np.sort(rng.random((9, 2, 2)) * (width, height), 1).reshape(9, 4)
    row = {"image": encode(photo(width, height)), "mask": mask, "boxes": corners}
    row["labels"] = np.arange(9)
    theirs = [v2.Resize(sides[:2]), v2.RandomHorizontalFlip(1), v2.CenterCrop(sides[2:])]
    (ours,) = fb.from_sequence([row]).decode(image=theirs, **FOLLOW)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width))
    masks, boxes = v2.Compose(theirs)(tv_tensors.Mask(mask), boxes)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
    assert (
        np.array_equal(ours["mask"], masks)
        and ours["labels"].tolist() == np.flatnonzero(kept).tolist()
    )
    assert np.allclose(ours["boxes"], boxes[kept], atol=1e-3)


def test_a_loader_gives_lists_of_tensors_and_workers_change_nothing():
    dataset = samples().decode(image=TRANSFORMS["torchvision"], **FOLLOW)
    inline = one_batch(dataset)
    batch = one_batch(dataset, output="torch", num_workers=2, device="cpu")
    assert type(batch["boxes"]) is list and batch["mask"].dtype == torch.int64
    for name in "boxes", "labels", "mask", "image":
        assert all(map(torch.equal, batch[name], map(torch.as_tensor, inline[name])))
    shifted = one_batch(
        dataset.map(lambda row: {**row, "labels": row["labels"] + 1}), output="torch"
    )
    assert all(map(torch.equal, shifted["labels"], (each + 1 for each in batch["labels"])))


EARLIER = {
    "crop": lambda ds: ds.decode(image=TRANSFORMS["resized"]).decode(**FOLLOW),
    "two crops": lambda ds: ds.decode(image=fb.Resize(64, flip=True)).decode(
        image=TRANSFORMS["crop"], **FOLLOW
    ),
    "cache": lambda ds: (
        ds.decode(image=fb.CenterCrop(72)).cache("v1").decode(image=TRANSFORMS["crop"], **FOLLOW)
    ),
    "all cached": lambda ds: (
        ds.decode(image=fb.Letterbox(90), **FOLLOW).cache("v1").decode(image=TRANSFORMS["crop"])
    ),
    "concat": lambda ds: fb.concat(
        [ds.decode(image=TRANSFORMS["crop"]), ds.decode(image=fb.Resize((48, 48)))]
    ).decode(**FOLLOW),
    "map": lambda ds: ds.decode(image=TRANSFORMS["crop"]).map(dict).decode(**FOLLOW),
    "replaced": lambda ds: ds.decode(image=fb.Resize(9), **FOLLOW).with_transform(
        fb.CenterCrop(64)
    ),
    "one by one": lambda ds: ds.decode(image=TRANSFORMS["padded"], mask=fb.Mask()).decode(
        image=TRANSFORMS["crop"], boxes=FOLLOW["boxes"]
    ),
}


@pytest.mark.parametrize("name", EARLIER)
def test_they_follow_what_earlier_steps_did(name):
    for _ in range(2):  # The second time, a cache is full.
        assert_aligned(one_batch(EARLIER[name](samples())))


def test_a_mask_that_is_attached_later_follows_the_readers_crop(tmp_path):
    image, mask = scene()
    write(tmp_path, {f"images/{n}.png": encode(image) for n in range(9)})
    write(tmp_path, {f"masks/{n}.png": encode(mask) for n in range(9)})
    images = fb.read_images(tmp_path / "images", TRANSFORMS["resized"])
    assert_aligned(one_batch(images.attach(mask=tmp_path / "masks/{name}").decode(mask=fb.Mask())))


def test_what_a_function_made_after_a_crop_goes_by_its_size_or_needs_its_frame():
    def outline(row):
        bands = row["image"] > 127
        return row | {
            "mask": (bands * [[[1]], [[2]], [[3]]]).sum(0),
            "boxes": list(map(extent, bands)),
        }

    made = samples().decode(image=fb.Resize(60)).map(outline)
    crop = TRANSFORMS["crop"]
    with pytest.raises(fb.SampleError, match='drawn_on="decoded"'):
        one_batch(made.decode(image=crop, **FOLLOW), on_error="skip")
    boxes = fb.Boxes(along=["labels"], drawn_on="decoded")
    assert_aligned(one_batch(made.decode(image=crop, mask=fb.Mask(), boxes=boxes)))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_an_annotation_of_a_turned_image_goes_by_its_size_or_by_drawn_on(orientation):
    image, mask = scene()
    turned = with_exif(image, orientation)
    upright = np.asarray(
        ImageOps.exif_transpose(Image.open(io.BytesIO(with_exif(mask, orientation))))
    )
    frames = {
        "stored": {},
        "upright": {"mask": upright, "boxes": [extent(upright == n) for n in (1, 2, 3)]},
    }
    for drawn_on, changes in frames.items():
        plain = samples(4, image=turned, **changes)
        for dataset in plain, plain.decode(image=None).map(dict):
            told = {
                "mask": fb.Mask(drawn_on=drawn_on),
                "boxes": fb.Boxes(along="labels", drawn_on=drawn_on),
            }
            assert_aligned(one_batch(dataset.decode(image=TRANSFORMS["crop"], **told)))
            with pytest.raises(fb.SampleError, match="drawn_on="):
                one_batch(dataset.decode(image=None, boxes=fb.Boxes()), on_error="skip")
            masked = dataset.decode(image=None, mask=fb.Mask()).select("image", "mask")
            if orientation > 4:
                assert_aligned(one_batch(masked))
            else:
                with pytest.raises(fb.SampleError, match="drawn_on="):
                    one_batch(masked, on_error="skip")


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(bytes(range(255, -1, -1)) * 3)
    return encode(image)


@pytest.mark.parametrize(
    "form",
    [
        palette,
        lambda mask: encode(mask.astype(np.uint16)),
        lambda mask: encode(np.dstack([mask] * 3)),
        lambda mask: encode(np.dstack([mask] * 3 + [0 * mask + 255])),
        lambda mask: encode(mask.repeat(2, 0).repeat(2, 1)),
        lambda mask: mask.tolist(),
        lambda mask: torch.tensor(mask)[None],
        lambda mask: mask[..., None].astype(np.float32),
        Image.fromarray,
    ],
)
def test_a_mask_keeps_its_values_in_any_form(form):
    mask = scene()[1]
    (sample,) = samples(1, mask=form(mask)).decode(image=fb.CenterCrop(90), mask=fb.Mask(fill=-100))
    assert np.array_equal(sample["mask"][5:85], mask[:, 15:105]) and sample["mask"][0, 0] == -100


def test_a_mask_in_colour_gets_the_places_of_its_colours():
    image, mask = scene()
    colours = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
    dataset = samples(1, mask=encode(image))
    assert np.array_equal(dataset.decode(mask=fb.Mask(colors=colours))[0]["mask"], mask)
    with pytest.raises(fb.SampleError, match=r"\(0, 0, 255\), which is not in colors="):
        dataset.decode(mask=fb.Mask(colors=colours[:3]))[0]


def test_a_palettes_colours_count_and_not_its_indices():
    mask = scene()[1]
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8)
    saved = Image.fromarray((3 - mask).astype(np.uint8))
    saved.putpalette(colours[::-1].tobytes())
    saved.save(file := io.BytesIO(), "PNG")
    dataset = samples(1, mask=file.getvalue()).decode(mask=fb.Mask(colors=colours.tolist()))
    assert np.array_equal(dataset[0]["mask"], mask)


def test_each_crop_has_its_mask_and_an_absent_mask_stays_none():
    batch = one_batch(samples(2).decode(image=fb.RandomCrop(48, crops=5), mask=fb.Mask()))
    assert_aligned({"image": batch["image"][0], "mask": batch["mask"][0]})
    absent = samples(2, mask=None).decode(image=fb.RandomCrop(48), mask=fb.Mask())
    assert one_batch(absent)["mask"] == [None, None]


@pytest.mark.parametrize(
    ("options", "boxes"),
    [
        ({"format": "xywh"}, [[10, 20, 30, 40]]),
        ({"format": "CXCYWH"}, np.array([25, 40, 30, 40])),
        ({"normalized": True}, torch.tensor([[10 / WIDTH, 20 / HEIGHT, 40 / WIDTH, 60 / HEIGHT]])),
    ],
)
def test_boxes_come_out_as_corners(options, boxes):
    (sample,) = samples(1, boxes=boxes).decode(image=None, boxes=fb.Boxes(**options))
    assert np.allclose(sample["boxes"], [[10, 20, 40, 60]])


def test_boxes_outside_are_dropped_with_their_entries():
    dataset = samples(1, names=["a", "b", "c"], masks=np.ones((3, HEIGHT, WIDTH), bool))
    boxes = fb.Boxes(along=["labels", "names", "masks"])
    (sample,) = dataset.decode(image=fb.CenterCrop(20), boxes=boxes, masks=fb.Mask())
    assert sample["boxes"].tolist() == [[14, 0, 20, 18], [0, 18, 6, 20]]
    assert (sample["labels"].tolist(), sample["names"]) == ([1, 2], ["b", "c"])
    assert sample["masks"].shape == (2, 20, 20)
    (empty,) = samples(1, boxes=[], labels=None).decode(image=None, **FOLLOW)
    assert empty["boxes"].shape == (0, 4) and empty["labels"].dtype == np.int64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": np.ones((3, 5))}, r"shaped \(3, 5\)"),
        ({"boxes": "[[1, 2, 3, 4]]"}, "not four numbers"),
        ({"boxes": [[50, 50, 10, 10]] * 3}, "negative size. Check format="),
        ({"boxes": BOXES * np.nan}, "NaN"),
        ({"labels": [1]}, "'labels' goes along with it, but it has 1 entries for 3 boxes"),
        (
            {"mask": encode(np.zeros((50, 50), np.uint8))},
            "50 x 50 pixels and the image has 120 x 80",
        ),
        ({"mask": encode(scene()[0])}, "3 bands that differ"),
        ({"mask": np.full((HEIGHT, WIDTH), 0.5)}, "not whole numbers"),
        ({"mask": b"text"}, "not an image"),
    ],
)
def test_a_bad_annotation_is_named_and_can_be_skipped(changes, message):
    dataset = fb.concat([samples(1), samples(1, **changes)]).decode(image=fb.Resize(40), **FOLLOW)
    with pytest.raises(fb.SampleError, match=f"row 0 of the list.*{message}"):
        one_batch(dataset)
    assert len(one_batch(dataset, on_error="skip")["boxes"]) == 1


@pytest.mark.parametrize(
    "transform",
    [v2.RandomRotation(9), fb.RandAugment(), ImageOps.mirror, A.Compose([A.HorizontalFlip()])],
)
def test_a_transform_that_cannot_be_followed_is_refused(transform):
    with pytest.raises(fb.UsageError, match="augment"):
        samples().decode(image=transform, **FOLLOW)
    with pytest.raises(fb.UsageError, match="augment"):
        samples().decode(image=transform).decode(**FOLLOW)


def test_a_users_image_only_transform_leaves_masks_and_boxes_in_place():
    class Unchanged(A.ImageOnlyTransform):
        def apply(self, image, **parameters):
            return image

    recipe = [fb.RandomCrop(48, flip=True), A.Compose([Unchanged(p=1)])]
    assert_aligned(one_batch(samples().decode(image=recipe, **FOLLOW)))


def test_a_letterbox_fits_and_pads():
    white = encode(np.full((10, 40, 3), 255, np.uint8))
    (sample,) = samples(1, image=white).decode(image=fb.Letterbox((30, 80), fill=114))
    assert sample["image"][0, :, 40].tolist() == [114] * 5 + [255] * 20 + [114] * 5


def test_a_later_decode_is_the_only_one_and_keeps_the_readers_options(tmp_path):
    write(tmp_path, {"a.jpg": encode(photo(1600, 1200), "JPEG")})
    small = fb.Resize((50, 50))
    direct = one_batch(fb.read_images(tmp_path, small, mode="L"))["image"]
    plain = fb.read_images(tmp_path, mode="L")
    assert np.array_equal(one_batch(plain.decode(image=small))["image"], direct)
    assert np.array_equal(one_batch(fb.concat([plain]).decode(image=small))["image"], direct)
    assert np.array_equal(one_batch(plain.views("image", view=small))["view"], direct)
    assert not np.array_equal(one_batch(plain.map(dict).decode(image=small))["image"], direct)


def test_views_draw_apart_for_one_fetch(store):
    size = sum(file.stat().st_size for file in photos(store.root / "pets").rglob("*.jpg"))
    crop = fb.RandomResizedCrop(16)
    views = fb.read_images("s3://pets").views(
        "image", a=crop, b=crop, small=fb.RandomCrop(8, crops=3)
    )
    batch = one_batch(views, num_workers=2)
    assert list(batch) == views.columns == ["a", "b", "small", "path", "label"]
    assert batch["small"].shape == (24, 3, 3, 8, 8) and store.count("bytes") == size
    assert not any(map(np.array_equal, batch["a"], batch["b"]))
    assert np.array_equal(one_batch(views.select("b"))["b"], batch["b"])


JOINT = {
    **{
        format: A.Compose(
            [A.RandomCrop(60, 70), A.HorizontalFlip(), A.VerticalFlip()],
            bbox_params=A.BboxParams(format, ["classes"] if format == "coco" else None),
        )
        for format in ("pascal_voc", "coco", "yolo", "albumentations")
    },
    "v2": v2.Compose([v2.RandomCrop((60, 70)), v2.RandomVerticalFlip(), *TO_FLOATS]),
    "sanitized": v2.Compose([v2.RandomCrop(40), v2.SanitizeBoundingBoxes()]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINT)
def test_augment_gives_a_library_all_the_columns(name):
    stack = np.stack([scene()[1] == number for number in (1, 2, 3)]).astype(np.uint8)
    dataset = samples().augment(JOINT[name], ["image", "mask", "boxes", "labels"])
    batch = one_batch(dataset)
    assert_aligned(batch)
    assert batch["mask"].dtype == np.int64 and len({each.tobytes() for each in batch["image"]}) > 8
    assert np.array_equal(one_batch(dataset, num_workers=2)["image"], batch["image"])
    columns = {
        "image": None,
        **FOLLOW,
        "masks": fb.Mask(),
        "boxes": fb.Boxes(along=["labels", "masks"]),
    }
    assert_aligned(one_batch(samples(masks=stack).augment(JOINT[name], columns)))
    assert one_batch(
        samples(2, boxes=[], labels=[]).augment(JOINT[name], ["image", "boxes", "labels"])
    )["boxes"][0].shape == (0, 4)


def test_augment_says_what_a_transform_lacks():
    with pytest.raises(fb.UsageError, match="bbox_params"):
        one_batch(samples().augment(A.Compose([A.HorizontalFlip()]), ["image", "boxes"]))
    with pytest.raises(fb.UsageError, match="v2"):
        samples().augment(v1.RandomHorizontalFlip(), ["image", "mask"])
    with pytest.raises(fb.UsageError, match="fill_mask=255"):
        samples().augment(A.Compose([A.Rotate()]), {"image": None, "mask": fb.Mask(fill=255)})
    with pytest.raises(fb.UsageError, match=r"'target': fb\.Mask\(\).*additional_targets"):
        unnamed = samples(target=encode(scene()[1]))
        one_batch(unnamed.augment(A.Compose([A.Rotate()]), ["image", "target"]))


def test_a_grid_draws_masks_and_boxes():
    black = encode(0 * scene()[0])
    batch = one_batch(samples(1, image=black).decode(image=fb.Letterbox(128), **FOLLOW))
    inside = np.s_[6 + 50, 6 + 90]
    edge = np.s_[6 + 50, 6 + int(batch["boxes"][0][1, 0])]
    plain, masked, boxed = (
        np.asarray(fb.grid({name: batch[name] for name in ("image", *names)}))
        for names in ([], ["mask"], ["boxes", "labels"])
    )
    assert masked[inside].any() and boxed[edge].any()
    assert not (plain[inside].any() or plain[edge].any() or boxed[inside].any())
