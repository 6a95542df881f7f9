import json

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms import v2

import forebay as fb
from tests.decoders.pictures import batches
from tests.formats.detection.layouts import coco, coco_document, coco_images
from tests.servers import write
from tests.steps.annotations.scenes import BOXES, HEIGHT, WIDTH, assert_aligned, scene, with_exif
from tests.storage.archives.packing import pack


def test_a_sample_is_an_image_with_its_objects(tmp_path):
    dataset = fb.read_coco(*coco(tmp_path))
    first, last = dataset[0], dataset[-1]
    assert len(dataset) == 6 and dataset.classes == ["red", "green", "blue"]
    assert list(first) == dataset.columns and first["image"].shape == (3, HEIGHT, WIDTH)
    assert (first["path"], first["image_id"], first["boxes"].dtype) == ("0.png", 100, np.float32)
    assert np.array_equal(first["boxes"], BOXES) and last["boxes"].shape == (0, 4)
    found = [first[name].tolist() for name in ("labels", "category_id", "iscrowd")]
    assert found == [[0, 1, 2], [1, 7, 90], [0, 1, 0]]


@pytest.mark.parametrize(
    "then",
    [
        lambda ds, crop: ds.decode(image=crop, boxes=fb.Boxes(along=["labels"])),
        lambda ds, crop: ds.decode(image=crop),
        lambda ds, crop: ds.split(0.9, 0.1)[0].with_transform(crop),
        lambda ds, crop: fb.concat([ds, ds]).decode(image=crop, masks=fb.Mask()),
        lambda ds, crop: ds.decode(image=fb.Letterbox(100)).cache().decode(image=crop),
        lambda ds, crop: ds.map(dict).decode(
            image=crop, boxes=fb.Boxes(along=["labels"]), mask=fb.Mask(), masks=fb.Mask()
        ),
        lambda ds, crop: ds.augment(v2.RandomCrop(40), ["image", "boxes", "labels"]),
    ],
)
def test_all_of_an_objects_columns_stay_in_step(tmp_path, then):
    dataset = then(fb.read_coco(*coco(tmp_path), masks=True), fb.RandomCrop(40, flip=True))
    (batch,) = batches(dataset, output="torch")
    assert_aligned(batch)
    assert min(map(len, batch["labels"][:4])) < 3
    for labels, ids, crowds in zip(
        *map(batch.get, ("labels", "category_id", "iscrowd")), strict=True
    ):
        assert ids.tolist() == [dataset.categories["category_id"][at] for at in labels]
        assert crowds.tolist() == (labels == 1).tolist()


def test_cocoeval_takes_what_the_dataset_gives(tmp_path):
    annotations, images = coco(tmp_path)
    dataset = fb.read_coco(annotations, images)
    results = [
        {"image_id": row["image_id"], "category_id": dataset.categories["category_id"][label]}
        | {"bbox": [x, y, right - x, bottom - y], "score": 1.0}
        for row in dataset
        for (x, y, right, bottom), label in zip(row["boxes"].tolist(), row["labels"], strict=True)
    ]
    truth = COCO(str(annotations))
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(5))
def test_masks_are_those_of_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.random(12)) * 2 * np.pi
    star = (60, 40) + np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(
        25, 70, (12, 1)
    )
    polygons = [star.ravel().tolist(), [1, 1, 20, 2, 9, 15]]
    noise = np.asfortranarray(rng.random((HEIGHT, WIDTH)) < 0.02, np.uint8)
    packed = {"size": [HEIGHT, WIDTH], "counts": rle.encode(noise)["counts"].decode()}
    plain = {"size": [HEIGHT, WIDTH], "counts": [100, 50, HEIGHT * WIDTH - 150]}
    document = coco_document()
    for annotation, shape in zip(
        document["annotations"][::5], (polygons, packed, plain), strict=True
    ):
        annotation["segmentation"] = shape
    ours = fb.read_coco(*coco(tmp_path, document), masks=True)[0]["masks"]
    drawn = rle.decode(rle.merge(rle.frPyObjects(polygons, HEIGHT, WIDTH)))
    assert (ours[0] & drawn).sum() / (ours[0] | drawn).sum() > 0.98
    assert np.array_equal(ours[1], noise) and np.flatnonzero(ours[2].T).tolist() == [
        *range(100, 150)
    ]


def test_the_file_is_parsed_once_a_machine_and_selections_read_no_image(store):
    write(store.root / "b", {"instances.json": json.dumps(coco_document())})
    pack(store.root / "b/train.zip", {f"train2017/{n}": data for n, data in coco_images().items()})
    dataset = fb.read_coco("s3://b/instances.json", images="s3://b/train.zip")
    assert len(dataset.filter(lambda row: len(row["boxes"]))) == 5
    assert store.count("bytes") == (store.root / "b/instances.json").stat().st_size
    assert_aligned(batches(dataset.decode(image=fb.Letterbox(64)), num_workers=2)[0])
    store.reset()
    assert len(fb.read_coco("s3://b/instances.json", masks=True)) == 6 and not store.count("bytes")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_images_may_lie_beside_a_file_that_windows_saved(tmp_path, encoding):
    write(tmp_path, coco_images() | {"a.json": json.dumps(coco_document()).encode(encoding)})
    assert_aligned(batches(fb.read_coco(tmp_path / "a.json"))[0])


def test_the_stated_size_tells_the_frame_of_a_turned_image(tmp_path):
    annotations, images = coco(tmp_path)
    write(images, {"0.png": with_exif(scene()[0], 6), "1.png": with_exif(scene()[0], 3)})
    dataset = fb.read_coco(annotations, images, masks=True)
    for part in dataset[:1], dataset[:1].decode(image=fb.Letterbox(64)):
        assert_aligned(batches(part)[0])
    with pytest.raises(fb.SampleError, match=r"row 1 of .*drawn_on="):
        dataset[1]
    for part in dataset[:2], dataset[:2].map(dict):
        told = {"boxes": fb.Boxes(drawn_on="stored"), "mask": fb.Mask(), "masks": fb.Mask()}
        assert_aligned(batches(part.decode(image=fb.Letterbox(64), **told))[0])


def test_boxes_are_scaled_to_a_resized_image_and_refused_for_another(tmp_path):
    annotations, images = coco(tmp_path)
    write(images, {"0.png": with_exif(scene(BOXES / 2, (60, 40))[0], 1)})
    write(images, {"1.png": with_exif(scene()[0][:40], 1)})
    dataset = fb.read_coco(annotations, images)
    assert np.array_equal(dataset[0]["boxes"], BOXES / 2)
    with pytest.raises(fb.SampleError, match="120 x 80 pixels and the image has 120 x 40"):
        dataset[1]


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("annotations", {"image_id": 5}, "annotation 1 of .*instances.json is for the image 5"),
        ("annotations", {"category_id": 2}, "is for the category 2, which the file does not list"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotation 1 of .* has the bbox \[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "has the bbox"),
        ("images", {"id": 101}, "a second image with the id 101"),
        ("images", {"file_name": 3}, "cannot read .* as COCO"),
    ],
)
def test_a_bad_file_is_named(tmp_path, part, changes, message):
    document = coco_document()
    document[part][0] |= changes
    with pytest.raises(fb.FormatError, match=message):
        len(fb.read_coco(*coco(tmp_path, document)))


def test_a_cut_file_and_a_second_conversion_are_refused(tmp_path):
    annotations, images = coco(tmp_path)
    with pytest.raises(fb.UsageError, match="already comes as xyxy"):
        fb.read_coco(annotations, images).decode(image=None, boxes=fb.Boxes("xywh"))
    annotations.write_bytes(annotations.read_bytes()[:500])
    with pytest.raises(fb.FormatError, match="copied whole"):
        len(fb.read_coco(annotations, images))
