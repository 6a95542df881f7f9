import subprocess
import sys
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.data import finish, start
from tests.formats.columnar.helpers import batches, blobs, columns, save


def test_only_the_columns_asked_for_are_fetched(store):
    size = save(store.root / "data" / "a", blobs(2000, 2000), "parquet", 500).stat().st_size
    assert columns(fb.read_parquet("s3://data", ["id"])) == {"id": list(range(2000))}
    assert columns(fb.read_parquet("s3://data").select("id")) == {"id": list(range(2000))}
    assert 0 < store.count("bytes") < size / 20


def test_a_second_dataset_fetches_nothing_again(store):
    table = blobs(300, 100)
    save(store.root / "data" / "a", table, "parquet", 100)
    assert columns(fb.read_parquet("s3://data")) == table.to_pydict()
    fetched = store.count("bytes")
    assert columns(fb.read_parquet("s3://data")) == table.to_pydict()
    assert store.count("bytes") - fetched < 2000  # The listing.


def test_rows_are_counted_from_footers(store):
    size = save(store.root / "data" / "a", blobs(1000, 2000), "parquet", 300).stat().st_size
    assert len(fb.read_parquet("s3://data")) == 1000
    assert store.count("bytes") < size / 20


def test_one_sorted_file_comes_out_mixed(tmp_path):
    ids = np.arange(16_000)
    save(tmp_path / "a", {"id": ids, "label": ids // 2000}, "parquet", 500)
    found = batches(fb.read_parquet(tmp_path), 256, shuffle=True)
    assert np.mean([len(set(batch["label"])) for batch in found]) > 7.5
    assert sorted(np.concatenate([batch["id"] for batch in found])) == ids.tolist()


def test_a_large_row_group_is_read_whole_and_in_order(tmp_path):
    values = np.random.default_rng(0).random((6000, 256), np.float32)
    vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), 256)
    save(tmp_path / "a", {"x": vectors}, "parquet")
    found = np.concatenate([batch["x"] for batch in batches(fb.read_parquet(tmp_path), 1000)])
    np.testing.assert_array_equal(found, values, strict=True)


def test_a_footer_longer_than_the_first_read_is_found(tmp_path):
    table = pa.table({f"column{number}": [number] for number in range(500)})
    assert columns(fb.read_parquet(save(tmp_path / "a", table, "parquet"))) == table.to_pydict()


def test_a_dotted_name_is_not_taken_for_part_of_a_struct(tmp_path):
    save(tmp_path / "a", {"a": [{"b": 1}], "a.b": [2]}, "parquet")
    assert columns(fb.read_parquet(tmp_path, ["a.b"])) == {"a.b": [2]}
    assert columns(fb.read_parquet(tmp_path, ["a"])) == {"a": [{"b": 1}]}


def test_sparks_last_date_does_not_wrap_round(tmp_path):
    end = datetime(9999, 12, 31)
    pq.write_table(
        pa.table({"at": [end]}), tmp_path / "a.parquet", flavor="spark", store_schema=False
    )
    assert columns(fb.read_parquet(tmp_path)) == {"at": [end]}


@pytest.mark.parametrize("damage", ["empty", "cut", "text", "page"])
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "bad.PARQUET"
    pq.write_table(blobs(50, 100), path, write_page_checksum=True, compression=None)
    data = path.read_bytes()
    flipped = data[:3000] + bytes([data[3000] ^ 1]) + data[3001:]
    path.write_bytes({"empty": b"", "cut": data[:-100], "text": b"a,b\n", "page": flipped}[damage])
    with pytest.raises(fb.FormatError, match=r"bad\.PARQUET as Parquet"):
        columns(fb.read_parquet(tmp_path))


def test_what_spark_did_not_commit_is_not_read(tmp_path):
    save(tmp_path / "part-0", {"id": [1]}, "parquet")
    save(tmp_path / "_temporary" / "0" / "part-0", {"id": [1]}, "parquet")
    (tmp_path / "_SUCCESS").touch()
    assert columns(fb.read_parquet(tmp_path)) == {"id": [1]}


def test_a_delta_table_is_refused_because_its_files_hold_deleted_rows(tmp_path):
    save(tmp_path / "part-0", {"id": [1]}, "parquet")
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / f"{0:020d}.json").write_text("{}")
    with pytest.raises(fb.FormatError, match=r"Delta table.*file_uris"):
        _ = fb.read(tmp_path).columns


def test_neither_pandas_nor_torch_is_imported(tmp_path):
    table = {"id": pa.array([1, None], pa.int32()), "text": ["a", None], "tokens": [[1], [2, 3]]}
    for form in "parquet", "stream":
        save(tmp_path / form / "a", table, form)
        save(tmp_path / form / "b", table | {"id": [3, 4]}, form)
    script = f"""
import sys, forebay as fb
for read in fb.read_parquet, fb.read_arrow:
    ds = read({str(tmp_path)!r}, fill_null=0)
    assert len(list(fb.Loader(ds, 2, shuffle=True, output="numpy"))) == 2
print([name for name in ("pandas", "torch") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("sound", "changed"),
    [
        (b"\x25\x02\x18\x04name", b"\x25\x00\x18\x04name"),  # The column becomes a required one.
        (b"\x1c\x15\x0c\x19", b"\x1c\x15\x08\x19"),  # Its chunk becomes one of floats.
    ],
)
def test_a_footer_on_which_pyarrow_aborts_is_an_error(tmp_path, sound, changed):
    pq.write_table(pa.table({"name": ["a", "b"]}), file := tmp_path / "a.parquet")
    assert file.read_bytes().count(sound) == 1
    file.write_bytes(file.read_bytes().replace(sound, changed))
    code = """
        try:
            list(fb.read_parquet(sys.argv[1]))
        except fb.FormatError as error:
            print(error)
    """
    assert "a.parquet" in finish(start(code, file))[0]
