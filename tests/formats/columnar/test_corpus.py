import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.corpus import CORPUS
from tests.formats.columnar.helpers import python

EXPECTED = CORPUS / "expected.json"
ENTRIES = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
# `ul_observation_date` is refused too: it is a struct of dates far past Python's year 9999.
NO_VALUE = ("month_interval", "day_time_interval", "struct<: int32, : string>")
NAT = np.iinfo(np.int64).min
OPEN = {
    "parquet": lambda path: pq.ParquetFile(path).read(),
    "arrow_file": lambda path: pa.ipc.open_file(path).read_all(),
    "arrow_stream": lambda path: pa.ipc.open_stream(path).read_all(),
}


def names(*kinds):
    return [name for name, entry in ENTRIES.items() if entry["kind"] in kinds]


@pytest.mark.slow
@pytest.mark.parametrize("name", names(*OPEN))
def test_a_table_reads_as_pyarrow_reads_it_or_is_refused_by_name(corpus, name):
    entry, path = ENTRIES[name], corpus / name
    counts = Counter(entry["columns"])
    usable = [
        column
        for column, kind in zip(entry["columns"], entry["types"], strict=True)
        if counts[column] == 1 and kind not in NO_VALUE and column != "ul_observation_date"
    ]
    if usable != entry["columns"]:
        with pytest.raises(fb.FormatError, match=rf"{path.name}.*columns="):
            list(fb.read(path))
        if not usable:
            return
    dataset = fb.read(path, columns=None if usable == entry["columns"] else usable)
    rows, table = list(dataset), OPEN[entry["kind"]](path)
    assert (dataset.columns, len(rows), len(dataset)) == (usable, entry["rows"], entry["rows"])
    for column in usable:
        found, stored = [row[column] for row in rows], table[column]
        if rows:
            assert repr(dataset[len(rows) - 1][column]) == repr(found[-1])
        if pa.types.is_temporal(stored.type) and not pa.types.is_interval(stored.type):
            found = [None if each != each else each for each in found]
            ticks = [each if each is None else int(each.astype(np.int64)) for each in found]
            if name.startswith("parquet"):
                assert [each is None for each in ticks] == stored.is_null().to_pylist()
            else:
                numbers = stored.combine_chunks().view(f"int{stored.type.bit_width}").tolist()
                assert ticks == [None if each == NAT else each for each in numbers]
        elif isinstance(stored.type, pa.BaseExtensionType):
            assert found == stored.combine_chunks().storage.to_pylist()
        elif pa.types.is_fixed_size_list(stored.type) and not stored.type.value_type.num_fields:
            nulls = [None] * stored.type.list_size  # An array has no other way to be null.
            assert python(found) == [row or nulls for row in python(stored.to_pylist())]
        elif "timestamp" not in str(stored.type):
            assert python(found) == python(stored.to_pylist()), column


@pytest.mark.parametrize("name", names("npy", "npz"))
def test_an_array_reads_as_numpy_reads_it_or_is_refused_by_name(corpus, name):
    loaded = np.load(path := corpus / name)
    for column, array in ({"data": loaded} if name.endswith("npy") else loaded).items():
        if not array.ndim:
            with pytest.raises(fb.FormatError, match=path.name):
                list(fb.read(path))
            continue
        found = [row[column] for row in fb.read(path, columns=[column])]
        if array.dtype.names:
            found = [list(row.values()) for row in found]
        assert python(found) == python(array)


def test_a_saved_folder_reads_as_its_file(corpus):
    folder = corpus / "other" / "hf-save-to-disk" / "xturing"
    expected = OPEN["arrow_stream"](folder / "data-00000-of-00001.arrow")
    assert list(fb.read(folder)) == expected.to_pylist()
