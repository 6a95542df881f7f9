"""`read_json`: the records of arrays, documents and folders of objects."""

import gzip
import json

import pytest

import forebay as fb
from forebay.formats.text.json import documents

RECORDS = [{"id": n, "text": f"Zürich\n{n}", "tags": ["a"] * n} for n in range(3)]
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False)
FORMS = {
    "array": ARRAY,
    "on one line": json.dumps(RECORDS),
    "from Windows": "\ufeff" + ARRAY.replace("\n", "\r\n"),
    "UTF-16": ARRAY.encode("utf-16"),
    "compressed": gzip.compress(ARRAY.encode()),
    "document": json.dumps({"version": 1, "tags": ["x"], "data": RECORDS}),
    "nested document": json.dumps({"response": {"found": RECORDS}}, indent=1),
    "lines": "\n".join(map(json.dumps, RECORDS)),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("read", [fb.read, fb.read_json])
@pytest.mark.parametrize("form", FORMS)
def test_records_saved_any_way_give_the_same_samples(write, read, form):
    assert list(read(write(FORMS[form], "a.json"))) == RECORDS


@pytest.mark.parametrize("indent", [None, 2])
def test_each_object_in_a_folder_is_a_sample_with_its_lists(write, indent):
    photos = [{"image": f"{n}.jpg", "boxes": [{"name": "cat"}] * n} for n in range(3)]
    for number, photo in enumerate(photos):
        folder = write(json.dumps(photo, indent=indent), f"{number}.json").parent
    assert list(fb.read(folder)) == photos


def test_records_decides_between_two_readings(write):
    path = write(json.dumps({"images": RECORDS, "more": {"notes": RECORDS[:1]}}), "a.json")
    with pytest.raises(fb.FormatError, match=r"a\.json.*'images', 'more\.notes'.*records="):
        list(fb.read(path))
    assert list(fb.read(path, records="images")) == RECORDS
    assert list(fb.read_json(path, records="more.notes")) == RECORDS[:1]
    assert len(fb.read_json(path, records=False)) == 1
    with pytest.raises(fb.FormatError, match=r"no list 'image'.*'images'"):
        list(fb.read_json(path, records="image"))


def test_pages_of_a_table_are_not_taken_for_samples(write):
    for page in range(2):
        folder = write(json.dumps({"page": page, "results": RECORDS}), f"{page}.json").parent
    with pytest.raises(fb.FormatError, match="records='results'"):
        list(fb.read(folder))
    with pytest.raises(fb.FormatError, match="read_json, with records='results'"):
        list(fb.read_jsonl(folder))
    assert list(fb.read(folder, records="results")) == RECORDS * 2


def test_a_note_beside_the_data_is_not_taken_for_a_sample(write):
    write(ARRAY, "train.json")
    with pytest.raises(fb.FormatError, match=r"info\.json.*pattern"):
        list(fb.read_json(write('{"version": 1}', "info.json").parent))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARRAY[:-9], "cut short.*line"),
        ("[1, 2]", "not an object"),
        ("[]", "empty"),
        ("", "empty"),
        ('{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}', "by column.*records=False"),
        ("[" * 10**5, "64 levels"),
        (ARRAY.encode("cp1252"), "not UTF-8.*encoding="),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_what_holds_no_records_is_refused_with_the_cause(write, text, message):
    with pytest.raises(fb.FormatError, match=rf"a\.json.*{message}"):
        list(fb.read_json(write(text, "a.json")))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused(write, monkeypatch, pack):
    monkeypatch.setattr(documents, "MAX_DOCUMENT", 1 << 20)
    with pytest.raises(fb.FormatError, match=r"a\.json holds more than 1 MiB.*read_jsonl"):
        list(fb.read_json(write(pack(b"[" + b" " * (1 << 20) + b"]"), "a.json")))


def test_a_rare_key_of_a_large_file_is_a_column(write, monkeypatch):
    monkeypatch.setattr(documents, "SAMPLED_BYTES", 1000)
    records = [{"id": n} for n in range(1000)]
    records[777] |= {"rare": "x"}
    assert fb.read_json(write(json.dumps({"data": records}), "a.json"))[777] == records[777]


def test_a_shuffled_array_is_mixed_the_same_anywhere_and_resumes(store, large):
    (folder := store.root / "data").mkdir()
    (folder / "a.json").write_text(json.dumps([{"id": n} for n in range(3000)], indent=1))
    (folder / "b.json").write_text("[]")

    def loader(source):
        return fb.Loader(fb.read_json(source), 100, shuffle=True, num_workers=0, output="numpy")

    def ids(batches):
        return [number for batch in batches for number in batch["id"].tolist()]

    order = ids(loader("s3://data"))
    assert store.count("bytes") <= (folder / "a.json").stat().st_size + 2
    assert sorted(order) == list(range(3000))
    assert max(order[:100]) - min(order[:100]) > 2000
    stopped = loader(folder)
    assert ids([next(iter(stopped))]) == order[:100]
    resumed = loader(folder)
    resumed.load_state_dict(stopped.state_dict())
    assert ids(resumed) == order[100:]
