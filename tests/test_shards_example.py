"""The example for CSV shards trains, on shards of its own and on a bucket."""

import runpy
import sys
from pathlib import Path

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "shards.py")


def losses(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
    runpy.run_path(EXAMPLE, run_name="__main__")
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def test_it_learns_the_same_from_its_own_shards_and_from_a_bucket(monkeypatch, capsys, store):
    found = losses(monkeypatch, capsys)
    assert len(found) == 3 and found[-1] < found[0] / 4
    (bucket := store.root / "logs").mkdir()
    runpy.run_path(EXAMPLE)["make_shards"](bucket)
    assert losses(monkeypatch, capsys, "gs://logs") == found
    assert store.count("bytes") == sum(path.stat().st_size for path in bucket.iterdir())
