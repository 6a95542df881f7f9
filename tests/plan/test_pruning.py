"""The plan reads only what the finished samples depend on, whatever the order of the steps."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile

import forebay as fb
from tests.data import entries, epoch, flat, loader, photos


def test_a_crop_fetches_only_its_tiles_after_a_select(store):
    (folder := store.root / "slides").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (2048, 2048, 3), np.uint8)
    tifffile.imwrite(folder / "a.tif", pixels, tile=(128, 128))
    crops = fb.read_files("s3://slides").select("bytes").decode(bytes=fb.RandomCrop(64))
    with loader(crops, 1) as batches:
        assert [batch["bytes"].shape for batch in batches] == [(1, 3, 64, 64)]
    assert store.count("bytes") < pixels.nbytes / 5


@pytest.mark.parametrize("column", ["label", "path"])
@pytest.mark.parametrize("joined", [False, True])
def test_labels_and_paths_fetch_no_image(store, column, joined):
    photos(store.root / "pets")
    images = fb.read_images("s3://pets", transform=fb.RandomCrop(32))
    chosen = fb.concat([images, images]).take(30) if joined else images
    with loader(chosen.select(column), 8) as batches:
        assert len(flat(epoch(batches, column))) == (30 if joined else 24)
    assert store.count("gets") == 0


def test_a_pruned_step_changes_no_later_draw(tmp_path):
    images = fb.read_images(photos(tmp_path), transform=fb.RandomCrop(32))

    def draw(sample):
        return np.random.randint(10**9)

    drawn = epoch(loader(images.map(draw), shuffle=True))
    assert epoch(loader(images.select("label").map(draw), shuffle=True)) != drawn  # Another salt.
    kept = images.select("label", "image").map(draw)
    assert epoch(loader(images.select("label").map(draw), shuffle=True)) == epoch(
        loader(kept, shuffle=True)
    )


def test_a_select_after_other_steps_or_inside_a_join_leaves_columns_unfetched(store):
    (folder := store.root / "rows").mkdir()
    rng = np.random.default_rng(0)
    table = pa.table({name: rng.random(50_000) for name in "abcdefghijklmnop"})
    pq.write_table(table, folder / "a.parquet")
    rows = fb.read_parquet("s3://rows")
    stacked = rows.stack(x=["a", "b"], y=["b", "a"]).stack(z=["c", "d", "e", "f"]).select("x")
    with loader(fb.concat([stacked, stacked]), 50_000) as batches:
        for batch in batches:
            assert np.array_equal(batch["x"][:, 1], table["b"].to_numpy().astype(np.float32))
    assert store.count("bytes") < (folder / "a.parquet").stat().st_size / 4


def test_a_select_keeps_the_cache_of_a_join_unless_it_leaves_no_work(store, cache_dir):
    photos(store.root / "pets")
    images = fb.read_images("s3://pets", transform=fb.Resize((8, 8)))
    cached = fb.concat([images]).cache()
    assert len(list(cached.select("label"))) == 24 and store.count("gets") == 0
    expected = [sample["image"].tobytes() for sample in images]
    before = sum(path.stat().st_size for path in entries(cache_dir))
    for _ in range(2):
        assert [each["image"].tobytes() for each in cached.select("image", "label")] == expected
    assert sum(path.stat().st_size for path in entries(cache_dir)) >= before + 24 * 8 * 8 * 3
