"""Datasets as people lay them out: a table beside photos, COCO, pairs with masks, categories."""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import workloads
from benchmarks.job import Job, measure
from benchmarks.jpegs import jpeg, picture
from benchmarks.memory import own_tree, take_sample
from benchmarks.model import CPUS, Figures, Row, Scenario, Suite, Target
from benchmarks.suites.photos import contenders
from benchmarks.suites.photos.contenders import BATCH, SIZE, number

SMALL_BATCH = 16
COCO_IMAGES = 118_000  # The file lists as many as COCO's does. An epoch takes some of them.
COCO_USED = 4000
PAIRS = 2000
PAIR_SIDE = 1024
CROP = 512
ROWS_AT_ONCE = 1024
TEXT_COLUMNS = {"city": 2000, "job": 40, "device": 5, "country": 200}
NUMBERS = [f"x{n}" for n in range(26)]


def described_photos(out: Path, scale: float) -> None:
    source = workloads.ensure(out.parent, workloads.photos, scale)
    lines = ["id,species"]
    for file in workloads.files(source):
        (out / "images" / file.parent.name).mkdir(parents=True, exist_ok=True)
        (out / "images" / file.relative_to(source)).hardlink_to(file)
        lines.append(f"{number(file.name)},{file.parent.name}")
    (out / "train.csv").write_text("\n".join(lines))


def photos(job: Job, *, attached: bool) -> Figures:
    import torch  # noqa: F401

    import forebay as fb

    root = job.source("s3")
    crop = fb.RandomResizedCrop(SIZE, flip=True)

    def build() -> Iterable[Any]:
        if attached:
            table = fb.read_csv(f"{root}/train.csv").categorize(label="species")
            dataset = table.attach(image=f"{root}/images/{{species}}/{{id:07d}}.jpg")
            return fb.Loader(dataset.decode(image=crop), BATCH, shuffle=True)
        return fb.Loader(fb.read_images(f"{root}/images", crop), BATCH, shuffle=True)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["image"], batch["id"] if attached else list(map(number, batch["path"]))

    return contenders.train(job, build, unpack, epochs=3)


def coco(out: Path, scale: float) -> None:
    """450 MB of annotations at any scale: 7.3 objects an image, each with an outline."""
    rng = np.random.default_rng(0)
    sizes = [(640, 480), (640, 427), (480, 640), (500, 375)]
    pool = [jpeg(picture(rng, *sizes[n % 4]), 93, 0) for n in range(200)]
    (out / "images").mkdir()
    for n in workloads.scaled(COCO_USED, scale):
        (out / "images" / f"{n:012}.jpg").write_bytes(pool[n % len(pool)])
    images = [
        {"id": n, "file_name": f"{n:012}.jpg", "width": sizes[n % 4][0], "height": sizes[n % 4][1]}
        for n in range(COCO_IMAGES)
    ]
    categories = [{"id": n + 1, "name": f"class{n}"} for n in range(80)]
    outlines = [json.dumps([rng.uniform(0, 370, 54).round(2).tolist()]) for _ in range(1000)]
    owners = rng.integers(0, COCO_IMAGES, 860_000).tolist()
    boxes = rng.uniform(5, 185, (len(owners), 4)).round(2).tolist()
    with (out / "instances.json").open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        file.write(', "annotations": [')
        for n, (owner, box) in enumerate(zip(owners, boxes, strict=True)):
            rest = {"area": box[2] * box[3], "iscrowd": 0, "image_id": owner, "bbox": box}
            rest |= {"category_id": n % 80 + 1, "id": n}
            file.write(
                f'{"," * bool(n)}{{"segmentation": {outlines[n % 1000]}, {json.dumps(rest)[1:]}'
            )
        file.write("]}")


def torch_loader(dataset: Any, workers: int, **options: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    forked = {"persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, SMALL_BATCH, True, num_workers=workers, **forked, **options)


def detection(job: Job, *, workers: int | None = None) -> Figures:
    """With `workers`, torchvision's `CocoDetection`, which decodes with `decode_image`."""
    import torch
    from torchvision import datasets, io, tv_tensors
    from torchvision.transforms import v2

    import forebay as fb

    used = workloads.scaled(COCO_USED, job.scale)
    annotations = job.folder / "instances.json"
    steps = [v2.Resize(None, max_size=640), v2.CenterCrop(640), v2.RandomHorizontalFlip()]
    transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes()])

    class Detection(datasets.CocoDetection):
        def __len__(self) -> int:
            return len(used)

        def __getitem__(self, index: int) -> Any:
            name = self.coco.imgs[self.ids[index]]["file_name"]
            image = tv_tensors.Image(io.decode_image(f"{self.root}/{name}", "RGB"))
            objects = self._load_target(self.ids[index])
            corners = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 4)
            corners[:, 2:] += corners[:, :2]
            boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.shape[1:])
            labels = torch.tensor([each["category_id"] for each in objects])
            return transform({"image": image, "boxes": boxes, "labels": labels, "id": index})

    def collate(samples: list[Any]) -> Any:
        batch = {name: [each[name] for each in samples] for name in ("boxes", "labels")}
        images = torch.utils.data.default_collate([each["image"] for each in samples])
        return batch | {"image": images, "image_id": [each["id"] for each in samples]}

    @functools.cache  # This keeps the loader alive, so that its memory can be read at the end.
    def build() -> Iterable[Any]:
        if workers:
            dataset = Detection(job.folder / "images", str(annotations))
            return torch_loader(dataset, workers, collate_fn=collate)
        ours = fb.read_coco(annotations, job.folder / "images").take(len(used))
        ours = ours.decode(image=fb.Letterbox(640, flip=True), boxes=fb.Boxes(along=["labels"]))
        return fb.Loader(ours, SMALL_BATCH, shuffle=True)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["image"], batch["image_id"]

    figures = measure(job, build, unpack, [used], epochs=3)
    # A later epoch is over too soon for the runner to sample its memory.
    return figures | {"held": take_sample(own_tree()).private}


def masked_photos(out: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    pool = []
    for _ in range(40):
        regions = np.asarray(picture(rng, 64, 64).convert("L").resize((PAIR_SIDE,) * 2)) // 24
        Image.fromarray(regions).save(mask := io.BytesIO(), "PNG")
        pool.append((jpeg(picture(rng, PAIR_SIDE, PAIR_SIDE), 90, 2), mask.getvalue()))
    for at, (folder, ending) in enumerate([("images", "jpg"), ("masks", "png")]):
        (out / folder).mkdir()
        for n in workloads.scaled(PAIRS, scale):
            (out / folder / f"{n:07}.{ending}").write_bytes(pool[n % len(pool)][at])


def pairs(job: Job, *, workers: int | None = None) -> Figures:
    """With `workers`, a `DataLoader` whose dataset gets each file with boto3."""
    import boto3
    import torch
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    import forebay as fb

    ids = workloads.scaled(PAIRS, job.scale)
    transform = v2.Compose([v2.RandomCrop(CROP), v2.RandomHorizontalFlip()])

    class Pairs:
        client: Any = None

        def __len__(self) -> int:
            return len(ids)

        def __getitem__(self, index: int) -> Any:
            image = tv_tensors.Image(self.decoded(f"images/{index:07}.jpg"))
            image, mask = transform(image, tv_tensors.Mask(self.decoded(f"masks/{index:07}.png")))
            return {"image": image, "mask": mask[0].long(), "path": f"{index:07}.jpg"}

        def decoded(self, key: str) -> Any:
            self.client = self.client or boto3.client("s3")
            data = self.client.get_object(Bucket=job.folder.name, Key=key)["Body"].read()
            return io.decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def build() -> Iterable[Any]:
        if workers:
            return torch_loader(Pairs(), workers)
        root = job.source("s3")
        ours = fb.read_images(f"{root}/images").attach(mask=f"{root}/masks/{{stem}}.png")
        ours = ours.decode(image=fb.RandomCrop(CROP, flip=True), mask=fb.Mask())
        return fb.Loader(ours, SMALL_BATCH, shuffle=True)

    def unpack(batch: Any) -> tuple[Any, Any]:
        return batch["mask"], list(map(number, batch["path"]))

    return measure(job, build, unpack, [ids], epochs=1 if workers else 2)


def mixed_csv(out: Path, scale: float) -> None:
    """As `csv`, with four of its columns both as text and as that text's number."""
    import pyarrow as pa
    from pyarrow.csv import write_csv

    rng = np.random.default_rng(0)
    rows = workloads.CSV_ROWS
    for shard in workloads.scaled(workloads.CSV_SHARDS, scale):
        columns = {"id": np.arange(rows) + rows * shard}
        columns |= {name: rng.normal(size=rows).round(5) for name in NUMBERS}
        for name, count in TEXT_COLUMNS.items():
            codes = columns[f"{name}_number"] = rng.integers(0, count, rows)
            columns[name] = pa.array([f"{name} {n}" for n in range(count)]).take(codes)
        write_csv(pa.table(columns), out / f"part-{shard:05d}.csv")


def table(job: Job, *, prepared: bool) -> Figures:
    import torch  # noqa: F401

    import forebay as fb

    def make() -> Any:
        dataset = fb.read_csv(job.source(None))
        if not prepared:
            codes = [f"{name}_number" for name in TEXT_COLUMNS]
            return dataset.stack(x=NUMBERS).stack(codes=codes, dtype="int64")
        dataset = dataset.categorize(**{name: name for name in TEXT_COLUMNS}).standardize(*NUMBERS)
        dataset = dataset.stack(x=NUMBERS).stack(codes=list(TEXT_COLUMNS), dtype="int64")
        return dataset.split(0.9, 0.1)[0]

    def build() -> Iterable[Any]:
        return fb.Loader(make().select("id", "x", "codes"), ROWS_AT_ONCE, shuffle=True)

    ids: Any = range(workloads.CSV_ROWS * len(workloads.files(job.folder)))
    if prepared:  # Which rows a split keeps is found with another cache, before the clock starts.
        fb.configure(cache_dir=job.scratch / "other")
        ids = fb.read_csv(job.source(None)).split(0.9, 0.1)[0].column("id")
        fb.configure(cache_dir=job.cache)
    return measure(job, build, lambda batch: (batch["x"], batch["id"]), [ids], epochs=6)


SCENARIOS = {
    "attach": Scenario("Photos from S3, by a CSV or by folders", ["first_batch", "first", "later"]),
    "coco": Scenario("Detection at 640 pixels", ["first_batch", "later", "private", "held"]),
    "pairs": Scenario("Crops of images and masks from S3", ["first_batch", "first", "later"]),
    "table": Scenario("A local CSV", ["first_batch", "first", "later"]),
}
HEADINGS = {"held": "Private memory after three epochs, GB"}
ROWS = [
    Row("attach/table", photos, described_photos, {"attached": True}),
    Row("attach/folders", photos, described_photos, {"attached": False}),
    Row("coco/forebay", detection, coco),
    Row("coco/torchvision", detection, coco, {"workers": CPUS}),
    Row("pairs/forebay", pairs, masked_photos),
    Row("pairs/boto3", pairs, masked_photos, {"workers": 8 * CPUS}),
    Row("table/prepared", table, mixed_csv, {"prepared": True}),
    Row("table/numbers", table, mixed_csv, {"prepared": False}),
]
TARGETS = [
    Target("attach, cold", "attach/table:first", "attach/folders:first", at_least=0.9),
    Target("attach, warm", "attach/table:later", "attach/folders:later", at_least=0.9),
    Target("Detection", "coco/forebay:later", "coco/torchvision:later", at_least=2),
    Target("Its memory", "coco/forebay:held", "coco/torchvision:held", at_most=1 / 3),
    Target("Pairs, cold", "pairs/forebay:first", "pairs/boto3:first", at_least=2.5),
    Target("A prepared table", "table/prepared:later", "table/numbers:later", at_least=0.7),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
