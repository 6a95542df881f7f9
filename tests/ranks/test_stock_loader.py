"""A dataset inside torch's own DataLoader."""

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import forebay as fb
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


def wrapped(make_loader, workers):
    """An epoch of a DataLoader over an IterableDataset that iterates a loader."""

    class Batches(IterableDataset):
        def __iter__(self):
            return iter(make_loader(get_worker_info()))

    options = {"num_workers": workers, "multiprocessing_context": "fork", "timeout": 100}
    return sorted(n for batch in DataLoader(Batches(), None, **options) for n in batch.tolist())


@pytest.mark.parametrize("options", [{}, {"rank": 0, "world_size": 2}])
def test_a_loader_that_each_worker_would_repeat_is_refused(options):
    with pytest.raises(fb.ForebayError, match="DataLoader, and each of its 2 workers"):
        wrapped(lambda _: loader(range(16), 4, **options), 2)


def test_a_copied_loader_that_would_repeat_its_first_shuffle_is_refused():
    shuffled = loader(range(16), 4, shuffle=True)
    with pytest.raises(fb.ForebayError, match="same order in every epoch"):
        wrapped(lambda _: shuffled, 1)
    shuffled.set_epoch(3)
    assert wrapped(lambda _: shuffled, 1) == list(range(16))


@pytest.mark.parametrize(
    ("make_loader", "workers"),
    [
        (lambda _: loader(range(16), 4), 1),
        (lambda worker: loader(range(16), 4, rank=worker.id, world_size=2), 2),
        (lambda worker: loader(range(worker.id, 16, 2), 4, world_size=1), 2),
    ],
)
def test_workers_with_shares_of_their_own_may_each_run_a_loader(make_loader, workers):
    assert wrapped(make_loader, workers) == list(range(16))
