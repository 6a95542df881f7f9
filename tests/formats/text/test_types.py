"""One schema for all shards, in which no value is changed."""

import datetime
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb

pytestmark = pytest.mark.filterwarnings("error")


def column(dataset, name="v"):
    return [row[name] for row in dataset]


def table(cells):
    return "n,v\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))


def lines(values):
    return "".join(json.dumps({"n": n, "v": value}) + "\n" for n, value in enumerate(values))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", "+3", " 4"], [1, -2, 3, 4]),
        (["1", "", "NA"], [1, None, None]),
        (["1", "2.5", "1e-05", "", "-inf"], [1.0, 2.5, 1e-05, np.nan, -np.inf]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["true", "FALSE", ""], [True, False, None]),
        (["2024-01-02 03:04:05"], [np.datetime64("2024-01-02T03:04:05", "us")]),
        (["2024-01-02T03:04:05+02:00"], [np.datetime64("2024-01-02T01:04:05", "us")]),
        (["1/13/2024 3:04 PM"], [np.datetime64("2024-01-13T15:04", "us")]),
    ],
)
def test_a_column_takes_the_type_that_holds_all_its_values(write, cells, values):
    assert repr(column(fb.read_csv(write(table(cells))))) == repr(values)


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["0x1f", "12"],
        ["+4915112345678", "12"],
        ["12345678901234567890123", "12"],
        ["9007199254740993", "0.5"],
        ["NA", "US", "", " null "],
    ],
)
def test_text_that_a_number_would_change_stays_text(write, cells):
    assert column(fb.read_csv(write(table(cells)))) == cells


@pytest.mark.parametrize(
    ("given", "cell", "value"),
    [
        (str, "1.50", "1.50"),
        (int, "007", 7),
        (float, "3", 3.0),
        (bool, "1", True),
        ("float32", "0.1", float(np.float32(0.1))),
        (np.uint8, "255", 255),
        (pa.int16(), "2.0", 2),
        (datetime.date, "2024-01-02", np.datetime64("2024-01-02")),
        ("%Y%m%d", "20240102", np.datetime64("2024-01-02")),
        ("%d %B %y", "2 May 24", np.datetime64("2024-05-02")),
    ],
)
def test_types_overrules_the_sample(write, given, cell, value):
    dataset = fb.read_csv(write(table([cell])), types={"v": given})
    assert repr(column(pickle.loads(pickle.dumps(dataset)))) == repr([value])


@pytest.mark.parametrize(("given", "cell"), [("uint8", "256"), (int, "1.5"), (float, "five")])
def test_a_value_that_a_declared_type_cannot_hold_is_an_error(write, given, cell):
    with pytest.raises(fb.FormatError, match=rf"data\.csv has '{cell}' in column 'v'"):
        list(fb.read_csv(write(table(["1", cell])), types={"v": given}))


def test_types_for_a_column_that_is_not_there_is_an_error(write):
    with pytest.raises(fb.FormatError, match=r"types= names 'V'.*\['n', 'v'\]"):
        list(fb.read_csv(write(table("1")), types={"V": str}))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("reader", "shards", "values"),
    [
        ("csv", [table([""]), table(["text"])], ["", "text"]),
        ("csv", [table(["1"]), table(["2.5"])], [1.0, 2.5]),
        ("csv", [table(["007"]), table(["A12"])], ["007", "A12"]),
        ("csv", [table(["7"]), table(["A12"])], ["7", "A12"]),
        ("csv", ["n,v\n0,1\n", "V;n\r\n2;0\r\n"], [1, 2]),
        ("jsonl", [lines([None]), lines(["text"])], [None, "text"]),
        ("jsonl", [lines([1]), lines([2.5])], [1.0, 2.5]),
        ("jsonl", [lines(["007"]), lines(["A12"])], ["007", "A12"]),
        ("jsonl", ['{"n": 0}', '{"v": "a", "n": 0}'], [None, "a"]),
    ],
)
def test_shards_share_one_type_whichever_comes_first(write, reader, shards, values, step):
    paths = [write(text, f"{n}.{reader}") for n, text in enumerate(shards[::step])]
    dataset = getattr(fb, f"read_{reader}")(paths[0].parent)
    name = next(name for name in dataset.columns if name != "n")
    assert repr(column(dataset, name)) == repr(values[::step])


def test_shards_with_no_rows_are_passed_over(write):
    for n, text in enumerate(["", "n,v\n", table("12"), "\n", "v,n"]):
        path = write(text, f"{n}.csv")
    assert column(fb.read_csv(path.parent)) == [1, 2]


@pytest.mark.parametrize(
    ("other", "message"), [("n\n5\n", "no column 'v'"), ("n,v,w\n5,1,x\n", "column 3, 'w'")]
)
def test_a_shard_with_other_columns_is_an_error_before_the_first_sample(write, other, message):
    write(table("12"), "a.csv")
    folder = write(other, "b.csv").parent
    with pytest.raises(fb.FormatError, match=rf"b\.csv has .*{message}.*columns="):
        _ = fb.read_csv(folder).columns
    assert column(fb.read_csv(folder, columns=["n"]), "n") == [0, 1, 5]


@pytest.mark.parametrize(
    ("reader", "usual", "late", "mend", "value"),
    [
        ("csv", "1", "2.5", "float", 2.5),
        ("csv", "1", "007", "str", "007"),
        ("csv", "1", "0x1f", "str", "0x1f"),
        ("csv", "1.5", "-007", "str", "-007"),
        ("csv", "1.5", "9007199254740993", "str", "9007199254740993"),
        ("csv", "1.5", "+4915112345678", "str", "+4915112345678"),
        ("csv", "true", "maybe", "str", "maybe"),
        ("jsonl", 1, 2.5, "float", 2.5),
        ("jsonl", 1, "007", "str", "007"),
        ("jsonl", 1.5, 9007199254740993, "str", "9007199254740993"),
        ("jsonl", "a", 5, "str", "5"),
        ("jsonl", "a", ["a"], "object", ["a"]),
        ("jsonl", None, 5, "str", "5"),
        ("jsonl", {"a": 1}, {"a": 1, "b": 2}, "object", {"a": 1, "b": 2}),
    ],
)
def test_a_late_value_that_does_not_fit_names_the_type_that_mends_it(
    write, large, reader, usual, late, mend, value
):
    read, text = (fb.read_csv, table) if reader == "csv" else (fb.read_jsonl, lines)
    for n in range(20):  # The sample passes over the second file.
        path = write(text([late if n == 1 else usual] * 100), f"{n:02}.{reader}")
    message = rf"01\.{reader} has .* in column 'v'.*types=\{{'v': {mend}\}}"
    with pytest.raises(fb.FormatError, match=message):
        list(read(path.parent))
    mended = read(path.parent, types={"v": {"float": float, "str": str, "object": object}[mend]})
    assert mended[100]["v"] == value


def test_late_gaps_among_numbers_are_missing_values(write, large):
    for n in range(20):
        path = write("a,b\n" + ("1,2.5\n" if n != 1 else "NA,3\n4,\n") * 50, f"{n:02}.csv")
    dataset = fb.read_csv(path.parent, fill_null=-1)
    assert list(dataset)[49:52] == [{"a": 1, "b": 2.5}, {"a": -1, "b": 3}, {"a": 4, "b": -1}]


def test_folders_become_columns(write):
    write(table("1"), "year=2024/a.csv")
    folder = write(table("2"), "year=2025/a.csv").parent.parent
    assert list(fb.read_csv(folder, columns=["year", "v"], labels="folder")) == [
        {"year": 2024, "v": 1, "label": 0},
        {"year": 2025, "v": 2, "label": 1},
    ]


@pytest.mark.parametrize("mark", ["?", "..", "n.a.", "#DIV/0!", "#VALUE!", "#REF!"])
def test_a_mark_for_no_value_is_missing_among_numbers_and_text_among_text(write, mark):
    assert column(fb.read_csv(write(table([1, mark, 3])))) == [1, None, 3]
    assert str(column(fb.read_csv(write(table([mark, 0.5]), "floats.csv")))) == "[nan, 0.5]"
    assert column(fb.read_csv(write(table(["a", mark]), "text.csv"))) == ["a", mark]


def test_a_mark_for_no_value_is_missing_beyond_the_sample_too(write, large):
    cells = ["#DIV/0!" if number == 777 else number for number in range(2000)]
    assert column(fb.read_csv(write(table(cells)))) == [*range(777), None, *range(778, 2000)]


@pytest.mark.parametrize(
    ("usual", "odd", "places"),
    [
        ("{}", "1O", [900]),
        ("{}", "-", range(0, 1000, 5)),
        ("{}.5", "l2.5", [3, 500]),
        ("{}.5", "unknown", range(0, 1000, 4)),
        ("2024-01-15", "2024-13-45", [900]),
        ("2024-01-15", "soon", [900]),
        ("true", "ture", [900]),
    ],
)
def test_a_few_odd_values_do_not_turn_a_column_into_text(write, usual, odd, places):
    cells = [odd if number in places else usual.format(number) for number in range(1000)]
    path = write(table(cells))
    with pytest.raises(fb.FormatError, match=rf"'v' of .*data\.csv has '{odd}'.*types="):
        list(fb.read_csv(path))
    assert column(fb.read_csv(path, types={"v": str})) == cells
    assert len(fb.read_csv(path, columns=["n"])) == 1000


@pytest.mark.parametrize(
    "cells",
    [
        [f"A{number}" if number % 5 == 0 else str(number) for number in range(100)],
        ["0", "1", "2", "3+"] * 25,
        [f"${number}" for number in range(100)],
        ["02134", "SW1A", *map(str, range(10000, 10100))],
        ["1", "none of these", "7"],
    ],
    ids=["tickets", "categories", "prices", "postcodes", "too few to tell"],
)
def test_a_column_of_codes_is_text_though_many_look_like_numbers(write, cells):
    assert column(fb.read_csv(write(table(cells)))) == cells


@pytest.mark.parametrize(
    ("given", "cell"),
    [(datetime.date, "2024-01-02"), (datetime.datetime, "2024-01-02 03:04:05"), (bytes, "a")],
)
def test_csv_and_parquet_take_the_same_types(write, tmp_path, given, cell):
    pq.write_table(pa.table({"v": [cell]}), tmp_path / "a.parquet")
    stored = fb.read_parquet(tmp_path / "a.parquet", types={"v": given})
    assert repr(column(stored)) == repr(
        column(fb.read_csv(write(table([cell])), types={"v": given}))
    )


@pytest.mark.parametrize("given", ["whole", None, object, pa.list_(pa.int8())])
def test_a_type_that_csv_cannot_have_is_refused_at_once(write, given):
    with pytest.raises(fb.UsageError, match="types= gives column 'v'"):
        fb.read_csv(write(table("1")), types={"v": given})
