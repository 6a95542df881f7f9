"""Each trainer on two real ranks: 100 samples in 5 steps an epoch, for 3 epochs."""

import pytest

import forebay as fb
from tests.ranks import datasets
from tests.ranks.launch import flat, steps, torchrun


def job(name, tmp_path_factory):
    datasets.write((folder := tmp_path_factory.mktemp(name)) / "csv", "csv", [70, 30], 1000)
    return torchrun(name, 2, folder)


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return job("lightning", tmp_path_factory)


@pytest.fixture(scope="module")
def huggingface(tmp_path_factory):
    return job("huggingface", tmp_path_factory)


@pytest.mark.parametrize(
    ("trainer", "run"),
    [("lightning", "whole"), ("huggingface", "whole"), ("huggingface", "accelerate")],
)
def test_each_epoch_has_every_sample_once_in_a_new_order(request, trainer, run):
    found = steps(request.getfixturevalue(trainer)[run])
    epochs = [flat(found[at : at + 5]) for at in range(0, len(found), 5)]
    assert list(map(sorted, epochs)) == [list(range(100))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_lightning_validates_everything_after_its_sanity_check(lightning):
    sanity, *whole = steps(lightning["whole validated"])
    assert sanity == list(range(12))
    assert whole == [list(range(21))] * 3


@pytest.mark.parametrize(
    ("resumed", "whole", "done"),
    [
        *((f"step={step}", "whole", step) for step in (1, 4, 5, 7, 10)),
        ("epoch=0", "whole", 5),
        ("epoch=1", "whole", 10),
        ("endless step=4", "endless", 4),
        ("endless step=6", "endless", 6),
        ("endless epoch=0", "endless", 3),
        ("limited step=3", "limited", 3),
        ("limited step=4", "limited", 4),
        ("checked step=7", "whole", 7),
    ],
)
def test_lightning_resumes_exactly(lightning, resumed, whole, done):
    assert steps(lightning[resumed]) == steps(lightning[whole])[done:]


@pytest.mark.parametrize(
    ("resumed", "whole", "done"),
    [*((f"step={n}", "whole", n) for n in (4, 5, 7)), ("accumulated step=4", "accumulated", 7)],
)
def test_trainer_resumes_exactly_with_the_same_random_steps(huggingface, resumed, whole, done):
    assert steps(huggingface[resumed]) == steps(huggingface["whole"])[done:]
    assert huggingface[f"{resumed} weight"] == pytest.approx(huggingface[f"{whole} weight"])


def test_trainer_evaluates_and_predicts_each_sample_once(huggingface):
    assert huggingface["predictions"] == [list(range(21))] * 2
    for metrics in huggingface["evaluation"]:
        assert metrics["eval_ids"] == list(range(21))
        assert metrics["eval_loss"] == pytest.approx(10)  # The model's loss is the mean id.


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("other seed", "seed was 0 and is now 1"),
        ("other size", "global batch was 20 and is now 10"),
        ("not adapted", "fb.adapt"),
        ("two collators", "data_collator=label"),
    ],
)
def test_trainer_refuses_what_would_go_wrong_and_says_why(huggingface, run, words):
    assert all(words in said for said in huggingface[run]), huggingface[run]


def test_trainers_collator_makes_the_batches_from_the_columns_that_the_model_takes(huggingface):
    assert huggingface["collator"] == [list(range(100, 121))] * 2
    assert huggingface["after the collator"] == [["id", "unused"]] * 2


def test_a_collator_that_is_given_to_both_is_applied_once(huggingface):
    assert huggingface["one collator twice"] == [list(range(200, 221))] * 2


def test_accelerate_resumes_exactly(huggingface):
    assert steps(huggingface["accelerate resumed"]) == steps(huggingface["accelerate"])[7:]


def test_accelerate_steps_at_the_end_of_an_epoch(huggingface):
    assert huggingface["accelerate synced"] == [[False, True, False, True, True] * 3] * 2


@pytest.mark.parametrize("run", ["accelerate gathered", "gathered"])
def test_accelerate_gathers_each_sample_once_with_or_without_the_adapter(huggingface, run):
    assert list(map(flat, huggingface[run])) == [list(range(21))] * 2


def test_accelerate_without_the_adapter_does_not_shard_again(huggingface):
    assert flat(steps(huggingface["accelerate plain"])) == list(range(100))


def test_adapt_names_what_it_takes():
    with pytest.raises(fb.ForebayError, match="Accelerator"):
        fb.adapt(object())


def test_a_trainer_that_could_not_resume_is_refused_at_once(monkeypatch):
    from transformers import Trainer

    import forebay as fb

    monkeypatch.delattr(Trainer, "get_resumed_dataloader")
    with pytest.raises(fb.ForebayError, match="upgrade transformers"):
        fb.adapt(Trainer.__new__(Trainer))
