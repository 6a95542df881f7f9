"""A user's sampler: resuming, and ranks with no process group. test_torchrun.py has one."""

import json
import os
import pickle
import random

import numpy as np
import pytest
import torch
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


class Shuffled:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        indices = list(DATA)
        self.generator.shuffle(indices)
        return iter(indices)


def interrupted(sampler):
    """The state after the second epoch's first batch, and the rest of that epoch."""
    batches = loader(DATA, sampler=sampler)
    epoch(batches)
    loop = iter(batches)
    next(loop)
    return json.loads(json.dumps(batches.state_dict())), epoch(loop)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: RandomSampler(DATA),
        lambda: WeightedRandomSampler([1] * 16, 16, generator=torch.Generator().manual_seed(1)),
        lambda: Shuffled(random),
        lambda: Shuffled(np.random),
        lambda: Shuffled(np.random.default_rng(1)),
    ],
)
def test_a_random_sampler_resumes_with_the_samples_that_its_epoch_had_left(sampler):
    state, rest = interrupted(sampler())
    resumed = loader(DATA, sampler=sampler())
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    training = torch.get_rng_state()
    assert epoch(resumed) == rest
    assert torch.equal(torch.get_rng_state(), training)
    assert len(flat(epoch(resumed))) == 16


def test_a_sampler_that_cannot_draw_its_epoch_again_is_refused_until_the_next_epoch():
    class Unseeded:
        def __iter__(self):
            return iter(random.Random(os.urandom(8)).sample(DATA, 16))

    resumed = loader(DATA, sampler=Unseeded())
    resumed.load_state_dict(interrupted(Unseeded())[0])
    with pytest.raises(fb.StateError, match="other indices"):
        epoch(resumed)
    resumed.set_epoch(2)
    assert sorted(flat(epoch(resumed))) == list(DATA)


@pytest.mark.parametrize("steps", [4, 6])
def test_a_sampler_in_an_endless_stream_resumes_where_it_was(steps):
    def new_loader():
        return loader(DATA, 2, sampler=list(DATA)[::-1], batches_per_epoch=3)

    first = new_loader()
    taken = [(batch.tolist(), first.state_dict()) for _ in range(3) for batch in first]
    resumed = new_loader()
    resumed.load_state_dict(json.loads(json.dumps(taken[steps - 1][1])))
    assert resumed.state_dict() == taken[steps - 1][1]
    rest = epoch(resumed) + epoch(resumed)
    assert rest[: 9 - steps] == [batch for batch, _ in taken[steps:]]


def test_on_several_ranks_only_a_sampler_that_shuffles_by_the_epoch_resumes(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")

    def rest(sampler):
        first = loader(DATA, 2, sampler=sampler)
        taken = next(iter(first)).tolist()
        resumed = loader(DATA, 2, sampler=sampler)
        resumed.load_state_dict(first.state_dict())
        return taken + flat(epoch(resumed))

    assert rest(DistributedSampler(DATA, 2, 0)) == list(DistributedSampler(DATA, 2, 0))
    with pytest.raises(fb.StateError, match="shuffles anew"):
        rest(SubsetRandomSampler(DATA[::2], torch.Generator().manual_seed(0)))


def test_a_distributed_samplers_epoch_does_not_resume_on_other_ranks():
    def on(ranks):
        return loader(fb.from_sequence(DATA), 2, sampler=DistributedSampler(DATA, ranks, 0))

    next(iter(first := on(4)))
    state = json.loads(json.dumps(first.state_dict()))
    (same := on(4)).load_state_dict(state)
    assert np.concatenate(list(same)).tolist() == list(DistributedSampler(DATA, 4, 0))[2:]
    (other := on(2)).load_state_dict(state)
    with pytest.raises(fb.StateError, match="from 4 ranks, and there are now 2"):
        list(other)
    other.set_epoch(1)
    assert len(list(other)) == 4


def test_a_copy_of_a_resumed_loader_keeps_the_saved_draw():
    def new():
        return loader(fb.from_sequence(DATA), 4, sampler=RandomSampler(DATA))

    seen = next(iter(first := new())).tolist()
    (resumed := new()).load_state_dict(first.state_dict())
    rest = np.concatenate(list(pickle.loads(pickle.dumps(resumed)))).tolist()
    assert sorted(seen + rest) == list(DATA)
