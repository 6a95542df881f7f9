"""A spreadsheet's row of totals is never taken for a sample in silence."""

import gzip

import pytest

import forebay as fb

pytestmark = pytest.mark.filterwarnings("error")


def column(dataset, name="sold"):
    return [row[name] for row in dataset]


@pytest.mark.parametrize(
    "text",
    [
        "shop,sold,kg\nA,3,1.5\nB,4,2.5\nTotal,7,4.0\n",
        'shop,sold,price\r\nA,3,1.5\r\nB,4,2.5\r\n,,\r\n"GRAND TOTAL:",7,2.0\r\n,,\r\n',
        "id;shop;sold;kg\n1;A;3;1,33\n2;B;4;1,33\n;Summe;7;2,67",
        "year,sold\n2023,3\n2024,4\nTotal,7\n",
        "shop,sold\nA,3\nB,4\n合計,7\n",
        "shop,sold,kg\nA,3,1.5\nB,4,2.5\n,7,4.0\n",
    ],
)
def test_a_row_of_totals_is_an_error_until_totals_decides(write, text):
    path = write(text)
    with pytest.raises(fb.FormatError, match=r"last row of .*data\.csv.*7.*totals="):
        list(fb.read_csv(path, columns=["sold"]))
    assert column(fb.read_csv(path, totals="drop")) == [3, 4]
    assert column(fb.read_csv(path, columns=["sold"], totals="keep")) == [3, 4, 7]


@pytest.mark.parametrize("totals", [None, "drop"])
@pytest.mark.parametrize(
    "text",
    [
        "firm,sold\nShell,3\nEni,4\nTotal,5\n",
        "firm,sold\nA,1\nB,2\nC,3\n",
        "firm,sold\nA,0\nB,0\nTotal,0\n",
        "firm,sold,kg\nA,1,5\nB,2,5\n,3,6\n",
        'note,sold\nA,1\nB,2\n"see\nTotal,3",9\n',
    ],
)
def test_a_last_row_that_is_no_total_is_a_sample(write, text, totals):
    assert len(list(fb.read_csv(write(text), totals=totals))) == 3


@pytest.mark.parametrize("name", ["big.csv", "big.csv.gz"])
def test_totals_are_found_at_the_end_of_a_large_file(write, large, name):
    rows = "".join(f"shop{number},{number}\n" for number in range(3000))
    text = f"shop,sold\n{rows}Total,{sum(range(3000))}\n".encode()
    path = write(gzip.compress(text) if name.endswith(".gz") else text, name)
    assert len(list(fb.read_csv(path, totals="keep"))) == 3001  # Its blocks are now in the cache.
    with pytest.raises(fb.FormatError, match=r"big\.csv.*Total,4498500.*totals="):
        list(fb.read_csv(path))
    dataset = fb.read_csv(path, totals="drop")
    assert len(dataset) == 3000 and column(dataset) == list(range(3000))


def test_only_the_shards_that_have_totals_lose_a_row(write):
    write("shop,sold\nA,1\nB,2\nTotal,3\n", "a.csv")
    folder = write("shop,sold\nC,4\nD,5\n", "b.csv").parent
    assert column(fb.read_csv(folder, totals="drop")) == [1, 2, 4, 5]


def test_an_unknown_value_of_totals_is_refused(write):
    with pytest.raises(fb.ForebayError, match='totals= must be "drop" or "keep"'):
        fb.read_csv(write("a\n1\n"), totals=True)


def test_totals_with_no_label_are_dropped_from_a_large_file(write, large):
    rows = "".join(f"shop{number},{number},{2 * number}\n" for number in range(3000))
    path = write(f"shop,sold,kg\n{rows},{sum(range(3000))},{2 * sum(range(3000))}\n")
    assert column(fb.read_csv(path, totals="drop")) == list(range(3000))
