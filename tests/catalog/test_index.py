"""`forebay index`, and readers that are given its file."""

import json
import shutil

import pytest
import xxhash

import forebay as fb
from forebay.cli.main import main
from tests.ranks import datasets
from tests.ranks.datasets import ids, loader
from tests.servers import write


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Write one. It leaves nothing in the cache that the test then uses."""

    def run(source, *arguments, out=tmp_path / "data.index"):
        with monkeypatch.context() as patch:
            patch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "elsewhere"))
            assert main(["index", str(source), "--out", str(out), *arguments]) == 0
        return out

    return run


def epoch(dataset, **options):
    with loader(dataset, 8, shuffle=True, **options) as each:
        return list(map(ids, each))


@pytest.mark.parametrize("kind", [kind for kind in datasets.KINDS if kind != "sequence"])
def test_an_index_serves_a_copy_of_the_files_and_leaves_the_order_alone(tmp_path, index, kind):
    dataset = datasets.write(tmp_path / "a", kind, [50, 0, 31], 4000)
    source = tmp_path / "a" / ("all.zip" if kind == "zip" else "")
    file = index(source, *["--format", "files"] * (kind == "files"))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    indexed = datasets.read(tmp_path / "b", kind, index=file)
    assert len(indexed) == len(fb.read(source, index=file)) == 81
    assert epoch(indexed, rank=1, world_size=2) == epoch(dataset, rank=1, world_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "jsonl", "tar"])
def test_an_index_in_a_bucket_spares_the_counting(store, index, kind):
    datasets.write(store.root / "bucket/a", kind, [200] * 4, 30_000)
    index("s3://bucket/a", out=store.root / "bucket/a.index")
    store.reset()
    dataset = datasets.read("s3://bucket/a", kind, index="s3://bucket/a.index")
    assert len(loader(dataset, 10, shuffle=True, rank=3, world_size=8)) == 10
    assert store.count("bytes") < 0.25 * 800 * 30_000


def test_an_endless_stream_needs_no_counts(store):
    datasets.write(store.root / "bucket/a", "csv", [4000] * 4, 2000)
    options = {"shuffle": True, "rank": 3, "world_size": 16, "batches_per_epoch": 2}
    with loader(fb.read_csv("s3://bucket/a"), 4, **options) as each:
        assert len(list(each)) == len(each) == 2
    assert store.count("bytes") < 0.25 * 16_000 * 2000


def test_a_snapshot_spares_a_long_listing_until_the_files_change(store, index):
    write(store.root / "bucket/a", {f"{i % 3}/{i:04}.bin": f"{i:04}" for i in range(1500)})
    file = index("s3://bucket/a", "--snapshot")
    listed = fb.read_files("s3://bucket/a", labels="folder")
    expected = [listed[at] for at in (0, 777, -1)]
    store.reset()
    dataset = fb.read_files("s3://bucket/a", labels="folder", index=file)
    assert [dataset[at] for at in (0, 777, -1)] == expected
    assert (len(dataset), dataset.classes, store.count("lists")) == (1500, ["0", "1", "2"], 0)

    write(store.root / "bucket/a", {"0/0003.bin": "changed"})  # Not one of those that are tried.
    with pytest.raises(fb.SourceError, match=r"0003\.bin"):
        fb.read_files("s3://bucket/a", index=file)[1]
    (store.root / "bucket/a/0/0000.bin").unlink()
    with pytest.raises(fb.SourceError, match=r"0/0000\.bin is missing \(one of 2 differences\)"):
        len(fb.read_files("s3://bucket/a", index=file))


def test_only_a_snapshot_goes_on_without_a_file_that_was_added(tmp_path, index):
    write(tmp_path / "a", {f"{i:04}.bin": f"{i:04}" for i in range(1100)})
    snapshot = index(tmp_path / "a", "--snapshot", out=tmp_path / "snapshot.index")
    plain = index(tmp_path / "a")
    write(tmp_path / "a", {"0500-later.bin": ""})
    dataset = fb.read_files(tmp_path / "a", index=snapshot)
    assert (len(dataset), dataset[-1]["bytes"]) == (1100, b"1099")
    with pytest.raises(fb.SourceError, match=r"data\.index.*0500-later\.bin is new"):
        len(fb.read_files(tmp_path / "a", index=plain))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: write(a, {"new.csv": "id,label,pad\n"}), "new.csv is new"),
        (lambda a: (a / "001.csv").unlink(), "001.csv is missing"),
        (lambda a: write(a, {"001.csv": "id,label,pad\n"}), r"001.csv had \d+ bytes and has 13"),
    ],
)
def test_an_index_that_is_out_of_date_names_what_changed(tmp_path, index, change, words):
    datasets.write(tmp_path / "a", "csv", [5, 5])
    file = index(tmp_path / "a")
    change(tmp_path / "a")
    with pytest.raises(fb.SourceError, match=words):
        len(fb.read_csv(tmp_path / "a", index=file))


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("kind", ["csv", "tar"])
def test_a_file_of_the_same_size_with_other_rows_is_noticed(tmp_path, index, kind, shuffle):
    old, new = {"csv": ("id\n1\n2\n", "id\n123\n")}.get(kind) or (
        datasets.tar(range(1), 8),
        datasets.tar(range(2), 8),
    )
    write(tmp_path / "a", {f"0.{kind}": old})
    file = index(tmp_path / "a")
    write(tmp_path / "a", {f"0.{kind}": new})
    with pytest.raises(fb.FormatError, match="out of date"):
        list(loader(datasets.read(tmp_path / "a", kind, index=file), 4, shuffle=shuffle))


def test_only_options_that_decide_the_rows_must_match(tmp_path, index):
    datasets.write(tmp_path / "a", "csv", [5, 5])
    file = index(tmp_path / "a", "-o", "multiline=true")
    options = {"columns": ["id"], "types": {"id": str}, "index": file}
    assert len(list(fb.read_csv(tmp_path / "a", multiline=True, **options))) == 10
    with pytest.raises(fb.FormatError, match="written with multiline=True"):
        len(fb.read_csv(tmp_path / "a", **options))


def test_an_index_kept_among_the_files_is_not_one_of_them(tmp_path, index):
    datasets.write(tmp_path / "a", "files", [5])
    file = index(tmp_path / "a", "--format", "files", out=tmp_path / "a" / "all.index")
    assert len(fb.read_files(tmp_path / "a", index=file)) == 5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-20], "damaged"),
        (lambda data: data.replace(b'"csv"', b'"tsv"'), "damaged"),
        (lambda data: data.replace(b'index": 1', b'index": 2'), "later Forebay"),
        (lambda data: b'{"shards": []}', "not an index file"),
        (lambda data: b"", "not an index file"),
    ],
)
def test_a_file_that_is_no_sound_index_is_refused(tmp_path, index, change, words):
    datasets.write(tmp_path / "a", "csv", [5])
    file = index(tmp_path / "a")
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(fb.FormatError, match=words):
        len(fb.read_csv(tmp_path / "a", index=file))


@pytest.mark.parametrize(("stated", "words"), [(9 << 30, "8 GiB"), (1, "size that it states")])
def test_an_index_expands_no_further_than_it_states_or_the_limit(tmp_path, index, stated, words):
    datasets.write(tmp_path / "a", "csv", [5])
    file = index(tmp_path / "a")
    line, _, packed = file.read_bytes()[:-8].partition(b"\n")
    head = json.loads(line) | {"arrays": {"sizes": stated}}
    contents = json.dumps(head).encode() + b"\n" + packed
    file.write_bytes(contents + xxhash.xxh3_64_digest(contents))
    with pytest.raises(fb.FormatError, match=words):
        len(fb.read_csv(tmp_path / "a", index=file))


def test_the_command_replaces_an_index_and_nothing_else(tmp_path, index, capsys):
    datasets.write(tmp_path / "a", "csv", [5, 6])
    index(tmp_path / "a")
    file = index(tmp_path / "a", "--json")
    assert json.loads(capsys.readouterr().out.partition("\n")[2])["samples"] == 11
    assert json.loads(file.read_bytes().partition(b"\n")[0])["files"] == 2
    before = (data := tmp_path / "a/000.csv").read_bytes()
    for out in data, tmp_path, tmp_path / "missing/x", "s3://bucket/x":
        assert main(["index", str(tmp_path / "a"), "--out", str(out)]) == 1
    assert data.read_bytes() == before


CSV_OPTIONS = {"encoding": "utf-8", "multiline": False, "quote": '"'}
CSV_OPTIONS |= dict.fromkeys(["delimiter", "header", "totals", "units", "escape"])


@pytest.mark.parametrize(
    ("name", "body", "stored"),
    [
        ("a.csv", b"x,y\n1,2\n", CSV_OPTIONS),
        ("a.jsonl", b'{"x": 1}\n', {"encoding": "utf-8"}),
        ("a.json", b'[{"x": 1}]', {"encoding": "utf-8", "records": None}),
    ],
)
def test_an_index_stores_the_options_that_cut_rows(tmp_path, index, name, body, stored):
    write(tmp_path / "data", {name: body})
    head = index(tmp_path / "data").read_bytes().partition(b"\n")[0]
    assert json.loads(head)["options"] == stored
