"""The example for huge images trains, on slides of its own and on a bucket."""

import runpy
import sys
from pathlib import Path

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "slides.py")


def losses(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
    runpy.run_path(EXAMPLE, run_name="__main__")
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def test_with_no_source_it_makes_slides_and_the_loss_falls(monkeypatch, capsys):
    found = losses(monkeypatch, capsys)
    assert len(found) == 8 and found[-1] < found[0] / 2


def test_it_trains_on_a_bucket_without_fetching_it(monkeypatch, capsys, store):
    (store.root / "lab").mkdir()
    runpy.run_path(EXAMPLE)["make_slides"](store.root / "lab")
    assert len(losses(monkeypatch, capsys, "s3://lab", "--size", "16", "--epochs", "1")) == 1
    assert 0 < store.count("bytes") < 0.8 * 8 * 1024 * 1024 * 3
