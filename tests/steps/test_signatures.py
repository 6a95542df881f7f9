"""The text that names the entries of `cache()`. If it changes, users' caches are filled again."""

import sys

import forebay as fb
from forebay.steps.cached import Cached
from forebay.steps.signatures import describe
from forebay.usercode.fingerprints import Fingerprint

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


def unchanged(sample):
    return sample


def test_renaming_a_private_class_renames_no_entry():
    rows = fb.from_sequence([{"a": 1, "b": 2}])
    resized = [fb.Resize(3), unchanged]
    parts = [
        rows.select("a").stack(x=["a"]).map_batches(unchanged).cache("inner"),
        rows.decode(a=resized, b=resized),
        rows.decode(b=unchanged).select("a"),
    ]
    datasets = [*parts, fb.concat(parts), rows.map(unchanged).split(0.5, 0.5, by="a")[0]]

    def names():
        steps = [dataset.cache("v1")._plan().steps[0] for dataset in datasets]
        return [(step.signature, Fingerprint().of(step._steps)) for step in steps]

    before = names()
    modules = [module for name, module in sys.modules.items() if name.startswith("forebay.")]
    classes = {
        kind: (kind.__name__, kind.__qualname__, kind.__module__)
        for module in modules
        for name, kind in vars(module).items()
        if isinstance(kind, type) and kind.__module__ == module.__name__ and name not in fb.__all__
    }
    try:
        for kind in classes:
            kind.__name__ = kind.__qualname__ = "Renamed"
            kind.__module__ = "forebay._errors"
        assert names() == before
    finally:
        for kind, own in classes.items():
            kind.__name__, kind.__qualname__, kind.__module__ = own
