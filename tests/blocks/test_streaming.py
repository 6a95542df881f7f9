"""Selections and joins of tables that are larger than `shuffle_bytes` are read in lanes."""

import gc
import io
import json
import random
import tarfile
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import forebay as fb
from forebay.formats.text import blocks
from tests.data import epoch, flat, loader

FILES, ROWS = 16, 500
SMALL = {"shuffle": True, "shuffle_bytes": "250KB"}
READERS = {"parquet": fb.read_parquet, "csv": fb.read_csv}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 4096)


def write(folder, form, files=FILES, rows=ROWS, group=50):
    """Rows of 128 bytes, sorted by label: each file has one."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(files):
        columns = {"id": np.arange(rows) + number * rows, "label": np.full(rows, number)}
        table = pa.table(columns | {f"x{at}": rng.random(rows).round(5) for at in range(14)})
        path = folder / f"{number:02}.{form}"
        if form == "csv":
            pyarrow.csv.write_csv(table, path)
        else:
            pq.write_table(table, path, group, use_dictionary=False, compression="none")
    return folder


def random_selection(rng, read, folder, files, depth=3):
    """A nest of selections and joins over these files, and whether a mix is in it."""
    kind = rng.choice(["split", "by", "filter", "take", "concat", "mix"]) if depth else "plain"
    if kind in ("concat", "mix") and len(files) > 3:
        halves = files[: len(files) // 2], files[len(files) // 2 :]
        parts, mixes = zip(
            *(random_selection(rng, read, folder, half, depth - 1) for half in halves), strict=True
        )
        if kind == "mix":
            return fb.mix(parts, [rng.uniform(1, 3), 1]), True
        return fb.concat(parts), any(mixes)
    if kind in ("plain", "concat", "mix"):
        return read([folder / name for name in files]), False
    ds, mixes = random_selection(rng, read, folder, files, depth - 1)
    if kind == "filter":
        step = rng.randint(3, 9)
        return ds.filter(lambda row: row["id"] % step > 0, rng.choice([None, ["id"]])), mixes
    if kind == "take":
        return ds.take(len(files) * ROWS // 2), mixes
    return ds.split(0.8, 0.2, seed=rng.randint(0, 1), by="x0" if kind == "by" else None)[0], mixes


def ids(dataset, batch_size, state=None, **options):
    with loader(dataset, batch_size, **options) as batches:
        batches.load_state_dict(json.loads(json.dumps(state or {})))
        return [epoch(batches, "id") for _ in range(2)]


@pytest.mark.parametrize("seed", range(14))
def test_any_nest_gives_its_samples_in_the_same_steps_on_any_ranks_and_resumes(tmp_path, seed):
    form = list(READERS)[seed % 2]
    folder = write(tmp_path / "rows", form)
    files = sorted(path.name for path in folder.iterdir())

    def fresh():
        return random_selection(random.Random(seed), READERS[form], folder, files)[0]

    mixes = random_selection(random.Random(seed), READERS[form], folder, files)[1]
    options = SMALL | {"seed": seed, "shuffle": seed % 5 < 4}
    alone = ids(fresh(), 240, **options)
    kept = [row["id"] for row in fresh()]
    for each in map(flat, alone):
        assert len(each) == len(kept)
        assert set(each) <= set(kept) if mixes else sorted(each) == kept
    assert alone[0] != alone[1] if options["shuffle"] else mixes or flat(alone[0]) == kept

    shared = fresh()
    ranks = [ids(shared, 80, rank=rank, world_size=3, **options) for rank in range(3)]
    for whole, parts in zip(alone, zip(*ranks, strict=True), strict=True):
        steps = [sorted(flat(step)) for step in zip(*parts, strict=True)]
        assert steps[:-2] == list(map(sorted, whole))[: len(steps) - 2]

    with loader(fresh(), 240, **options) as batches:
        for _ in zip(range(5), batches, strict=False):
            pass
        state = batches.state_dict()
    assert ids(fresh(), 240, state, **options) == [alone[0][5:], alone[1]]


def selections(read, at):
    halves = [read(f"{at}/0[0-7].*"), read(f"{at}/{{08..15}}.{read.__name__[5:]}")]
    return {
        "split": read(at).split(0.9, 0.1)[0],
        "split by": read(at).split(0.9, 0.1, by="id")[0],
        "filter": read(at).filter(lambda row: row["id"] % 9 > 0, columns=["id"]),
        "filter on any column": read(at).filter(lambda row: row["id"] % 9 > 0),
        "concat": fb.concat(halves),
        "mix": fb.mix(halves),
        "nest": fb.mix([half.filter(lambda row: row["x0"] > 0.1) for half in halves]),
    }


def labels_a_batch(dataset):
    with loader(dataset, 400, **SMALL) as batches:
        return np.mean([len(set(batch)) for batch in epoch(batches, "label")[:-1]])


@pytest.mark.parametrize("name", ["split by", "filter", "filter on any column", "concat", "nest"])
@pytest.mark.parametrize("form", READERS)
def test_a_selection_fetches_and_mixes_as_the_plain_table_does(store, monkeypatch, form, name):
    folder = write(store.root / "rows", form, rows=2000, group=100)
    size = sum(path.stat().st_size for path in folder.iterdir())
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1MB")
    monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", "1MB")
    selection = selections(READERS[form], "s3://rows")[name]
    assert selection.columns[0] == "id"  # This reads footers, or a sample of the text.
    before = store.count("bytes")
    labels = labels_a_batch(selection)
    # The look-ahead, which the memory limit bounds, has begun on the next epoch.
    assert store.count("bytes") - before < 1.5 * size
    assert labels > 0.7 * labels_a_batch(READERS[form](folder))


def test_a_split_of_many_text_files_needs_no_count(store, tmp_path):
    write(store.root / "rows", "csv", files=64, rows=200)
    train = fb.read_csv("s3://rows").split(0.9, 0.1)[0]
    with loader(train, 64, shuffle=True, shuffle_bytes="100KB") as batches:
        next(iter(batches))
        assert batches.state_dict()["bookmark"]["lanes"]
        assert not train._source.whole.is_counted()


def test_a_filter_of_tars_keeps_their_lanes_and_their_files_whole(tmp_path):
    for shard in range(12):
        with tarfile.open(tmp_path / f"{shard:02}.tar", "w") as out:
            for number in range(shard * 30, shard * 30 + 30):
                for field, data in {"cls": b"%d" % number, "bin": bytes(3000)}.items():
                    member = tarfile.TarInfo(f"{number}.{field}")
                    member.size = len(data)
                    out.addfile(member, io.BytesIO(data))
    odd = fb.read_webdataset(tmp_path).filter(lambda sample: sample["cls"] % 2, columns=["cls"])
    with loader(odd, 20, shuffle=True, shuffle_bytes="1MB") as batches:
        assert sorted(flat(epoch(batches, "cls"))) == list(range(1, 360, 2))
        assert batches.state_dict()["bookmark"]["lanes"]


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 60}, {"rank": 1, "world_size": 2}])
def test_every_batch_of_a_mix_meets_its_weights(tmp_path, options):
    large = fb.read_parquet(write(tmp_path / "large", "parquet")).select("id")
    small = fb.from_sequence([{"id": -1 - n} for n in range(7)])
    other = fb.read_csv(write(tmp_path / "other", "csv")).map_batches(
        lambda batch: {"id": batch["id"] + 10**6}
    )
    mixed = fb.mix([large, small, other], [0.6, 0.1, 0.3])
    drawn = ids(mixed, 100, **SMALL, **options)
    for batch in drawn[0][:-2] + drawn[1][:-2]:
        shares = np.bincount(np.digitize(batch, [0, 10**6]))
        assert np.abs(shares - [10, 60, 30]).max() <= 2
    if not options:  # Each part is used up before it starts again, across the epochs too.
        times = Counter(flat(drawn[0] + drawn[1]))
        for part in (range(-7, 0), range(FILES * ROWS), range(10**6, 10**6 + FILES * ROWS)):
            assert np.ptp([times[id] for id in part]) <= 1


def test_a_concat_of_a_table_and_a_sequence_gives_each_sample_once(tmp_path):
    table = fb.read_parquet(write(tmp_path / "rows", "parquet")).select("id")
    joined = fb.concat([table, [{"id": -1 - n} for n in range(900)]])
    for drawn in ids(joined.split(0.5, 0.5)[0], 100, **SMALL):
        assert sorted(flat(drawn)) == sorted(row["id"] for row in joined.split(0.5, 0.5)[0])
        assert all(min(batch) < 0 for batch in drawn[:-1])


def test_an_endless_selection_draws_all_its_rows_equally_often(tmp_path):
    rows = fb.read_parquet(write(tmp_path / "rows", "parquet"))
    uneven = rows.filter(lambda row: row["id"] % 10 == 0 or row["id"] < 300, columns=["id"])
    times = Counter(flat(epoch(loader(uneven, 500, batches_per_epoch=24, **SMALL), "id")))
    assert len(times) == len(uneven)
    dense = np.mean([n for id, n in times.items() if id < 300])
    sparse = np.mean([n for id, n in times.items() if id >= 300])
    assert dense == pytest.approx(sparse, rel=0.2)


def test_a_small_table_keeps_its_exact_order(tmp_path):
    train = fb.read_parquet(write(tmp_path / "rows", "parquet")).split(0.9, 0.1)[0]
    assert ids(train, 500, shuffle=True) == ids(train, 500, shuffle="global")
    assert ids(train, 500, **SMALL) != ids(train, 500, shuffle="global")


def test_a_state_refuses_another_filter_or_split(tmp_path):
    rows = fb.read_parquet(write(tmp_path / "rows", "parquet"))
    pairs = [
        (rows.filter(lambda row: row["id"] % 2), rows.filter(lambda row: row["id"] % 3)),
        rows.split(0.5, 0.5),
        (rows.take(7000), rows.take(7001)),
    ]
    for saved, other in pairs:
        state = loader(saved, **SMALL).state_dict()
        with pytest.raises(fb.StateError, match="the data was"):
            loader(other, **SMALL).load_state_dict(state)


def test_a_filter_that_keeps_nothing_or_fails_says_so(tmp_path):
    rows = fb.read_parquet(write(tmp_path / "rows", "parquet"))
    with pytest.raises(fb.UsageError, match="leaves no samples"):
        ids(rows.filter(lambda row: False), 100, **SMALL)
    with pytest.raises(fb.SampleError, match=r"15\.parquet: ZeroDivisionError"):
        ids(rows.filter(lambda row: 1 / (row["id"] - 7999)), 100, **SMALL)


def test_a_selection_keeps_no_index_of_its_rows(tmp_path):
    def kept(files):
        rows = fb.read_parquet(write(tmp_path / str(files), "parquet", files, 20_000, 2000))
        train = rows.select("id").split(0.9, 0.1)[0]
        with loader(train, 2000, shuffle=True, shuffle_bytes="4MB") as batches:
            tracemalloc.start()
            for _ in batches:
                pass
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held

    # An index of the kept rows would take 8 bytes for each of 324,000 more.
    assert kept(20) - kept(2) < 1_000_000


def test_the_parts_of_a_concat_share_one_memory_limit(tmp_path, monkeypatch):
    folder = write(tmp_path / "rows", "parquet", 8, 25_000, 1250)
    monkeypatch.setenv("FOREBAY_MEMORY_LIMIT", "8MB")
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1KB")  # So that open blocks are in memory.
    joined = fb.concat([fb.read_parquet(path) for path in sorted(folder.iterdir())])
    assert joined[0]["id"] == 0
    tracemalloc.start()
    with loader(joined, 250) as batches:
        held = [tracemalloc.get_traced_memory()[0] for _ in batches]
    tracemalloc.stop()
    assert len(held) == 800
    assert max(held) < 2 * 8e6


def test_an_inner_mix_that_a_filter_leaves_empty_gives_its_share_to_the_others(tmp_path):
    folder = write(tmp_path / "rows", "parquet")
    first, second, third = (fb.read_parquet(f"{folder}/{n}.*") for n in ("0[0-4]", "0[5-9]", "1?"))
    kept = fb.mix([fb.mix([first, second]), third]).filter(lambda row: row["label"] >= 10)
    assert sorted(flat(ids(kept, 100, **SMALL)[0])) == list(range(10 * ROWS, FILES * ROWS))
