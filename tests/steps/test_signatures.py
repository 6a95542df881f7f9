"""The text that names the entries of `cache()`. If it changes, users' caches are filled again."""

import forebay as fb
from forebay.steps.cached import Cached
from forebay.steps.signatures import describe

PINNED = [
    ("Select", [["'a'", "'b'"]]),
    ("Stack", [[("x", ["'a'"])]]),
    ("Map", ["a function", "3", "a function"]),
    ("MapBatches", ["a function", "4", "a function"]),
    (
        "Decode",
        "[('b', '[Options(mode=\\'RGB\\', exif=True, max_pixels=500000000, resizes=True), ["
        "\"Resize(size=3, flip=False, interpolation=\\'bilinear\\')\", \\'CenterCrop(size=(2, "
        "3), flip=False)\\']]')]",
    ),
    ("Cached", "2e311ec0f776f475592da89447290747"),
]


def test_steps_and_transforms_keep_their_stored_names():
    rows = fb.from_sequence([{"a": 1, "b": 2}])
    dataset = rows.select("a", "b").stack(x=["a"]).map(dict).map_batches(dict)
    dataset = dataset.decode(b=[fb.Resize(3), fb.CenterCrop((2, 3))])
    assert describe([*dataset._steps, Cached([])]) == PINNED
