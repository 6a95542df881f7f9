"""A user's sampler on ranks that have no process group. test_torchrun.py has those with one."""

import pytest
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import forebay as fb
from tests.data import epoch, flat, loader

DATA = range(16)


class Alternate:
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return iter(DATA[self.first :: 2])


@pytest.mark.parametrize(
    "sampler",
    [
        lambda rank: DistributedSampler(DATA, 2, rank),
        Alternate,
        lambda rank: [list(DATA[:10]), list(DATA[10:])][rank],
        lambda rank: SubsetRandomSampler(DATA[rank::2]),
        lambda rank: WeightedRandomSampler([n % 2 == rank for n in DATA], 8, replacement=False),
    ],
)
def test_a_sampler_with_a_share_for_each_rank_is_used_as_it_is(sampler):
    ranks = [loader(DATA, sampler=sampler(rank), rank=rank, world_size=2) for rank in (0, 1)]
    assert sorted(flat(flat(map(epoch, ranks)))) == list(DATA)


@pytest.mark.parametrize(
    "sampler",
    [
        SequentialSampler(DATA),
        RandomSampler(DATA),
        RandomSampler(DATA, num_samples=4),
        WeightedRandomSampler([1] * 16, 16),
        SubsetRandomSampler(DATA[:13]),
        list(DATA),
    ],
)
def test_a_sampler_that_ignores_ranks_is_refused_unless_the_rank_is_alone(sampler, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fb.ForebayError, match=r"not split among the 2 ranks.*world_size=1"):
        epoch(loader(DATA, sampler=sampler))
    assert len(flat(epoch(loader(DATA, sampler=sampler, world_size=1)))) == len(sampler)
