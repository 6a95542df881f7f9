"""Cutting a file into blocks never changes its rows."""

import bz2
import csv
import gzip
import io
import random
import re

import pyarrow as pa
import pytest

import forebay as fb
from forebay.formats.text import lines

PACK = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
TEXT = {"a": str, "b": str}


def random_table(rng, breaks, rows=400):
    """Awkward text as Python's `csv` writes it, and the rows that it stands for."""
    parts = ["x", "é", "字", " ", ",", ";", "\t", '"', '""', "7,y,z", *breaks]

    def cell():
        return "".join(rng.choices(parts, k=3000 if rng.random() < 0.002 else rng.randrange(8)))

    records = [{"a": cell(), "n": n, "b": cell()} for n in range(rows)]
    text = io.StringIO()
    writer = csv.DictWriter(
        text,
        ["a", "n", "b"],
        delimiter=rng.choice(",;\t"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]),
    )
    writer.writeheader()
    writer.writerows(records)
    return rng.choice(["", "\ufeff"]) + text.getvalue()[: rng.choice([None, -2])], records


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(32))
def test_rows_are_those_that_python_wrote_wherever_the_blocks_end(write, large, seed):
    rng, suffix = random.Random(seed), ["", "", "", "", "", *PACK][seed % 9]
    text, records = random_table(rng, ["\n", "\r\n", "\r", '\n1,2,"'] * (seed % 2))
    path = write(PACK[suffix](text.encode()), f"a.csv{suffix}")
    assert len(fb.read_csv(path, types=TEXT)) == len(records)
    dataset = fb.read_csv(path, types=TEXT)
    assert dataset[390] == records[390]
    assert list(dataset) == records


@pytest.mark.parametrize("encoding", ["utf-16", "shift_jis"])
def test_a_character_may_lie_across_two_blocks(write, large, encoding):
    records = [{"a": "表ソ" * (n % 7), "n": n} for n in range(1000)]
    text = "a|n\r\n" + "".join(f"{row['a']}|{row['n']}\r\n" for row in records)
    assert list(fb.read_csv(write(text.encode(encoding)), encoding=encoding)) == records


@pytest.mark.parametrize("inside", ["plain words", "1,looks like a row", '2,""quoted""'])
def test_a_cut_in_a_line_break_that_the_sample_missed_names_the_option(write, large, inside):
    field = f"{inside}\n" * 130
    rows = [f"{n},text" for n in range(30_000)]
    rows[3100] = f'3100,"{field}"'
    path = write("n,a\n" + "\n".join(rows))
    with pytest.raises(fb.FormatError, match=r"data\.csv.*multiline=True"):
        list(fb.read_csv(path))
    with pytest.raises(fb.FormatError, match=r"data\.csv.*multiline=True"):
        len(fb.read_csv(path))
    dataset = fb.read_csv(path, multiline=True)
    assert (len(dataset), dataset[3100]["a"]) == (30_000, field.replace('""', '"'))


def test_inch_marks_in_a_large_file_are_text(write, large):
    path = write("n,size\n" + "".join(f'{n},{n}"\n' for n in range(2000)))
    assert [row["size"] for row in fb.read_csv(path)] == [f'{n}"' for n in range(2000)]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_row_past_the_limit_is_refused(write, large, monkeypatch, suffix):
    monkeypatch.setattr(lines, "MAX_ROW", 1 << 20)
    path = write(PACK[suffix](b"n,a\n" + b"1,x\n" * 9000 + b"2," + b"x" * (2 << 20)), "a" + suffix)
    with pytest.raises(fb.FormatError, match="row of more than 1 MiB"):
        list(fb.read_csv(path))


def test_a_late_shard_may_have_its_own_dialect_and_order_of_columns(write, large):
    for n in range(20):
        text = "a,b\n" + "1,2\n" * 2000 if n != 1 else "Title\r\n\r\nb;a\r\n" + "2;1\r\n" * 2000
        folder = write(text, f"{n:02}.csv").parent
    assert list(fb.read_csv(folder)) == [{"a": 1, "b": 2}] * 40_000


def numbered(rows):
    return ("n,a\n" + "".join(f"{n},{n * 7919 % 10007}\n" for n in range(rows))).encode()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3000, 1_000_000])
@pytest.mark.parametrize("form", ["no ranges", "gzip", "gzip without ranges", "inflated"])
def test_a_server_that_ignores_ranges_or_stores_gzip_gives_the_rows_in_one_download(
    serve, form, rows
):
    data = numbered(rows)
    packed, sent = gzip.compress(data, 1), []

    def answer(request):
        body, status, headers = data, 200, {"ETag": '"1"'}
        if form.startswith("gzip"):
            body, headers = packed, headers | {"Content-Encoding": "gzip"}
        if form == "inflated":  # As Google Cloud Storage serves it unless gzip is accepted.
            headers |= {"Content-Length": None, "x-goog-stored-content-encoding": "gzip"}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if form == "gzip" and wanted:
            start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(body))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            body, status = body[start:stop], 206
        request.reply(body, status, headers)
        sent.append(len(body) * (request.command == "GET"))

    dataset = fb.read_csv(serve(answer) + "/a.csv")
    with fb.Loader(dataset, 50_000, output="numpy") as loader:
        assert [n for batch in loader for n in batch["n"].tolist()] == list(range(rows))
    assert sum(sent) <= (1.2 if form == "gzip" else 2) * len(packed if "gzip" in form else data)


@pytest.mark.parametrize("cache_limit", ["1GB", "1KB"])
def test_a_multiline_file_is_scanned_for_its_cuts_once(store, large, monkeypatch, cache_limit):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", cache_limit)
    data = "n,a\n" + "".join(f'{n},"{"word " * 9}\n{"more " * 9}"\n' for n in range(2000))
    (store.root / "data").mkdir()
    (store.root / "data" / "a.csv").write_text(data)
    store.set(latency_ms=20)
    dataset = fb.read_csv("s3://data", multiline=True)
    with fb.Loader(dataset, 500, shuffle=True, num_workers=0, output="numpy") as loader:
        assert sorted(n for batch in loader for n in batch["n"].tolist()) == list(range(2000))
    assert store.count("bytes") < 2.5 * len(data)
