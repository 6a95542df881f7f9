import io
import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import forebay as fb
from tests.formats.columnar.helpers import batches, columns, reader, save


def png(shade):
    Image.new("RGB", (8, 8), (shade,) * 3).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def pets(images, names=("cat", "dog")):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table({"image": pa.array(images, kind), "label": np.arange(len(images)) % 2})
    return table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )


def write_state(folder, *names):
    state = {"_data_files": [{"filename": f"{name}.arrow"} for name in names]}
    (folder / "state.json").write_text(json.dumps(state))


def test_what_the_library_saves_is_read_with_images_and_classes(store):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=["dog", "cat"]),
        grid=datasets.Array2D((2, 3), "int32"),
    )
    grids = np.arange(60, dtype=np.int32).reshape(10, 2, 3)
    rows = {"image": [png(id) for id in range(10)], "label": [0, 1] * 5, "grid": grids.tolist()}
    saved = datasets.Dataset.from_dict(rows, features)
    datasets.DatasetDict(train=saved, test=saved).save_to_disk(
        store.root / "pets", num_shards={"train": 3, "test": 1}
    )
    for root in store.root / "pets", "s3://pets":
        dataset = fb.read(f"{root}/train")
        assert dataset.classes == ["dog", "cat"]
        assert columns(dataset) == rows
        (batch,) = batches(dataset.decode(image=fb.Resize((4, 4))), 2, sampler=fb.PerLabel(5))
        ids = batch["image"][:, :, 0, 0, 0]
        assert sorted(ids.ravel()) == list(range(10))
        np.testing.assert_array_equal(batch["label"], ids % 2)
        np.testing.assert_array_equal(batch["grid"], grids[ids], strict=True)
        with pytest.raises(fb.FormatError, match=r"splits test, train.*pets/train"):
            _ = fb.read_arrow(root).columns


def test_the_state_file_says_which_files_count_and_their_order(tmp_path):
    for id, name in enumerate(["z", "a", "cache-1f"]):
        save(tmp_path / name, {"id": [id]})
    write_state(tmp_path, "z", "a")
    assert columns(fb.read_arrow(tmp_path)) == {"id": [0, 1]}
    write_state(tmp_path, "z", "a", "lost")
    with pytest.raises(fb.FormatError, match=r"state\.json lists lost\.arrow"):
        _ = fb.read_arrow(tmp_path).columns


def test_shards_left_from_an_earlier_save_are_not_read(tmp_path):
    for label in "ab":
        for id, name in enumerate(["00000-of-00001", "00000-of-00002", "00001-of-00002"]):
            save(tmp_path / label / f"data-{name}", {"id": [id]})
    write_state(tmp_path / "a", "data-00000-of-00001")
    write_state(tmp_path / "b", "data-00000-of-00002", "data-00001-of-00002")
    assert columns(fb.read_arrow(tmp_path, labels="folder")) == {
        "id": [0, 1, 2],
        "label": [0, 1, 1],
    }


@pytest.mark.parametrize("form", ["stream", "parquet"])
def test_an_image_is_its_bytes_and_a_missing_one_is_none(tmp_path, form):
    save(tmp_path / "a", pets([{"bytes": png(1), "path": "1.png"}, None]), form)
    dataset = reader(form)(tmp_path)
    assert dataset.classes == ["cat", "dog"]
    assert columns(dataset)["image"] == [dataset[0]["image"], dataset[1]["image"]] == [png(1), None]


def test_images_that_were_not_embedded_are_refused_and_their_paths_offered(tmp_path):
    save(tmp_path / "a", pets([{"bytes": None, "path": "/photos/1.png"}]))
    with pytest.raises(fb.FormatError, match=r"only the path of /photos/1\.png.*\"string\""):
        columns(fb.read_arrow(tmp_path))
    assert fb.read_arrow(tmp_path, types={"image": "string"})[0]["image"] == "/photos/1.png"


@pytest.mark.parametrize("form", ["stream", "parquet"])
def test_shards_that_number_their_classes_differently_are_refused(tmp_path, form):
    images = [{"bytes": png(1), "path": None}]
    save(tmp_path / "a", pets(images), form)
    save(tmp_path / "b", pets(images, ("dog", "cat")), form)
    with pytest.raises(fb.FormatError, match=r"/b\..* classes of column 'label'"):
        _ = reader(form)(tmp_path).columns
