import contextlib
import random
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb
from tests.formats.columnar.helpers import FORMS, batches, blobs, columns, python, save

ARROW_FORMS = FORMS[1:]


@pytest.fixture(params=["local", "remote"])
def place(request, tmp_path):
    """A folder to write in, and the source that reads it."""
    if request.param == "local":
        return tmp_path, tmp_path
    return request.getfixturevalue("store").root / "data", "s3://data"


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def assorted(count):
    rng, ids = np.random.default_rng(0), range(count)
    vectors = rng.random(count * 6, np.float32)
    return pa.table(
        {
            "id": ids,
            "small": rng.integers(-100, 100, count, np.int8),
            "flag": rng.random(count) < 0.5,
            "maybe": [None if id % 5 == 0 else id / 2 for id in ids],
            "text": [f"é{id}" * (id % 4) for id in ids],
            "long": pa.array([b"x" * (id % 3) for id in ids], pa.large_binary()),
            "gaps": [None if id % 7 == 0 else b"%d" % id for id in ids],
            "blob": blobs(count, 400)["blob"],
            "vector": pa.FixedSizeListArray.from_arrays(vectors, 6),
            "tokens": [list(range(id % 5)) for id in ids],
            "kind": pa.array([f"kind{id % 3}" for id in ids]).dictionary_encode(),
            "box": [{"w": id, "name": str(id)} for id in ids],
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ARROW_FORMS)
def test_rows_are_the_same_by_block_and_by_range(place, form):
    table = assorted(200)
    save(place[0] / "a", table[:90], form, 50)
    save(place[0] / "b", table[90:], form, 37)
    dataset = fb.read_arrow(place[1])
    assert columns(dataset) == table.to_pydict()
    for names in table.column_names, ["id", "tokens"], ["id", "vector", "text"]:
        found = columns(dataset.select(*names), 64, shuffle="global")
        assert sorted(found["id"]) == list(range(200))
        assert found == table.select(names).take(found["id"]).to_pydict()
    assert python(dataset[133]) == table[133:134].to_pylist()[0]


def test_a_batch_has_the_same_types_by_block_and_by_range(tmp_path):
    dataset = fb.read_arrow(save(tmp_path / "a", assorted(50), rows=20))

    def types(**options):
        batch = batches(dataset, **options)[0]
        return {name: (type(each), getattr(each, "dtype", None)) for name, each in batch.items()}

    assert types() == types(sampler=fb.Balanced(by="small"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The shuffle draws on few places")
@pytest.mark.parametrize("form", ["stream", "file", "stream-zstd"])
@pytest.mark.parametrize("rows", [10, 1000])
def test_a_file_of_many_blocks_resumes_anywhere_with_an_empty_cache(
    store, form, rows, monkeypatch, tmp_path
):
    table = blobs(1300, 10_000)
    save(store.root / "data" / "a", table, form, rows)

    def loader(source):
        options = {"shuffle": True, "output": "numpy", "num_workers": 0}
        return fb.Loader(fb.read_arrow(source), 100, shuffle_bytes="5MB", **options)

    with loader(store.root / "data") as local:
        seen = [(batch, local.state_dict()) for batch in local]
    ids = np.concatenate([batch["id"] for batch, _ in seen])
    assert sorted(ids) == list(range(1300))
    for done in 0, 11:
        monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / str(done)))
        with loader("s3://data") as remote:
            if done:
                remote.load_state_dict(seen[done - 1][1])
            found = [blob for batch in remote for blob in batch["blob"]]
        assert found == table["blob"].take(ids[100 * done :]).to_pylist()


@pytest.mark.parametrize("deltas", [False, True])
def test_a_streams_dictionaries_may_change_between_batches(place, deltas):
    schema = pa.schema({"blob": pa.binary(), "word": pa.dictionary(pa.int32(), pa.string())})
    place[0].mkdir(exist_ok=True)
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(place[0] / "a.arrows", schema, options=options) as writer:
        for at in range(10):
            words = [str(each) for each in range(0 if deltas else at // 3 * 3, at // 3 * 3 + 3)]
            word = pa.DictionaryArray.from_arrays(pa.array([words.index(str(at))], "int32"), words)
            writer.write_batch(
                pa.record_batch([[b"%d" % at + bytes(1 << 20)], word], schema=schema)
            )
    for options in {}, {"sampler": fb.Weighted([1] * 10)}:
        found = columns(fb.read_arrow(place[1]), **options)
        assert len(found["word"]) == 10
        assert found["word"] == [blob[:1].decode() for blob in found["blob"]]


@pytest.mark.parametrize("form", ["stream", "file"])
def test_local_files_are_not_copied(tmp_path, cache_dir, form):
    for label in range(2):
        save(tmp_path / f"label{label}" / "a", blobs(3000, 3000 * (label + 1)), form, 100)
    dataset = fb.read_arrow(tmp_path, labels="folder")
    assert len(columns(dataset.select("id"), 1000, shuffle=True)["id"]) == 6000
    assert batches(dataset, 2, sampler=fb.PerLabel(32))[0]["id"].shape == (2, 32)
    assert stored_bytes(cache_dir) < stored_bytes(tmp_path) / 100


def test_a_file_is_not_opened_until_the_order_reaches_it(tmp_path):
    for label in range(300):
        save(tmp_path / f"{label:03d}" / "a", {"id": [label] * 1000})
    (tmp_path / "290" / "a.arrow").write_bytes(b"not Arrow")
    dataset = fb.read_arrow(tmp_path, labels="folder")
    assert dataset.columns == ["id", "label"]
    with fb.Loader(dataset, 2, sampler=fb.PerLabel(4), output="numpy", num_workers=0) as loader:
        assert next(iter(loader))["id"].shape == (2, 4)
        with pytest.raises(fb.FormatError, match=r"290/a\.arrow"):
            list(loader)


def test_a_file_that_does_not_fit_is_reported_when_it_is_reached(tmp_path):
    for number in range(12):
        save(tmp_path / f"part{number:02d}", {"x": [0.5] if number == 5 else [number]})
    with pytest.raises(fb.FormatError, match=r"""'x'.*part05.*types=\{"x": "float64"\}"""):
        columns(fb.read_arrow(tmp_path))
    assert columns(fb.read_arrow(tmp_path, types={"x": "float64"}))["x"][4:7] == [4, 0.5, 6]


def test_remote_draws_fetch_little_more_than_their_rows(store):
    for label in range(2):
        save(store.root / "data" / f"label{label}" / "a", blobs(4000, 3000, 4000 * label), rows=100)
    dataset = fb.read_arrow("s3://data", labels="folder")
    assert dataset.count() == 8000
    store.reset()
    with fb.Loader(dataset, 2, sampler=fb.PerLabel(32), shuffle=True, output="numpy") as loader:
        drawn = [batch for _ in range(8) for batch in loader]
    ids = np.ravel([batch["id"] for batch in drawn])
    found = [blob for batch in drawn for label in batch["blob"] for blob in label]
    assert [int(blob[:8]) for blob in found] == ids.tolist()
    assert store.count("bytes") < 3 * sum(map(len, found))


@pytest.mark.parametrize("rows", [2, 40])
def test_a_remote_walk_is_not_misled_by_values_that_look_like_messages(store, tmp_path, rows):
    decoy = save(tmp_path / "decoy", {"id": [1, 2, 3], "blob": [b"a", b"b", b"c"]}).read_bytes()
    table = pa.table({"id": range(8000), "blob": [decoy * (1 + id % 4) for id in range(8000)]})
    size = save(store.root / "data" / "a", table, rows=rows).stat().st_size
    dataset = fb.read_arrow("s3://data")
    assert dataset.count() == 8000
    assert rows < 40 or store.count("bytes") < size / 5
    assert [dataset[id] for id in (0, 4001, 7999)] == table.take([0, 4001, 7999]).to_pylist()


def test_large_local_values_are_read_by_range(tmp_path):
    table = blobs(20, 100_000)
    save(tmp_path / "a" / "a", table, rows=7)
    save(tmp_path / "b" / "a", blobs(20, 10, 20), rows=7)
    save(tmp_path / "c" / "a", blobs(20, 10, 40), "stream-zstd")
    (batch,) = batches(fb.read_arrow(tmp_path, labels="folder"), 3, sampler=fb.PerLabel(20))
    found = dict(zip(batch["id"].ravel().tolist(), chain(*batch["blob"]), strict=True))
    assert [found[id] for id in range(20)] == table["blob"].to_pylist()
    assert [int(found[id][:8]) for id in range(60)] == list(range(60))


@pytest.mark.parametrize("damage", ["empty", "cut", "joined", "hole", "text", "no footer"])
def test_a_damaged_file_is_named(place, damage):
    path = save(place[0] / "bad", blobs(50, 100), "file" if damage == "no footer" else "stream", 10)
    data = path.read_bytes()
    hole = data[: len(data) // 2].ljust(len(data), b"\0")
    damaged = {"empty": b"", "joined": data * 2, "hole": hole, "text": b"id,blob\n1,a\n"}
    path.write_bytes(damaged.get(damage, data[:-100]))
    with pytest.raises(fb.FormatError, match=r"bad\.arrow as Arrow"):
        columns(fb.read_arrow(place[1]))


@pytest.mark.parametrize("form", ["stream", "file"])
def test_changed_bytes_never_crash_the_reader(tmp_path, form):
    data, rng = save(tmp_path / "good", assorted(6), form, 3).read_bytes(), random.Random(0)
    refused = 0
    for trial in range(50):
        changed = bytearray(data)
        changed[rng.randrange(len(data) // 4) * 4 + rng.choice([0, 3])] ^= rng.choice([16, 128])
        (path := tmp_path / f"{trial}.arrow").write_bytes(changed)
        refused += 1
        with contextlib.suppress(fb.ForebayError):
            dataset = fb.read_arrow(path)
            assert [*dataset, dataset[4]]
            refused -= 1
    assert 0 < refused < 50
