"""The code in the pages on images and archives runs."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from pyarrow import parquet

from tests.decoders.pictures import encode, photo
from tests.servers import write
from tests.storage.archives.packing import pack

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "shape"),
    [
        ("images.md", "[8, 3, 224, 224]"),
        ("archives.md", "[8, 3, 224, 224]"),
        ("guides/slides.md", "[2, 3, 512, 512]"),
    ],
)
def test_a_pages_code_runs(store, monkeypatch, capsys, page, shape):
    (folder := store.root / "lab").mkdir()
    monkeypatch.chdir(folder)
    jpeg, png = encode(photo(), "JPEG"), encode(photo())
    pets = {f"{a}/{b}/{n}.jpg": jpeg for a in ("train", "test") for b in "xy" for n in range(4)}
    write(folder / "pets", pets)
    pack(folder / "pets.zip", pets)
    for number in range(4):
        members = {f"{n}.{k}": v for n in range(2) for k, v in (("jpg", jpeg), ("cls", "1"))}
        pack(folder / f"pets-{number:03}.tar", members)
    for name in "xy":
        (folder / "slides" / name).mkdir(parents=True)
        tifffile.imwrite(folder / "slides" / name / "0.tif", photo(600, 600), tile=(256, 256))
    (folder / "segments").mkdir()
    parquet.write_table(pa.table({"image": [png], "mask": [png]}), "segments/0.parquet")
    np.savez("cifar.npz", image=np.zeros((4, 32, 32, 3), np.uint8), label=range(4))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S):
        exec(code, names)
        for name in names.keys() & {"train", "test", "pairs", "cifar"}:
            assert names[name][0]
    assert shape in capsys.readouterr().out
