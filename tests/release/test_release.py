"""What users of the first release have keeps working: batches, states, index files and caches.

The fixtures were written by that release (see write.py). Change a digest, or excuse a kind of
cache entry, only for a fault that CHANGELOG.md names.
"""

import json
import os
import pickle
import shutil

import pytest

import forebay as fb
from tests.release import cases
from tests.release.reading import (
    FIXTURES,
    Place,
    batch_digest,
    ids_after,
    made_entries,
    pixel_makers,
    serving_inputs,
    unpack,
    unpack_inputs,
)


def pinned(name):
    return json.loads((FIXTURES / name).read_text())


BATCH_DIGESTS = pinned("batches.json")
STATES = pinned("states.json")
CACHE_DIGESTS = pinned("caches.json")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return unpack_inputs(tmp_path_factory.mktemp("release"))


@pytest.fixture
def folder(inputs):
    return Place(str(inputs))


@pytest.fixture(scope="module")
def running_store(inputs):
    with serving_inputs(inputs) as store:
        yield store


@pytest.fixture
def bucket(running_store):
    running_store.fetched.clear()
    running_store.listed.clear()
    return running_store


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return unpack("caches.tar.xz", tmp_path_factory.mktemp("caches"))


@pytest.fixture
def released_cache(kind, caches, cache_dir):
    """The test's cache, holding what the release stored for `kind`."""
    shutil.copytree(caches / kind, cache_dir / f"forebay-cache-{os.getuid()}")
    return cache_dir


def check_digest(case, found, expected):
    if found != expected and case.pixels and pixel_makers() != pinned("pixel-makers.json"):
        pytest.skip("pixels are promised only on x86 with the image libraries of the release")
    assert found == expected


def test_every_fixture_has_its_case():
    assert BATCH_DIGESTS.keys() == cases.BATCHES.keys()
    assert STATES.keys() == (cases.STATES | cases.STATES_OF_UNPROMISED_ORDERS).keys()
    assert CACHE_DIGESTS.keys() == (cases.CACHES | cases.STEP_CACHES).keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.BATCHES)
def test_batches_are_those_of_the_release(name, folder):
    case = cases.BATCHES[name]
    check_digest(case, batch_digest(case.dataset(folder), **case.options), BATCH_DIGESTS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_a_released_state_goes_on_in_the_same_order(name, folder):
    case = (cases.STATES | cases.STATES_OF_UNPROMISED_ORDERS)[name]
    found = ids_after(STATES[name]["state"], case.dataset(folder), **case.options)
    assert found == STATES[name]["ids"]


@pytest.mark.slow
@pytest.mark.parametrize("then", ["a loop", "set_epoch", "a state", "a pickle"])
@pytest.mark.parametrize("name", cases.STATES_OF_UNPROMISED_ORDERS)
def test_after_a_released_states_epoch_comes_todays_order(name, then, folder):
    case = cases.STATES_OF_UNPROMISED_ORDERS[name]
    state = STATES[name]["state"]

    def new_loader():
        options = {"batch_size": 8, "num_workers": 0, "output": "numpy"} | case.options
        return fb.Loader(case.dataset(folder), **options)

    def whole_epoch(loader):
        return repr(list(loader))

    resumed = new_loader()
    resumed.load_state_dict(state)
    if then == "a pickle":
        resumed = pickle.loads(pickle.dumps(resumed))
    if then == "a state":
        next(iter(resumed))
        saved = resumed.state_dict()
        resumed = new_loader()
        resumed.load_state_dict(saved)
    list(resumed)
    fresh = new_loader()
    fresh.set_epoch(state["epoch"] + 1)
    if then == "set_epoch":
        resumed.set_epoch(state["epoch"] + 1)
    if "sampler" in case.options and "mix" in name:
        with pytest.raises(fb.ForebayError, match="mix's weights"):
            whole_epoch(resumed)
    else:
        assert whole_epoch(resumed) == whole_epoch(fresh)
        assert resumed.state_dict()["format"] == 2


@pytest.mark.parametrize("name", cases.INDEXES)
def test_a_released_index_serves_a_copy_and_changes_no_batch(name, folder):
    reader, source = cases.INDEXES[name]
    options = {"batch_size": 128, "shuffle": "global", "world_size": 2}
    indexed = folder.read(reader, source, index=FIXTURES / name)
    assert batch_digest(indexed, **options) == batch_digest(folder.read(reader, source), **options)


def test_a_released_index_spares_counting_a_table(bucket, cache_dir):
    assert len(bucket.place.read(fb.read_csv, "csv", index=FIXTURES / "table.index")) == 480
    assert not [path for path in made_entries(cache_dir) if "-counts" in path.name]


def test_a_released_index_of_many_files_is_checked_against_a_listing(bucket):
    files = bucket.place.read(fb.read_files, "many", index=FIXTURES / "many-files.index")
    assert len(files) == 1010
    assert files[1009] == {"path": "1009.txt", "bytes": b"1009"}
    assert bucket.listed


@pytest.mark.slow
@pytest.mark.parametrize("kind", cases.CACHES)
def test_a_released_cache_serves_without_a_fetch(kind, released_cache, bucket):
    case = cases.CACHES[kind]
    found = batch_digest(case.dataset(bucket.place), **case.options)
    assert bucket.fetched == []
    check_digest(case, found, CACHE_DIGESTS[kind])


@pytest.mark.parametrize("kind", ["a named function"])
def test_released_results_of_a_users_function_are_made_again(kind, released_cache, bucket):
    """They may be stale: the release did not see the values that a function reads."""
    case = cases.STEP_CACHES[kind]
    found = batch_digest(case.dataset(bucket.place), **case.options)
    assert bucket.fetched != []
    check_digest(case, found, CACHE_DIGESTS[kind])


@pytest.mark.parametrize("kind", [kind for kind in cases.STEP_CACHES if "built-in" in kind])
def test_released_results_of_steps_are_not_made_again(kind, released_cache, bucket):
    case = cases.STEP_CACHES[kind]
    before = made_entries(released_cache)
    found = batch_digest(case.dataset(bucket.place), **case.options)
    assert bucket.fetched == []  # The steps' inputs are not in this cache.
    assert made_entries(released_cache) == before
    check_digest(case, found, CACHE_DIGESTS[kind])
