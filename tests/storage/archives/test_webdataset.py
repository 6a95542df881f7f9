"""`read_webdataset`: whole samples, decoded by their endings, each once an epoch."""

import gzip
import io
import json
import pickle
import random

import numpy as np
import pytest

import forebay as fb
from forebay._settings import current_settings
from forebay.cache.cache import open_cache
from forebay.formats.webdataset import format, shard
from tests.decoders.pictures import batches, coordinates, encode, last
from tests.storage.archives.packing import link, noise, pack


@pytest.fixture(autouse=True, params=["small", "large"])
def size(request, monkeypatch):
    """A small dataset is walked whole before its first sample, and a large one is streamed."""
    if request.param == "large":
        monkeypatch.setattr(format, "SMALL_DATASET", 0)
        monkeypatch.setattr(shard, "COMPRESSED_WALK", 0)
        monkeypatch.setattr(shard, "COMPRESSED_HEAD", 1)


def payload(number):
    return noise(20_000 + 9973 * (number % 13), number)


def members(numbers):
    pairs = ({f"{n:04}.bin": payload(n), f"{n:04}.cls": str(n)}.items() for n in numbers)
    return [member for pair in pairs for member in pair]


def numbers(found):
    """Of the samples in these batches, each checked to be whole."""
    for batch in found:
        assert batch["bin"] == [payload(int(key)) for key in batch["__key__"]]
        assert batch["cls"].tolist() == list(map(int, batch["__key__"]))
    return [number for batch in found for number in batch["cls"].tolist()]


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_shards_give_every_sample_once_mixed_and_in_one_order_anywhere(bucket, store, ending):
    for part in range(4):
        pack(bucket / f"s-{part:03}.{ending}", members(range(40 * part, 40 * part + 40)))
    remote = fb.read_webdataset(bucket(f"s-{{000..003}}.{ending}"))
    order = numbers(batches(remote, 16, shuffle=True))
    assert sorted(order) == list(range(160)) and len({n // 40 for n in order[:16]}) == 4
    assert store.count("bytes") < 1.05 * sum(f.stat().st_size for f in bucket.folder.iterdir())
    store.reset()
    assert numbers(batches(remote, 16, shuffle=True, num_workers=1)) == order
    assert store.count("bytes") == 0
    local = fb.read_webdataset(bucket.folder)
    assert numbers(batches(local, 16, shuffle=True)) == order
    assert numbers(batches(local, 16)) == list(range(160))
    assert sorted(numbers(batches(remote, 16, shuffle="global"))) == list(range(160))
    assert len(remote) == 160 and remote[-1]["bin"] == payload(159)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["1KB", "3MB"])
def test_shards_that_do_not_fit_in_the_cache_are_fetched_once_an_epoch(
    bucket, store, monkeypatch, limit
):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", limit)
    monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", "2MB")  # So that little of the next epoch is read.
    size = pack(bucket / "0.tar", members(range(300))).stat().st_size
    assert numbers(batches(fb.read_webdataset(bucket()), 4)) == list(range(300))
    assert store.count("bytes") < 1.6 * size


def test_a_missing_shard_of_a_brace_pattern_is_an_error(where):
    for part in (0, 2):
        pack(where / f"{part}.tar", members([part]))
    with pytest.raises(fb.SourceError, match=r"1\.tar"):
        list(fb.read_webdataset(where("{0..2}.tar")))


def resumed(source, monkeypatch, cache, before=lambda: None, share=0.9):
    """The batches after a late state: of the same loader, and of one with an empty cache."""
    options = {"output": "numpy", "num_workers": 0, "shuffle": "lanes", "shuffle_bytes": "1MB"}
    with fb.Loader(fb.read_webdataset(source), 2, **options) as loader:
        found = [(batch, loader.state_dict()) for batch in loader]
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(cache))
    before()
    with fb.Loader(fb.read_webdataset(source), 2, **options) as loader:
        loader.load_state_dict(found[at := int(share * len(found))][1])
        return [batch for batch, _ in found[at + 1 :]], list(iter(loader))


@pytest.mark.slow
def test_resuming_late_in_a_remote_shard_does_not_fetch_its_middle(
    bucket, store, monkeypatch, tmp_path
):
    monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", "2MB")  # So that little of the next epoch is read.
    size = pack(bucket / "0.tar", members(range(400))).stat().st_size
    expected, found = resumed(bucket(), monkeypatch, tmp_path, store.reset)
    assert numbers(found) == numbers(expected) and len(found) > 10
    assert store.count("bytes") < size / 2


@pytest.mark.parametrize("seed", range(4))
def test_resuming_is_exact_whatever_the_members_hold_and_wherever_they_lie(
    monkeypatch, tmp_path, seed
):
    rng, found = random.Random(seed), []
    for number in range(16):
        inner = {f"{n}.bin": noise(rng.choice([9, 200_000, 700_000])) for n in range(3)}
        name = "long" * rng.choice([1, 40]) + str(number)
        found += [(f"{name}.bin", pack(tmp_path / "inner.tar", inner).read_bytes())]
        found += [(f"{name}.txt", name)]
    if seed % 2:
        found.append(found.pop(3))
    source = pack(tmp_path / "0.tar", found)
    expected, found = resumed(source, monkeypatch, tmp_path / "cache", share=rng.uniform(0.3, 0.7))
    assert found == expected and found


def test_ranks_share_one_shard_with_equal_steps(tmp_path):
    dataset = fb.read_webdataset(pack(tmp_path / "0.tar", members(range(10))))
    ranks = [batches(dataset, 2, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    assert len(set(map(len, ranks))) == 1
    assert sorted(n for found in ranks for n in numbers(found)) == list(range(10))


def test_fields_are_decoded_by_their_endings(tmp_path):
    fields = {
        "txt": "é\n",
        "CLS": " 7\n",
        "meta.json": json.dumps({"a": [1, None]}),
        "txt.gz": gzip.compress(b"zipped"),
        "npy": saved(np.save, np.arange(3, dtype=np.int16)),
        "npz": saved(np.savez, x=np.ones(2)),
        "wav": b"RIFF",
    }
    archive = pack(tmp_path / "0.tar", {f"a.{name}": data for name, data in fields.items()})
    (sample,) = fb.read_webdataset(archive)
    array, arrays = sample.pop("npy"), sample.pop("npz")
    assert (array.dtype, array.tolist(), arrays["x"].tolist()) == (np.int16, [0, 1, 2], [1, 1])
    assert sample == {
        "__key__": "a",
        "txt": "é\n",
        "cls": 7,
        "meta.json": {"a": [1, None]},
        "txt.gz": "zipped",
        "wav": b"RIFF",
    }


def test_pickles_stay_bytes_unless_allowed(tmp_path):
    data = pickle.dumps({"a": 1})
    archive = pack(tmp_path / "0.tar", {"a.pkl": data, "a.pyd.gz": gzip.compress(data)})
    assert fb.read_webdataset(archive)[0] == {"__key__": "a", "pkl": data, "pyd.gz": data}
    assert fb.read_webdataset(archive, allow_pickle=True)[0]["pkl"] == {"a": 1}
    archive = pack(tmp_path / "1.tar", {"a.npy": saved(np.save, np.array([{}]))})
    with pytest.raises(fb.SampleError, match=r"(?s)1\.tar.*allow_pickle"):
        fb.read_webdataset(archive)[0]


def test_images_are_decoded_with_their_masks(where):
    pixels = coordinates(40, 30)
    fields = {"png": encode(pixels), "seg.png": encode(pixels[:, :, 0]), "txt": "a caption"}
    pack(where / "0.tar", {f"v1.0/{n}.{k}": data for n in range(3) for k, data in fields.items()})
    crop = fb.RandomCrop(8, flip=True)
    dataset = fb.read_webdataset(where()).decode(
        {"seg.png": crop}, png=crop, mode={"seg.png": None}
    )
    (batch,) = batches(dataset)
    assert batch["__key__"] == ["v1.0/0", "v1.0/1", "v1.0/2"] and batch["txt"] == ["a caption"] * 3
    assert np.array_equal(last(batch["png"])[..., :1], last(batch["seg.png"]))
    assert last(batch["png"]).shape == (3, 8, 8, 3)


@pytest.mark.parametrize(
    "keys",
    [
        ["Track 2.0"],
        ["talk.part1", "talk.part2"],
        [f"talk{n // 2}.part{n % 2}" for n in range(6)],
        ["www.one", "www.two", "mail.three", "news.four"],
        ["a", "b", "Dr. Who", "c"],
    ],
)
@pytest.mark.parametrize("columns", [None, ["__key__", "mp3"]])
def test_dots_that_may_be_part_of_a_key_are_an_error_until_key_dot_decides(tmp_path, keys, columns):
    archive = pack(tmp_path / "0.tar", {f"{k}.{end}": "x" for k in keys for end in ("mp3", "txt")})
    with pytest.raises(fb.FormatError, match=r'0\.tar holds .*key_dot="last"'):
        list(fb.read_webdataset(archive, columns))
    assert [
        each["__key__"] for each in fb.read_webdataset(archive, columns, key_dot="last")
    ] == keys
    firsts = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    assert [each["__key__"] for each in fb.read_webdataset(archive, key_dot="first")] == firsts


@pytest.mark.parametrize(
    ("always", "once"),
    [
        (["left.png", "right.png"], []),
        (["cam0.png", "cam1.png"], []),
        (["png", "mask.png"], []),
        (["0.jpg", "1.jpg", "txt"], ["2.jpg"]),
        (["jpg", "txt"], ["seg.png"]),
    ],
)
def test_fields_with_dots_need_no_option(tmp_path, always, once):
    names = [f"{n}.{field}" for n in range(4) for field in always + once * (n == 1)]
    dataset = fb.read_webdataset(pack(tmp_path / "0.tar", dict.fromkeys(names, "x")))
    assert len(dataset) == 4 and dataset.columns == ["__key__", *always, *once]


def test_a_misspelled_field_is_an_error_and_a_late_one_is_read(tmp_path):
    pack(tmp_path / "0.tar", {"0.txt": "a"})
    pack(tmp_path / "1.tar", {"1.txt": "b", "1.mask": "m"})
    assert [each["mask"] for each in fb.read_webdataset(tmp_path, ["txt", "mask"])] == [None, b"m"]
    with pytest.raises(fb.ForebayError, match="names no column: 'maks'"):
        list(fb.read_webdataset(tmp_path, ["txt", "maks"]))


def test_a_field_too_far_in_to_look_for_is_confirmed_by_fill_null(tmp_path, monkeypatch):
    monkeypatch.setattr(format, "SMALL_DATASET", 0)
    monkeypatch.setattr(format, "SEARCH_BYTES", 0)
    pack(tmp_path / "0.tar", {"0.txt": "a"})
    pack(tmp_path / "1.tar", {"1.txt": "b", "1.mask": "m"})
    with pytest.raises(fb.FormatError, match=r"'mask'.*fill_null="):
        list(fb.read_webdataset(tmp_path, ["txt", "mask"]))
    dataset = fb.read_webdataset(tmp_path, ["txt", "mask"], fill_null={"mask": None})
    assert [each["mask"] for each in dataset] == [None, b"m"]


def test_junk_between_members_does_not_split_a_sample(tmp_path):
    names = ["d/._a.txt", "d/a.txt", "d/._a.cls", "d/README", "__meta__/b.txt", "d/a.cls"]
    archive = pack(tmp_path / "0.tar", dict.fromkeys(names, "1"))
    assert list(fb.read_webdataset(archive)) == [{"__key__": "d/a", "txt": "1", "cls": 1}]


ORDERS = {
    "by ending": lambda found: sorted(found, key=lambda member: member[0][-3:]),
    "at random": lambda found: random.Random(0).sample(found, len(found)),
    "one stray": lambda found: found[:91] + found[92:] + found[91:92],
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ending", ["tar", "tgz"])
def test_members_that_are_not_adjacent_give_whole_samples(where, order, ending):
    pack(where / f"0.{ending}", ORDERS[order](members(range(60))))
    first, again = (numbers(batches(fb.read_webdataset(where()), 8, shuffle=True)) for _ in "12")
    assert sorted(first) == list(range(60)) and again == first


@pytest.mark.parametrize("ending", ["tar", "tgz"])
def test_a_field_that_comes_long_after_the_others_is_never_dropped_silently(tmp_path, ending):
    early = [(f"{n:03}.bin", noise(30_000, n)) for n in range(100)]
    pack(tmp_path / f"0.{ending}", early + [(f"{n:03}.txt", "late") for n in range(100)])
    assert next(iter(fb.read_webdataset(tmp_path)))["txt"] == "late"


def test_a_key_that_comes_again_is_another_sample(where):
    for folder in "ab":
        pack(where / f"{folder}/0.tar", [("0.txt", folder), ("1.txt", "1"), ("0.txt", "again")])
    texts = [sample["txt"] for sample in fb.read_webdataset(where())]
    assert texts == ["a", "1", "again", "b", "1", "again"]
    labelled = fb.read_webdataset(where(), labels="folder")
    assert [sample["label"] for sample in labelled] == [0, 0, 0, 1, 1, 1]


def test_a_missing_field_is_none_or_the_value_given_for_it(tmp_path):
    archive = pack(tmp_path / "0.tar", {"a.txt": "a", "a.cls": "1", "b.cls": "2", "c.txt": "c"})
    dataset = fb.read_webdataset(archive)
    assert [(one["txt"], one["cls"]) for one in dataset] == [("a", 1), (None, 2), ("c", None)]
    with pytest.raises(fb.FormatError, match=r"'cls' is null.*0\.tar.*fill_null"):
        batches(dataset)
    (batch,) = batches(fb.read_webdataset(archive, fill_null={"cls": -1, "txt": ""}))
    assert batch["cls"].tolist() == [1, 2, -1] and batch["txt"] == ["a", "", "c"]


def test_columns_leaves_other_members_unread(tmp_path):
    archive = pack(tmp_path / "0.tar", {"a.json": "{broken", "a.cls": "1", "stats.yaml": "x"})
    assert list(fb.read_webdataset(archive, ["cls"])) == [{"cls": 1}]
    with pytest.raises(fb.SampleError, match=r"'json' of .*0\.tar"):
        list(fb.read_webdataset(archive))


def test_a_link_has_the_bytes_of_its_file(where):
    pack(where / "0.tar", [("a.txt", "same"), link("b.txt", "a.txt")])
    assert [sample["txt"] for sample in fb.read_webdataset(where())] == ["same", "same"]


def test_an_empty_shard_among_others_has_no_samples(tmp_path):
    pack(tmp_path / "0.tar", [])
    pack(tmp_path / "1.tar", members(range(3)))
    assert sorted(numbers(batches(fb.read_webdataset(tmp_path), shuffle=True))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ([("a.txt", "1"), ("a.TXT", "2")], r"holds a\.txt twice"),
        ([("README", "")], "found no sample in"),
        ([link("a.txt", "elsewhere")], "is a link to a file outside"),
    ],
)
def test_a_tar_that_is_no_webdataset_gets_the_cause(tmp_path, found, message):
    with pytest.raises(fb.FormatError, match=message):
        list(fb.read_webdataset(pack(tmp_path / "0.tar", found)))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["tar", "tgz"])
@pytest.mark.parametrize("kept", [1_500_000, 512 * 3000, 20_992 + 1024])
def test_a_truncated_shard_is_an_error_that_names_it(where, ending, kept):
    pack(where / f"0.{ending}", members(range(3)))
    cut = pack(where / f"1.{ending}", members(range(40)))
    cut.write_bytes(cut.read_bytes()[:kept])
    with pytest.raises(fb.FormatError, match=f"1.{ending} is cut short"):
        batches(fb.read_webdataset(where()), shuffle=True, on_error="skip")


def test_a_broken_image_is_named_by_its_shard_and_key(tmp_path):
    pack(tmp_path / "0.tar", {"fine.png": encode(coordinates(8, 8)), "broken.png": "junk"})
    with pytest.raises(fb.SampleError, match=r"broken\.png in .*0\.tar"):
        batches(fb.read_webdataset(tmp_path).decode(png=None))


def test_samples_that_another_python_stored_are_found_again(tmp_path, cache_dir):
    pack(tmp_path / "0.tar", members(range(30)))
    assert len(fb.read_webdataset(tmp_path / "0.tar")) == 30
    entries = [*cache_dir.glob("*/*/entries/*/*-samples"), *cache_dir.glob("*/*/entries/*/*-rows")]
    sound = [entry.stat().st_size for entry in entries]
    assert len(entries) == 2
    for entry in cache_dir.glob("*/*/entries/*/*"):
        if entry in entries:
            open_cache(current_settings()).write(entry.name, [b"\x01 is no code of marshal's"])
        else:
            entry.unlink()
    dataset = fb.read_webdataset(tmp_path / "0.tar")
    assert len(dataset) == 30
    assert [sample["cls"] for sample in dataset] == list(range(30))
    assert [entry.stat().st_size for entry in entries] == sound
