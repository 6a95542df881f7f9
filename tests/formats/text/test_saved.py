"""CSV as people and spreadsheets save it: the clean file's rows, or a message with the cause."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile

import numpy as np
import pyarrow as pa
import pytest

import forebay as fb

pytestmark = pytest.mark.filterwarnings("error")

HEADER = ["id", "city", "zip", "price", "day", "open"]
CELLS = [
    ["1", "Zürich, Altstadt", "007", "1234.5", "2024-01-15", "true"],
    ["2", 'the "Big" Apple', "10115", "-7.25", "2024-02-03", "false"],
    ["3", "Oslo", "02134", "0.5", "2023-12-31", "true"],
]
ROWS = [
    dict(zip(HEADER, (int(n), city, zip_, float(p), np.datetime64(day), o == "true"), strict=True))
    for n, city, zip_, p, day, o in CELLS
]


def saved(cells=CELLS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *cells])
    return text.getvalue()


def changed(column, values, **dialect):
    at = HEADER.index(column)
    rows = zip(CELLS, values, strict=True)
    return saved([[*row[:at], value, *row[at + 1 :]] for row, value in rows], **dialect)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


CLEAN = saved()
FORMS = {
    "clean": CLEAN,
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark and quotes": "\ufeff" + saved(quoting=csv.QUOTE_ALL),
    "CRLF": saved(lineterminator="\r\n"),
    "CR": saved(lineterminator="\r"),
    "CR CR LF": saved(lineterminator="\r\r\n"),
    "no last newline": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "rows of delimiters": CLEAN.replace("\n", "\n,,,,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters on rows alone": CLEAN.replace("\n", ",\n").replace("open,", "open"),
    "spaces after delimiters": re.sub(",(?! Alt)", ", ", CLEAN),
    "spaces around names": saved(header=[f" {name} " for name in HEADER]),
    "title": "Shops of the world\n" + CLEAN,
    "title in a spreadsheet": "Shops,,,,,\n,,,,,\n" + CLEAN,
    "notes above": "Made by;Ann\nOn;Monday, early\n\n" + saved(delimiter=";"),
    "comments above": "# a, b\n# c\n" + CLEAN,
    "Excel's hint": "sep=;\n" + saved(delimiter=";"),
    "decimal commas": changed("price", ["1234,5", "-7,25", "0,5"], delimiter=";"),
    "grouped by points": changed("price", ["1.234,5", "-7,25", "0,5"], delimiter=";"),
    "grouped by commas": changed("price", ["1,234.5", "-7.25", "0.5"]),
    "grouped by spaces": changed("price", ["1\xa0234.5", "\u22127.25", " 5e-1 "]),
    "day first": changed("day", ["15/01/2024", "03/02/2024", "31/12/2023"]),
    "month first": changed("day", ["1/15/2024", "2/3/2024", "12/31/2023"]),
    "dates with points": changed("day", ["15.01.2024", "3.2.2024", "31.12.2023"]),
    "months by name": changed("day", ["15 Jan 2024", "3 February 2024", "31 Dec 2023"]),
    "upper-case truth": changed("open", ["TRUE", "False", "TRUE"]),
}


def same(found, expected=ROWS):
    return repr(list(found)) == repr(expected)  # Types and the order of columns too.


@pytest.mark.parametrize("form", FORMS)
def test_a_file_saved_another_way_gives_the_same_rows(write, form):
    dataset = fb.read_csv(write(FORMS[form]))
    assert same(dataset)
    assert len(dataset) == 3


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_so_does_a_large_one(write, large, form):
    top, rows = re.split(r'(?<=open)([ ",]*[\r\n].*)', FORMS[form], flags=re.DOTALL)[:2]
    end, rows = re.split(r"(?<=[\r\n])", rows, maxsplit=1)
    path = write(top + end + "\n".join([rows] * 120))
    assert len(fb.read_csv(path)) == 360
    assert same(fb.read_csv(path), ROWS * 120)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.CSV", bytes),
        ("a.tsv", bytes),
        ("a.csv.gz", gzip.compress),
        ("a.CSV.GZ", lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:])),
        ("a.csv.bz2", bz2.compress),
        ("a.csv.xz", lzma.compress),
        ("a.csv.zst", zstd),
        ("packed.csv", gzip.compress),
        ("unpacked.csv.gz", bytes),
    ],
)
def test_a_folder_gives_its_tables_however_they_are_named_and_packed(write, name, pack):
    write("Not a table.", "README.md")
    write("", "_SUCCESS")
    assert same(fb.read_csv(write(pack(CLEAN.encode()), name).parent))


def test_tables_in_a_zip_are_read_in_place(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("2024/a.csv", CLEAN)
        archive.writestr("2025/a.csv", FORMS["semicolons"])
    assert same(fb.read_csv(tmp_path / "a.zip"), ROWS * 2)


def test_files_joined_with_cat_lose_their_repeated_headers(write):
    assert same(fb.read_csv(write(("\ufeff" + CLEAN) * 2)), ROWS * 2)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "gb18030"])
def test_other_encodings_are_read_only_when_named(write, encoding):
    path = write(CLEAN.encode(encoding))
    with pytest.raises(fb.FormatError, match=r"data\.csv is not UTF-8.*encoding="):
        list(fb.read_csv(path))
    assert same(fb.read_csv(path, encoding=encoding))


UNCLEAR = {
    "day or month": (
        changed("day", ["01/02/2024", "03/02/2024", "12/11/2023"]),
        r"'day'.*'01/02/2024'.*types=\{'day': '%d/%m/%Y'\}",
        {"types": {"day": "%d/%m/%Y"}},
        ("day", np.datetime64("2024-02-01")),
    ),
    "thousands or decimals": (
        changed("price", ["1,234", "7,250", "5"]),
        r"'price'.*'1,234'.*decimal=",
        {"decimal": "."},
        ("price", 1234),
    ),
    "decimals or lists": (
        changed("price", ["3,14", "7,2", "5"], delimiter="\t"),
        r"'price'.*'3,14'.*decimal=",
        {"decimal": ","},
        ("price", 3.14),
    ),
    "no header": ("1.5,2\n2.5,3\n", "no header.*header=", {"header": ["a", "b"]}, ("a", 1.5)),
    "two rows of header": ("Shop,,,Sales,,\n" + CLEAN, "header=", {"header": 1}, ("id", 1)),
    "repeated names": ("a,b,a\n1,2,3\n", "named 'a'.*columns=", {"columns": ["b"]}, ("b", 2)),
    "quotes as text": (
        'n\tsaid\n1\t"Go" she said\n',
        "closing quote.*quote=None",
        {"quote": None},
        ("said", '"Go" she said'),
    ),
    "spaces as delimiters": (
        "a b\n1 2\n3 4\n",
        "one column.*delimiter=",
        {"delimiter": " "},
        ("b", 2),
    ),
}


@pytest.mark.parametrize("form", UNCLEAR)
def test_what_could_mean_two_things_is_refused_with_the_option_that_settles_it(write, form):
    text, message, options, (column, value) = UNCLEAR[form]
    with pytest.raises(fb.FormatError, match=message) as caught:
        list(fb.read_csv(path := write(text)))
    assert str(path) in str(caught.value)
    assert fb.read_csv(path, **options)[0][column] == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "4,Rome\n", "ragged rows: '4,Rome' has 2 fields"),
        (CLEAN + "4,Rome,1,2,2024-01-01,true,x\n", "ragged rows.* has 7 fields"),
        (CLEAN + '4,"Rome,1,2,2024-01-01,true\n', "quote that is not closed"),
        ("", "is empty"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (b"PAR1\x15\x04", "read_parquet"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Excel workbook"),
    ],
)
def test_a_broken_file_is_refused_by_name(write, content, message):
    with pytest.raises(fb.FormatError, match=rf"data\.csv .*{message}"):
        list(fb.read_csv(write(content)))


@pytest.mark.parametrize("odd", ["l.5", "$5", "(7.25)", "12 kg", "7.25-"])
def test_a_column_that_is_nearly_numbers_is_an_error_that_shows_the_odd_value(write, odd):
    path = write(changed("price", ["1.5", odd, "2"]))
    with pytest.raises(fb.FormatError, match=f"'price'.*{re.escape(odd)}.*types="):
        list(fb.read_csv(path))
    assert fb.read_csv(path, types={"price": str})[1]["price"] == odd


def test_a_day_that_no_calendar_has_is_not_moved_into_the_next_month(write):
    path = write(changed("day", ["15/01/2024", "29/02/2024", "30/02/2024"]))
    with pytest.raises(fb.FormatError, match=r"'day'.*'30/02/2024'.*types="):
        list(fb.read_csv(path))
    with pytest.raises(fb.FormatError, match="'30/02/2024' in column 'day'"):
        list(fb.read_csv(path, types={"day": "%d/%m/%Y"}))


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (",a\n0,x\n1,y\n", {"": 0, "a": "x"}),  # As pandas saves its index.
        ("0,1\n0.5,2\n1.5,3\n", {"0": 0.5, "1": 2}),
        ("land,2020,2021\nPeru,1,2\nChad,3,4\n", {"land": "Peru", "2020": 1, "2021": 2}),
        ('part,n\n5" nail,2\n', {"part": '5" nail', "n": 2}),
        ("text\nfirst thing\nsecond thing\n", {"text": "first thing"}),
        ("Full name\nAnn Lee\nBo Li\n", {"Full name": "Ann Lee"}),
        ("text\tlabel\nwell, yes, no\ta\nso, so, so\tb\n", {"text": "well, yes, no", "label": "a"}),
        ("tags,n\na|b|c,1\nd|e|f,2\n", {"tags": "a|b|c", "n": 1}),
        ("text,n\na;b,1\nc;d,2\n" + "e;f,3\n" * 20, {"text": "a;b", "n": 1}),
        ("#tag,n\n#a,1\n#b,2\n", {"#tag": "#a", "n": 1}),
        ('"two\nlines",n\na,1\n', {"two\nlines": "a", "n": 1}),
        ("a,b,c\nx,,\ny,,\nz,1.5,2.5\n", {"a": "x", "b": np.nan, "c": np.nan}),
    ],
)
def test_an_odd_but_sound_file_is_taken_as_it_is(write, text, first):
    assert repr(fb.read_csv(write(text))[0]) == repr(first)


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ""},
        {"escape": "ab"},
        {"units": True},
        {"quote": ",", "delimiter": ","},
        {"decimal": ";"},
        {"encoding": "base64"},
        {"header": True},
        {"types": {"id": list}},
        {"types": ["id"]},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(fb.ForebayError, match=f"{next(iter(options))}="):
        fb.read_csv("never-listed", **options)
