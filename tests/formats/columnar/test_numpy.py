import numpy as np
import pytest

import forebay as fb
from tests.formats.columnar.helpers import batches, columns


def joined(dataset, name="data", **options):
    return np.concatenate([batch[name] for batch in batches(dataset, 500, **options)])


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_rows_of_many_blocks_are_right_from_anywhere(store, write, order):
    x = np.asarray(np.arange(1100 * 2000, dtype=">i4").reshape(1100, 2, 1000) % 9973, order=order)
    x = x.astype(">i4")
    (store.root / "data").mkdir()
    write(store.root / "data" / "a.npz", id=np.arange(1100), x=x)
    orders = []
    for source in store.root / "data", "s3://data":
        dataset = fb.read_numpy(source)
        assert len(dataset) == 1100
        np.testing.assert_array_equal(dataset[1000]["x"], x[1000])
        found = batches(dataset, 500, shuffle=True)
        for batch in found:
            np.testing.assert_array_equal(batch["x"], x[batch["id"]].astype("=i4"), strict=True)
            assert batch["x"].flags.writeable
        orders.append(np.concatenate([batch["id"] for batch in found]).tolist())
    assert orders[0] == orders[1] != sorted(orders[0]) == list(range(1100))


def test_a_local_array_is_not_copied(tmp_path, cache_dir):
    np.save(tmp_path / "a.npy", values := np.arange(1_000_000.0).reshape(1000, 1000))
    np.testing.assert_array_equal(joined(fb.read_numpy(tmp_path)), values, strict=True)
    assert sum(path.stat().st_size for path in cache_dir.rglob("*") if path.is_file()) < 10_000


def test_a_remote_row_fetches_only_itself(store):
    (store.root / "data").mkdir()
    np.save(store.root / "data" / "a.npy", values := np.arange(1_000_000.0).reshape(1000, 1000))
    np.testing.assert_array_equal(fb.read_numpy("s3://data")[777]["data"], values[777])
    assert store.count("bytes") < 30_000


def test_files_share_the_widest_type(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1, 2], np.int8))
    np.save(tmp_path / "b.npy", np.array([300], np.int32))
    np.save(tmp_path / "c.npy", np.zeros((0, 5)))
    assert {batch["data"].dtype.name for batch in batches(fb.read_numpy(tmp_path), 1)} == {"int32"}
    assert joined(fb.read_numpy(tmp_path, types={"data": "float32"})).dtype == np.float32
    with pytest.raises(fb.FormatError, match=r"b\.npy has values that do not fit int8"):
        joined(fb.read_numpy(tmp_path, types={"data": "int8"}))


@pytest.mark.parametrize("other", [np.zeros((2, 4)), np.full((2, 3), "a")])
def test_files_that_are_not_parts_of_one_array_are_refused(tmp_path, other):
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    np.save(tmp_path / "b.npy", other)
    with pytest.raises(fb.FormatError, match=r"b\.npy but .* in .*a\.npy"):
        _ = fb.read_numpy(tmp_path).columns


def test_arrays_of_different_lengths_need_columns(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[3, 4], x_test=np.eye(3))
    with pytest.raises(fb.FormatError, match=r"'x_test' has 3.*columns="):
        _ = fb.read_numpy(tmp_path).columns
    assert columns(fb.read_numpy(tmp_path, ["y", "x"])) == {"y": [3, 4], "x": [[1, 0], [0, 1]]}


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_text_records_and_flags_are_read(tmp_path, write):
    boxes = np.array([(1, [2, 3]), (4, [5, 6])], [("猫", ">i2"), ("size", "f4", 2)])
    write(tmp_path / "a.npz", text=["é", "bc"], box=boxes, flag=[True, False])
    assert columns(fb.read_numpy(tmp_path)) == {
        "text": ["é", "bc"],
        "box": [{"猫": 1, "size": [2, 3]}, {"猫": 4, "size": [5, 6]}],
        "flag": [True, False],
    }


def test_pickles_are_read_only_when_allowed(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"a": 1}, None], object))
    with pytest.raises(fb.FormatError, match="allow_pickle=True"):
        _ = fb.read_numpy(tmp_path).columns
    assert columns(fb.read_numpy(tmp_path, allow_pickle=True)) == {"data": [{"a": 1}, None]}


@pytest.mark.parametrize("damage", ["empty", "cut", "joined", "text", "npz cut", "npz changed"])
def test_a_damaged_file_is_named(tmp_path, damage):
    path, values = tmp_path / "bad.npy", np.random.default_rng(0).random(10_000)
    with path.open("wb") as stream:
        (np.savez_compressed if "npz" in damage else np.save)(stream, values)
    data = path.read_bytes()
    changed = data[:50_000] + bytes(8) + data[50_008:]
    damaged = {"empty": b"", "joined": data * 2, "text": b"1,2\n" * 9, "npz changed": changed}
    path.write_bytes(damaged.get(damage, data[:-100]))
    with pytest.raises(fb.FormatError, match=r"bad\.npy as npy or npz"):
        columns(fb.read_numpy(tmp_path))
