import json
import struct

import numpy as np
import pyarrow as pa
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
from tests.formats.converted.samples import EARLY_LITDATA, FILES, PLAIN_ROWS, ROWS

LITDATA = FILES / "litdata"


def write_arrow(folder, chunks, types, stream=False):
    """Arrow chunks that are too large or too odd to keep as fixtures."""
    folder.mkdir()
    entries = []
    for number, rows in enumerate(chunks):
        table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
        with (pa.ipc.new_stream if stream else pa.ipc.new_file)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=256)
        ipc = sink.getvalue().to_pybytes()
        data = pack([b""] * len(rows)) + ipc + struct.pack("<I", len(ipc)) + b"LDARW01\0"
        (folder / f"{number}.bin").write_bytes(data)
        entries.append(
            {"filename": f"{number}.bin", "chunk_size": len(rows), "chunk_bytes": len(data)}
        )
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = {"type": "builtins.dict", "context": '["id"]', "children_spec": [leaf]}
    config = {"data_format": ["int"], "data_spec": json.dumps([1, spec]), "types": types}
    (folder / "index.json").write_text(json.dumps({"chunks": entries, "config": config}))
    return folder


@pytest.mark.parametrize(
    ("name", "sample", "rows"),
    [
        ("types", samples.litdata, ROWS),
        ("pairs", samples.pair, ROWS),
        ("lone", lambda i: {"data": i}, ROWS),
        ("zstd-chunk", samples.framed, ROWS),
        ("zstd-batch", samples.framed, ROWS),
        ("zstd-sample", samples.framed, ROWS),
        ("arrow", samples.small, ROWS),
        ("arrow-zstd", samples.plain, PLAIN_ROWS),
    ],
)
def test_every_kind_of_chunk_reads_back_as_it_was_written(store, name, sample, rows):
    holds(fb.read(LITDATA / name), sample, rows)
    holds(fb.read_litdata(f"s3://{copy(f'litdata/{name}', store.root).name}"), sample, rows)


@pytest.mark.parametrize("name", ["zstd-batch", "zstd-chunk", "zstd-sample", "arrow-zstd"])
def test_a_chunk_of_many_blocks_reads_the_same(monkeypatch, name):
    whole = [sample["id"] for sample in fb.read_litdata(LITDATA / name)]
    monkeypatch.setattr("forebay.formats.converted.shards.BLOCK_BYTES", 16)
    assert [sample["id"] for sample in fb.read_litdata(LITDATA / name)] == whole


def test_arrays_of_one_shape_are_stacked_and_images_decoded():
    dataset = fb.read_litdata(LITDATA / "types", ["vector", "tensor", "png", "words"])
    batch = batches(dataset.decode(png=fb.CenterCrop(8)), num_workers=1)[0]
    np.testing.assert_array_equal(batch["vector"], [np.arange(3) + i for i in range(4)])
    assert batch["tensor"].shape == (4, 3, 2)
    np.testing.assert_array_equal(batch["png"][0], samples.planes(0)[:, :, 1:9])
    assert batch["words"] == [[], ["a"], ["a", "é"], []]


@pytest.mark.parametrize("name", [f"{v}{kind}" for v in EARLY_LITDATA for kind in ("", "-zstd")])
def test_what_earlier_releases_wrote_reads_back_as_it_was_written(name):
    holds(fb.read(LITDATA / name), samples.early, ROWS)


@pytest.mark.parametrize("name", ["tokens", *(f"{version}-tokens" for version in EARLY_LITDATA)])
def test_each_chunk_of_tokens_is_cut_into_whole_samples(name):
    chunks = json.loads((LITDATA / name / "index.json").read_text())["chunks"]
    tokens, expected = np.concatenate([samples.tokens(i) for i in range(ROWS)]), []
    tokens = tokens if name == "tokens" else tokens.astype(np.int32)
    for run in np.split(tokens, np.cumsum([chunk["dim"] for chunk in chunks])):
        expected += [run[at : at + 4] for at in range(0, len(run) - 3, 4)]
    dataset = fb.read_litdata(LITDATA / name, block_size=4)
    holds(dataset, lambda i: {"data": expected[i]}, len(expected))
    assert batches(dataset)[0]["data"].shape == (4, 4)


def test_block_size_is_for_tokens_and_only_for_them():
    with pytest.raises(fb.FormatError, match="Pass block_size="):
        list(fb.read_litdata(LITDATA / "tokens"))
    with pytest.raises(fb.FormatError, match="Leave block_size= out"):
        list(fb.read_litdata(LITDATA / "pairs", block_size=4))
    with pytest.raises(ValueError, match="block_size"):
        fb.read_litdata(LITDATA / "tokens", block_size=0)


def test_pickles_are_refused_unless_allowed_or_left_out():
    with pytest.raises(fb.FormatError, match=r"'thing' as pickles.*allow_pickle=True"):
        list(fb.read_litdata(LITDATA / "pickled"))
    holds(fb.read_litdata(LITDATA / "pickled", allow_pickle=True), samples.pickled, ROWS)
    holds(fb.read_litdata(LITDATA / "pickled", ["id"]), lambda i: {"id": i}, ROWS)


def test_an_index_that_calls_a_pickle_text_does_not_get_it_loaded(tmp_path):
    folder = copy("litdata/pickled", tmp_path)
    edit_index(folder, lambda index: index["config"]["types"].update(thing="str"))
    with pytest.raises(fb.FormatError, match="allow_pickle=True"):
        list(fb.read_litdata(folder))


@pytest.mark.parametrize("nested", [False, True])
def test_one_photo_costs_a_small_part_of_an_arrow_batch(store, nested):
    def sample(i):
        image = blob(i, 40_000)
        return {"id": i, "image": {"bytes": image, "path": f"{i}.jpg"} if nested else image}

    types = {"id": "int", "image": {"type": "struct"} if nested else "bytes"}
    write_arrow(store.root / "data", [[sample(i) for i in range(300)]], types)
    assert fb.read_litdata("s3://data")[100] == sample(100)
    assert store.count("bytes") < 2e6
    holds(fb.read_litdata("s3://data"), sample, 300)


@pytest.mark.parametrize("stream", [False, True])
def test_arrow_chunks_with_missing_values_have_one_type_a_column(tmp_path, stream):
    chunks = [[{"id": 0}], [{"id": 1, "x": None, "n": None}], [{"id": 2, "x": 0.5, "n": 4}]]
    optional = {"x": {"type": "float", "optional": True}, "n": {"type": "int", "optional": True}}
    dataset = fb.read_litdata(write_arrow(tmp_path / "a", chunks, {"id": "int"} | optional, stream))
    assert [sample["n"] for sample in dataset] == [None, None, 4]
    np.testing.assert_array_equal(batches(dataset.select("x"))[0]["x"], [np.nan, np.nan, 0.5])
    with pytest.raises(fb.ForebayError, match="fill_null"):
        batches(dataset)


def config(**changes):
    return lambda index: index["config"].update(changes)


def chunk(**changes):
    return lambda index: index["chunks"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (config(encryption={"algorithm": "fernet"}), "encrypted"),
        (config(item_loader="ParquetLoader"), "Use read_parquet"),
        (config(item_loader="MyLoader"), "unknown kind 'MyLoader'"),
        (config(compression="lz4"), "unknown compression 'lz4'"),
        (config(data_format=["bytes", "mine"]), "'field1' in an unknown encoding, 'mine'"),
        (config(data_format=["bytes", "no_header_numpy:14"]), "unknown encoding"),
        (config(data_format=["int", "int"]), "not the size of int"),
        (config(data_format=["bytes"]), "index.json is damaged"),
        (config(data_spec="[2, {}]"), "unknown version 2"),
        (chunk(filename="../chunk-0-0.bin"), "outside its folder"),
        (chunk(chunk_bytes=1), "index.json says 1"),
        (chunk(chunk_size=ROWS + 1), "has 7 rows, and its index says 8"),
    ],
)
def test_a_bad_index_is_refused_by_name(tmp_path, change, message):
    edit_index(folder := copy("litdata/pairs", tmp_path), change)
    with pytest.raises(fb.FormatError, match=message) as caught:
        list(fb.read_litdata(folder))
    assert str(folder) in str(caught.value)


def test_frames_of_an_unknown_version_are_refused(tmp_path):
    patch(copy("litdata/zstd-batch", tmp_path) / "chunk-0-0.bin", 8, "<H", 2)
    with pytest.raises(fb.FormatError, match=r"chunk-0-0\.bin has frames of an unknown version"):
        list(fb.read_litdata(tmp_path))


@pytest.mark.parametrize("name", ["types", "zstd-batch", "zstd-sample", "arrow"])
def test_damage_ends_in_a_clear_error(tmp_path, name):
    folder = copy(f"litdata/{name}", tmp_path)
    survives_damage(lambda: fb.read_litdata(folder), folder / "chunk-0-0.bin")
