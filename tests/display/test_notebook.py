import base64
import io
import random
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import forebay as fb
from tests.cli.data import COLOURS, photos, shards, tables
from tests.servers import write

BLUE, RED = COLOURS.values()


class Page(HTMLParser):
    def __init__(self, dataset):
        super().__init__()
        self.tags, self.texts, self.pictures = set(), [], []
        self.feed(dataset._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.pictures.append(Image.open(io.BytesIO(data)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_dataset_shows_its_first_samples_with_thumbnails(tmp_path):
    page = Page(fb.read_images(photos(tmp_path, blue=3, red=4)))
    assert [picture.getpixel((5, 5)) for picture in page.pictures] == [BLUE] * 3 + [RED] * 2
    assert {"red/001.png", "1 (red)", "7 samples. 2 classes: blue, red"} <= set(page.texts)


def test_images_that_are_still_bytes_get_thumbnails(tmp_path):
    page = Page(fb.read_webdataset(shards(tmp_path)))
    assert [picture.size for picture in page.pictures] == [(96, 72)] * 5


def test_a_users_text_stays_text(tmp_path):
    text = "<b>&amp;'"
    write(tmp_path, {f"{text}/{text}.csv": f"{text},n\n<script>x</script>,1\n"})
    page = Page(fb.read_csv(tmp_path, labels="folder"))
    assert {text, "<script>x</script>", f"0 ({text})"} <= set(page.texts)
    assert not {"b", "script"} & page.tags


def test_a_bad_sample_or_function_is_shown_and_not_raised(tmp_path):
    write(photos(tmp_path), {"blue/001.png": "<i>"})
    page = Page(fb.read_images(tmp_path))
    assert len(page.pictures) == 4
    assert any("blue/001.png" in text for text in page.texts)
    assert "i" not in page.tags
    assert "division" in "".join(Page(fb.read_images(tmp_path).map(lambda _: 1 / 0)).texts)
    assert "found no file" in "".join(Page(fb.read_images(tmp_path / "missing")).texts)


def test_showing_a_dataset_runs_no_filter_and_draws_no_random_number(tmp_path):
    dataset, seen = fb.read_csv(tables(tmp_path, "csv")), []
    kept = dataset.filter(lambda row: seen.append(row) or row["id"] > 200)
    assert "table" not in Page(kept).tags
    assert not seen
    assert len(kept) == 99
    state = random.getstate()
    assert "201" in Page(kept.map(lambda row: (row["id"], random.random()))).texts
    assert random.getstate() == state


def colours(image):
    """At the middle of each cell, row by row."""
    rows = round(image.height / 149)
    across, down = range(70, image.width, 134), range(70, image.height, image.height // rows)
    return [[image.getpixel((x, y)) for x in across] for y in down]


def test_a_batch_is_drawn_as_a_grid_in_its_order(tmp_path):
    dataset = fb.read_images(photos(tmp_path, blue=9, red=7))
    with fb.Loader(dataset, 16, shuffle=True, output="numpy", num_workers=0) as loader:
        batch = next(iter(loader))
    expected = [(BLUE, RED)[label] for label in batch["label"]]
    plain, named = fb.grid(batch), fb.grid(batch, classes=dataset.classes)
    assert colours(plain) == colours(named) == [expected[:8], expected[8:]]
    assert plain != named


def test_a_per_label_batch_has_a_row_for_each_label(tmp_path):
    dataset, sampler = fb.read_images(photos(tmp_path)), fb.PerLabel(3)
    with fb.Loader(dataset, 2, sampler=sampler, output="numpy", num_workers=0) as loader:
        assert sorted(colours(fb.grid(next(iter(loader))))) == [[BLUE] * 3, [RED] * 3]


def test_a_grid_takes_normalised_tensors_pairs_and_files(tmp_path):
    import torch

    images = torch.full((2, 3, 16, 16), -2.0, dtype=torch.bfloat16)
    images[0, 2] = images[1, 0] = 2
    images.requires_grad_()
    files = [path.read_bytes() for path in sorted(photos(tmp_path, 1, 1).rglob("*.png"))]
    for batch in (images, [images, torch.tensor([0, 1])], list(images), {"jpg": files}):
        assert colours(fb.grid(batch)) == [[BLUE, RED]]


def test_a_grid_of_a_batch_with_no_images_says_so():
    with pytest.raises(fb.ForebayError, match="no images"):
        fb.grid({"x": np.zeros((4, 20)), "name": ["a"] * 4})
    with pytest.raises(fb.ForebayError, match="no column 'y'"):
        fb.grid({"x": np.zeros((4, 20))}, "y")
