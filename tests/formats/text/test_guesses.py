"""A guess drops a row or changes a value only where the file allows no other reading."""

import gzip

import pytest

import forebay as fb

pytestmark = pytest.mark.filterwarnings("error")


def rows(path, **options):
    return [tuple(row.values()) for row in fb.read_csv(path, **options)]


ONE_READING = {
    "repeated header among text": ("a,b\nx,y\na,b\nb,z\n", [("x", "y"), ("b", "z")]),
    "repeated header of years": ("c,2020,2021\nx,1,2\nc,2020,2021\n", [("x", 1, 2)]),
    "columns that pandas numbered": ("0,1,2\n4,9,7\n5,3,1\n", [(4, 9, 7), (5, 3, 1)]),
    "a series that pandas saved": (",0\n0,7\n1,9\n", [(0, 7), (1, 9)]),
    "rows above a gap": ("a,b,\n1,2,\n,,\n3,4,late\n", [(1, 2, ""), (3, 4, "late")]),
    "words above a gap": ("a,b,\nx,y,\n,,\nv,w,late\n", [("x", "y", ""), ("v", "w", "late")]),
    "one column above a gap": ("a,\n1,\n,\n2,x\n3,y\n", [(1, ""), (2, "x"), (3, "y")]),
    "details above": ("By,Ann\nRows,2\n\na,b,c\n1,2,3\n4,5,6\n", [(1, 2, 3), (4, 5, 6)]),
    "title above text": ("Pets\n\nname,kind\nRex,dog\n", [("Rex", "dog")]),
    "row names": ('"a","b"\n"x",1,2\n"y",3,4\n', [("x", 1, 2), ("y", 3, 4)]),
    "bare row names": ("a\tb\nx\t1\t2\ny\t3\t4\n", [("x", 1, 2), ("y", 3, 4)]),
    "escaped quotes": ('n,t\n1,"\\"a\\", \\\\b"\n2,5\\" c\n', [(1, '"a", \\b'), (2, '5\\" c')]),
    "an escaped quote before a comma": ('n,t\n1,"a\\", b"\n', [(1, 'a", b')]),
    "backslashes as text": ('n,t\n1,"\\\\host\\"\n', [(1, "\\\\host\\")]),
    "a quoted line with a comma": ('n,t\n1,"Hello\nworld, hi"\n', [(1, "Hello\nworld, hi")]),
    "grouped digits": ('a,b\n"1,200",0.5\n"300,400",1\n', [(1200, 0.5), (300400, 1.0)]),
    "spaces between tabs": ("a\tb\n1\t2\n", [(1, 2)]),
    "colons in a field": ("a::b,c\nx::y,1\n", [("x::y", 1)]),
    "many gaps": ("a\n1\n?\n2\nNA\n3\n", [(1,), (None,), (2,), (None,), (3,)]),
    "late numbers": ("a\n1\n" + "?\n" * 9 + "2\n3\n", [(1,), *[(None,)] * 9, (2,), (3,)]),
    "odd numbers first": ('a\n"1,200.5"\n2\n3\n', [(1200.5,), (2.0,), (3.0,)]),
    "infinity first": ("a\ninf\n2\n3\n", [(float("inf"),), (2.0,), (3.0,)]),
    "full-width digits": ("a,b\n\uff11\uff12,\uff13\uff0e\uff15\n4,1\n", [(12, 3.5), (4, 1.0)]),
}


@pytest.mark.parametrize("form", ONE_READING)
def test_a_file_with_one_reading_needs_no_option(write, form):
    text, expected = ONE_READING[form]
    assert rows(write(text)) == expected
    assert len(fb.read_csv(write(text))) == len(expected)


NAMES = {"header": ["a", "b"]}
TWO_READINGS = {
    "first label zero": ("dull\t0\nwarm\t1\n", "header=", NAMES, [("dull", 0), ("warm", 1)]),
    "edges from zero": ("0,1\n2,3\n", "header=", NAMES, [(0, 1), (2, 3)]),
    "first label again": ("x,cat\ny,cat\n", "header=", NAMES, [("x", "cat"), ("y", "cat")]),
    "numbered names": ("1.jpg,x\n22.jpg,y\n", "header=", NAMES, [("1.jpg", "x"), ("22.jpg", "y")]),
    "a name among its values": (
        "word\nan\nword\n",
        "header=0",
        {"header": 0},
        [("an",), ("word",)],
    ),
    "details above text": (
        "By,Ann\n\na,b,c\nx,y,z\n",
        "header=2",
        {"header": 2},
        [("x", "y", "z")],
    ),
    "units": ("t,m\ns,kg\n1,2.5\n2,3\n", "units=", {"units": "drop"}, [(1, 2.5), (2, 3.0)]),
    "one unit": ("c,m\n,kg\nx,2\ny,3\n", "units=", {"units": "drop"}, [("x", 2), ("y", 3)]),
    "a word first": (
        "m\nmany\n2\n3\n",
        "types=",
        {"types": {"m": str}},
        [("many",), ("2",), ("3",)],
    ),
    "names under groups": ("g,g\na,b\n1,2\n3,4\n", "header=1", {"header": 1}, [(1, 2), (3, 4)]),
    "ids": ('a,b\n"101,205",0.5\n', "'a'.*types=", {"types": {"a": str}}, [("101,205", 0.5)]),
    "spaced ids": ("a,b\n101 205,1\n", "'a'.*types=", {"types": {"a": int}}, [(101205, 1)]),
    "stray quotes": ('n\tt\n1\t"a\n2\tb"\n', "quote=None", {"quote": None}, [(1, '"a'), (2, 'b"')]),
    "rows in a field": ('n,t\n1,"a\n2,b"\n', "multiline=", {"multiline": True}, [(1, "a\n2,b")]),
    "two colons": ("a::b\nx::y:z\n", "delimiter='::'", {"delimiter": "::"}, [("x", "y:z")]),
    "two bars": ("a||b\n1||2\n", r"delimiter='\|\|'", {"delimiter": "||"}, [(1, 2)]),
    "aligned": (" a   b\n10 2.5 \n", r"delimiter='\\\\s\+'", {"delimiter": r"\s+"}, [(10, 2.5)]),
}


@pytest.mark.parametrize("form", TWO_READINGS)
def test_a_file_with_two_readings_names_the_option_that_decides(write, form):
    text, message, options, expected = TWO_READINGS[form]
    with pytest.raises(fb.FormatError, match=message) as caught:
        rows(write(text))
    assert "data.csv" in str(caught.value)
    assert rows(write(text), **options) == expected


def test_a_comma_too_many_in_every_row_is_not_taken_for_row_names(write):
    with pytest.raises(fb.FormatError, match="ragged"):
        rows(write("item,kg\nbolt,1,5\nnut,2,5\n"))


def test_only_the_shards_that_have_units_lose_a_row(write):
    write("t,m\ns,kg\n1,2\n", "a.csv")
    write("t,m\n3,4\n", "b.csv")
    folder = write("t,m\nNA,NA\n5,6\n", "c.csv").parent
    assert rows(folder, units="drop") == [(1, 2), (3, 4), (None, None), (5, 6)]


def test_units_are_found_in_a_later_shard_too(write):
    write("t,m\n" + "1,2\n" * 9, "a.csv")
    folder = write("t,m\ns,kg\n5,6\n7,8\n", "b.csv").parent
    with pytest.raises(fb.FormatError, match=r"b\.csv has 's'"):
        rows(folder)
    assert rows(folder, units="drop") == [(1, 2)] * 9 + [(5, 6), (7, 8)]


@pytest.mark.parametrize("options", [{"types": {"a": str}}, {"columns": ["kg"]}])
def test_commas_in_a_column_of_text_change_no_other_column(write, options):
    assert rows(write('a,kg\n"3,4",1.250\n'), **options)[0][-1] == 1.25


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a;kg\nx;1,5\n", "a,kg\ny,1.250\n"),
        ("a;kg\nx;1,5\n", "a;kg\ny;1.250\n"),
        ("a,kg\nx,1.5\n", "a;kg\ny;1,250\n"),
    ],
)
def test_one_file_s_decimal_mark_does_not_change_another_s_numbers(write, first, second):
    write(first, "a.csv")
    with pytest.raises(fb.FormatError, match=r"'kg'.*decimal="):
        rows(write(second, "b.csv").parent)


def test_shards_that_each_show_their_decimal_comma_need_no_option(write):
    write("n;kg\n1;1,5\n", "a.csv")
    assert rows(write("n;kg\n1.250;2,5\n", "b.csv").parent) == [(1, 1.5), (1250, 2.5)]


@pytest.mark.parametrize(
    ("usual", "late", "message"),
    [("x;1,5\n", "y;1.250\n", "decimal="), ("x;a\n", 'y;"a\nz;b"\n', "quote=None")],
)
def test_two_readings_beyond_the_sample_are_refused_too(write, large, usual, late, message):
    for n in range(20):  # The sample passes over the second file.
        path = write("name;v\n" + (late if n == 1 else usual) * 100, f"{n:02}.csv")
    with pytest.raises(fb.FormatError, match=rf"01\.csv.*{message}"):
        rows(path.parent)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize(
    ("header", "line", "options", "text"),
    [
        ("n::t::m\r\n", '{}::"a::b, ""c"""::{}\r\n', {"delimiter": "::"}, 'a::b, "c"'),
        ("n|~|t|~|m\n", "{}|~|a|b|~|{}\n", {"delimiter": "|~|"}, "a|b"),
        ("n t m\n", '  {}   "a  b"\t{} \n', {"delimiter": r"\s+"}, "a  b"),
        ("n,t,m\n", '{},"\\"a\\",\n\\\\",{}\n', {}, '"a",\n\\'),
    ],
)
def test_other_dialects_give_their_rows_wherever_the_blocks_end(
    write, large, name, header, line, options, text
):
    data = (header + "".join(line.format(n, -n) for n in range(900))).encode()
    path = write(gzip.compress(data) if name.endswith(".gz") else data, name)
    assert len(fb.read_csv(path, **options)) == 900
    assert rows(path, **options) == [(n, text, -n) for n in range(900)]


def test_a_control_character_that_a_long_delimiter_would_lose_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id::text\n1::a\x1eb\n2::c\n")
    with pytest.raises(fb.FormatError, match=r"a\.csv holds the control character"):
        list(fb.read_csv(tmp_path, delimiter="::"))


@pytest.mark.parametrize("first", ["1,2\n", "1,2\n3,4\n"])
def test_units_in_a_later_shard_of_a_tiny_dataset_do_not_make_text(write, first):
    write("t,m\n" + first, "a.csv")
    folder = write("t,m\ns,kg\n5,6\n", "b.csv").parent
    with pytest.raises(fb.FormatError, match=r"b\.csv has 's,kg' under its header.*units="):
        rows(folder)
    assert rows(folder, units="drop")[-1] == (5, 6)
    assert rows(folder, units="keep")[-2:] == [("s", "kg"), ("5", "6")]


def test_dropping_units_from_a_file_with_no_rows_gives_no_samples(write):
    assert rows(write("t,m\n"), units="drop") == []


def test_totals_are_found_among_quoted_fields_with_spaces_before_them(write):
    with pytest.raises(fb.FormatError, match="totals="):
        rows(write('"shop", "sold"\n"A", "3"\n"B", "4"\n"Total", "7"\n'))
