"""What holds for every dataset holds for these formats too."""

import json
import pickle
import shutil

import numpy as np
import pytest

import forebay as fb
from tests.formats.converted import samples
from tests.formats.converted.checks import batches, copy, same
from tests.formats.converted.samples import FILES, ROWS

# Each fixture, with its column of numbers that tell the rows apart.
FIXTURES = {
    "mds/types": "int",
    "mds/zstd": "id",
    "litdata/types": "id",
    "litdata/zstd-batch": "id",
    "litdata/arrow-zstd": "id",
    "beton/types.beton": "int",
}
each_format = pytest.mark.parametrize(("name", "column"), FIXTURES.items(), ids=list(FIXTURES))


def steps(dataset, batch_size, state=None, **options):
    with fb.Loader(dataset, batch_size, output="numpy", num_workers=0, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return [(next(iter(batch.values())).tolist(), loader.state_dict()) for batch in loader]


@each_format
def test_a_state_from_a_local_copy_resumes_on_two_ranks_from_a_store(store, name, column):
    path = copy(name, store.root / "data")
    local, remote = (fb.read(at, columns=[column]) for at in (path, f"s3://data/{path.name}"))
    size = 2 if len(local) == ROWS else 64
    alone = steps(local, size, shuffle=True, drop_last=True)
    ids = [each for step, _ in alone for each in step]
    assert len(set(ids)) == len(ids) == len(local) // size * size
    options = {"shuffle": True, "drop_last": True, "world_size": 2}
    first, second = (steps(remote, size // 2, alone[0][1], rank=r, **options) for r in (0, 1))
    together = [sorted(one + other) for (one, _), (other, _) in zip(first, second, strict=True)]
    assert together == [sorted(step) for step, _ in alone[1:]]


@each_format
def test_the_pickle_is_small_and_the_files_are_left_as_they_were(tmp_path, name, column):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    dataset, before = fb.read(copy(name, tmp_path)), contents()
    rows = list(dataset)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 4000
    same(list(pickle.loads(pickled)), rows)
    assert contents() == before


@each_format
def test_filters_and_samplers_see_the_stored_fields(tmp_path, name, column):
    dataset = fb.read(copy(name, tmp_path), columns=[column])
    ids = [sample[column] for sample in dataset]
    chosen = dataset.filter(lambda sample: sample[column] in ids[1:4])
    assert [sample[column] for sample in chosen] == ids[1:4]
    assert steps(dataset, 3, sampler=[6, 0, 6])[0][0] == [ids[6], ids[0], ids[6]]


@pytest.mark.parametrize("name", ["mds/zstd", "litdata/arrow", "beton/types.beton"])
def test_folders_give_labels(tmp_path, name):
    for label in ("cat", "dog"):
        copy(name, tmp_path / label)
    dataset = fb.read(tmp_path, labels="folder")
    assert dataset.classes == ["cat", "dog"]
    assert [sample["label"] for sample in dataset] == [0] * ROWS + [1] * ROWS


@pytest.mark.parametrize("kind", ["mds", "litdata"])
def test_a_dataset_that_is_written_again_is_never_read_stale(store, kind):
    old, new = {"mds": ("gz", "types"), "litdata": ("lone", "pairs")}[kind]
    shutil.copytree(FILES / kind / old, store.root / "data")
    same(list(fb.read("s3://data")), list(fb.read(FILES / kind / old)))
    shutil.rmtree(store.root / "data")
    shutil.copytree(FILES / kind / new, store.root / "data", copy_function=shutil.copy)
    same(list(fb.read("s3://data")), list(fb.read(FILES / kind / new)))


def test_a_bad_image_is_named_or_skipped(tmp_path):
    chunk = copy("litdata/pairs", tmp_path) / "chunk-0-0.bin"
    good = samples.picture(2, "png")
    chunk.write_bytes(chunk.read_bytes().replace(good, bytes(len(good)), 1))
    dataset = fb.read(chunk.parent).decode(field0=fb.CenterCrop(8))
    with pytest.raises(fb.SampleError, match=r"row 2 of .*chunk-0-0\.bin"):
        batches(dataset)
    found = np.concatenate([batch["field1"] for batch in batches(dataset, on_error="skip")])
    assert found.tolist() == [0, 1, 3, 4, 5, 6]


@pytest.mark.parametrize("name", ["color", "x", "nested"])
def test_public_mds_folders_are_read(corpus, name):
    expected = json.loads((corpus / "expected.json").read_text())
    prefix = f"other/mds/{name}/"
    shards = [v for k, v in expected.items() if k.startswith(prefix) and v["kind"] == "mds"]
    rows = list(fb.read(corpus / prefix))
    assert len(rows) == sum(shard["rows"] for shard in shards)
    assert list(rows[-1]) == shards[0]["columns"]
