"""A change in place reaches no stored value, and no other sample or batch."""

import copy
import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import feather, parquet

import forebay as fb
from tests.decoders.pictures import encode, photo


@dataclass
class Box:
    corners: list


def grow(value):
    """Change everything that can be changed."""
    if isinstance(value, np.ndarray | torch.Tensor):
        value += 1
    elif isinstance(value, Image.Image):
        value.putpixel((0, 0), value.getpixel((0, 0)) + 1)
    elif isinstance(value, Box):
        grow(value.corners)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            grow(item)
        if isinstance(value, list) and value and isinstance(value[0], int):
            value[0] += 1
    return value


def shown(value):
    if isinstance(value, dict):
        return {name: shown(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [shown(item) for item in value]
    if isinstance(value, np.ndarray | torch.Tensor | Image.Image):
        return np.asarray(value).tolist()
    return copy.deepcopy(value)


def stored():
    return {
        "array": np.array([1, 2]),
        "tensor": torch.ones(2),
        "nested": {"ids": [1, 2]},
        "box": Box([1, 2]),
        "picture": Image.new("L", (2, 2)),
    }


def loader(dataset, place, **options):
    if place in ("map", "map_batches"):
        dataset = getattr(dataset, place)(grow)
    collate_fn = grow if place == "collate_fn" else None
    return fb.Loader(dataset, 2, num_workers=0, output="numpy", collate_fn=collate_fn, **options)


PLACES = ["map", "map_batches", "collate_fn", "the loop"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("cached", [False, True])
def test_a_users_list_is_left_as_it_was(place, cached):
    values = [stored()] * 4
    dataset = fb.from_sequence(values)
    with loader(dataset.cache("v1") if cached else dataset, place) as batches:
        seen = [shown(grow(batch)) for _ in range(2) for batch in batches]
    grow(dataset[0])
    grow(next(iter(dataset)))
    assert shown(values[0]) == shown(stored())
    assert seen == [seen[0]] * 4


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "numpy"])
def test_a_tables_rows_are_the_same_each_time_that_they_are_drawn(tmp_path, place, kind):
    rows = [{"ragged": [1] * n, "pair": [1, 2], "nested": {"ids": [1] * n}} for n in (1, 2)]
    path = tmp_path / f"rows.{'npy' if kind == 'numpy' else kind}"
    if kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "arrow":
        feather.write_feather(pa.Table.from_pylist(rows), path, compression="uncompressed")
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        np.save(path, np.ones((2, 3)))
    dataset = getattr(fb, f"read_{kind}")(path)
    before = shown(list(dataset))
    with loader(dataset, place, sampler=[1, 1, 1, 1]) as batches:
        seen = [shown(grow(batch)) for _ in range(2) for batch in batches]
    grow(list(dataset))
    assert shown(list(dataset)) == before
    assert seen == [seen[0]] * 4
    first = seen[0]
    assert all(a == b for a, b in ([first] if isinstance(first, list) else first.values()))


def test_a_value_that_a_function_returns_again_is_not_changed_by_the_next():
    table = {0: np.zeros(2), 1: np.ones(2)}
    dataset = fb.from_sequence([0, 1, 0, 1]).map(table.get).map(grow)
    assert shown(list(dataset)) == [[1, 1], [2, 2]] * 2
    assert shown(table) == {0: [0, 0], 1: [1, 1]}


@pytest.mark.parametrize("step", ["map", "map_batches"])
def test_a_function_may_reuse_its_buffer(step):
    buffer = np.zeros(2 if step == "map_batches" else ())

    def fill(values):
        buffer[...] = values
        return {"x": buffer}

    dataset = getattr(fb.from_sequence(range(4)), step)(fill)
    assert shown(list(loader(dataset, "the loop"))) == [{"x": [0, 1]}, {"x": [2, 3]}]


def test_a_sample_that_fills_a_skipped_ones_place_is_a_copy():
    def read(number):
        if number == 0:
            raise ValueError("damaged")
        return [number]

    dataset = fb.from_sequence(range(2)).map(read)
    assert list(loader(dataset, "collate_fn", on_error="skip", shuffle=True)) == [[[2], [2]]]


def test_a_picture_keeps_its_format_and_is_not_changed(tmp_path):
    (tmp_path / "a.png").write_bytes(encode(photo(40, 40)))
    with Image.open(tmp_path / "a.png") as picture:

        def halve(image):
            image.thumbnail((image.width // 2, image.height // 2))
            return image.format, image.filename, image.width

        dataset = fb.from_sequence([picture] * 2).map(halve)
        assert list(dataset) == [("PNG", picture.filename, 20)] * 2
