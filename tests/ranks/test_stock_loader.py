"""A dataset inside torch's own DataLoader."""

import pytest
from torch.utils.data import DataLoader

from tests.ranks import datasets
from tests.ranks.datasets import ids, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes in total)")


@pytest.mark.parametrize("kind", ["images", "zip", "csv", "parquet", "arrow", "tar"])
def test_forked_workers_read_remote_files_while_the_parent_is_busy_with_them(store, kind):
    datasets.write(store.root / "bucket/a", kind, [40, 0, 23], 3000)
    dataset = datasets.read("s3://bucket/a", kind)
    assert ids(dataset[1]) == ids(next(iter(loader(dataset, 2))))[1:]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 100}
    with loader(dataset, 1, shuffle=True) as busy:
        for _ in range(2):
            next(iter(busy))  # Its threads are now reading ahead.
            found = [i for batch in DataLoader(dataset, 8, True, **options) for i in ids(batch)]
            assert sorted(found) == list(range(63))


def test_forked_workers_may_be_the_first_to_touch_the_files(store):
    datasets.write(store.root / "bucket/a", "parquet", [10, 10])
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 100}
    stock = DataLoader(datasets.read("s3://bucket/a", "parquet"), 5, sampler=range(20), **options)
    assert [i for batch in stock for i in ids(batch)] == list(range(20))
