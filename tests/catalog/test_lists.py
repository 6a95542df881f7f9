"""Lists of sources and brace patterns: their order, their repeats and their splits."""

import pickle
import random
import shutil
import tracemalloc
import zipfile

import pytest

import forebay as fb
from forebay.cli.main import main
from tests.data import epoch, flat, loader
from tests.servers import write


@pytest.fixture(params=["local", "remote"])
def place(request, tmp_path):
    """A folder to write into, and its name as a source."""
    if request.param == "local":
        return tmp_path, str(tmp_path)
    return request.getfixturevalue("store").root / "data", "s3://data"


def paths(source):
    return [sample["path"] for sample in fb.read_files(source)]


def rows(ids):
    return "id\n" + "".join(f"{n}\n" for n in ids)


def ids(dataset, **options):
    return flat(epoch(loader(dataset, 100, **options), "id"))


def test_files_come_in_the_order_in_which_they_are_named(place):
    folder, root = place
    write(folder, {f"{group}/{n}.bin": "x" for group in "ab" for n in range(12)})
    names = [f"{n}.bin" for n in random.Random(0).sample(range(12), 12)]
    assert paths([f"{root}/a/{name}" for name in names]) == names
    assert paths(f"{root}/a/{{9..11}}.bin") == ["9.bin", "10.bin", "11.bin"]
    assert paths(f"{root}/{{b,a}}/1?.bin") == ["b/10.bin", "b/11.bin", "a/10.bin", "a/11.bin"]
    assert paths([f"{root}/b", f"{root}/a"]) == [f"{g}/{n}" for g in "ba" for n in sorted(names)]


def test_archives_come_in_the_order_in_which_they_are_named(tmp_path):
    for number in range(9, 12):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr("b.txt", f"{number}b")
            archive.writestr("a.txt", f"{number}a")

    def contents(source):
        return b" ".join(sample["bytes"] for sample in fb.read_files(source))

    assert contents(tmp_path / "{9..10}.zip") == b"9a 9b 10a 10b"
    assert contents(tmp_path / "*.zip") == b"10a 10b 11a 11b 9a 9b"
    assert contents([tmp_path / "9.zip"] * 2) == b"9a 9b 9a 9b"


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["a.csv", "rare/b.csv", "rare/b.csv"], [1, 2, 2]),
        (["rare", "a.csv", "rare"], [2, 1, 2]),
        (["{a,a}.csv"], [1, 1]),
        (["", "rare/b.csv", "rare/b.csv"], [1, 2, 2]),
        (["", "rare", "*/*.csv", "a.csv"], [1, 2]),
    ],
)
def test_a_repeated_name_repeats_its_files_and_an_overlap_does_not(place, sources, expected):
    folder, root = place
    write(folder, {"a.csv": rows([1]), "rare/b.csv": rows([2])})
    ds = fb.read_csv([f"{root}/{source}" for source in sources])
    assert ids(ds) == expected
    assert sorted(ids(ds, shuffle=True)) == sorted(ids(ds, shuffle="global")) == sorted(expected)


def test_an_index_serves_the_same_files_in_any_order(tmp_path):
    write(tmp_path, {"a.csv": rows(range(3)), "b.csv": rows(range(3, 10))})
    a, b, index = (str(tmp_path / name) for name in ("a.csv", "b.csv", "rows.index"))
    assert main(["index", b, a, "--out", index]) == 0
    assert ids(fb.read_csv([a, b], index=index)) == [*range(10)]
    assert ids(fb.read_csv([b, a, a], index=index)) == [*range(3, 10), *range(3), *range(3)]


@pytest.mark.parametrize("second", ["feb/b.csv", "feb/a.csv", "other/tree/feb/a.csv"])
def test_held_out_rows_stay_held_out_when_a_source_is_added(tmp_path, second):
    write(tmp_path, {"jan/a.csv": rows(range(500)), second: rows(range(500, 600))})
    jan = tmp_path / "jan"
    feb = (tmp_path / second).parent
    held = set(ids(fb.read_csv(jan).split(0.8, 0.2)[1]))
    assert len(held) == 115
    for sources in ([jan, feb], [feb, jan], [jan / "a.csv", feb], [jan / "*.csv", feb, jan]):
        train, test = (set(ids(part)) for part in fb.read_csv(sources).split(0.8, 0.2))
        assert held == {n for n in test if n < 500}
        assert not train & test


def test_held_out_files_stay_held_out_when_an_archive_is_added(tmp_path):
    write(tmp_path, {f"{month}/{n}.txt": f"{month}{n}" for month in "ab" for n in range(60)})
    a, b = (shutil.make_archive(tmp_path / month, "zip", tmp_path, month) for month in "ab")
    alone, joined = (
        {sample["bytes"] for sample in fb.read_files(source).split(0.8, 0.2)[1]}
        for source in (a, [b, a])
    )
    assert alone == {name for name in joined if name.startswith(b"a")}


def test_many_folders_with_the_same_few_names_are_still_split_in_proportion(tmp_path):
    write(tmp_path, {f"{n:03}/scan.bin": str(n) for n in range(300)})
    files = sorted(tmp_path.glob("*/scan.bin"))
    fewer, more = (
        {int(sample["bytes"]) for sample in fb.read_files(some).split(0.7, 0.3)[1]}
        for some in (files[:200], files)
    )
    assert 65 < len(more) < 115
    assert fewer == {n for n in more if n < 200}


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["{00000..15000000}.tar", "{0..9999}-{0..9999}.tar"])
def test_braces_for_too_many_names_are_refused_before_the_memory_is_spent(tmp_path, pattern):
    tracemalloc.start()
    try:
        with pytest.raises(fb.SourceError, match="1,000,000 names"):
            len(fb.read_files(tmp_path / pattern))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_an_unpickled_dataset_refuses_a_file_that_changed_and_kept_its_size(place):
    folder, root = place
    write(folder, {"a.txt": "old"})
    ds = fb.read_files(root)
    assert ds[0]["bytes"] == b"old"
    sent = pickle.dumps(ds)
    assert pickle.loads(sent)[0]["bytes"] == b"old"
    write(folder, {"new": "new"})
    (folder / "new").replace(folder / "a.txt")
    with pytest.raises(fb.SourceError, match="has changed"):
        pickle.loads(sent)[0]
