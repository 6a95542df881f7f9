import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb

RECORDS = [
    {"id": 1, "text": "Zürich\u2028line\n", "day": "2024-01-15", "tags": ["a"], "box": {"w": 0.5}},
    {"id": 2, "text": "007", "day": "2024-02-03", "tags": [], "box": {"w": 1.5}},
]


def saved(records=RECORDS, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list) else value


CLEAN = saved()
FORMS = {
    "clean": CLEAN,
    "not escaped": saved(ensure_ascii=False),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\t"),
    "no last newline": CLEAN.rstrip(),
    "keys in another order": saved(RECORDS[:1]) + saved(RECORDS[1:], sort_keys=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_saved_another_way_gives_the_same_rows(write, form):
    assert list(fb.read_jsonl(write(FORMS[form], "a.JSONL").parent)) == RECORDS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_so_does_a_large_one(write, large, form, pack):
    path = write(pack("\n".join([FORMS[form]] * 60).encode()), "a.jsonl")
    assert len(fb.read_jsonl(path)) == 120
    assert list(fb.read_jsonl(path)) == RECORDS * 60


def random_value(rng, depth=0):
    """A function that gives values of one shape, or now and then of any."""
    kind = rng.choice(
        ["int", "float", "text", "bool", "list", "dict", "any"][: 7 - 3 * (depth > 1)]
    )
    if kind == "list":
        item = random_value(rng, depth + 1)
        return lambda: [item() for _ in range(rng.randrange(3))]
    if kind == "dict":
        fields = {key: random_value(rng, depth + 1) for key in rng.sample("abc", rng.randrange(3))}
        return lambda: {key: field() for key, field in fields.items()}
    return lambda: rng.choice(
        {
            "int": [0, -5, 2**53 + 1],
            "float": [0.1, -1e300, 3.0, float("inf")],
            "text": ["", "2024-01-02", "1", 'é"\\\n', "😀", None],
            "bool": [True, False],
            "any": [1, "a", [1, "b"], {"k": None}, None],
        }[kind]
    )


@pytest.mark.parametrize("seed", range(30))
def test_values_of_any_shape_come_back_as_json_reads_them(write, seed):
    rng = random.Random(seed)
    fields = {name: random_value(rng) for name in "wxyz"}
    records = [{name: field() for name, field in fields.items()} for _ in range(30)]
    assert plain(list(fb.read_jsonl(write(saved(records), "a.jsonl")))) == records


def test_a_json_file_beside_jsonl_files_is_not_data(write):
    write('{"version": 1}', "info.json")
    assert list(fb.read_jsonl(write(CLEAN, "a.jsonl").parent)) == RECORDS


@pytest.mark.parametrize(
    "note", ['{"id": "int"}', '{\n "id": 0\n}', '[{"rows": 2}]', '{"step": 1}\n{"step": 2}', "no"]
)
def test_json_shards_beside_jsonl_ones_are_read_and_notes_are_not(write, note):
    write('{"id": 1}\n{"id": 2}\n', "a.jsonl")
    write('[{"id": 1}, {"id": 2}]', "a.json")
    write(gzip.compress(b'{"id": 3, "more": 1}\n{"id": 4}\n'), "b.json.gz")
    write('{"id": 5}\n', "c.json")
    assert [row["id"] for row in fb.read(write(note, "info.json").parent)] == [1, 2, 3, 4, 5]


def test_an_array_of_more_rows_beside_jsonl_files_is_named(write):
    write('{"id": 1}\n', "a.jsonl")
    with pytest.raises(fb.FormatError, match=r"b\.json holds a JSON array"):
        list(fb.read_jsonl(write('[{"id": 2}]', "b.json").parent))


def test_a_document_on_one_line_is_not_taken_for_one_row(write):
    document = json.dumps({"version": 1, "data": RECORDS})
    with pytest.raises(fb.FormatError, match=r"a\.json is one object.*read_json"):
        list(fb.read_jsonl(write(document, "a.json")))
    assert len(fb.read_jsonl(write(document, "a.jsonl"))) == 1


@pytest.mark.parametrize("types", [{}, {"id": object}])
def test_keys_that_few_rows_have_are_missing_in_the_others(write, large, types):
    values = ["x", [1.5], {"k": "v"}]
    records = [{"id": n, f"key{n}": values[n % 3]} for n in range(12)] * 30
    expected = [dict.fromkeys(f"key{n}" for n in range(12)) | record for record in records]
    assert plain(list(fb.read_jsonl(write(saved(records), "a.jsonl"), types=types))) == expected


def test_types_makes_dates_and_matrices(write):
    path = write('{"day": "2024-01-15", "x": [1, 2], "n": "5"}', "a.jsonl")
    types = {"day": "date", "x": pa.list_(pa.float32(), 2), "n": int}
    (row,) = fb.read_jsonl(path, types=types)
    assert (row["day"], row["n"]) == (np.datetime64("2024-01-15"), 5)
    assert (row["x"].dtype, row["x"].tolist()) == (np.float32, [1, 2])


def test_a_late_key_is_an_error_until_it_is_declared_or_left_out(write, large):
    for n in range(20):
        record = {"a": 1, "late": "x"} if n == 1 else {"a": 1}
        folder = write(saved([record] * 100), f"{n:02}.jsonl").parent
    with pytest.raises(fb.FormatError, match=r"01\.jsonl has the key 'late'.*types="):
        list(fb.read_jsonl(folder))
    assert fb.read_jsonl(folder, types={"late": str})[100] == {"a": 1, "late": "x"}
    assert fb.read_jsonl(folder, columns=["a"])[100] == {"a": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS), "JSON array.*read_json"),
        (json.dumps(RECORDS[0], indent=2), "several lines"),
        (CLEAN[:-9], "not JSON"),
        ("// exported today\n" + CLEAN, "not JSON"),
        (CLEAN + "5\n", "not a JSON object"),
        (CLEAN.replace("\n", ""), "not JSON"),
        ('{"a": 1}\n{"a": "n/a"}\n', "n/a.*types="),
        ('{"a": ' + "[" * 100 + "]" * 100 + "}", "64 levels"),
        ('{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "64 levels"),
        (json.dumps({str(n): n for n in range(5000)}), "4,096 different keys"),
        ('{"a": "é"}'.encode("cp1252"), "not UTF-8.*encoding="),
        ("\n", "empty"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_what_is_not_json_lines_is_refused_with_the_cause(write, text, message):
    with pytest.raises(fb.FormatError, match=rf"a\.jsonl.*{message}"):
        list(fb.read_jsonl(write(text, "a.jsonl")))


@pytest.mark.parametrize("line", ['{"a": 1} {"a": 2}', '{"a":\n1}', "null", "[1]", '{"a": 1'])
def test_a_late_line_that_is_not_one_object_is_an_error(write, large, line):
    for n in range(20):
        text = '{"a": 1}\n' * 50
        folder = write(text + (line + "\n") * (n == 1) + text, f"{n:02}.jsonl").parent
    with pytest.raises(fb.FormatError, match=r"01\.jsonl"):
        list(fb.read_jsonl(folder))


def test_a_damaged_shard_is_not_taken_for_a_note(write):
    write('{"id": 1}\n', "a.jsonl")
    write(gzip.compress(b'{"id": 2}\n{"id": 3}\n'), "part-0.json.gz")
    damaged = write(gzip.compress(b"")[:10] + b"\xff" * 200, "part-1.json.gz")
    with pytest.raises(fb.FormatError, match=r"part-1\.json\.gz"):
        list(fb.read_jsonl(damaged.parent))


def test_a_signed_document_is_not_taken_for_one_row(store):
    (store.root / "b").mkdir()
    (store.root / "b" / "a.json").write_text('{"data": [{"id": 1}, {"id": 2}]}')
    with pytest.raises(fb.FormatError, match="read_json"):
        list(fb.read_jsonl(f"{store.url}/b/a.json?sig=1"))
