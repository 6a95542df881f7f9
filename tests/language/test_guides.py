import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.language.texts import documents, pretrained, tokenizer, write_texts
from tests.ranks.launch import torchrun
from tests.test_docs import code_of


@pytest.fixture
def corpus_in_store(store, tmp_path, monkeypatch):
    """A folder named as the model on the Hub stands for it."""
    write_texts(store.root / "corpus" / "web", documents(4000), 4)
    pretrained().save_pretrained(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)


def tiny_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 2048, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(vocab_size=400, **sizes))


@pytest.mark.timeout(400)
def test_a_killed_run_resumes_on_other_ranks_with_the_same_loss(corpus_in_store, store, tmp_path):
    (whole,) = torchrun("language", 1, tmp_path, "never", store=store.url)["losses"]
    assert len(whole) == 12 and whole[-1] < whole[0] - 0.5
    shutil.rmtree(tmp_path / "run")
    torchrun("language", 2, tmp_path, "7", store=store.url, killed=True)
    assert sorted(path.name for path in tmp_path.glob("run/*")) == ["checkpoint-3", "checkpoint-6"]
    resumed = torchrun("language", 3, tmp_path, "never", store=store.url)
    assert resumed["losses"][0] == pytest.approx(whole, rel=1e-3)
    assert {state["place"] for state in resumed["state"]} == {12 * 12}


def test_ranks_share_the_packing_and_rank_0_learns_where_all_lanes_stand(tmp_path):
    write_texts(tmp_path / "web", documents(14_000), 4)
    found = torchrun("packing", 2, tmp_path)
    rows = fb.read_jsonl(tmp_path / "web").tokenize(tokenizer()).pack(128)
    assert sum(found["rows"]) == rows.count() and len(set(found["steps"])) == 1
    marks = found["state"][0]["bookmark"]["carried"]
    assert len(marks) > 1 and all(row > 0 for row, *_ in marks)


def test_the_pages_code_trains(corpus_in_store, store):
    (store.root / "corpus" / "code").mkdir()
    code = pa.table({"content": documents(500, seed=1)})
    pq.write_table(code, store.root / "corpus" / "code" / "a.parquet")
    names = {"model": (model := tiny_model())}
    exec(code_of("docs/tokens.md").replace("10_000", "1"), names)
    assert model.lm_head.weight.grad.any()
    assert model(**next(iter(names["loader"]))).loss > 0


def test_trainer_leaves_packed_batches_as_they_are(tmp_path):
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    texts = fb.read_jsonl(write_texts(tmp_path / "texts", documents(50)))
    loader = fb.Loader(texts.tokenize(tokenizer()).pack(64), 4)
    arguments = TrainingArguments(tmp_path / "run", use_cpu=True, max_steps=1)
    options = {"train_dataset": loader, "processing_class": pretrained()}
    batches = fb.adapt(Trainer(tiny_model(), arguments, **options)).get_train_dataloader()
    assert len(batches) == len(list(loader))
    assert list(next(iter(batches))) == ["input_ids", "labels", "position_ids"]
    collator = DataCollatorForLanguageModeling(pretrained(), mlm=False)
    with pytest.raises(fb.UsageError, match="data_collator="):
        fb.adapt(Trainer(tiny_model(), arguments, collator, **options)).get_train_dataloader()
