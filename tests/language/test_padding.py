from itertools import islice

import numpy as np
import pytest

import forebay as fb
from tests.data import flat, loader
from tests.language.texts import documents, tokenizer, write_rows, write_texts


@pytest.mark.parametrize("workers", [0, 1])
def test_each_batch_is_padded_to_its_own_longest(tmp_path, workers):
    rows = [{"input_ids": list(range(size)), "x": [0.5] * size} for size in (1, 3, 2, 1)] * 9
    ds = fb.read_jsonl(write_rows(tmp_path, rows))
    ds = ds.map(dict) if workers else ds
    *_, first, second = loader(ds, 2, pad=0, num_workers=workers)
    assert {name: each.tolist() for name, each in first.items()} == {
        "input_ids": [[0, 0, 0], [0, 1, 2]],
        "x": [[0.5, 0, 0], [0.5, 0.5, 0.5]],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
        "labels": [[0, -100, -100], [0, 1, 2]],
    }
    assert second["x"].shape == (2, 2)
    batch = next(iter(loader(ds, 2, pad={"input_ids": 7, "x": -1})))
    assert (batch["input_ids"][0, 1], batch["x"][0, 1], batch["labels"][0, 1]) == (7, -1, -100)


def test_bad_padding_is_refused():
    ds = fb.from_sequence([{"x": np.ones(n, np.uint8)} for n in (1, 2)])
    for options, cause in [
        ({"pad": -1}, "uint8"),
        ({"pad": {"y": 0}}, "'y'"),
        ({"pad": "0"}, "pad is"),
        ({"pad": 0, "collate_fn": list}, "collate_fn"),
    ]:
        with pytest.raises(fb.UsageError, match=cause):
            list(loader(ds, 2, **options))


@pytest.fixture
def tokens(tmp_path):
    texts = fb.read_jsonl(write_texts(tmp_path, documents(5003, 30), 2))
    return texts.tokenize(tokenizer()).select("id", "input_ids", "length")


def by_length(ds, size, column="length", **options):
    return loader(ds, size, sampler=fb.ByLength(column), pad=0, **options)


def steps(*ranks):
    return [sorted(flat([b["id"] for b in step])) for step in zip(*ranks, strict=True)]


@pytest.mark.slow
def test_batches_of_like_length_are_shuffled_and_even_on_all_ranks(tokens):
    batches = list(alone := by_length(tokens, 16))
    assert sorted(flat(steps(batches))) == list(range(5003))
    masks = [batch["attention_mask"] for batch in batches]
    assert sum(map(np.sum, masks)) / sum(map(np.size, masks)) > 0.95
    widths = [mask.shape[1] for mask in masks]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.2
    assert not set(map(tuple, steps(alone))) & set(map(tuple, steps(batches)))
    assert steps(by_length(tokens, 16, "input_ids")) == steps(batches)
    ranks = [list(by_length(tokens, 8, rank=n, world_size=2)) for n in range(2)]
    assert steps(*ranks) == steps(batches)
    work = np.array([[batch["input_ids"].size for batch in rank] for rank in ranks])
    assert work.min(0).sum() / work.max(0).sum() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("per_epoch", [None, 400])
def test_it_resumes_with_the_samples_left_on_another_global_batch(tokens, per_epoch):
    whole = steps(by_length(tokens, 16, batches_per_epoch=per_epoch))
    list(islice(first := by_length(tokens, 16, batches_per_epoch=per_epoch), 10))
    wider = by_length(tokens, 32, batches_per_epoch=per_epoch)
    wider.load_state_dict(first.state_dict())
    assert steps(islice(wider, 100)) == [sorted(whole[n] + whole[n + 1]) for n in range(10, 210, 2)]


def test_padding_drops_no_key():
    ds = fb.from_sequence([{"x": [1], "weight": 2}, {"x": [1, 2]}])
    with pytest.raises(fb.ForebayError, match="weight"):
        list(loader(ds, 2, pad=0))
