import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import tiktoken
from tokenizers import processors

import forebay as fb
from tests.data import finish, loader, photos, start
from tests.language.texts import (
    END,
    TEMPLATE,
    documents,
    ids_of,
    pretrained,
    tokenized_pages,
    tokenizer,
    write_rows,
    write_texts,
)
from tests.servers import library

TEXTS = [*documents(60), f"inside {END} a text", "東京 🙂\n"]


def ids(dataset, column="input_ids"):
    return [sample[column].tolist() for sample in dataset]


@pytest.fixture
def texts(tmp_path):
    return fb.read_jsonl(write_texts(tmp_path / "texts", TEXTS, 3))


def test_every_kind_of_tokenizer_gives_its_own_ids_uncut(texts, tmp_path):
    cutting = tokenizer()
    cutting.enable_truncation(8)
    cutting.enable_padding(length=8)
    cutting.save(str(file := tmp_path / "tokenizer.json"))
    pretrained().save_pretrained(folder := tmp_path / "saved")
    for given in cutting, file, str(file), folder, pretrained():
        tokens = texts.tokenize(given)
        assert ids(tokens) == ids_of(TEXTS)
        assert tokens.pack(50_000)[0]["input_ids"][len(ids_of(TEXTS)[0])] == 0
    assert cutting.truncation["max_length"] == 8
    assert tokens.columns == ["id", "text", "input_ids", "length"]
    assert tokens.column("length").tolist() == list(map(len, ids_of(TEXTS)))
    assert tokens[7]["text"] == TEXTS[7] and tokens[7]["input_ids"].dtype == np.int64
    ranks = {bytes([n]): n for n in range(256)} | {b"ba": 256}
    tik = tiktoken.Encoding(
        "t", pat_str=r"\s*\S+|\s+", mergeable_ranks=ranks, special_tokens={END: 257}
    )
    assert ids(texts.tokenize(tik)) == list(map(tik.encode_ordinary, TEXTS))
    assert texts.tokenize(tik).pack(50_000)[0]["input_ids"][-1] == 257


def test_a_name_is_found_in_the_hubs_cache_with_its_end_token(texts, tmp_path):
    repo = tmp_path / "hub" / "models--org--tiny"
    (snapshot := repo / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    tokenizer().save(str(snapshot / "tokenizer.json"))
    (snapshot / "config.json").write_text('{"eos_token_id": 3}')
    code = f"""
import forebay as fb
ds = fb.read_jsonl({str(tmp_path / "texts")!r})
print(ds.tokenize("org/tiny").pack(50_000)[0]["input_ids"][-1])
try:
    ds.tokenize("org/absent")
except fb.SourceError as error:
    print(error)
"""
    printed, _ = finish(start(code, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1"))
    assert printed.startswith("3\n") and "'org/absent'" in printed and "tokenizer=" in printed

    # With the Hub out of reach, the file that is not cached might name another end token.
    code = f"""
import forebay as fb
try:
    fb.read_jsonl({str(tmp_path / "texts")!r}).tokenize("org/tiny")
except fb.SourceError as error:
    print(error)
"""
    printed, _ = finish(start(code, HF_HUB_CACHE=str(tmp_path / "hub")))
    assert "cannot get tokenizer_config.json" in printed


def test_tokenizers_1_gives_the_same_rows_and_takes_a_state_of_0(texts, tmp_path):
    cutting = tokenizer()
    cutting.enable_truncation(8)
    cutting.save(str(tmp_path / "tokenizer.json"))
    first = loader(texts.tokenize(tmp_path / "tokenizer.json").pack(32), shuffle=True)
    next(batches := iter(first))
    state = json.dumps(first.state_dict())
    code = """
    import json, tokenizers
    assert tokenizers.__version__ >= "1"
    file = f"{sys.argv[1]}/tokenizer.json"
    loaded = tokenizers.Tokenizer.from_file(file)
    for given in file, loaded, loaded.compile():
        rows = fb.read_jsonl(f"{sys.argv[1]}/texts").tokenize(given).pack(32)
        loader = fb.Loader(rows, 4, shuffle=True, output="numpy")
        loader.load_state_dict(json.loads(sys.argv[2]))
        print([batch["input_ids"].tolist() for batch in loader])
    """
    settings = {"PYTHONPATH": str(library("tokenizers")), "FOREBAY_CACHE_DIR": str(tmp_path / "c")}
    printed, _ = finish(start(code, tmp_path, state, **settings))
    assert printed.splitlines() == [str([batch["input_ids"].tolist() for batch in batches])] * 3


def test_a_start_token_is_kept_and_no_second_end_is_added(texts):
    adding = tokenizer()
    special = [("<|user|>", 1), (END, 0)]
    adding.post_processor = processors.TemplateProcessing(
        f"<|user|> $A {END}", special_tokens=special
    )
    expected = [token for each in ids_of(TEXTS) for token in [1, *each, 0]]
    assert texts.tokenize(adding).pack(50_000)[0]["input_ids"][: len(expected)].tolist() == expected


def test_tokens_are_cached_by_the_tokenizers_contents_and_len_makes_none(texts, cache_dir):
    assert len(texts.tokenize(tokenizer())) == len(TEXTS) and not tokenized_pages(cache_dir)
    ids(texts.tokenize(tokenizer()))
    written = {page: page.stat().st_mtime_ns for page in tokenized_pages(cache_dir)}
    assert written and ids(texts.tokenize(tokenizer())) == ids_of(TEXTS)
    assert {page: page.stat().st_mtime_ns for page in tokenized_pages(cache_dir)} == written
    assert ids(texts.tokenize(tokenizer(300))) == ids_of(TEXTS, 300) != ids_of(TEXTS)
    for size in 400, 300:
        assert ids(texts.tokenize(tokenizer(size)).cache()) == ids_of(TEXTS, size)


def test_len_refuses_to_tokenise_a_corpus(tmp_path, cache_dir):
    many = documents(4000)
    tokens = fb.read_jsonl(write_texts(tmp_path, many)).tokenize(tokenizer())
    long = tokens.filter(lambda row: row["length"] > 100, columns=["length"])
    for dataset in long, tokens.pack(64), loader(tokens.pack(64)):
        with pytest.raises(TypeError, match=r"count\(\)"):
            len(dataset)
    assert len(tokens.filter(lambda row: row["id"] < 5, columns=["id"])) == 5
    assert not tokenized_pages(cache_dir)
    assert long.count() == len(long) == sum(len(each) > 100 for each in ids_of(many))


def test_steps_before_and_after_it(texts, tmp_path):
    upper = texts.map(lambda row: {"id": row["id"], "body": row["text"].upper()})
    tokens = upper.tokenize(tokenizer(), "body")
    expected = ids_of(text.upper() for text in TEXTS)
    assert ids(tokens) == ids(tokens.select("input_ids")) == expected
    for batch in loader(tokens, shuffle=True, num_workers=1):
        assert [each.tolist() for each in batch["input_ids"]] == [expected[n] for n in batch["id"]]
    short = [each for each in expected if len(each) < 200]
    assert ids(tokens.filter(lambda row: row["length"] < 200)) == short
    assert ids(tokens.filter(pc.field("length") < 200)) == short
    assert ids(tokens.take([5, 2])) == [expected[5], expected[2]]
    assert ids(fb.concat([texts, texts.take(2)]).tokenize(tokenizer())) == ids_of(TEXTS + TEXTS[:2])
    assert ids(fb.mix([texts, texts.take(2)]).tokenize(tokenizer())) == ids_of(TEXTS + TEXTS[:2])
    assert ids(fb.from_sequence([{"text": t} for t in TEXTS]).tokenize(tokenizer())) == ids_of(
        TEXTS
    )
    twice = texts.tokenize(tokenizer()).map(lambda row: {**row, "first": row["input_ids"]})
    twice = twice.tokenize(tokenizer(300))
    assert (ids(twice, "first"), ids(twice)) == (ids_of(TEXTS), ids_of(TEXTS, 300))


def test_only_the_text_has_to_stay_the_same(texts):
    kept = {"letters": 9}

    def cut(row):
        return {"text": row["text"][: kept["letters"]], "noise": random.random()}

    batches = loader(texts.map(cut).tokenize(tokenizer()), 100)
    for _ in range(2):
        (batch,) = batches
        assert [each.tolist() for each in batch["input_ids"]] == ids_of(text[:9] for text in TEXTS)
    kept["letters"] = 30
    with pytest.raises(fb.UsageError, match="other values than it did"):
        list(batches)
    failing = texts.map(lambda row: {"text": "a" * int("x" if row["id"] == 40 else "1")})
    with pytest.raises(fb.SampleError, match="No sample is skipped before tokenize"):
        list(loader(failing.tokenize(tokenizer()), on_error="skip"))


def test_a_caption_is_tokenised_beside_a_random_crop(tmp_path):
    photos(tmp_path, 6)
    crops = fb.read_images(tmp_path, transform=fb.RandomCrop(8)).tokenize(tokenizer(), "path")
    (batch,) = loader(crops, 6, pad=0)
    assert batch["image"].shape == (6, 3, 8, 8)
    assert batch["length"].tolist() == list(map(len, ids_of(batch["path"])))


def test_a_large_row_group_is_tokenised_in_pages(tmp_path, cache_dir):
    many = documents(12_000)
    pq.write_table(pa.table({"text": many}), tmp_path / "a.parquet", compression="none")
    tokens = fb.read_parquet(tmp_path).tokenize(tokenizer())
    assert tokens[11_000]["input_ids"].tolist() == ids_of(many[11_000:11_001])[0]
    assert len(tokenized_pages(cache_dir)) == 1
    assert ids(tokens) == ids_of(many) and len(tokenized_pages(cache_dir)) > 2


def test_null_and_empty_texts_are_left_out_and_counted(tmp_path):
    source = write_texts(tmp_path, ["a", None, "", "b", None])
    tokens = fb.read_jsonl(source).tokenize(tokenizer())
    assert len(tokens) == 2 and ids(tokens) == ids_of("ab")
    for dataset in tokens, fb.read_jsonl(source).tokenize(tokenizer()).pack(8):
        list(batches := loader(dataset))
        assert batches.stats()["left_out"] == 3 and "Left out 3 " in str(batches.stats())


def chats(count):
    said = iter(documents(4 * count, 8))
    roles = ["user", "assistant"]
    return [
        [{"role": role, "content": next(said)} for role in roles * (1 + n % 2)]
        for n in range(count)
    ]


def labelled(ids, mask):
    return [token if has_loss else -100 for token, has_loss in zip(ids, mask, strict=True)]


def test_chats_have_the_ids_and_the_mask_of_transformers(tmp_path):
    (file := tmp_path / "chats.json").write_text(json.dumps([{"messages": m} for m in chats(20)]))
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    own = [pretrained().apply_chat_template(each, **options) for each in chats(20)]
    pretrained().save_pretrained(tmp_path / "saved")
    for given, template in [
        (pretrained(), None),
        (tmp_path / "saved", None),
        (pretrained("x"), TEMPLATE),
    ]:
        tokens = fb.read_json(file).tokenize(given, "messages", chat_template=template)
        assert ids(tokens) == [each["input_ids"] for each in own]
        labels = [labelled(each["input_ids"], each["assistant_masks"]) for each in own]
        assert ids(tokens, "labels") == labels
    packed = np.concatenate(ids(tokens.pack(512, split_documents=False), "labels"))
    assert sorted(packed[packed >= 0]) == sorted(n for each in labels for n in each if n >= 0)


def test_a_pair_has_a_loss_on_its_second_half(tmp_path):
    pairs = [{"prompt": "bada kere", "completion": " loni musa"}]
    rows = fb.read_jsonl(write_rows(tmp_path, pairs))
    unmarked = TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    for template, learnt in [
        (None, " loni musa"),
        (TEMPLATE, " loni musa<|end|>"),
        (unmarked, " loni musa<|end|>"),
    ]:
        (sample,) = rows.tokenize(pretrained(template), column=("prompt", "completion"))
        has_loss = sample["labels"] != -100
        assert pretrained().decode(sample["input_ids"][has_loss]) == learnt
        assert "bada kere" in pretrained().decode(sample["input_ids"][~has_loss])


def test_bad_input_names_the_file_or_the_option(texts, tmp_path):
    def failure(rows, given, column):
        folder = write_rows(tmp_path / f"bad{len(list(tmp_path.iterdir()))}", rows)
        with pytest.raises(fb.ForebayError) as raised:
            list(loader(fb.read_jsonl(folder).tokenize(given, column)))
        return str(raised.value)

    good = {"messages": chats(1)[0]}
    silent = failure([good, {"messages": good["messages"][:1]}], pretrained(), "messages")
    assert "row 1 of" in silent and "000.jsonl" in silent and "no assistant turn" in silent
    assert "chat_template=" in failure([good], pretrained("{{ messages }}"), "messages")
    assert "chat_template=" in failure([good], pretrained(None), "messages")
    assert "'role'" in failure([{"m": [{"from": "human"}]}], pretrained(), "m")
    assert "column=" in failure([{"text": 5}], tokenizer(), "text")
    assert "'body'" in failure([{"body": "a"}], tokenizer(), "text")
    (tmp_path / "other.json").write_text("{}")
    for given, cause in [
        (tmp_path / "absent.json", "absent.json"),
        (tmp_path / "other.json", "other.json"),
        (5, "tokenizer="),
    ]:
        with pytest.raises(fb.ForebayError, match=cause):
            texts.tokenize(given)
    noisy = texts.map(lambda row: {"text": row["text"] + str(random.random())})
    with pytest.raises(fb.UsageError, match="random"):
        list(loader(noisy.tokenize(tokenizer())))


def test_a_column_may_hold_one_message(tmp_path):
    message = {"role": "assistant", "content": "ba"}
    rows = fb.read_jsonl(write_rows(tmp_path, [{"ask": "ke", "one": message, "list": [message]}]))
    one, listed = (rows.tokenize(pretrained(), ("ask", name)) for name in ("one", "list"))
    assert ids(one) == ids(listed)


def test_pack_refuses_a_loss_mask_of_another_length():
    sample = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7, 8]}
    with pytest.raises(fb.FormatError, match="3 tokens and 4 labels"):
        list(fb.from_sequence([sample]).pack(8, eos=0))
