import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.data import finish, jpeg, photos, start
from tests.decoders.pictures import encode
from tests.formats.detection.layouts import coco
from tests.servers import write
from tests.steps.annotations.scenes import scene

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.S))


@pytest.mark.parametrize("prefix", ["", "s3://"])
def test_the_readmes_example_runs(store, monkeypatch, capsys, prefix):
    photos(store.root / "pets" / "train", 6)
    monkeypatch.chdir(store.root)
    exec(code_of("README.md").replace('"pets/train"', f'"{prefix}pets/train"'), {})
    assert capsys.readouterr().out == "torch.Size([6, 3, 224, 224]) torch.Size([6])\n" * 3


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "pets" / "train")
    photos(tmp_path / "pets" / "validation", 6)
    (tmp_path / "visits").mkdir()
    pq.write_table(pa.table({"age": range(90), "patient": range(90)}), "visits/all.parquet")
    pages = ["loader", "choosing", "guides/moving", "guides/diagnosis", "order", "tables"]
    printed, _ = finish(start("\n".join(code_of(f"docs/{page}.md") for page in pages)))
    assert "3 batches" in printed or "1 batch" in printed


def test_the_tutorial_learns_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(40):
        stripes = np.indices((150, 160))[number % 2] // (4 + number % 5) % 2 * 255
        write(tmp_path / "pets/train", {f"{number % 2}/{number}.png": encode(stripes.astype("u1"))})
    code = "import torch\ntorch.manual_seed(0)\n" + code_of("docs/tutorial.md")
    code = code.replace("batch_size=32", "batch_size=8")
    finish(start(code.replace("EPOCHS = 8", "EPOCHS = 5")))
    straight = "\nalone = fb.Loader(train, 8, shuffle=True)\nfor _ in range(8): list(alone)"
    same = "\nprint(epochs_done, train_loader.state_dict() == alone.state_dict())"
    printed, _ = finish(start(code + straight + same))
    assert int(re.search(r"Accuracy: (\d+)%", printed)[1]) >= 80 and printed.endswith("5 True\n")
    assert "Fused for 'image': RandomResizedCrop, RandomHorizontalFlip, RandAugment" in printed


def test_the_recipes_run_and_the_tabular_model_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"b{n},{'ab'[n % 2]}\n" for n in range(20))
    write(tmp_path / "birds", {f"images/b{n}.jpg": jpeg(n) for n in range(20)})
    write(tmp_path / "birds", {"train.csv": f"id,species\n{rows}", "test.csv": "id\nb3\nb1\n"})
    image, mask = map(encode, scene(size=(160, 130)))
    write(tmp_path / "roads", {"images/a.png": image, "masks/a.png": mask})
    coco(tmp_path / "coco")
    rng = np.random.default_rng(0)
    loans = {"age": rng.integers(18, 80, 999), "income": rng.normal(5e4, 1e4, 999)}
    loans["city"] = rng.choice(["Oslo", "Lima"], 999)
    loans["repaid"] = loans["income"] + 2e4 * (loans["city"] == "Oslo") > 6e4
    loans["age"] = np.where(loans["age"] % 20, loans["age"], np.nan)
    pd.DataFrame(loans).to_csv("loans.csv", index=False)
    printed, _ = finish(start(code_of("docs/guides/recipes.md")))
    assert "['b3', 'b1']" in printed
    assert "[4, 8, 3, 96, 96]" in printed and (tmp_path / "boxes.png").exists()
    assert int(re.search(r"Accuracy: (\d+)%", printed)[1]) >= 90


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_code_uses_public_names(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    assert set(re.findall(r"\bfb\.(\w+)\(", text)) <= set(fb.__all__)


def test_every_page_and_public_name_can_be_found():
    readme, api = PAGES[0].read_text(), (PROJECT / "docs" / "api.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(PROJECT)})" not in readme] == []
    assert [name for name in fb.__all__ if not re.search(rf"[`.]{name}\b", api)] == []
