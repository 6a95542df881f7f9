"""A mix keeps its weights, whatever is built on it."""

import numpy as np
import pytest

import forebay as fb
from tests.data import epoch, flat, loader


def part(number):
    """1,000 samples, whose thousands tell the part."""
    return fb.from_sequence(range(1000 * number, 1000 * number + 1000))


def uneven():
    return fb.mix([part(0), part(1)], weights=[0.9, 0.1])


def shares(dataset, **options):
    drawn = np.array(flat(epoch(loader(dataset, 100, **options))))
    assert len(drawn) == len(dataset)
    return np.bincount(drawn // 1000) / len(drawn)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: uneven().split(0.8, 0.2)[0], [0.9, 0.1]),
        (lambda: uneven().filter(lambda n: n % 3 == 0).take(500), [0.9, 0.1]),
        (lambda: uneven().filter(lambda n: n >= 1000), [0, 1]),
        (lambda: fb.mix([uneven(), part(2)], [0.8, 0.2]), [0.72, 0.08, 0.2]),
        (lambda: fb.mix([uneven().split(0.5, 0.5)[0], part(2)]), [0.45, 0.05, 0.5]),
        (lambda: fb.concat([uneven(), part(2)]), [0.6, 0.067, 0.333]),
    ],
)
def test_the_weights_hold_under_selections_and_joins(build, expected, shuffle):
    assert shares(build(), shuffle=shuffle) == pytest.approx(expected, abs=0.02)


def test_the_parts_of_a_split_mix_share_no_sample():
    train, test = (set(flat(epoch(loader(each, 100)))) for each in uneven().split(0.8, 0.2))
    assert train and test and not train & test


def test_take_keeps_the_first_samples_of_each_part_by_weight():
    kept = list(uneven().take(1000))
    small = [n for n in kept if n >= 1000]
    assert len(set(kept)) == 1000
    assert small == list(range(1000, 1000 + len(small)))
    assert 90 < len(small) < 110
    assert len(uneven().take(1999)) == 1999


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_plain_part_beside_a_mix_gives_each_sample_once_an_epoch(shuffle):
    batches = loader(fb.concat([part(2), uneven()]), 100, shuffle=shuffle)
    for _ in range(2):
        drawn = flat(epoch(batches))
        assert sorted(n for n in drawn if n >= 2000) == list(range(2000, 3000))
        assert (drawn[:1000] == list(range(2000, 3000))) != shuffle


def test_an_inner_part_is_used_up_before_it_starts_again():
    batches = loader(fb.mix([uneven(), part(2)]), 100, shuffle=True)
    rare = [n for _ in range(6) for n in flat(epoch(batches)) if n // 1000 == 1]
    assert len(set(rare)) == len(rare) > 800


@pytest.mark.parametrize("sampler", [fb.Weighted(np.ones(2000)), [0, 1]], ids=["ours", "a list"])
def test_a_sampler_over_a_mix_is_refused(sampler):
    with pytest.raises(fb.ForebayError, match=r"mix's weights.*fb\.concat"):
        list(loader(uneven(), sampler=sampler))


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_stock_dataloader_over_a_mix_is_refused(batch_size):
    from torch.utils.data import DataLoader

    assert uneven()[1999] == 1999
    assert len(list(DataLoader(fb.concat([part(0)]).take(10), 10))) == 1
    with pytest.raises(fb.ForebayError, match=r"weights of a mix.*fb\.Loader"):
        next(iter(DataLoader(uneven().split(0.5, 0.5)[0], batch_size)))
