"""A zip or a tar is a source like a folder, read in place, wherever it is."""

import io
import json
import os
import pickle
import random
import shutil
import stat
import struct
import subprocess
import tarfile
import zipfile
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import forebay as fb
from forebay.cli.slowstore import serving
from forebay.storage import compression
from forebay.storage.archives import zips
from tests.decoders.pictures import batches, encode, photo
from tests.servers import ODD_FILES, write
from tests.storage.archives.packing import KINDS, TARS, ZIPS, link, noise, pack

FILES = {
    "empty": b"",
    "large.bin": noise(700_000) + bytes(900_000),
    "sub/" + "long" * 40 + ".txt": b"a name that no header has room for",
    **ODD_FILES,
    **{f"sub/{n:02}.bin": noise(500 + n, n) for n in range(20)},
}


def contents(source, **options):
    dataset = source if isinstance(source, fb.Dataset) else fb.read_files(source)
    found = [zip(b["path"], b["bytes"], strict=True) for b in batches(dataset, 8, **options)]
    pairs = [pair for some in found for pair in some]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


@pytest.mark.parametrize("kind", ZIPS + TARS)
def test_every_kind_of_archive_gives_the_batches_of_the_folder(tmp_path, kind):
    write(tmp_path / "folder", FILES)
    archive = pack(tmp_path / kind, sorted(FILES.items(), reverse=True))
    ours, loose = (
        batches(fb.read_files(s), 8, shuffle=True) for s in (archive, tmp_path / "folder")
    )
    assert ours == loose and contents(archive) == FILES


@pytest.mark.parametrize("kind", KINDS)
def test_a_remote_archive_is_fetched_once_at_most(store, bucket, kind):
    size = pack(bucket / kind, FILES).stat().st_size
    assert contents(bucket(kind), shuffle=True) == FILES
    assert store.count("bytes") <= size + zips.TAIL_BYTES
    store.reset()
    assert contents(bucket(kind), shuffle=True) == FILES
    assert store.count("bytes") == 0
    assert contents(f"{store.url}/data/{kind}/sub/0*.bin")["00.bin"] == FILES["sub/00.bin"]


@pytest.mark.parametrize("kind", ["stored.zip", "deflated.zip", "pax.tar"])
def test_a_local_archive_is_never_copied(tmp_path, cache_dir, kind):
    assert contents(pack(tmp_path / kind, FILES)) == FILES
    assert sum(entry.stat().st_size for entry in cache_dir.glob("*/*/entries/*/*")) < 10_000


def test_a_sample_of_a_remote_zip_needs_only_the_directory_and_its_member(store, bucket):
    pack(bucket / "stored.zip", {f"{n:03}": noise(50_000, n) for n in range(200)})
    assert fb.read_files(bucket("stored.zip"))[123]["bytes"] == noise(50_000, 123)
    assert store.count("bytes") < 200_000


@pytest.mark.parametrize("kind", ["stored.zip", "deflated.zip", "zip64.zip", "a.tar.gz"])
def test_workers_read_an_archive_that_the_parent_has_read(tmp_path, kind):
    dataset = fb.read_files(pack(tmp_path / kind, FILES)).map(dict)
    assert {sample["path"]: sample["bytes"] for sample in dataset} == FILES
    assert contents(pickle.loads(pickle.dumps(dataset)), num_workers=4, shuffle=True) == FILES


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_takes_an_archive(where, kind):
    table, rows = pa.table({"id": range(3000)}), range(3000)
    table = table.append_column("text", pa.array([noise(250, n).hex() for n in rows]))
    parquet.write_table(table, columnar := io.BytesIO(), row_group_size=1000)
    with pa.ipc.new_stream(arrow := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 500)
    np.save(array := io.BytesIO(), np.arange(3000))
    members = {
        "a.csv": "id,text\n" + "".join(f"{r['id']},x{r['text']}\n" for r in table.to_pylist()),
        "a.jsonl": "\n".join(map(json.dumps, table.to_pylist())),
        "a.parquet": columnar.getvalue(),
        "a.arrow": arrow.getvalue(),
        "a.npy": array.getvalue(),
    }
    pack(where / kind, members)
    for read in (fb.read_csv, fb.read_jsonl, fb.read_parquet, fb.read_arrow, fb.read_numpy):
        found = batches(read(where(kind)), 1000, shuffle=True)
        ids = np.concatenate([batch.get("id", batch.get("data")) for batch in found])
        assert sorted(ids) == list(rows), read


@pytest.mark.parametrize("kind", ["stored.zip", "deflated.zip"])
def test_a_zip_of_tar_shards_is_a_webdataset(tmp_path, kind):
    shard = pack(tmp_path / "0.tar", {f"{n}.bin": noise(300_000, n) for n in range(6)})
    dataset = fb.read_webdataset(pack(tmp_path / kind, {"0.tar": shard.read_bytes()}))
    assert [sample["bin"] for sample in dataset] == [noise(300_000, n) for n in range(6)]


PETS = {f"{kind}/{n}.png": encode(photo(9, 9, n)) for kind in ("cat", "dog") for n in range(2)}
JUNK = [".DS_Store", "cat/._0.png", ".ipynb_checkpoints/0.png", "__MACOSX/cat/._0.png"]


@pytest.mark.parametrize("kind", ["folder", "deflated.zip", "pax.tar"])
def test_what_a_mac_or_a_notebook_adds_makes_no_sample_and_no_class(tmp_path, kind):
    (write if kind == "folder" else pack)(tmp_path / kind, PETS | dict.fromkeys(JUNK, "junk"))
    dataset = fb.read_images(tmp_path / kind)
    assert dataset.classes == ["cat", "dog"]
    assert [(one["path"], one["label"]) for one in dataset] == [
        *zip(PETS, [0, 0, 1, 1], strict=True)
    ]
    assert contents(tmp_path / kind / ".DS_Store") == {".DS_Store": b"junk"}


@pytest.mark.parametrize("prefix", ["./", "/", "pets/", "./data/pets/"])
def test_folders_around_the_class_folders_are_no_classes(tmp_path, prefix):
    archive = pack(tmp_path / "a.tar", {prefix + name: data for name, data in PETS.items()})
    dataset = fb.read_images(archive)
    assert dataset.classes == ["cat", "dog"] and [one["label"] for one in dataset] == [0, 0, 1, 1]


def test_an_archive_for_each_class_gives_labels(tmp_path):
    for name in ("cat", "dog"):
        pack(tmp_path / f"{name}.tar", {"0.png": PETS["cat/0.png"]})
    dataset = fb.read_images(tmp_path / "*.tar")
    assert [(one["path"], one["label"]) for one in dataset] == [
        ("cat.tar/0.png", 0),
        ("dog.tar/0.png", 1),
    ]


def test_a_path_leads_into_an_archive(where):
    names = ["train/a.txt", "train/b.md", "test/c.txt", "[x]/d.txt"]
    pack(where / "a.zip", {name: name for name in names})
    for inner, paths in {
        "train": ["a.txt", "b.md"],
        "train/a.txt": ["a.txt"],
        "t*/*.txt": ["test/c.txt", "train/a.txt"],
        "{train,test}": ["test/c.txt", "train/a.txt", "train/b.md"],
        "[x]": ["d.txt"],
    }.items():
        assert list(contents(where(f"a.zip/{inner}"))) == paths
    with pytest.raises(fb.SourceError, match=r"a\.zip/trian"):
        contents(where("a.zip/trian"))


def test_an_archive_that_lies_in_a_folder_is_just_a_file(tmp_path):
    archive = pack(tmp_path / "a.zip", FILES)
    assert contents(tmp_path) == {"a.zip": archive.read_bytes()}


def test_archives_with_one_name_or_a_new_version_never_share_members(where):
    for folder in "ab":
        pack(where / f"{folder}/0.tar", {"x.txt": folder})
    assert contents(where("*/0.tar")) == {"a/0.tar/x.txt": b"a", "b/0.tar/x.txt": b"b"}
    pack(where / "a/0.tar", {"y.txt": "c"})
    assert contents(where("a/0.tar")) == {"y.txt": b"c"}


def test_one_name_on_two_servers_is_two_archives(tmp_path):
    with ExitStack() as servers:
        urls = []
        for text in "ab":
            os.utime(pack(tmp_path / text / "data/0.tar", {"x.txt": text}), (0, 0))
            urls.append(servers.enter_context(serving(tmp_path / text, latency_ms=1)))
        for read, column in ((fb.read_files, "bytes"), (fb.read_webdataset, "txt")):
            samples = read([f"{url}/data/0.tar" for url in urls])
            assert len({sample[column] for sample in samples}) == 2


@pytest.mark.parametrize("kind", ["stored.zip", "pax.tar"])
def test_an_archive_that_changes_under_a_dataset_is_an_error(where, kind):
    pack(where / kind, {"a": "first", "b": noise(6_000_000)})
    dataset = fb.read_files(where(kind))
    assert len(dataset) == 2
    pack(where / kind, {"a": "other", "b": noise(6_000_000, 1)})
    with pytest.raises(fb.SourceError, match=f"{kind}.*changed"):
        dataset[1]


def test_a_hard_link_in_a_tar_has_the_bytes_of_its_file(tmp_path):
    archive = pack(tmp_path / "a.tar", [("d/a", "data"), link("hard", "d/a")])
    assert contents(archive) == {"d/a": b"data", "hard": b"data"}


def with_links(path, files, links):
    if path.suffix != ".zip":
        soft = [link(name, target, tarfile.SYMTYPE) for name, target in links.items()]
        return pack(path, [*files.items(), *soft])
    with zipfile.ZipFile(pack(path, files), "a") as archive:
        for name, target in links.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(info, target, zipfile.ZIP_DEFLATED if len(name) % 2 else 0)
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_links_in_an_archive_read_as_they_do_on_a_disk(tmp_path, kind):
    files = {"all/cat/1": "one", "all/cat/2": "two", "all/dog/3": "three"}
    links = {"all/dog/4": "3", "train/cat": "../all/cat", "train/dog/5": "../../all/dog/4"}
    links |= {"train/dog/6": "../cat/2", "test": "train", "all/cat/loop": ".."}
    write(tmp_path / "disk", files)
    for name, target in links.items():
        (tmp_path / "disk" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "disk" / name).symlink_to(target)
    archive = with_links(tmp_path / kind, files, links)
    for _ in range(2):
        assert contents(archive) == contents(tmp_path / "disk")
    assert fb.open(f"{archive}/test/dog/6").read() == b"two"


@pytest.mark.parametrize("kind", KINDS)
def test_a_link_out_of_an_archive_is_an_error_for_a_source_that_takes_it(tmp_path, kind):
    write(tmp_path, {"private.txt": "not in the archive"})
    files = {"a/1.csv": "x\n1\n", "b/1.csv": "x\n2\n"}
    links = {"a/out.txt": str(tmp_path / "private.txt"), "a/LICENSE": "/gone", "b/more": "../../c"}
    archive = with_links(tmp_path / kind, files, links)
    assert [row["x"] for row in fb.read_csv(f"{archive}/a")] == [1]
    assert fb.open(f"{archive}/a/1.csv").read() == b"x\n1\n"
    with pytest.raises(fb.FormatError, match=r"a/out\.txt is a link"):
        contents(f"{archive}/a/*.txt")
    with pytest.raises(fb.FormatError, match="b/more is a link"):
        list(fb.read_csv(f"{archive}/b"))


def test_links_that_multiply_without_bound_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.storage.archives.links.MOST_ADDED", 1000)
    links = {f"{level}/{side}": f"../{level + 1}" for level in range(30) for side in "ab"}
    with pytest.raises(fb.FormatError, match="links to folders"):
        contents(with_links(tmp_path / "a.tar", {"30/x": "x"}, links))


def test_joined_tars_are_read_through_and_the_last_of_one_name_counts(tmp_path):
    parts = [
        pack(tmp_path / "a.tar", some).read_bytes() for some in ({"a": "1", "b": "2"}, {"a": "3"})
    ]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    assert contents(tmp_path / "a.tar") == {"a": b"3", "b": b"2"}


@pytest.mark.skipif(not shutil.which("tar"), reason="tar is not installed")
def test_the_systems_own_tar_is_read(tmp_path):
    write(tmp_path / "folder", FILES)
    subprocess.run(["tar", "czf", "../a.tgz", "."], cwd=tmp_path / "folder", check=True)
    assert contents(tmp_path / "a.tgz") == FILES


@pytest.mark.parametrize("kind", [*KINDS, "a.tar.zst"])
def test_a_truncated_archive_is_an_error_that_names_it(where, kind):
    whole = pack(where / kind, {f"{n}": noise(5000, n) for n in range(9)}).read_bytes()
    for kept in (0, 100, 5632, len(whole) // 2):
        (where / kind).write_bytes(whole[:kept])
        with pytest.raises(fb.FormatError, match=f"{kind} is (cut short|damaged)"):
            contents(where(kind))


@pytest.mark.parametrize("size", [5000, 2_000_000])
@pytest.mark.parametrize("kind", ["stored.zip", "deflated.zip", "a.tar.gz"])
def test_a_changed_byte_is_caught_by_the_checksum(tmp_path, kind, size):
    data = bytearray(pack(tmp_path / kind, {"a.bin": noise(size)}).read_bytes())
    data[size // 2] ^= 1
    (tmp_path / kind).write_bytes(data)
    with pytest.raises(fb.ForebayError, match=f"{kind}.* is damaged"):
        contents(tmp_path / kind)


def test_a_damaged_member_of_a_zip_can_be_skipped(tmp_path):
    members = {f"{n:03}.png": encode(photo(8, 8, n)) for n in range(200)}
    data = bytearray(pack(tmp_path / "stored.zip", members).read_bytes())
    data[100] ^= 1
    (tmp_path / "stored.zip").write_bytes(data)
    found = batches(fb.read_images(tmp_path / "stored.zip"), on_error="skip")
    assert [path for batch in found for path in batch["path"]] == list(members)[1:]


@pytest.mark.parametrize("kind", KINDS)
def test_damage_at_random_gives_bytes_or_an_error_of_forebays(tmp_path, kind):
    members = {f"{n}": noise(40, n) for n in range(3)}
    rng, whole, errors = random.Random(0), pack(tmp_path / kind, members).read_bytes(), 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 3000))] = rng.randrange(256)
        (tmp_path / kind).write_bytes(data)
        try:
            found = [sample["bytes"] for sample in fb.read_files(tmp_path / kind)]
        except fb.ForebayError:
            errors += 1
        else:  # Only a plain tar has no checksum for its data.
            assert kind == "pax.tar" or set(found) <= set(members.values())
    assert errors > 5


@pytest.mark.parametrize("kind", ["deflated.zip", "a.tar.bz2"])
def test_a_member_that_expands_past_the_limit_is_named(tmp_path, monkeypatch, kind):
    for module in (compression, zips):  # To keep the test small.
        monkeypatch.setattr(module, "FREE_EXPANSION", 1 << 20)
        monkeypatch.setattr(module, "MAX_EXPANSION", 50)
    with pytest.raises(fb.FormatError, match=f"{kind}.* expands to more than"):
        contents(pack(tmp_path / kind, {"zeros": bytes(4 << 20)}))


@pytest.mark.parametrize("stated", [10, 2_000_000])
def test_a_member_that_is_larger_than_its_zip_says_is_an_error(tmp_path, stated):
    data = bytearray(pack(tmp_path / "a.zip", {"zeros": bytes(8 << 20)}).read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, stated)
    (tmp_path / "a.zip").write_bytes(data)
    with pytest.raises(fb.ForebayError, match=r"a\.zip/zeros is damaged"):
        contents(tmp_path / "a.zip")


def test_a_member_that_cannot_be_read_is_refused_with_the_cause(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("plain/a", "a")
        archive.writestr("lzma/b", "b", zipfile.ZIP_LZMA)
        archive.writestr("locked/c", "c")
        archive.getinfo("locked/c").flag_bits |= 1
    assert contents(tmp_path / "a.zip/plain") == {"a": b"a"}
    for folder, cause in (("lzma", "neither stored nor deflated"), ("locked", "encrypted")):
        with pytest.raises(fb.FormatError, match=f"a.zip/{folder}/. is {cause}"):
            contents(tmp_path / "a.zip" / folder)


@pytest.mark.parametrize("kind", ["pax.tar", "a.tar.gz"])
def test_an_archive_is_read_with_no_room_in_the_cache(where, monkeypatch, kind):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1KB")
    pack(where / kind, FILES)
    assert contents(where(kind), shuffle=True) == FILES


def test_overlapping_patterns_give_a_member_once(tmp_path):
    archive = pack(tmp_path / "a.zip", {"a.txt": "", "a.md": "", "b.txt": ""})
    assert list(contents(f"{archive}/{{*.txt,a*}}")) == ["a.md", "a.txt", "b.txt"]


def test_every_type_of_regular_file_in_a_tar_is_read(tmp_path):
    kinds = [tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE, tarfile.REGTYPE]
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for number, kind in enumerate(kinds):
            info = tarfile.TarInfo(f"{number}.txt")
            info.type = kind
            info.size = 1
            archive.addfile(info, io.BytesIO(b"%d" % number))
    assert contents(path) == {f"{n}.txt": b"%d" % n for n in range(4)}
    assert [sample["txt"] for sample in fb.read_webdataset(path)] == list("0123")


def test_a_hard_link_has_the_bytes_that_unpacking_gives_it(tmp_path):
    members = [("a", "old"), link("b", "a"), ("a", "new"), ("c", "own"), link("c", "c")]
    assert contents(pack(tmp_path / "a.tar", members)) == {"a": b"new", "b": b"old", "c": b"own"}
