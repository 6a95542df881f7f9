"""Every way to choose samples, on every kind of format, local and remote."""

import csv
import io
import json
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.data import blobs, epoch, flat, loader, photos
from tests.servers import write


def shard(kind, path, rows):
    table = pa.Table.from_pylist(rows)
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=7)
    elif kind == "arrow":
        with pa.ipc.new_stream(path, table.schema) as out:
            out.write_table(table, 7)
    elif kind == "npz":
        np.savez(path, **table.to_pydict())
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "csv":
        with path.open("w", newline="") as out:
            csv.writer(out).writerows([table.column_names, *(row.values() for row in rows)])
    else:
        with tarfile.open(path, "w") as out:
            for row in rows:
                for name, value in row.items():
                    member = tarfile.TarInfo(f"{row['id']}.{name}")
                    member.size = len(data := str(value).encode())
                    out.addfile(member, io.BytesIO(data))


@pytest.fixture(params=["parquet", "arrow", "npz", "jsonl", "csv", "tar"])
def kind(request):
    return request.param


@pytest.fixture(params=["local", "remote"])
def ds(request, kind, tmp_path):
    """80 samples in four class folders: `id` counts them, and `cls` is one of ten patients."""
    root = request.getfixturevalue("store").root if request.param == "remote" else tmp_path
    for label, name in enumerate("abcd"):
        (root / "data" / name).mkdir(parents=True)
        rows = [{"id": n, "cls": n % 10} for n in range(20 * label, 20 * label + 20)]
        shard(kind, root / "data" / name / f"rows.{kind}", rows)
    return fb.read("s3://data" if request.param == "remote" else root / "data", labels="folder")


def ids(dataset, **options):
    return flat(epoch(loader(dataset, 8, **options), "id"))


@pytest.mark.slow
def test_samplers_draw_by_folder_and_by_column(ds):
    for batch in loader(ds, 2, shuffle=True, sampler=fb.PerLabel(5)):
        assert (batch["id"] // 20 == batch["label"][:, :1]).all() and batch["id"].shape == (2, 5)
    (batch,) = loader(ds, 10, shuffle=True, sampler=fb.PerLabel(8, by="cls"))
    assert (batch["id"] % 10 == batch["cls"][:, :1]).all()
    assert sorted(batch["id"].ravel()) == list(range(80))
    assert Counter(n // 20 for n in ids(ds.take(50), sampler=fb.Balanced())).keys() == {0, 1, 2}
    assert set(ids(ds, sampler=fb.Weighted([n in (3, 77) for n in range(80)]))) == {3, 77}
    assert ids(ds, sampler=[79, 0, 41]) == [79, 0, 41]


@pytest.mark.slow
def test_selections_and_joins_give_the_right_samples(ds):
    train, validation = ds.split(0.7, 0.3, by="cls", seed=1)
    assert not {n % 10 for n in ids(train)} & {n % 10 for n in ids(validation)}
    assert sorted(ids(fb.concat([validation, train]), shuffle=True)) == list(range(80))
    assert sorted(flat(map(ids, ds.split(0.5, 0.25, 0.25)))) == list(range(80))
    late = ds.filter(lambda row: row["id"] >= 70, columns=["id"])
    assert ids(late) == [row["id"] for row in late] == list(range(70, 80))
    mixed = ids(fb.mix([ds.take(30), late], weights=[1, 3]), shuffle=True)
    assert sorted(n for n in mixed if n >= 70) == sorted([*range(70, 80)] * 3) and len(mixed) == 40


def paths(dataset):
    return {sample["path"] for sample in dataset}


def test_a_sample_stays_in_its_split_as_files_are_added_and_moved(tmp_path):
    blobs(tmp_path / "before", 300, 1)
    blobs(tmp_path / "after", 400, 1)
    write(tmp_path / "after", {"0000-first.bin": "x"})
    before, after = (fb.read_files(tmp_path / name).split(0.8, 0.2) for name in ("before", "after"))
    assert all(paths(old) < paths(new) for old, new in zip(before, after, strict=True))
    assert 40 < len(before[1]) < 80
    assert paths(fb.read_files(tmp_path / "before").split(0.8, 0.2, seed=1)[1]) != paths(before[1])


def test_a_filter_by_a_column_that_a_map_drops_tries_the_map_on_one_sample(tmp_path):
    seen = []
    ds = fb.read_images(photos(tmp_path), transform=fb.Resize((8, 8)))
    ds = ds.map(lambda sample: seen.append(sample["path"]) or sample["image"])
    kept = ds.filter(lambda row: row["label"] == 1, columns=["label"])
    assert len(kept) == 8 and seen == ["a/000.jpg"]
    assert np.array_equal(flat(loader(kept)), [ds[n] for n in range(8, 16)])


def test_joined_datasets_keep_their_own_steps(tmp_path):
    ds = fb.read_images(photos(tmp_path, 6))
    parts = [ds.decode(image=fb.Resize((8, 8))), ds.decode(image=fb.CenterCrop(8))]
    images = flat(epoch(loader(fb.concat(parts), 5, num_workers=1), "image"))
    assert images == [sample["image"].tolist() for part in parts for sample in part]


def test_a_mix_uses_each_dataset_up_before_it_starts_again():
    batches = loader(fb.mix([range(100), range(100, 107)], [0.75, 0.25]), shuffle="global")
    drawn = flat(epoch(batches) + epoch(batches))
    small = [n for n in drawn if n >= 100]
    assert len(small) == 54 and all(len(set(small[at : at + 7])) == 7 for at in range(0, 49, 7))
    assert sorted([n for n in drawn if n < 100][:100]) == list(range(100))


def test_a_zip_of_class_folders_can_be_drawn_by_label(tmp_path):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as out:
        for n in range(12):
            out.writestr(f"{'ab'[n % 2]}/{n}.txt", "ab"[n % 2])
    ds = fb.read_files(tmp_path / "pets.zip", labels="folder")
    assert epoch(loader(ds, 2, sampler=fb.PerLabel(3)), "bytes") == [[[b"a"] * 3, [b"b"] * 3]]


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda ds: ds.filter(lambda row: False), "leaves no samples"),
        (lambda ds: ds.filter(bool, columns=["age"]), "no column: 'age'"),
        (lambda ds: ds.filter(lambda row: row["age"]), r"filter.*0000\.bin: KeyError: 'age'"),
        (lambda ds: ds.split(0.5, 0.4)[0], "add up to 1"),
        (lambda ds: ds.split(0.5, 0.5, by="age")[0], "no column: 'age'"),
        (lambda ds: fb.mix([ds, ds], [1]), "1 weights for 2"),
        (lambda ds: fb.mix([ds, ds], [1, -1]), "not negative"),
        (lambda ds: fb.concat([]), "one or more"),
        (lambda ds: fb.concat([ds, ds.select("path")]), "only some.*'bytes'"),
    ],
)
def test_a_choice_that_cannot_work_says_why(tmp_path, choose, message):
    blobs(tmp_path, 4)
    with pytest.raises(fb.ForebayError, match=message):
        list(loader(choose(fb.read_files(tmp_path))))


@pytest.mark.parametrize("by", [None, "id"])
@pytest.mark.parametrize("between", [lambda ds: ds, lambda ds: fb.concat([ds.take(10**6)])])
def test_each_part_of_a_split_can_be_split_again(tmp_path, by, between):
    write(tmp_path, {"a.csv": "id\n" + "".join(f"{n}\n" for n in range(4000))})
    for part in fb.read_csv(tmp_path).split(0.7, 0.3, by=by):
        for _ in range(2):
            kept, held = between(part).split(0.75, 0.25, by=by)
            assert len(held) / len(part) == pytest.approx(0.25, abs=0.05)
            assert sorted(ids(kept) + ids(held)) == ids(part)
            part = kept
