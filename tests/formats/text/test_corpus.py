import bz2
import csv
import gzip
import io
import json
import re

import numpy as np
import pytest

import forebay as fb
from tests.corpus import CORPUS

EXPECTED = CORPUS / "expected.json"
ENTRIES = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}


def names(kind):
    return [name for name, entry in ENTRIES.items() if entry["kind"] == kind]


def text_of(path, entry):
    unpack = {"gz": gzip.decompress, "bz2": bz2.decompress}.get(entry.get("compression"), bytes)
    return unpack(path.read_bytes()).decode(entry.get("encoding", "utf-8"))


def is_spelled(value, cell):
    if isinstance(value, str):
        return value == cell
    if value is None or value != value:
        return not cell.strip()
    if isinstance(value, np.datetime64):
        return value == np.datetime64(re.sub(r"\b(\d)\b", r"0\1", cell.replace("/", "-")))
    return value == (cell.lower() == "true" if isinstance(value, bool) else type(value)(cell))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | np.ndarray) else value


@pytest.mark.slow
@pytest.mark.parametrize("name", names("csv"))
def test_a_csv_file_reads_as_python_reads_it_or_is_refused_by_name(corpus, name):
    entry, path, options = ENTRIES[name], corpus / name, {}
    if entry["encoding"] == "latin-1":
        with pytest.raises(fb.FormatError, match=rf"{path.name}.*encoding="):
            list(fb.read_csv(path))
        options["encoding"] = "latin-1"
    repeated = len(set(entry["columns"])) < len(entry["columns"])
    if repeated or entry["ragged_rows"]:
        cause = "repeated" if repeated else "ragged"
        with pytest.raises(fb.FormatError, match=rf"{path.name}.*{cause}"):
            list(fb.read_csv(path))
        return
    dataset = fb.read_csv(path, **options)
    text = io.StringIO(text_of(path, entry), newline="")
    _, *cells = filter(None, csv.reader(text, delimiter=entry["delimiter"]))
    assert (dataset.columns, len(dataset)) == (entry["columns"], entry["rows"])
    for sample, row in zip(dataset, cells, strict=True):
        assert all(map(is_spelled, sample.values(), row)), (sample, row)
    if "records" in entry:
        as_text = fb.read_csv(path, types=dict.fromkeys(entry["columns"], str))
        assert list(as_text) == entry["records"]


@pytest.mark.parametrize("name", names("jsonl"))
def test_a_jsonl_file_reads_as_python_reads_it(corpus, name):
    entry, dataset = ENTRIES[name], fb.read_jsonl(corpus / name)
    lines = text_of(corpus / name, entry).strip().split("\n")
    assert (dataset.columns, len(dataset)) == (entry["columns"], entry["rows"])
    assert plain(list(dataset)) == list(map(json.loads, lines))
