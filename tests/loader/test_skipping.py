import json

import numpy as np
import pytest

import forebay as fb
from tests.data import blobs, epoch, flat, loader, photos


def without(bad, count=20):
    def check(n):
        if n in bad:
            raise ValueError("damaged")
        return n

    return fb.from_sequence(range(count)).map(check)


def test_a_broken_image_is_named_or_skipped_counted_and_listed(tmp_path, caplog):
    broken = photos(tmp_path) / "b" / "004.jpg"
    broken.write_bytes(broken.read_bytes()[:700])
    (tmp_path / "c" / "005.jpg").write_bytes(b"")
    ds = fb.read_images(tmp_path, transform=fb.Resize((8, 8)))
    with pytest.raises(fb.SampleError, match=r'(?s)004\.jpg.*on_error="skip"'):
        epoch(loader(ds), "path")
    batches = loader(ds, shuffle=True, on_error="skip", num_workers=1)
    paths = flat(epoch(batches, "path"))
    assert len(paths) == 24 and len(set(paths)) == 22
    assert batches.stats()["skipped"] == 2
    assert "004.jpg" in caplog.text and "005.jpg" in caplog.text


def test_a_bad_sample_gives_way_to_the_next_good_one_and_nothing_shifts():
    clean = epoch(loader(range(20), 5, shuffle=True))
    bad = {clean[0][1], clean[0][2], clean[2][4]}
    clean[0][1] = clean[0][2] = clean[0][3]
    clean[2][4] = clean[2][0]
    assert epoch(loader(without(bad), 5, shuffle=True, on_error="skip")) == clean


def test_in_file_order_a_batch_is_just_shorter():
    batches = loader(without({1, 4, 5, 6, 7, 12}, 13), on_error="skip")
    assert epoch(batches) == epoch(batches) == [[0, 2, 3], [8, 9, 10, 11]]


def test_ranks_keep_equal_steps_and_resume_exactly_past_batches_that_are_all_bad():
    def rank(number):
        ds = without({0, 3, 4, 9, 10, 11})
        return loader(ds, 1, shuffle=True, on_error="skip", rank=number, world_size=2)

    good = set()
    for number in range(2):
        batches = rank(number)
        steps = [(batch.tolist(), json.dumps(batches.state_dict())) for batch in batches]
        assert len(steps) == 10
        good |= {batch[0] for batch, _ in steps}
        for step, (_, state) in enumerate(steps[:-1], 1):
            (resumed := rank(number)).load_state_dict(json.loads(state))
            assert epoch(resumed) == [batch for batch, _ in steps[step:]]
    assert good == set(range(20)) - {0, 3, 4, 9, 10, 11}


def test_under_per_label_a_bad_sample_gives_way_to_one_of_its_label(tmp_path):
    photos(tmp_path, 12)
    for name in ("a/000", "a/009", "b/010"):
        (tmp_path / f"{name}.jpg").write_bytes(b"no image")
    ds = fb.read_images(tmp_path, transform=fb.Resize((8, 8)))
    (batch,) = loader(ds, 3, sampler=fb.PerLabel(4), on_error="skip")
    assert batch["image"].shape == (3, 4, 3, 8, 8)
    assert np.array_equal(batch["label"], [[0] * 4, [1] * 4, [2] * 4])
    assert batch["path"][0] == ["a/003.jpg", "a/003.jpg", "a/006.jpg", "a/003.jpg"]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("count", "bad"), [(400, range(0, 400, 4)), (6, range(6))])
def test_too_many_bad_samples_end_the_run(count, bad, shuffle):
    with pytest.raises(fb.SampleError, match=r"up to 10%.*damaged"):
        epoch(loader(without(set(bad), count), shuffle=shuffle, on_error="skip"))


def test_a_file_that_cannot_be_fetched_is_never_skipped(store):
    ds = fb.read_images("s3://pets", transform=fb.Resize((8, 8)))
    photos(store.root / "pets")
    assert len(ds) == 24
    (store.root / "pets" / "a" / "003.jpg").unlink()
    with pytest.raises(fb.SourceError, match=r"003\.jpg"):
        epoch(loader(ds, on_error="skip"), "path")


def test_a_file_that_fb_open_does_not_find_is_a_bad_sample(store):
    blobs(store.root / "data", 8)
    (store.root / "data" / "0005.bin").unlink()

    def read(number):
        fb.open(f"s3://data/{number:04}.bin").close()
        return number

    ds = fb.from_sequence(range(8)).map(read)
    assert epoch(loader(ds, on_error="skip")) == [[0, 1, 2, 3], [4, 6, 7]]
    with pytest.raises(fb.SampleError, match=r'(?s)0005\.bin.*on_error="skip"'):
        epoch(loader(ds))
