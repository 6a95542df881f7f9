import itertools
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from tests.formats.columnar.helpers import FORMS, batches, columns, reader, save

pytestmark = pytest.mark.parametrize("form", FORMS[:3])


def shards(folder, form, *tables):
    for number, table in enumerate(tables):
        save(folder / f"part{number}", table, form)
    return folder


def test_shards_are_matched_by_name_and_widened_in_any_order(tmp_path, form):
    tables = [
        {"id": pa.array([0], pa.int32()), "x": pa.array([1], pa.int8()), "note": pa.nulls(1)},
        {"note": pa.array(["a"], pa.large_string()), "x": [1.5], "id": [2**40]},
        {"x": pa.array([2], pa.float32()), "id": pa.array([2], pa.uint8()), "note": ["b"]},
    ]
    for number, order in enumerate(itertools.permutations(tables)):
        dataset = reader(form)(shards(tmp_path / str(number), form, *order))
        found = batches(dataset, 1)
        assert {(each["id"].dtype.name, each["x"].dtype.name) for each in found} == {
            ("int64", "float64")
        }
        rows = {(each["id"][0], each["x"][0], each["note"][0]) for each in found}
        assert rows == {(0, 1, None), (2**40, 1.5, "a"), (2, 2, "b")}


def test_a_shard_with_no_rows_has_no_say_in_the_schema(tmp_path, form):
    empty = {"id": pa.array([], pa.string()), "other": pa.array([], pa.int8())}
    dataset = reader(form)(shards(tmp_path, form, empty, {"id": [1, 2]}, empty))
    assert columns(dataset) == {"id": [1, 2]}
    assert sorted(columns(dataset, shuffle="global")["id"]) == [1, 2]


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_missing_column_is_reported_before_training_with_its_mend(tmp_path, form, lacking):
    tables = [{"id": [0], "x": [0.5]}, {"id": [1], "x": [1.5]}]
    del tables[lacking]["x"]
    shards(tmp_path, form, *tables)
    with pytest.raises(
        fb.FormatError, match=rf"""part{lacking}.*'x'.*types=\{{"x": "float64"\}}"""
    ):
        _ = reader(form)(tmp_path).columns
    expected = [[None, 1.5], [0.5, None]][lacking]
    assert columns(reader(form)(tmp_path, types={"x": "float64"}))["x"] == expected
    assert columns(reader(form)(tmp_path, ["id"])) == {"id": [0, 1]}


def test_types_that_cannot_be_widened_are_reported_with_their_mend(tmp_path, form):
    shards(tmp_path, form, {"code": [7]}, {"code": ["A12"]})
    with pytest.raises(
        fb.FormatError, match=r"""'code'.*part1.*part0.*types=\{"code": "string"\}"""
    ):
        _ = reader(form)(tmp_path).columns
    assert columns(reader(form)(tmp_path, types={"code": "string"})) == {"code": ["7", "A12"]}
    with pytest.raises(fb.FormatError, match=r"'code' of .*part1.* cannot be read as int64"):
        columns(reader(form)(tmp_path, types={"code": int}))


@pytest.mark.parametrize("shuffle", [False, "global"])
def test_no_integer_is_changed_by_a_cast(tmp_path, form, shuffle):
    shards(tmp_path / "a", form, {"id": [2**53 + 1]}, {"id": [0.5]})
    shards(tmp_path / "b", form, {"id": [-1]}, {"id": pa.array([2**63], pa.uint64())})
    shards(tmp_path / "c", form, {"id": [300]})
    for folder, types in ("a", None), ("b", None), ("c", {"id": np.int8}):
        with pytest.raises(fb.FormatError, match="'id'"):
            columns(reader(form)(tmp_path / folder, types=types), shuffle=shuffle)


def test_nested_and_encoded_columns_widen_too(tmp_path, form):
    moment = datetime(2024, 5, 6, 7, 8, 9)
    first = {
        "vector": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        "box": [{"w": 1, "h": 2}],
        "kind": pa.array(["cat"]).dictionary_encode(),
        "at": pa.array([moment], pa.timestamp("ms")),
    }
    second = {
        "vector": pa.array([[3, 4, 5]], pa.list_(pa.int64(), 3)),
        "box": [{"h": 4.5, "w": 3}],
        "kind": ["dog"],
        "at": pa.array([moment], pa.timestamp("us")),
    }
    assert columns(reader(form)(shards(tmp_path, form, first, second))) == {
        "vector": [[1, 2], [3, 4, 5]],
        "box": [{"w": 1, "h": 2}, {"w": 3, "h": 4.5}],
        "kind": ["cat", "dog"],
        "at": [moment, moment],
    }


@pytest.mark.parametrize("shuffle", [False, "global"])
def test_a_tensor_column_keeps_its_shape(tmp_path, form, shuffle):
    values = np.arange(5 * 24, dtype=np.float32).reshape(5, 2, 3, 4)
    table = {"id": range(5), "x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}
    (batch,) = batches(reader(form)(save(tmp_path / "a", table, form, 2)), shuffle=shuffle)
    np.testing.assert_array_equal(batch["x"], values[batch["id"]], strict=True)


@pytest.mark.parametrize("shuffle", [False, "global"])
def test_a_tensor_that_is_stored_transposed_comes_back_as_it_was(tmp_path, form, shuffle):
    values = np.arange(5 * 24, dtype=np.float32).reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=[2, 0, 1])
    x = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(values.ravel(), 24))
    path = save(tmp_path / "a", {"id": range(5), "x": x}, form, 2)
    (batch,) = batches(reader(form)(path), shuffle=shuffle)
    np.testing.assert_array_equal(
        batch["x"], values.transpose(0, 3, 1, 2)[batch["id"]], strict=True
    )


def test_unknown_names_in_types_are_refused(tmp_path, form):
    shards(tmp_path, form, {"id": [0]})
    with pytest.raises(fb.ForebayError, match=r"types= names no column.*'ID'.*'id'"):
        _ = reader(form)(tmp_path, types={"ID": int}).columns
    with pytest.raises(fb.ForebayError, match="unknown type 'whole'"):
        _ = reader(form)(tmp_path, types={"id": "whole"}).columns
