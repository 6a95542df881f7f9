"""Shuffled tables, through the loader."""

import gzip
import json
import math

import numpy as np
import pytest

import forebay as fb
from forebay.formats.text import blocks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = "id,label,text\n"


def rows(ids, label=0, text="some words to give the row a weight"):
    return "".join(f"{id},{label},{text}\n" for id in ids)


def shards(folder, lengths, form="csv"):
    """Each shard has a label of its own."""
    folder.mkdir(exist_ok=True)
    for label, ids in enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])):
        if form.startswith("jsonl"):
            records = ({"id": id, "label": label, "text": "a few words"} for id in ids.tolist())
            text = "".join(json.dumps(record) + "\n" for record in records)
        elif form == "multiline.csv":
            text = HEADER + rows(ids, label, '"words on the first line\n1,2,and on the second"')
        else:
            text = HEADER + rows(ids, label)
        pack = gzip.compress if form.endswith(".gz") else bytes
        (folder / f"{label:03}.{form}").write_bytes(pack(text.encode()))
    if form == "multiline.csv":  # Its quoted lines look like rows, so the option has to decide.
        return fb.read_csv(folder, multiline=True)
    return (fb.read_jsonl if "jsonl" in form else fb.read_csv)(folder)


def loader(dataset, batch_size, **options):
    return fb.Loader(dataset, batch_size, **{"shuffle": True, "output": "numpy", **options})


def epochs(dataset, batch_size, count=1, state=None, column="id", **options):
    with loader(dataset, batch_size, **options) as batches:
        if state:
            batches.load_state_dict(json.loads(json.dumps(state)))
        return [[batch[column].tolist() for batch in batches] for _ in range(count)]


def flat(batches):
    return [id for batch in batches for id in batch]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 4096)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("seed", "form"), list(enumerate(["csv", "csv.gz", "multiline.csv", "jsonl", "jsonl.gz"]))
)
def test_every_row_comes_once_an_epoch_in_the_same_steps_on_any_ranks(tmp_path, seed, form):
    lengths = np.random.RandomState(seed).choice([0, 1, 300, 900], 16)
    dataset, ranks = shards(tmp_path, lengths, form), (2, 3, 4)[seed % 3]
    options = {"count": 2, "seed": seed, "shuffle_bytes": "1MB"}
    alone = epochs(dataset, 240, **options)
    each = [
        epochs(dataset, 240 // ranks, rank=r, world_size=ranks, **options) for r in range(ranks)
    ]
    assert alone[0] != alone[1]
    for epoch, parts in zip(alone, zip(*each, strict=True), strict=True):
        shared = [flat(step) for step in zip(*parts, strict=True)]
        assert sorted(flat(epoch)) == sorted(flat(shared)) == list(range(sum(lengths)))
        assert list(map(set, epoch[:-2])) == list(map(set, shared[:-2]))


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("form", ["csv", "jsonl.gz"])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"shuffle": "global"}, {"batches_per_epoch": 5}], ids=str
)
def test_a_state_from_any_step_resumes_there_with_an_empty_cache(
    tmp_path, monkeypatch, form, options
):
    options = {"shuffle_bytes": "200KB", **options}
    dataset, found, states = shards(tmp_path / "data", [500, 0, 400, 600, 500], form), [], []
    with loader(dataset, 450, **options) as batches:
        for _ in range(2):
            for batch in batches:
                found.append(batch["id"].tolist())
                states.append(batches.state_dict())
    for done, state in enumerate(states[:6], 1):
        monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / f"cache{done}"))
        rest = flat(epochs(fb.read(tmp_path / "data"), 450, 2, state, **options))
        assert rest[: len(found) - done] == found[done:]


def test_a_state_from_two_ranks_resumes_on_three_and_on_one(tmp_path):
    dataset = shards(tmp_path, [3000] * 8)
    (whole,), states = epochs(dataset, 1200), []
    for rank in range(2):
        with loader(dataset, 600, rank=rank, world_size=2) as batches:
            for _ in zip(range(7), batches, strict=False):
                pass
            states.append(batches.state_dict())
    assert states[0] == states[1]
    each = [epochs(dataset, 400, 1, states[0], rank=rank, world_size=3)[0] for rank in range(3)]
    assert [set(flat(step)) for step in zip(*each, strict=True)] == list(map(set, whole[7:]))
    assert epochs(dataset, 1200, 1, states[0]) == [whole[7:]]


def test_a_state_is_refused_once_the_files_are_cut_another_way(tmp_path):
    with loader(shards(tmp_path, [2000] * 40), 100) as batches:
        next(iter(batches))
        state = batches.state_dict()
    with pytest.raises(fb.StateError, match=r"multiline= was False.*set_epoch\(1\)"):
        epochs(fb.read_csv(tmp_path, multiline=True), 100, state=state)


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("batch_size", "share"), [(16, 0.95), (64, 0.95), (256, 0.9)])
def test_a_hundred_sorted_labels_mix_as_in_a_permutation_throughout(
    tmp_path, joined, batch_size, share
):
    dataset = shards(tmp_path / "data", [300] * 100)
    if joined:
        text = HEADER + "".join(rows(range(300), label) for label in range(100))
        (tmp_path / "all.csv").write_text(text)
        dataset = fb.read_csv(tmp_path / "all.csv")
    (labels,) = epochs(dataset, batch_size, column="label", drop_last=True)
    expected = 100 * (1 - 0.99**batch_size)
    parts = np.array_split([len(set(batch)) for batch in labels], 20)
    assert min(part.mean() for part in parts) > share * expected


def test_sorted_data_in_too_few_lanes_is_shuffled_exactly_or_refused(tmp_path, monkeypatch):
    text = HEADER + "".join(rows(range(4000), label) for label in range(8))
    (tmp_path / "all.csv.gz").write_bytes(gzip.compress(text.encode(), 0))
    dataset = fb.read_csv(tmp_path)

    def labels(**options):
        return len(set(epochs(dataset, 256, column="label", **options)[0][0]))

    assert labels(shuffle_bytes="200KB") == labels(shuffle="global") == labels() == 8
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "100KB")
    with pytest.raises(fb.ForebayError, match=r'FOREBAY_CACHE_LIMIT.*shuffle="lanes"'):
        labels(shuffle_bytes="200KB")
    assert labels(shuffle_bytes="200KB", shuffle="lanes") <= 2


def test_the_order_owes_nothing_to_the_place_the_cache_or_the_columns(store, monkeypatch):
    local = shards(store.root / "data", [5000] * 6)
    expected = epochs(local, 1000, 2)
    assert epochs(fb.read_csv("s3://data").select("id"), 1000, 2) == expected
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1KB")
    assert epochs(fb.read_csv("gs://data", columns=["id"]), 1000, 2) == expected


def test_the_order_of_a_table_never_changes(tmp_path):
    dataset = shards(tmp_path, [4000] * 8)
    first, second = epochs(dataset, 1000, 2, seed=3)
    assert (first[0][:4], second[0][:2]) == ([13059, 26513, 10078, 3385], [6081, 12396])


@pytest.fixture
def bucket(store, monkeypatch):
    """4 MB that stand for gigabytes: a sample of the text gives the types."""
    monkeypatch.setattr("forebay.formats.text.sample.SMALL_BYTES", 0)
    monkeypatch.setattr("forebay.formats.text.sample.LEAST", 4096)
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 32768)
    shards(store.root / "data", [12000] * 8)
    size = sum(path.stat().st_size for path in (store.root / "data").iterdir())
    return lambda: store.count("bytes") / size


@pytest.mark.slow
def test_a_bucket_is_fetched_once_for_all_epochs_and_jobs(bucket):
    for seed in range(2):
        for epoch in epochs(fb.read_csv("gs://data"), 8000, 2, seed=seed):
            assert sorted(flat(epoch)) == list(range(96_000))
    assert 1 <= bucket() < 1.1


def test_resuming_late_in_an_epoch_fetches_little_of_what_came_before(store, bucket):
    options = {"shuffle_bytes": "300KB", "batch_size": 4800}
    with loader(fb.read_csv(store.root / "data"), **options) as batches:
        states = [batches.state_dict() for _ in batches]
    with loader(fb.read_csv("s3://data"), **options) as batches:
        batches.load_state_dict(states[15])
        assert len(next(iter(batches))["id"]) == 4800
        assert bucket() < 0.6


def test_the_length_of_a_loader_is_the_number_of_its_batches(tmp_path):
    with loader(shards(tmp_path, [700, 0, 1, 350]), 100) as batches:
        assert len(batches) == sum(1 for _ in batches) == math.ceil(1051 / 100)


def test_files_with_no_rows_give_no_batches(tmp_path):
    assert epochs(shards(tmp_path, [0, 0]), 4) == [[]]


def test_a_bad_block_is_raised_in_the_loop_with_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.formats.text.sample.SMALL_BYTES", 0)
    shards(tmp_path, [2000] * 20)
    (tmp_path / "001.csv").write_text(HEADER + rows(range(2000)) + "1,2\n")
    with pytest.raises(fb.FormatError, match=r"001\.csv has ragged rows"):
        epochs(fb.read_csv(tmp_path), 512)
