"""What is pinned. Each name is a key in a fixture, and each case is written as a user would."""

import random
from pathlib import Path

import numpy as np

import forebay as fb
from tests.release.reading import Case


def reading(reader, names, *arguments, **options):
    return lambda at: at.read(reader, names, *arguments, **options)


def photos(transform, **options):
    return reading(fb.read_images, "photos", transform, **options)


def visits(at):
    return at.read(fb.read_csv, "visits.csv")


def extra(at):
    return at.read(fb.read_csv, "extra.csv")


def third(at):
    return at.read(fb.read_csv, "third.csv")


def notes(at):
    return at.read(fb.read_files, "notes", labels="folder")


def joined(at):
    return fb.concat([visits(at), extra(at)])


def mixed(at):
    return fb.mix([visits(at), extra(at)], weights=[0.3, 0.7])


def low_labels(row):
    return row["label"] < 4


def python_draw(row):
    return {"id": row["id"], "draw": random.random()}


def numpy_draw(row):
    return {"id": row["id"], "draw": np.random.random(2)}


def torch_draw(row):
    import torch

    return {"id": row["id"], "draw": torch.rand(2).numpy()}


def batch_draw(batch):
    return {"id": batch["id"], "score": batch["score"] + np.random.random(len(batch["id"]))}


def regrouped(row):
    return {**row, "label": row["id"] % 5, "patient": f"p{row['id'] % 7}"}


def measured(sample):
    """Its name and its bytecode are in the names of the pinned `cache("v1")` entries."""
    return {"path": sample["path"], "size": len(sample["bytes"])}


def jittered(at):
    from torchvision import transforms

    steps = [fb.RandomResizedCrop(16, flip=True), transforms.ColorJitter(0.4, 0.4, 0.4)]
    return photos(steps, fuse=False)(at)  # Fused, it draws other numbers than torchvision does.


def with_masks(at):
    return at.read(fb.read_parquet, "segments.parquet").decode(
        image=fb.RandomResizedCrop(16, flip=True),
        mask=fb.RandomResizedCrop(16, flip=True, interpolation="nearest"),
        mode={"mask": None},
    )


def local_copy(at):
    path = at.read(fb.local_path, "visits.csv")
    return [{"bytes": Path(path).read_bytes()}]


def opened(name, offset):
    def samples(at):
        with at.read(fb.open, name) as file:
            file.seek(offset)
            return [{"bytes": file.read(1000)}]

    return samples


class Rotating:
    """A user's own sampler, whose order depends on `set_epoch`."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 90

    def __iter__(self):
        return ((7 * n + self.epoch) % 90 for n in range(90))


SHUFFLED = {"shuffle": True, "seed": 3}
LARGE_BATCHES = {"batch_size": 32}
INDICES = [5, 3, 80, 3, 41, 0, 17, 66, 89, 12, 13, 58, 2, 71, 30, 44, 9, 27]

# The ways to load a dataset. A case's own options come on top.
ORDERS = {
    "in order": {},
    "shuffled": SHUFFLED,
    "global": {"shuffle": "global", "seed": 3},
    "in order on two ranks": {"world_size": 2},
    "shuffled on two ranks": {**SHUFFLED, "world_size": 2},
    "endless": {**SHUFFLED, "batches_per_epoch": 7},
    "endless on two ranks": {**SHUFFLED, "batches_per_epoch": 4, "world_size": 2},
}
SHUFFLED_ORDERS = ("shuffled", "shuffled on two ranks")

READERS = {
    "files": Case(notes),
    "files by glob": Case(reading(fb.read_files, "notes/[ab]/*.txt")),
    "images": Case(photos(fb.Resize((12, 16))), pixels=True),
    "csv": Case(reading(fb.read_csv, "csv"), LARGE_BATCHES),
    "csv in small windows": Case(
        reading(fb.read_csv, "csv"), {**LARGE_BATCHES, "shuffle_bytes": "400KB"}
    ),
    "csv multiline": Case(reading(fb.read_csv, "multiline.csv", multiline=True), LARGE_BATCHES),
    "csv.gz": Case(reading(fb.read_csv, "csv-gz"), LARGE_BATCHES),
    "jsonl": Case(reading(fb.read_jsonl, "jsonl"), LARGE_BATCHES),
    "parquet": Case(reading(fb.read_parquet, "parquet"), LARGE_BATCHES),
    "parquet columns": Case(reading(fb.read_parquet, "parquet", ["id", "score"]), LARGE_BATCHES),
    "arrow": Case(reading(fb.read_arrow, "arrow"), LARGE_BATCHES),
    "arrow stream": Case(reading(fb.read_arrow, "arrow-stream"), LARGE_BATCHES),
    "arrow zstd": Case(reading(fb.read_arrow, "arrow-zstd"), LARGE_BATCHES),
    "arrow of several blocks": Case(
        lambda at: at.read(fb.read_arrow, "wide.arrow").select("id"), {"batch_size": 12}
    ),
    "npy": Case(reading(fb.read_numpy, "npy"), LARGE_BATCHES),
    "npy of several blocks": Case(reading(fb.read_numpy, "wide.npy")),
    "npz": Case(reading(fb.read_numpy, "stored.npz"), LARGE_BATCHES),
    "npz deflated": Case(reading(fb.read_numpy, "deflated.npz"), LARGE_BATCHES),
    "webdataset": Case(reading(fb.read_webdataset, "shards"), {"batch_size": 8}),
    "webdataset compressed": Case(reading(fb.read_webdataset, "shards-gz"), {"batch_size": 8}),
    "webdataset of several blocks": Case(
        reading(fb.read_webdataset, "wide.tar", ["cls"]), LARGE_BATCHES
    ),
    "zip members": Case(reading(fb.read_files, "stored.zip")),
    "deflated zip members": Case(reading(fb.read_files, "deflated.zip", labels="folder")),
    "tar members": Case(reading(fb.read_files, "notes.tar")),
    "compressed tar members": Case(reading(fb.read_files, "notes.tar.gz")),
    "mds": Case(reading(fb.read_mds, "mds/merged")),
    "mds zstd": Case(reading(fb.read_mds, "mds/zstd")),
    "litdata": Case(reading(fb.read_litdata, "litdata/zstd-chunk")),
    "litdata arrow": Case(reading(fb.read_litdata, "litdata/arrow"), LARGE_BATCHES),
    "litdata tokens": Case(reading(fb.read_litdata, "litdata/tokens", block_size=4)),
    "beton": Case(reading(fb.read_beton, "types.beton", ["bytes", "int", "float", "array"])),
    "read": Case(reading(fb.read, "parquet"), LARGE_BATCHES),
    "from_sequence": Case(lambda at: fb.from_sequence([(n, n / 2) for n in range(30)])),
}

SELECTIONS = {
    "take": Case(lambda at: visits(at).take(25)),
    "split of a table": Case(lambda at: visits(at).split(0.7, 0.3, seed=1)[1]),
    "split of a folder of tables": Case(
        lambda at: at.read(fb.read_parquet, "parquet").split(0.9, 0.1)[1], LARGE_BATCHES
    ),
    "split of files": Case(lambda at: notes(at).split(0.6, 0.4)[0]),
    "split of an archive": Case(lambda at: at.read(fb.read_files, "notes.tar").split(0.6, 0.4)[0]),
    "split of a sequence": Case(lambda at: fb.from_sequence(range(50)).split(0.5, 0.3, 0.2)[1]),
    "split by": Case(lambda at: visits(at).split(0.6, 0.4, by="patient")[1]),
    "filter": Case(lambda at: visits(at).filter(low_labels, ["label"]), LARGE_BATCHES),
    "concat": Case(joined, LARGE_BATCHES),
    "mix": Case(mixed, LARGE_BATCHES),
}

SAMPLERS = {
    "PerLabel": Case(visits, {"sampler": fb.PerLabel(4), "batch_size": 2}),
    "PerLabel by folder": Case(
        reading(fb.read_arrow, "arrow-labels", labels="folder"),
        {"sampler": fb.PerLabel(3), "batch_size": 1},
    ),
    "Balanced": Case(visits, {"sampler": fb.Balanced(by="patient"), "batch_size": 16}),
    "Weighted": Case(visits, {"sampler": fb.Weighted(list(range(90))), "batch_size": 16}),
    "Weighted by a column": Case(visits, {"sampler": fb.Weighted("score"), "batch_size": 16}),
}

STEPS = {
    "select": Case(lambda at: third(at).select("score", "id")),
    "stack": Case(lambda at: third(at).stack(x=["score", "label"])),
    "map drawing from random": Case(lambda at: third(at).map(python_draw)),
    "map drawing from numpy": Case(lambda at: third(at).map(numpy_draw)),
    "map drawing from torch": Case(lambda at: third(at).map(torch_draw)),
    "map_batches": Case(lambda at: third(at).map_batches(batch_draw)),
    "cache after a function": Case(lambda at: notes(at).map(measured).cache("v1")),
    "map after cache": Case(lambda at: third(at).select("id").cache().map(python_draw)),
    "drop_last": Case(third, {"batch_size": 3, "drop_last": True}),
}

TRANSFORMS = {
    "no transform": photos(None),
    "Resize": photos(fb.Resize(20)),
    "Resize with flip": photos(fb.Resize((16, 20), flip=True)),
    "Resize bicubic": photos(fb.Resize(20, interpolation="bicubic")),
    "Resize lanczos": photos(fb.Resize(20, interpolation="lanczos")),
    "Resize nearest": photos(fb.Resize(20, interpolation="nearest")),
    "CenterCrop": photos(fb.CenterCrop(24)),
    "CenterCrop with padding and flip": photos(fb.CenterCrop(56, flip=True)),
    "RandomCrop": photos(fb.RandomCrop(24)),
    "RandomCrop with crops and flip": photos(fb.RandomCrop(24, crops=3, flip=True)),
    "RandomResizedCrop": photos(fb.RandomResizedCrop(16)),
    "RandomResizedCrop with every option": photos(
        fb.RandomResizedCrop(
            16, scale=(0.3, 0.9), ratio=(0.5, 2), interpolation="bicubic", crops=2, flip=True
        )
    ),
    "Resize then CenterCrop": photos([fb.Resize(24), fb.CenterCrop(20)]),
    "one band": photos(fb.RandomResizedCrop(16), mode="L"),
    "other image formats": reading(fb.read_images, "pictures"),
    "stored bands and orientation": reading(fb.read_images, "pictures", mode=None, exif=False),
    "crops of a tiled TIFF": reading(fb.read_images, "slides", fb.RandomCrop(48, crops=2)),
    "torchvision after a built-in": jittered,
    "an image with its mask": with_masks,
    "a crop after cache": lambda at: (
        photos(fb.Resize(32))(at).cache().decode(image=fb.RandomResizedCrop(16, flip=True))
    ),
}


def _in_orders(cases, orders):
    return {
        f"{name}, {order}": Case(case.dataset, ORDERS[order] | case.options, case.pixels)
        for name, case in cases.items()
        for order in orders
    }


BATCHES = {
    **_in_orders(READERS | SELECTIONS, ORDERS),
    **_in_orders(SAMPLERS, [order for order in ORDERS if order != "global"]),
    **_in_orders(STEPS, ["in order", *SHUFFLED_ORDERS, "endless"]),
    # One image a batch, since sizes differ.
    **_in_orders(
        {name: Case(dataset, {"batch_size": 1}, True) for name, dataset in TRANSFORMS.items()},
        ["shuffled"],
    ),
    **_in_orders(
        {"random crops": Case(photos(fb.RandomResizedCrop(16, flip=True)), pixels=True)}, ORDERS
    ),
    "a list as the sampler": Case(visits, {"sampler": INDICES}),
    "tensors from workers": Case(
        lambda at: third(at).map(python_draw), {**SHUFFLED, "num_workers": 2, "output": "torch"}
    ),
}

# Each state is saved after `STEPS_TAKEN` batches of the second epoch.
STEPS_TAKEN = 2
STATES = {
    "files in order": Case(notes),
    "files shuffled": Case(notes, SHUFFLED),
    "files on two ranks": Case(notes, {**SHUFFLED, "world_size": 2}),
    "zip members": Case(reading(fb.read_files, "deflated.zip"), SHUFFLED),
    "a sequence": Case(lambda at: [{"id": n} for n in range(30)], SHUFFLED),
    "a table in order": Case(reading(fb.read_csv, "csv"), {"batch_size": 100}),
    "a table in a global order": Case(visits, {"shuffle": "global"}),
    "lanes of csv": Case(reading(fb.read_csv, "csv"), {**SHUFFLED, "batch_size": 100}),
    "lanes in small windows": Case(
        reading(fb.read_csv, "csv"), {**SHUFFLED, "batch_size": 150, "shuffle_bytes": "400KB"}
    ),
    "lanes on two ranks": Case(
        reading(fb.read_jsonl, "jsonl"), {**SHUFFLED, "batch_size": 64, "world_size": 2}
    ),
    "lanes of csv.gz": Case(reading(fb.read_csv, "csv-gz"), {**SHUFFLED, "batch_size": 100}),
    "lanes of parquet": Case(reading(fb.read_parquet, "parquet"), {**SHUFFLED, "batch_size": 100}),
    "lanes of arrow": Case(reading(fb.read_arrow, "arrow"), {**SHUFFLED, **LARGE_BATCHES}),
    "lanes of webdataset": Case(reading(fb.read_webdataset, "shards"), SHUFFLED),
    "endless files": Case(notes, {**SHUFFLED, "batches_per_epoch": 6}),
    "endless lanes": Case(
        reading(fb.read_csv, "csv"), {**SHUFFLED, "batch_size": 64, "batches_per_epoch": 5}
    ),
    "PerLabel": Case(visits, {**SHUFFLED, "sampler": fb.PerLabel(3, by="patient")}),
    "Balanced": Case(visits, {**SHUFFLED, "sampler": fb.Balanced()}),
    "Weighted": Case(visits, {**SHUFFLED, "sampler": fb.Weighted(list(range(90)))}),
    "Weighted by a column": Case(visits, {**SHUFFLED, "sampler": fb.Weighted("score")}),
    "a list as the sampler": Case(visits, {"sampler": INDICES}),
    "a user's sampler": Case(visits, {"sampler": Rotating()}),
    **{
        name: Case(SELECTIONS[name].dataset, SHUFFLED)
        for name in ("take", "split of a table", "split of files", "split by", "filter")
    },
    "concat": Case(joined, SHUFFLED),
    "mix": Case(mixed, SHUFFLED),
    "a finished epoch of files": Case(notes, {**SHUFFLED, "batch_size": 15}),
    "a finished epoch of lanes": Case(
        reading(fb.read_arrow, "arrow"), {**SHUFFLED, "batch_size": 60}
    ),
}

UNSORTED_FILES = [f"notes/a/{n:02}.txt" for n in (27, 3, 12, 0, 24, 9, 18, 6, 21, 15)]
UNSORTED_TABLES = ["visits.csv", "extra.csv", "third.csv"]
NAMED_TWICE = ["extra.csv", "third.csv", "extra.csv"]

# The release's order or split of these is not promised, so they have no batch digests. A state
# must still go on with the samples that it had left.
STATES_OF_UNPROMISED_ORDERS = {
    "files out of name order": Case(reading(fb.read_files, UNSORTED_FILES), {"batch_size": 2}),
    "files out of name order, shuffled": Case(
        reading(fb.read_files, UNSORTED_FILES), {**SHUFFLED, "batch_size": 2}
    ),
    "tables out of name order": Case(reading(fb.read_csv, UNSORTED_TABLES), {"batch_size": 20}),
    "tables out of name order, shuffled": Case(
        reading(fb.read_csv, UNSORTED_TABLES), {**SHUFFLED, "batch_size": 20}
    ),
    "tables out of name order, endless": Case(
        reading(fb.read_csv, UNSORTED_TABLES),
        {**SHUFFLED, "batch_size": 16, "batches_per_epoch": 6},
    ),
    "a brace range": Case(reading(fb.read_csv, "parts/{9..11}.csv"), {"batch_size": 20}),
    "a file named twice": Case(reading(fb.read_csv, NAMED_TWICE), SHUFFLED),
    "a split of two folders": Case(
        lambda at: at.read(fb.read_files, ["years/2024", "years/2025"]).split(0.7, 0.3)[0], SHUFFLED
    ),
    "a split of a concat": Case(lambda at: joined(at).split(0.7, 0.3)[0], SHUFFLED),
    "a split of a mix": Case(lambda at: mixed(at).split(0.7, 0.3)[0], SHUFFLED),
    "a take of a mix": Case(lambda at: mixed(at).take(50), SHUFFLED),
    "a mix inside a mix": Case(lambda at: fb.mix([mixed(at), third(at)], [0.6, 0.4]), SHUFFLED),
    "a concat holding a mix": Case(lambda at: fb.concat([mixed(at), third(at)]), SHUFFLED),
    "a filter after a map": Case(lambda at: visits(at).map(regrouped).filter(low_labels), SHUFFLED),
    "a split by a mapped column": Case(
        lambda at: visits(at).map(regrouped).split(0.6, 0.4, by="patient")[0], SHUFFLED
    ),
    "Balanced by a mapped column": Case(
        lambda at: visits(at).map(regrouped), {**SHUFFLED, "sampler": fb.Balanced(by="label")}
    ),
    "Balanced over a mix": Case(mixed, {**SHUFFLED, "sampler": fb.Balanced()}),
    "one sorted csv.gz": Case(
        reading(fb.read_csv, "sorted.csv.gz"),
        {**SHUFFLED, "batch_size": 250, "shuffle_bytes": "200KB"},
    ),
}

# The reader and the source of each file in fixtures/. They were indexed in the store.
INDEXES = {
    "table.index": (fb.read_csv, "csv"),
    "shards.index": (fb.read_webdataset, "shards"),
    "many-files.index": (fb.read_files, "many"),
    "unsorted-tables.index": (fb.read_csv, UNSORTED_TABLES),
}

GLOBAL = {"shuffle": "global", **LARGE_BATCHES}

# Each has a cache of its own, so that one kind of entry can be made anew without the others.
CACHES = {
    "whole files": Case(notes, SHUFFLED),
    "whole images": Case(photos(fb.RandomResizedCrop(16)), SHUFFLED, pixels=True),
    "ranges of an opened file": Case(opened("wide.npy", 3_000_000)),
    "an opened member": Case(opened("deflated.zip/b/01.txt", 0)),
    "local_path copies": Case(local_copy),
    "TIFF tiles": Case(TRANSFORMS["crops of a tiled TIFF"], pixels=True),
    "zip directory and members": Case(reading(fb.read_files, "deflated.zip")),
    "tar directory and members": Case(reading(fb.read_files, "notes.tar")),
    "inflated tar": Case(reading(fb.read_files, "notes.tar.gz")),
    "inflated zip member": Case(opened("large-array.zip/wide.npy", 1_000_000)),
    "csv blocks of a zip member": Case(reading(fb.read_csv, "large-member.zip"), LARGE_BATCHES),
    "csv blocks": Case(reading(fb.read_csv, "csv"), {**SHUFFLED, **LARGE_BATCHES}),
    "csv counts": Case(reading(fb.read_csv, "csv"), GLOBAL),
    "csv.gz blocks": Case(reading(fb.read_csv, "csv-gz"), GLOBAL),
    "multiline csv cuts": Case(reading(fb.read_csv, "multiline.csv", multiline=True), GLOBAL),
    "jsonl blocks": Case(reading(fb.read_jsonl, "jsonl"), GLOBAL),
    "parquet footers and blocks": Case(reading(fb.read_parquet, "parquet"), GLOBAL),
    "arrow blocks": Case(reading(fb.read_arrow, "arrow"), {**SHUFFLED, **LARGE_BATCHES}),
    "arrow stream offsets": Case(reading(fb.read_arrow, "arrow-stream"), GLOBAL),
    "arrow rows by label": SAMPLERS["PerLabel by folder"],
    "compressed arrow blocks": Case(reading(fb.read_arrow, "arrow-zstd"), GLOBAL),
    "npy headers and ranges": Case(reading(fb.read_numpy, "npy"), {**SHUFFLED, **LARGE_BATCHES}),
    "npz": Case(reading(fb.read_numpy, "deflated.npz"), GLOBAL),
    "tar shard chunks": Case(reading(fb.read_webdataset, "shards"), SHUFFLED),
    "tar shard walks": Case(reading(fb.read_webdataset, "shards"), GLOBAL),
    "tar shard block starts": Case(reading(fb.read_webdataset, "wide.tar", ["cls"]), LARGE_BATCHES),
    "inflated tar shards": Case(reading(fb.read_webdataset, "shards-gz"), GLOBAL),
    "mds ranges": Case(reading(fb.read_mds, "mds/merged"), SHUFFLED),
    "inflated mds": Case(reading(fb.read_mds, "mds/zstd"), GLOBAL),
    "inflated litdata": Case(reading(fb.read_litdata, "litdata/zstd-chunk"), GLOBAL),
    "litdata arrow blocks": Case(reading(fb.read_litdata, "litdata/arrow"), GLOBAL),
    "beton ranges": READERS["beton"],
}
# An epoch of these reads a few random parts, and the loader fetches later epochs' parts ahead.
# Their caches are filled for many epochs, so that they hold every part.
READ_IN_RANDOM_PARTS = ("TIFF tiles", "arrow rows by label")

# These caches hold only what `cache()` stored, and none of the files that it was made from.
STEP_CACHES = {
    "built-in steps": Case(lambda at: photos(fb.Resize((12, 16)))(at).cache(), pixels=True),
    "built-in steps before a random one": Case(TRANSFORMS["a crop after cache"], pixels=True),
    "a named function": STEPS["cache after a function"],
}
