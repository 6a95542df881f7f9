"""The kernel reads a CSV file's numbers exactly, or leaves them to the parser without it."""

import math
import random
import struct
from decimal import Decimal

import numpy as np
import pytest

import forebay as fb
from forebay.kernel.jobs import FLOAT, INTEGER, copy_ranges, gather_records, parse_numbers
from tests.data import loader

ODD_CELLS = [
    *("", "NA", "nan", "NaN", "inf", "007", "-01", "+49301234567", "+1", "0x1f", "1.", ".5", " 7"),
    *("1e5", "1E-400", "1e", "--1", "-", "-0", "1_0", "1.0", '"12"', '""', '"1""2"', '"3" ', "a"),
    *("1234567890123456", "9223372036854775807", "9223372036854775808", "1,5", '"1,5"', "\uff11"),
]


def parsed(cells, kind):
    out = np.empty((len(cells), 1), np.uint64)
    text = "".join(f"{cell}\n" for cell in cells).encode()
    fields = np.array([[kind, 0]], np.intc)
    found = parse_numbers(text, (",", ".", '"'), fields, b"NA\n", out)
    return None if found is None else out.view("f8" if kind == FLOAT else "i8")[:, 0]


def hard_float(rng):
    """As programs print them, or within a digit of halfway between two doubles."""
    value = rng.choice([-1, 1]) * rng.uniform(1, 10) * 10.0 ** rng.randint(-30, 14)
    halfway = (Decimal(value) + Decimal(math.nextafter(value, 0))) / 2
    tie = Decimal(2**52 + rng.getrandbits(52)) + Decimal("0.5")
    forms = [repr(value), f"{value:.18e}", f"{value:.6f}", f"{value:.25f}", f"{value * 1e200:.9e}"]
    return rng.choice([*forms, f"{halfway:.{rng.randint(15, 24)}e}", str(tie)])


def test_every_float_is_the_nearest_double():
    rng = random.Random(0)
    cells = [hard_float(rng) for _ in range(100_000)]
    assert parsed(cells, FLOAT).tobytes() == struct.pack(f"{len(cells)}d", *map(float, cells))


@pytest.mark.parametrize("cell", ["007", "-01", "+49", "0x1f", "1" * 19, "1e", "1 ", "1,2", "N"])
@pytest.mark.parametrize("kind", [INTEGER, FLOAT])
def test_a_code_or_a_ragged_row_is_refused(cell, kind):
    assert parsed(["1", "-20", '"3"'], kind).tolist() == [1, -20, 3]
    assert parsed(["1", cell], kind) is None


def outcome(path, cache, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(cache))
    try:
        with loader(fb.read_csv(path, fill_null={"n": -7}), 100_000) as batches:
            return {
                name: repr(np.asarray(values).tolist())
                for name, values in next(iter(batches)).items()
            }
    except fb.ForebayError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("with_text", [False, True])
@pytest.mark.parametrize("column", [0, 1])
def test_an_odd_cell_gives_the_same_result_as_without_the_kernel(
    tmp_path, monkeypatch, column, with_text
):
    monkeypatch.setattr("forebay.formats.text.sample.SMALL_BYTES", 0)  # The sample misses the cell.
    monkeypatch.setattr("forebay.formats.text.sample.LEAST", 64)
    monkeypatch.setattr("forebay.formats.text.sample.ROWS", 1)
    results = set()
    for number, cell in enumerate(ODD_CELLS):
        rows = [[str(n), f"{n}.25", '"a ""b"", c"'][: 2 + with_text] for n in range(2000)]
        rows[1234][column] = cell
        path = tmp_path / f"{number}.csv"
        path.write_text("\r\n".join(map(",".join, [["n", "x", "t"][: 2 + with_text], *rows])))
        monkeypatch.setenv("FOREBAY_KERNEL", "1")
        ours = outcome(path, tmp_path / "with", monkeypatch)
        monkeypatch.setenv("FOREBAY_KERNEL", "0")
        assert ours == outcome(path, tmp_path / "without", monkeypatch), cell
        results.add(type(ours))
    assert results == {dict, str}


def test_copies_are_exact_and_stay_within_their_source():
    source = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
    starts = np.array([4000, 0, 17, 17, 4999])
    for size in (1, 4, 8, 1000):
        expected = b"".join(source[at : at + size].tobytes() for at in starts[:4])
        assert gather_records(source, starts[:4], size).tobytes() == expected
    assert gather_records(source, starts, 2) is None
    assert gather_records(source, np.array([-1]), 1) is None
    stops = starts + np.array([1000, 0, 1, 700, 1])
    assert copy_ranges(source, starts, stops) == [
        bytes(source[a:b]) for a, b in zip(starts, stops, strict=True)
    ]
    with pytest.raises(ValueError, match="wrong size"):
        copy_ranges(source, starts, stops + 1)
