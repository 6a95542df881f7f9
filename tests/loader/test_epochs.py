import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forebay as fb
from tests.data import blobs, epoch, flat, loader, until

quick = settings(max_examples=40, deadline=None, derandomize=True)


def test_the_order_of_this_release_never_changes():
    batches = loader(range(12), 6, shuffle=True, seed=7)
    assert [epoch(batches), epoch(batches)] == [
        [[8, 1, 7, 2, 9, 5], [0, 10, 3, 4, 11, 6]],
        [[2, 3, 4, 9, 8, 7], [10, 11, 1, 6, 0, 5]],
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 255, 256, 257, 1025])
def test_a_shuffle_gives_every_sample_once(count):
    assert sorted(flat(epoch(loader(range(count), 100, shuffle=True)))) == list(range(count))


def test_each_seed_and_epoch_has_its_own_order():
    loaders = [loader(range(50), shuffle=True, seed=seed) for seed in (0, 1, 2, -1)]
    assert len({str(epoch(each)) for each in loaders for _ in range(3)}) == 12


def test_a_sample_is_equally_likely_to_come_first():
    batches = loader(range(5), 5, shuffle=True)
    firsts = [epoch(batches)[0][0] for _ in range(500)]
    assert all(65 < firsts.count(sample) < 135 for sample in range(5))


@quick
@given(st.integers(1, 60), st.integers(1, 9), st.booleans(), st.booleans())
def test_len_is_the_number_of_batches(count, size, shuffle, drop_last):
    batches = loader(range(count), size, shuffle=shuffle, drop_last=drop_last)
    full, rest = divmod(count, size)
    sizes = [size] * full + [rest] * bool(rest and not drop_last)
    assert len(batches) == len(sizes)
    assert [list(map(len, epoch(batches))) for _ in range(2)] == [sizes, sizes]


def epochs(count, **options):
    batches = loader(range(20), shuffle=True, **options)
    return [epoch(batches) for _ in range(count)]


def test_a_loop_left_early_counts_and_one_that_took_nothing_does_not():
    batches = loader(range(20), shuffle=True)
    iter(batches)
    assert next(iter(batches)).tolist() == epochs(1)[0][0]
    assert epoch(batches) == epochs(2)[1]


def test_set_epoch_discards_what_was_made_for_another():
    batches, expected = loader(range(20), shuffle=True, num_workers=2), epochs(9)
    for number in (0, 7, 8, 8, 2):
        batches.set_epoch(number)
        assert epoch(batches) == expected[number]
    assert epoch(batches) == expected[3]


def test_two_loops_at_once_do_not_take_each_others_batches():
    batches, expected = loader(range(20), shuffle=True), epochs(2)
    pairs = [(a.tolist(), b.tolist()) for a, b in zip(batches, batches, strict=True)]
    assert pairs == list(zip(*expected, strict=True))


def test_a_loop_that_stops_at_len_goes_on_with_the_next_epoch():
    batches = loader(range(20), shuffle=True)
    for expected in epochs(3):
        loop = iter(batches)
        assert [next(loop).tolist() for _ in range(len(batches))] == expected


def test_batches_per_epoch_cuts_one_endless_stream():
    stream = flat(flat(epochs(5, batches_per_epoch=3)))
    assert stream == flat(flat(epochs(3)))


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 5}])
def test_a_state_saved_at_any_step_resumes_exactly(options):
    batches, seen, states = loader(range(18), shuffle=True, **options), [], []
    for _ in range(3):
        for batch in batches:
            seen.append(batch.tolist())
            states.append(json.dumps(batches.state_dict()))
    for step, state in enumerate(states[:10], 1):
        resumed = loader(range(18), shuffle=True, **options)
        resumed.load_state_dict(json.loads(state))
        tail = epoch(resumed) + epoch(resumed) + epoch(resumed)
        assert tail[: 15 - step] == seen[step:]


def test_a_pickled_or_closed_loader_keeps_its_place():
    batches = loader(fb.from_sequence(range(20)).map(lambda n: n), shuffle=True)
    epoch(batches)
    copy = pickle.loads(pickle.dumps(batches))
    batches.close()
    assert epoch(copy) == epoch(batches) == epochs(2)[1]


def test_the_next_epoch_is_fetched_before_it_is_asked_for_and_no_more(store, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "1")
    blobs(store.root / "data", 60)
    with loader(fb.read_files("s3://data"), shuffle=True, batches_per_epoch=3) as batches:
        first = flat(epoch(batches, "path"))
        until(lambda: store.count("gets") == 24)
        store.set(throttle=1)  # From here on, nothing more can be fetched.
        assert len({*first, *flat(epoch(batches, "path"))}) == 24
        assert store.count("bytes") == 24_000


def test_an_epoch_with_no_batch_is_explained(caplog):
    assert epoch(loader(range(3), drop_last=True)) == []
    assert "fewer than 4 samples" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"shuffle": "yes"},
        {"seed": None},
        {"output": "jax"},
        {"on_error": "ignore"},
        {"num_workers": -1},
        {"shuffle_bytes": "lots"},
        {"sampler": 3},
        {"collate_fn": "pad"},
        {"device": "cpu"},
    ],
)
def test_a_wrong_option_is_named_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        loader(range(3), **options)


def test_a_rank_outside_the_world_is_refused():
    with pytest.raises(fb.ForebayError, match="no rank 2 among 2"):
        epoch(loader(range(8), rank=2, world_size=2))
