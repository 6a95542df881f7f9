import gzip
import re
from pathlib import Path

import numpy as np

DOCS = Path(__file__).parents[3] / "docs"
CLICKS = "user,day,age,price,label\n" + "007,01/02/2024,30,1.5,1\n8,02/02/2024,,2.5,0\n" * 512


def run(page, **names):
    exec(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1], names)
    return names


def test_the_code_in_the_manual_runs(write, tmp_path, monkeypatch, capsys):
    write(CLICKS, "clicks/a.csv")
    write(gzip.compress(b'{"id": 1, "messages": [{"role": "user"}]}\n'), "chats.jsonl.gz")
    monkeypatch.chdir(tmp_path)
    assert set(run("text-files.md")["batch"]["user"]) == {"007", "8"}
    assert capsys.readouterr().out.endswith("[{'role': 'user'}]\n")


def test_the_code_in_the_guide_runs(store):
    (folder := store.root / "logs" / "clicks").mkdir(parents=True)
    (folder / "a.csv").write_text(CLICKS.replace("01/02", "13/02"))
    steps = []
    run("guides/shards.md", train_step=lambda *batch: steps.append(list(map(np.shape, batch))))
    assert steps == [[(1024, 2), (1024,)]] * 3
