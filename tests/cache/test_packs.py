"""The small results of `cache()` share files, which may be damaged or cut short at any point."""

import os
import pickle
import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import forebay as fb
from forebay._settings import current_settings
from forebay.cache.cache import open_cache
from forebay.cache.contents import Contents
from tests.data import entries, loader

ROWS = 200


class Doubler:
    """Counts its calls, and gives a large value for the rows in `large`."""

    def __init__(self, large=()):
        self.large = large
        self.calls = 0

    def __call__(self, row):
        self.calls += 1
        return np.full(10_000 if row["id"] in self.large else 1, 2 * row["id"])


@pytest.fixture
def table(tmp_path):
    parquet.write_table(pa.table({"id": np.arange(ROWS)}), tmp_path / "rows.parquet")
    return fb.read_parquet(tmp_path)


def packs(cache_dir):
    return sorted(path for path in entries(cache_dir) if "-pack1-" in path.name)


def check(dataset, **options):
    values = [value for batch in loader(dataset, 50, collate_fn=list, **options) for value in batch]
    assert all(value.flags.writeable and value.flags.aligned for value in values)
    assert sorted(value[0] for value in values) == list(range(0, 2 * ROWS, 2))


def test_small_rows_share_files_and_large_ones_have_their_own(table, cache_dir):
    list(table)
    before = len(entries(cache_dir))
    dataset = table.map(double := Doubler(large=(3, 150))).cache("v1")
    for seed in range(2):
        check(dataset, shuffle=True, seed=seed)
    assert double.calls == ROWS
    assert len(packs(cache_dir)) == 4 and len(entries(cache_dir)) == before + 4 + 2


DAMAGE = {
    "emptied": lambda data: b"",
    "cut in its table": lambda data: data[:100],
    "cut in an entry": lambda data: data[:-50],
    "an entry overwritten": lambda data: data[:2100] + b"junk" + data[2104:],
    "its table overwritten": lambda data: b"\xff" * 2048 + data[2048:],
    "killed before its slots": lambda data: bytes(2048) + data[2048:],
    "killed in a slot": lambda data: data[:25].ljust(2048, b"\0") + data[2048:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_a_damaged_pack_has_lost_is_made_again_once(table, cache_dir, damage):
    dataset = table.map(double := Doubler()).cache("v1")
    check(dataset)
    pack = packs(cache_dir)[0]
    pack.write_bytes(DAMAGE[damage](pack.read_bytes()))
    check(dataset)
    assert ROWS < (calls := double.calls) <= ROWS + 64
    check(dataset)
    assert double.calls == calls


def test_packs_are_listed_and_cleared_with_their_dataset(table, cache_dir):
    check(table.map(Doubler()).cache("v1"))
    contents = Contents(current_settings())
    (held,) = contents.datasets().values()
    assert contents.size_of(held.ids) > sum(map(os.path.getsize, packs(cache_dir)))
    contents.clear([held])
    assert not packs(cache_dir)


def test_a_row_in_a_file_of_its_own_that_names_an_old_class_still_serves(table, cache_dir):
    list(table)
    before = set(entries(cache_dir))
    dataset = table.map(Doubler(large=(0,))).cache("v1")
    dataset[0]
    (entry,) = set(entries(cache_dir)) - before
    stored = b"cforebay.dataset.samples\nLoose\n(" + pickle.dumps([7], 0)[:-1] + b"tR."
    open_cache(current_settings()).write(entry.name, [struct.pack("<QQ", 1, len(stored)), stored])
    assert dataset[0] == 7
