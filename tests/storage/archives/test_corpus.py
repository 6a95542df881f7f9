"""Public archives read as their known answers say."""

import json
import tarfile
import zipfile
from collections import Counter

import pytest

import forebay as fb
from tests.corpus import CORPUS

ANSWERS = CORPUS / "expected.json"
EXPECTED = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}


def names(kind):
    return [name for name, answer in EXPECTED.items() if answer["kind"] == kind]


@pytest.mark.parametrize("name", names("zip"))
def test_a_public_zip_gives_its_members(corpus, name):
    sizes = {path: n for path, n in EXPECTED[name]["members"].items() if "/." not in path}
    found = {sample["path"]: sample["bytes"] for sample in fb.read_files(corpus / name)}
    assert {path: len(data) for path, data in found.items()} == sizes
    with zipfile.ZipFile(corpus / name) as archive:
        assert found == {path: archive.read(path) for path in sizes}


@pytest.mark.parametrize("name", names("tar"))
def test_a_public_tar_gives_its_samples_and_its_members(corpus, name):
    expected, samples = EXPECTED[name], list(fb.read_webdataset(corpus / name))
    assert [sample.pop("__key__") for sample in samples] == expected["keys"]
    assert Counter(field for sample in samples for field in sample) == expected["fields"]
    with tarfile.open(corpus / name) as archive:
        members = {one.name: archive.extractfile(one).read() for one in archive if one.isfile()}
    assert {one["path"]: one["bytes"] for one in fb.read_files(corpus / name)} == members


def test_a_folder_in_a_zip_may_be_named_like_one(corpus):
    beans = fb.read_images(corpus / "other/zip/beans/dummy_data.zip/dummy_data/train.zip")
    assert beans.classes == ["angular_leaf_spot", "bean_rust", "healthy"]
    assert [sample["label"] for sample in beans] == [0, 0, 1, 1, 2, 2]
