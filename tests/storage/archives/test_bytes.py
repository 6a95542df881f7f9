"""An archive is read as its bytes say: its compression, its end and its members' names."""

import tarfile
import zipfile

import pytest

import forebay as fb
from forebay._kept import Kept
from forebay.fetch import tar_codecs
from forebay.formats.webdataset import format
from tests.storage.archives.packing import link, noise, pack

MEMBERS = {f"{n}.{field}": str(n) for n in range(3) for field in ("txt", "cls")}


def contents(source):
    return {sample["path"]: sample["bytes"].decode() for sample in fb.read_files(source)}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((f"x.tar.{ending}", "a.tar") for ending in ("gz", "zst", "bz2", "xz")),
        ("x.tar", "a.tar.gz"),
        ("x.tar.bz2", "a.tgz"),
    ],
)
def test_the_first_bytes_of_a_tar_decide_its_compression(where, kind, name):
    pack(where / kind, MEMBERS).rename(where / name)
    assert contents(where(name)) == MEMBERS
    assert [(each["txt"], each["cls"]) for each in fb.read(where(name))] == [
        (str(n), n) for n in range(3)
    ]


def test_a_member_named_like_a_signature_does_not_make_a_tar_compressed(tmp_path):
    members = {"BZh91AY&SY.txt": "plain"}
    assert contents(pack(tmp_path / "a.tar", members)) == members


def test_streamed_shards_may_differ_in_compression_and_are_fetched_once(bucket, store, monkeypatch):
    monkeypatch.setattr(format, "SMALL_DATASET", 0)
    for shard, kind in enumerate(["x.tar", "x.tgz", "x.tar.zst"]):
        numbers = range(5 * shard, 5 * shard + 5)
        members = {f"{n}.{field}": noise(150_000, n) for n in numbers for field in ("a", "b")}
        pack(bucket / kind, members).rename(bucket / f"{shard}.tar")

    def epoch():
        monkeypatch.setattr(tar_codecs, "_remembered", Kept())  # As in a new process.
        store.reset()
        loader = fb.Loader(fb.read_webdataset(bucket()), 5, num_workers=0, output="numpy")
        assert [data for batch in loader for data in batch["b"]] == [
            noise(150_000, n) for n in range(15)
        ]
        return store.count("bytes")

    assert epoch() <= sum(file.stat().st_size for file in bucket.folder.iterdir())
    assert epoch() == 0


def test_the_first_sample_needs_few_of_many_misnamed_shards(bucket, store, monkeypatch):
    monkeypatch.setattr(format, "SMALL_DATASET", 0)
    shard = pack(bucket / "0.tgz", MEMBERS).rename(bucket / "0.tar").read_bytes()
    for number in range(1, 1000):
        (bucket / f"{number}.tar").write_bytes(shard)
    assert fb.read_webdataset(bucket()).columns == ["__key__", "txt", "cls"]
    assert store.count("bytes") < 5 * len(shard)


@pytest.mark.parametrize("rest", [b"junk" * 512, b"junk" + bytes(2044), bytes(512) + b"x" * 700])
def test_any_bytes_may_fill_the_block_after_the_end_of_a_tar(tmp_path, rest):
    path = pack(tmp_path / "a.tar", MEMBERS)
    path.write_bytes(path.read_bytes()[: 1024 * len(MEMBERS) + 1024] + rest)
    assert contents(path) == MEMBERS
    assert [each["cls"] for each in fb.read_webdataset(path)] == [0, 1, 2]


def test_a_hole_of_zeros_is_not_taken_for_the_end_of_a_tar(tmp_path):
    path = pack(tmp_path / "a.tar", {f"{n}.txt": "x" * 2048 for n in range(3)})
    whole = path.read_bytes()
    path.write_bytes(whole[:2560] + bytes(1024) + whole[3584:])
    with pytest.raises(fb.FormatError, match=r"a\.tar is damaged"):
        contents(path)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp932", ["表面/1.txt", "表裏/1.txt", "表/能.txt"]),
        ("cp932", ["表面\\1.txt", "表\\能.txt"]),
        ("cp932", ["表.txt", "a.txt"]),
        ("big5", ["許可/1.txt", "功/1.txt"]),
        ("cp437", ["café\\1.txt", "thé\\1.txt"]),
        ("cp1252", ["café\\1.txt", "tea\\1.txt"]),
        ("cp866", ["кот\\1.txt", "пес\\1.txt"]),
        ("utf-8", ["表\\1.txt", "b/1.txt"]),
    ],
)
def test_half_of_a_character_is_not_taken_for_a_backslash(tmp_path, encoding, names):
    stored = [name.encode(encoding) for name in names]
    stand_ins = [chr(ord("Q") + at) * len(name) for at, name in enumerate(stored)]
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for name in stand_ins:
            archive.writestr(name, "")
    for stand_in, name in zip(stand_ins, stored, strict=True):
        path.write_bytes(path.read_bytes().replace(stand_in.encode(), name))
    found = {name.encode(errors="surrogateescape").decode(encoding) for name in contents(path)}
    assert found == {name.replace("\\", "/") for name in names}


def test_a_dangling_link_does_not_stop_the_choice_of_a_reader(tmp_path):
    members = [("a.csv", "x\n1\n"), link("notes.md", "../elsewhere.md", tarfile.SYMTYPE)]
    assert list(fb.read(pack(tmp_path / "a.tar", members))) == [{"x": 1}]
