"""Workers import what the user's function needs, and the rest of a library when it is wanted."""

import sys

import pytest

import forebay as fb
from tests.data import finish, start

REPORT = """
from torchvision.transforms import CenterCrop

crop = CenterCrop(2)

def imported(sample):
    crop.size
    before = "torchvision.models" in sys.modules
    {later}
    return int(before), int("torchvision.models" in sys.modules)

(batch,) = fb.Loader(fb.from_sequence([0]).map(imported), 1, num_workers=1, output="numpy")
print(*(int(each[0]) for each in batch))
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="each worker imports for itself there")
@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("pass", "0 0"),
        ("from torchvision.transforms import v2; v2.Resize(3)", "0 1"),
        ("import torchvision; assert torchvision.ops.nms and torchvision.__version__", "0 1"),
    ],
)
def test_torchvisions_models_are_imported_only_when_more_than_transforms_is_used(later, expected):
    assert finish(start(REPORT.format(later=later)))[0].strip() == expected


def test_a_function_that_needs_no_torch_has_a_worker_without_it():
    import torch  # noqa: F401

    dataset = fb.from_sequence([0]).map(lambda _: "torch" in sys.modules)
    assert [batch.tolist() for batch in fb.Loader(dataset, 1, num_workers=1)] == [[False]]
