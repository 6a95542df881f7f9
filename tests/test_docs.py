import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forebay as fb
from tests.data import finish, photos, start

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.S))


def test_the_readmes_example_trains_from_a_bucket(store):
    import torch

    photos(store.root / "pets" / "train", 6)
    code, shapes = code_of("README.md"), []
    if not torch.cuda.is_available():
        code = code.replace('"cuda"', '"cpu"')
    exec(code, {"train_step": lambda images, labels: shapes.append((*images.shape, *labels.shape))})
    assert shapes == [(6, 3, 224, 224, 6)] * 90


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "pets" / "train")
    photos(tmp_path / "pets" / "validation", 6)
    (tmp_path / "visits").mkdir()
    pq.write_table(pa.table({"age": range(90), "patient": range(90)}), "visits/all.parquet")
    pages = ["loader", "choosing", "moving", "diagnosis", "order", "cache"]
    printed, _ = finish(start("\n".join(code_of(f"docs/{page}.md") for page in pages)))
    assert "3 batches" in printed or "1 batch" in printed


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
