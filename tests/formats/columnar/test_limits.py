"""Small files do not take much memory, and many row groups do not take much work."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from forebay.formats import expansion, parquet
from tests.formats.columnar.helpers import FORMS, columns, reader, save
from tests.storage.archives.packing import pack

ZEROS = 8 << 20


@pytest.fixture
def low_limit(monkeypatch):
    """Megabytes are treated as gigabytes are."""
    for module in (expansion, parquet):
        monkeypatch.setattr(module, "FREE_EXPANSION", 1 << 20)


def npz(**arrays):
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def test_an_npz_that_expands_too_far_is_refused_unless_that_array_is_left_out(tmp_path, low_limit):
    (path := tmp_path / "a.npz").write_bytes(npz(x=np.zeros((1, ZEROS), np.uint8), y=[7]))
    with pytest.raises(fb.FormatError, match=r"a\.npz expands to more than 500 times"):
        list(fb.read_numpy(path))
    assert list(fb.read_numpy(path, columns=["y"])) == [{"y": 7}]


def test_an_npz_in_another_zip_method_has_the_same_limit(tmp_path, low_limit):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.save(member, np.zeros((1, ZEROS), np.uint8))
    with pytest.raises(fb.FormatError, match=r"a\.npz expands"):
        list(fb.read_numpy(tmp_path))


def test_an_npz_in_a_tar_has_the_same_limit(tmp_path, low_limit):
    path = pack(tmp_path / "0.tar", {"a.npz": npz(x=np.zeros(ZEROS, np.uint8))})
    with pytest.raises(fb.SampleError, match="expands to more than 500 times"):
        list(fb.read_webdataset(path))


@pytest.mark.parametrize("form", ["parquet", "stream-zstd"])
def test_a_block_that_expands_too_far_is_refused_unless_that_column_is_left_out(
    tmp_path, low_limit, form
):
    zeros = pa.FixedSizeListArray.from_arrays(pa.array(np.zeros(ZEROS // 8)), ZEROS // 8)
    path = save(tmp_path / "a", {"x": zeros, "y": [7]}, form)
    with pytest.raises(fb.FormatError, match=rf"{path.name} expands to more than 500 times"):
        list(reader(form)(path))
    assert list(reader(form)(path, columns=["y"])) == [{"y": 7}]


@pytest.mark.parametrize("shuffle", [False, "global"])
@pytest.mark.parametrize("form", [*FORMS, "runs", "repeated"])
def test_long_categories_are_held_once(tmp_path, cache_dir, form, shuffle):
    texts = [str(number) * 5000 for number in range(9)] + [None]
    prompts = [texts[number // 200] for number in range(2000)]
    encoded = pa.array(prompts).dictionary_encode()
    if form == "runs":
        encoded = pa.RunEndEncodedArray.from_arrays(range(200, 2001, 200), texts)
    stored = {"runs": "stream", "repeated": "parquet"}.get(form, form)
    table = {"prompt": prompts if form == "repeated" else encoded, "id": range(2000)}
    path = save(tmp_path / "a", table, stored, rows=None if form == "runs" else 700)
    found = columns(reader(stored)(path), 2000, shuffle=shuffle)
    assert found["prompt"] == [prompts[number] for number in found["id"]]
    assert len(set(map(id, found["prompt"]))) < 30
    assert sum(each.stat().st_size for each in cache_dir.rglob("*")) < 1 << 20


def test_batches_with_different_dictionaries_keep_their_own_values(tmp_path):
    kind = pa.dictionary(pa.int8(), pa.string())
    words = [[f"{batch}-{number}" for number in range(100)] + [None] for batch in range(3)]
    chunks = [pa.array(each, kind) for each in words]
    path = save(tmp_path / "a", {"word": pa.chunked_array(chunks)})
    assert columns(fb.read_arrow(path))["word"] == [word for each in words for word in each]


def test_a_footer_is_not_parsed_again_for_each_row_group(tmp_path, monkeypatch):
    path = save(tmp_path / "a", {"id": range(200)}, "parquet", rows=1)
    parsed = []
    read_metadata = pq.read_metadata
    monkeypatch.setattr(pq, "read_metadata", lambda data: parsed.append(1) or read_metadata(data))
    assert columns(fb.read_parquet(path))["id"] == list(range(200))
    assert len(parsed) < 100  # Each thread that opens blocks may parse it once.
