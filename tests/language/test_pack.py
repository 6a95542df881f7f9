import json
import pickle
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.data import flat, loader, photos
from tests.language.texts import (
    columns,
    documents,
    ids_of,
    pieces,
    rows_of,
    tokenized_pages,
    tokenizer,
    write_texts,
)


def stored(lists, **others):
    return fb.from_sequence([{"input_ids": each, **others} for each in lists])


def counted(lists):
    return Counter(token for each in lists for token in each if token)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """About 6 MB in JSONL, and 2 MB in Parquet."""
    root = tmp_path_factory.mktemp("corpus")
    write_texts(root / "web", web := documents(14_000), 5)
    code = pa.table({"content": documents(5000, seed=1)})
    pq.write_table(code, root / "code.parquet", row_group_size=700)
    return root, web


def web(root, length=128):
    return fb.read_jsonl(root / "web").tokenize(tokenizer()).pack(length)


def mixed(root):
    code = fb.read_parquet(root / "code.parquet").tokenize(tokenizer(), column="content")
    code = code.filter(lambda row: row["length"] > 40, columns=["length"]).pack(128)
    return fb.mix([web(root), code], weights=[0.75, 0.25])


def test_a_row_is_laid_out_as_models_take_it():
    (batch,) = loader(stored([[1, 2], [3, 4, 5, 6], [], [7, 9]]).pack(4, eos=9))
    assert [each.tolist() for each in columns(batch)] == [
        [[1, 2, 9, 3], [4, 5, 6, 9], [7, 9, 9, 9]],
        [[-100, 2, 9, -100], [-100, 5, 6, 9], [-100, 9, -100, -100]],
        [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 1]],
    ]
    assert len(batch) == 3 and all(each.dtype == np.int64 for each in columns(batch))


@pytest.mark.parametrize("seed", range(8))
def test_no_token_is_lost_or_repeated_whatever_the_lengths(seed):
    rng = np.random.default_rng(seed)
    length = int(rng.integers(2, 40))
    sizes = rng.integers(1, 2 * length, rng.integers(1, 1500))
    lists = [
        each.tolist() for each in np.split(np.arange(sizes.sum()) + 70_000, sizes.cumsum()[:-1])
    ]

    def found(**options):
        batches = loader(stored(lists).pack(length, eos=0, **options), 16, shuffle=True, seed=seed)
        return sorted(ids for batch in batches for ids, _ in pieces(batch))

    assert (
        counted(found())
        == counted(found(split_documents=False, overflow="split"))
        == counted(lists)
    )
    ended = [[*each, 0] for each in lists]
    assert found(split_documents=False, overflow="truncate") == [each[:length] for each in ended]
    assert found(split_documents=False, overflow="drop") == [e for e in ended if len(e) <= length]


def test_a_corpus_comes_whole_in_each_epoch_on_any_ranks(corpus):
    root, texts = corpus
    expected = ids_of(texts)
    in_turn = [ids for batch in loader(web(root), 256) for ids, _ in pieces(batch)]
    tokens = [token for each in in_turn for token in each if token]
    assert tokens == [token for each in expected for token in each]
    alone = loader(web(root), 24, shuffle=True)
    first, second = rows_of(alone), rows_of(alone)
    assert first != second and sorted(flat(first)) == sorted(flat(second))
    assert counted(np.frombuffer(row, int).tolist() for row in flat(first)) == counted(expected)
    ranks = [rows_of(loader(web(root), 8, shuffle=True, rank=n, world_size=3)) for n in range(3)]
    assert [sorted(flat(step)) for step in zip(*ranks, strict=True)][:-2] == first[:-2]


def test_an_epoch_resumes_exactly(corpus):
    root, _ = corpus
    for make in web, mixed:
        whole = rows_of(loader(make(root), 8, shuffle=True))
        for steps in 1, 3, len(whole) * 9 // 10:
            list(islice(first := loader(make(root), 8, shuffle=True), steps))
            again = loader(make(root), 8, shuffle=True)
            again.load_state_dict(json.loads(json.dumps(first.state_dict())))
            assert rows_of(again) == whole[steps:]


@pytest.mark.parametrize("make", [web, mixed])
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_endless_stream_resumes_on_other_ranks_through_its_laps(corpus, make, shuffle):
    root, _ = corpus

    def ranks(count):
        options = {"shuffle": shuffle, "batches_per_epoch": 50, "world_size": count}
        return [loader(make(root), 384 // count, rank=n, **options) for n in range(count)]

    def steps(loaders, count=None):
        each = [rows_of(islice(one, count)) for one in loaders]
        return [sorted(flat(step)) for step in zip(*each, strict=True)]

    alone = ranks(1)
    whole = steps(alone) + steps(alone) + steps(alone)
    before = ranks(2)
    assert steps(before) + steps(before, 20) == whole[:70]
    state = json.loads(json.dumps(before[0].state_dict()))
    for each in (after := ranks(3)):
        each.load_state_dict(state)
    assert steps(after) == whole[70:100]
    after = pickle.loads(pickle.dumps(after))
    assert steps(after) == whole[100:]
    for each in after:
        each.set_epoch(0)
    assert steps(after) == whole[:50]


def test_starting_and_resuming_tokenise_only_the_open_windows(tmp_path, cache_dir, monkeypatch):
    write_texts(tmp_path / "web", documents(30_000), 4)

    def ranks(count):
        options = {"shuffle": True, "shuffle_bytes": "1MB", "batches_per_epoch": 10**6}
        return [
            loader(web(tmp_path), 64 // count, rank=n, world_size=count, **options)
            for n in range(count)
        ]

    with ranks(1)[0] as first:
        next(iter(first))
    at_start = len(tokenized_pages(cache_dir))
    steps = web(tmp_path).count() * 9 // 10 // 64
    everything = len(tokenized_pages(cache_dir))
    assert at_start < everything / 2
    expected = rows_of(islice(ranks(1)[0], steps, steps + 1))
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "first"))
    for each in reversed(ranks(2)):
        with each:
            assert len(list(islice(each, steps))) == steps
            state = each.state_dict()  # Rank 0 comes last, and knows rank 1's lanes by the cache.
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "second"))
    found = []
    for each in ranks(4):
        with each:
            each.load_state_dict(state)
            found += rows_of(islice(each, 1))[0]
    assert [sorted(found)] == expected
    assert len(tokenized_pages(tmp_path / "second")) < everything / 2


def test_a_state_is_refused_for_other_tokens(corpus):
    root, _ = corpus
    next(iter(first := loader(web(root), 8)))
    other = fb.read_jsonl(root / "web").tokenize(tokenizer(300)).pack(128)
    for dataset in web(root, 64), other:
        with pytest.raises(fb.StateError, match="the data was"):
            loader(dataset, 8).load_state_dict(first.state_dict())


def test_packed_rows_can_be_split_indexed_and_mapped(tmp_path):
    rows = fb.read_jsonl(write_texts(tmp_path, documents(900))).tokenize(tokenizer()).pack(64)
    everything = [row["input_ids"].tobytes() for row in rows]
    assert rows[-3]["input_ids"].tobytes() == everything[-3] and len(rows) == len(everything)
    parts = [rows_of(loader(part, 32, shuffle=True)) for part in rows.split(0.5, 0.5)]
    assert all(parts) and sorted(flat(flat(parts))) == sorted(everything)
    assert sorted(flat(rows_of(loader(rows, 32, shuffle="global")))) == sorted(everything)
    noisy = rows.take(5).map(lambda row: {**row, "draw": random.random()})
    assert rows_of(loader(noisy, 5, num_workers=1)) == [sorted(everything[:5])]


@pytest.mark.parametrize("workers", [0, 1])
def test_flash_batches_equal_those_of_transformers_collator(workers):
    from transformers import DataCollatorWithFlattening

    lists = [[1, 2, 0], [3, 0], [4, 5, 6, 7, 0]] * 4
    rows = stored(lists).pack(5, eos=0, flash=True)
    rows = rows.map(dict) if workers else rows
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = collator([{"input_ids": each} for each in lists[:3]])
    batches = list(fb.Loader(rows, 2, num_workers=workers))
    assert len(batches) == 4
    for batch in batches:
        assert batch.keys() == expected.keys() and type(batch["max_length_q"]) is int
        assert all(np.array_equal(batch[name], expected[name]) for name in expected)
        assert batch["cu_seq_lens_q"].dtype == expected["cu_seq_lens_q"].dtype


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_packed_documents_loss_equals_its_loss_alone(tmp_path, family, flash):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=400, initializer_range=0.3, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    texts = documents(12, 8)
    tokens = fb.read_jsonl(write_texts(tmp_path, texts)).tokenize(tokenizer())
    (batch,) = fb.Loader(tokens.pack(128, split_documents=False, flash=flash), 12)
    alone = [torch.tensor([[*each, 0]]) for each in ids_of(texts)]
    total = sum(model(each, labels=each).loss * (each.numel() - 1) for each in alone)
    packed = model(**batch, use_cache=False).loss * (batch["labels"] != -100).sum()
    assert packed.item() == pytest.approx(total.item(), rel=1e-5)


def test_bad_input_names_the_file_or_the_option(tmp_path):
    texts = fb.read_jsonl(write_texts(tmp_path / "texts", ["a", "bada " * 99]))
    tokens = texts.tokenize(tokenizer())
    with pytest.raises(fb.FormatError, match=r"row 1 of .*000\.jsonl.*overflow="):
        list(loader(tokens.pack(16, split_documents=False)))
    list(dropping := loader(tokens.pack(16, split_documents=False, overflow="drop")))
    assert dropping.stats()["left_out"] == 1
    photos(tmp_path / "photos", 2)
    crops = fb.read_images(tmp_path / "photos", transform=fb.RandomCrop(8))
    cut = tokens.map(lambda row: {"input_ids": row["input_ids"][random.randrange(2) :]})
    for make, cause in [
        (lambda: crops.pack(16, eos=0), "random"),
        (lambda: cut.pack(16), "random"),
        (lambda: stored([[1]]).pack(16), "eos="),
        (lambda: tokens.pack(16, eos="<none>"), "eos="),
        (lambda: tokens.pack(16, overflow="drop"), "split_documents"),
        (lambda: tokens.pack(16, overflow="cut"), "overflow is"),
        (lambda: tokens.pack(1), "length"),
        (lambda: texts.pack(16, eos=0), "input_ids"),
        (lambda: texts.pack(16, eos=0, column="text"), "Call tokenize"),
        (lambda: fb.mix([tokens, tokens]).pack(16), "Pack each"),
    ]:
        with pytest.raises(fb.ForebayError, match=cause):
            list(loader(make()))
