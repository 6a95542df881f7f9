import gzip
import itertools
import json
import random
import shutil
import struct

import numpy as np
import pytest

import forebay as fb
from tests.formats.converted import samples
from tests.formats.converted.checks import (
    batches,
    blob,
    copy,
    edit_index,
    holds,
    pack,
    patch,
    survives_damage,
)
from tests.formats.converted.samples import FILES, ROWS

MDS = FILES / "mds"


def write(folder, shards, rows, size, zipped=False):
    """Shards that are too large to keep as fixtures. Row `i` is `blob(i, size)` and `i`."""
    folder.mkdir()
    entries = []
    for shard in range(shards):
        blobs = {i: blob(i, size) for i in range(shard * rows, (shard + 1) * rows)}
        data = pack([struct.pack(f"<I{len(b)}sq", len(b), b, i) for i, b in blobs.items()])
        name, stored = f"{shard}.mds" + ".gz" * zipped, gzip.compress(data, 1) if zipped else data
        (folder / name).write_bytes(stored)
        entries.append(
            {
                "format": "mds",
                "samples": rows,
                "column_names": ["blob", "id"],
                "column_encodings": ["bytes", "int"],
                "column_sizes": [None, 8],
                "compression": "gz" if zipped else None,
                "raw_data": {"basename": f"{shard}.mds", "bytes": len(data)},
                "zip_data": {"basename": name, "bytes": len(stored)} if zipped else None,
            }
        )
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def test_every_encoding_reads_back_as_it_was_written(store):
    holds(fb.read_mds(MDS / "types"), samples.mds, ROWS)
    holds(fb.read_mds(f"s3://{copy('mds/types', store.root).name}"), samples.mds, ROWS)


@pytest.mark.parametrize("codec", ["br", "bz2", "gz", "snappy", "zstd"])
def test_compressed_shards_are_read(codec):
    holds(fb.read_mds(MDS / codec), samples.small, ROWS)


def test_a_merged_index_gives_each_sample_once_and_in_its_order():
    holds(fb.read_mds(MDS / "merged"), samples.small, ROWS)


def test_parts_that_were_never_merged_are_all_read(tmp_path):
    folder = copy("mds/merged", tmp_path)
    (folder / "index.json").unlink()
    assert [sample["id"] for sample in fb.read_mds(folder)] == [5, 6, 0, 1, 2, 3, 4]


def test_a_folder_is_read_by_its_index_from_a_web_server_and_from_a_zip(store, tmp_path):
    folder = copy("mds/merged", store.root)
    copy("mds/gz", store.root)
    zipped = shutil.make_archive(tmp_path / "data", "zip", folder)
    web = [f"{store.url}/mds-merged/", f"{store.url}/mds-gz/index.json"]
    for source in (folder / "index.json", zipped, *web):
        holds(fb.read_mds(source), samples.small, ROWS)


def test_a_shard_that_streaming_has_decompressed_is_read(tmp_path):
    shard = copy("mds/gz", tmp_path) / "shard.00000.mds.gz"
    shard.with_suffix("").write_bytes(gzip.decompress(shard.read_bytes()))
    shard.unlink()
    holds(fb.read_mds(shard.parent), samples.small, ROWS)


def test_read_recognises_the_folder():
    holds(fb.read(MDS / "zstd"), samples.small, ROWS)


def test_a_batch_has_arrays_for_numbers_and_lists_for_the_rest():
    batch = batches(fb.read_mds(MDS / "types", ["uint8", "ndarray:float32:2,3", "json", "str"]))[0]
    assert batch["uint8"].dtype == np.uint8
    assert batch["ndarray:float32:2,3"].shape == (4, 2, 3)
    assert batch["json"] == [samples.tree(i) for i in range(4)]
    assert batch["str"] == ["naïve " * i for i in range(4)]


def test_images_of_every_encoding_are_decoded_in_the_workers():
    dataset = fb.read_mds(MDS / "types", ["png", "jpeg", "pil"]).take(1)
    crop = fb.CenterCrop((8, 10))
    (batch,) = batches(dataset.decode(png=crop, jpeg=crop, pil=crop), num_workers=1)
    np.testing.assert_array_equal(batch["png"][0], samples.planes(0))
    np.testing.assert_array_equal(batch["pil"][0], samples.planes(0))
    assert np.abs(batch["jpeg"][0].astype(int) - samples.planes(0)).max() < 8


def test_pickles_are_refused_unless_allowed_or_left_out():
    with pytest.raises(fb.FormatError, match=r"'thing' as pickles.*allow_pickle=True"):
        list(fb.read_mds(MDS / "pickled"))
    holds(fb.read_mds(MDS / "pickled", allow_pickle=True), samples.pickled, ROWS)
    holds(fb.read_mds(MDS / "pickled", ["id"]), lambda i: {"id": i}, ROWS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zipped", "rows", "size"), [(False, 90, 40_000), (True, 90, 40_000), (False, 20_000, 50)]
)
def test_large_shards_shuffle_alike_everywhere_and_are_fetched_once(store, zipped, rows, size):
    folder = write(store.root / "data", 2, rows, size, zipped)
    local = batches(fb.read_mds(folder), 64, shuffle=True)
    ids = np.concatenate([batch["id"] for batch in local]).tolist()
    assert sorted(ids) == list(range(2 * rows)) != ids
    assert [b for batch in local[:3] for b in batch["blob"]] == [blob(i, size) for i in ids[:192]]
    for _ in range(2):
        remote = batches(fb.read_mds("s3://data"), 64, shuffle=True)
        assert [batch["blob"] for batch in remote] == [batch["blob"] for batch in local]
    assert store.count("bytes") < 1.1 * sum(file.stat().st_size for file in folder.iterdir())


def test_one_sample_costs_a_small_part_of_its_shard(store):
    write(store.root / "data", 1, 200, 50_000)
    assert fb.read_mds("s3://data")[150]["blob"] == blob(150, 50_000)
    assert store.count("bytes") < 2e6


def test_local_shards_are_not_copied(tmp_path, cache_dir):
    batches(fb.read_mds(write(tmp_path / "data", 1, 60, 50_000)), shuffle=True)
    assert sum(file.stat().st_size for file in cache_dir.rglob("*") if file.is_file()) < 50_000


@pytest.mark.filterwarnings("ignore:The shuffle draws on few places")
@pytest.mark.parametrize("zipped", [False, True])
def test_a_resumed_loader_goes_on_in_the_middle_of_a_shard(tmp_path, cache_dir, zipped):
    folder = write(tmp_path / "data", 1, 120, 40_000, zipped)
    options = {"shuffle": True, "shuffle_bytes": "3MB", "output": "numpy", "num_workers": 0}
    with fb.Loader(fb.read_mds(folder), 10, **options) as loader:
        seen = [(batch["blob"], loader.state_dict()) for batch in loader]
    shutil.rmtree(cache_dir)
    with fb.Loader(fb.read_mds(folder), 10, **options) as loader:
        loader.load_state_dict(seen[7][1])
        assert [batch["blob"] for batch in loader] == [blobs for blobs, _ in seen[8:]]


@pytest.mark.parametrize("trouble", ["deleted", "too small"])
def test_large_values_come_whatever_becomes_of_the_cache(store, cache_dir, monkeypatch, trouble):
    write(store.root / "data", 2, 60, 40_000)
    if trouble == "too small":
        monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "2MB")
    dataset, seen = fb.read_mds("s3://data").map(dict), []
    with fb.Loader(dataset, 4, shuffle=True, output="numpy", num_workers=1) as loader:
        for batch in itertools.chain(loader, loader):
            assert batch["blob"] == [blob(i, 40_000) for i in batch["id"]]
            seen += batch["id"].tolist()
            if trouble == "deleted" and len(seen) == 20:
                shutil.rmtree(cache_dir, ignore_errors=True)
    assert sorted(seen) == sorted([*range(120)] * 2)


def test_random_steps_after_a_cache_are_alike_from_every_copy_of_the_shards(store):
    def noise(source):
        cached = fb.read_mds(source).map(lambda row: {"id": row["id"]}).cache("ids")
        return batches(cached.map(lambda _: {"x": random.random()}), 8)[0]["x"].tolist()

    plain, zipped = (
        write(store.root / name, 1, 8, 40_000, name == "gz") for name in ("data", "gz")
    )
    assert noise(plain) == noise("s3://data") == noise(zipped)


def shard(**changes):
    return lambda index: index["shards"][0].update(changes)


def named(name):
    return lambda index: index["shards"][0]["raw_data"].update(basename=name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(version=3), "unknown version 3"),
        (lambda index: index.update(shards=[]), "names no shard"),
        (shard(format="json"), "'json', not MDS. Use read_jsonl"),
        (shard(column_encodings=["bytes", "int", "wav"]), "'text' in an unknown encoding, 'wav'"),
        (shard(column_names=["blob", "id"]), "index.json is damaged"),
        (shard(compression="lzo"), "unknown compression 'lzo'"),
        (shard(samples=-1), "index.json is damaged"),
        (shard(samples=10**12), "cannot hold"),
        (shard(samples=ROWS - 1), "has 7 rows, and its index says 6"),
        (lambda index: index["shards"][0]["raw_data"].update(bytes=10**12), "500 times"),
        (lambda index: index["shards"][0]["zip_data"].update(bytes=5), "index.json says 5"),
        (lambda index: index["shards"][0]["zip_data"].update(basename="x"), "x, which is missing"),
        *[
            (named(name), "outside its folder")
            for name in ("../other.mds", "a/../../other.mds", "/other.mds", "s3://other/a.mds")
        ],
    ],
)
def test_a_bad_index_is_refused_by_name(tmp_path, change, message):
    edit_index(folder := copy("mds/gz", tmp_path), change)
    with pytest.raises(fb.FormatError, match=message) as caught:
        list(fb.read_mds(folder))
    assert str(folder) in str(caught.value)


def test_shards_that_disagree_on_a_column_are_refused(tmp_path):
    folder = copy("mds/merged", tmp_path)
    edit_index(folder, shard(column_encodings=["bytes", "float64", "str"]))
    with pytest.raises(fb.FormatError, match=r"stores 'id' as float64, and .* as int"):
        list(fb.read_mds(folder))
    assert len(list(fb.read_mds(folder, ["text"]))) == ROWS


def test_an_offset_outside_the_shard_is_refused(tmp_path):
    folder = copy("mds/types", tmp_path)
    patch(folder / "shard.00000.mds", 4 + 4 * ROWS, "<I", 10**9)
    with pytest.raises(fb.FormatError, match=r"shard.00000.mds is damaged.*1,000,000,000"):
        list(fb.read_mds(folder))


def test_another_format_or_a_missing_index_is_named(tmp_path):
    with pytest.raises(fb.FormatError, match="Use read_litdata"):
        list(fb.read_mds(FILES / "litdata" / "pairs"))
    with pytest.raises(fb.FormatError, match=r"found no index\.json"):
        list(fb.read_mds(FILES / "pictures"))


@pytest.mark.parametrize(
    "file", ["types/shard.00000.mds", "types/index.json", "snappy/shard.00000.mds.snappy"]
)
def test_damage_ends_in_a_clear_error(tmp_path, file):
    name, _, file = file.partition("/")
    folder = copy(f"mds/{name}", tmp_path)
    survives_damage(lambda: fb.read_mds(folder), folder / file)
