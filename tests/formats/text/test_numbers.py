"""Numbers are exactly those that Python reads from the same text."""

import random

import numpy as np
import pytest

import forebay as fb


def digits(rng, most):
    return "".join(rng.choices("0123456789", k=rng.randint(0, most)))


def whole(rng, most=17):
    return rng.choice(["", "-"]) + (digits(rng, most).lstrip("0") or "0")


def decimal(rng):
    if rng.random() < 0.1:
        return rng.choice(
            ["", "NA", "nan", "-inf", "1e-05", "+2.5", " 7 ", "-0", ".5", "-.5", "5."]
        )
    return whole(rng, 10) + rng.choice(["", "." + digits(rng, 12)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("delimiter", "mark", "quote", "end"),
    [(",", ".", "", "\n"), (";", ",", "", "\r\n"), (",", ".", '"', "\n"), ("\t", ".", "", "\r")],
)
def test_every_spelling_of_a_number_gives_the_same_bits_as_in_python(
    write, delimiter, mark, quote, end
):
    rng = random.Random(delimiter + quote)
    rows = [[decimal(rng), whole(rng), "text", decimal(rng), whole(rng, 2)] for _ in range(20_000)]

    def saved(cell):
        around = rng.choice(["", quote])
        return around + cell.replace(".", mark) + around

    text = end.join(delimiter.join(map(saved, row)) for row in [list("abcde"), *rows])
    with fb.Loader(fb.read_csv(write(text)), len(rows), output="numpy") as loader:
        (batch,) = loader
    a, b, _, d, e = zip(*rows, strict=True)
    for name, cells in (("a", a), ("d", d)):
        expected = np.array([float("nan" if cell in ("", "NA") else cell) for cell in cells])
        assert batch[name].tobytes() == expected.tobytes()
    assert [batch["b"].tolist(), batch["e"].tolist()] == [list(map(int, b)), list(map(int, e))]


@pytest.mark.parametrize("given", [int, float])
@pytest.mark.parametrize(
    "cell",
    [
        *("-", ".", "-.", "--1", "1-", "1-2", "1.2.3", "1..2", "1:2", "1/2", "1 2", "12é", '5"'),
        *("1.234567.8", "12345678-9", "123456789x", "1234567.8.9", "12345678..9"),
    ],
)
def test_what_only_looks_like_a_number_is_an_error(write, given, cell):
    with pytest.raises(fb.FormatError, match="in column 'b'"):
        list(fb.read_csv(write(f"a,b\n1,2\n3,{cell}\n"), types={"b": given}))


def test_a_short_row_beside_a_long_one_is_still_ragged(write, large):
    for n in range(20):
        rows = "1,2,3\n" * 100 + "1,2\n3,4,5,6\n" * (n == 1)
        folder = write("a,b,c\n" + rows, f"{n:02}.csv").parent
    with pytest.raises(fb.FormatError, match=r"01\.csv has ragged rows"):
        list(fb.read_csv(folder))
