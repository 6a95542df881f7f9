"""What the user changes between two loops holds from the second one's first batch."""

import importlib
import sys
import textwrap
from typing import NamedTuple

import numpy as np
import pytest

import forebay as fb
from tests.data import epoch, finish, flat, loader, start


class Scale:
    factor = 1

    def __call__(self, number):
        return number * self.factor


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Imports a module of the user's that workers can import too."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def module(name, code):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield module
    for name in names:
        del sys.modules[name]


@pytest.mark.parametrize("workers", [0, 2])
def test_attributes_closures_arrays_and_collate_fn_change_from_the_next_loop(workers):
    table = np.zeros(20_000, np.int64)
    scale = Scale()
    offset = 0
    sign = {"value": 1}
    ds = fb.from_sequence(range(8)).map(scale).map(lambda n: n + offset + table[-1])

    def collate(numbers):
        return np.array(numbers) * sign["value"]

    with loader(ds, 2, num_workers=workers, collate_fn=collate) as batches:
        assert flat(epoch(batches)) == list(range(8))
        scale.factor = 2
        assert flat(epoch(batches)) == [2 * n for n in range(8)]
        offset = 100
        assert flat(epoch(batches)) == [2 * n + 100 for n in range(8)]
        table[-1] = 1000
        assert flat(epoch(batches)) == [2 * n + 1100 for n in range(8)]
        sign["value"] = -1
        assert flat(epoch(batches)) == [-2 * n - 1100 for n in range(8)]


def test_variables_of_imported_modules_and_classes_reach_the_workers(project):
    config = project("run_config", "SHIFT = 0\nSTRIDE = 1")
    steps = project(
        "run_steps",
        """
        import threading
        import run_config

        FACTOR = 1
        UNSET = object()
        LOCK = threading.Lock()

        class Base:
            sign = 1

        class Numbers(Base):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return scaled(index) * self.sign

        def scaled(number, factor=UNSET):
            from run_config import STRIDE

            with LOCK:
                return number * STRIDE * (FACTOR if factor is UNSET else factor) + run_config.SHIFT
        """,
    )
    steps.FACTOR = 2
    with loader(steps.Numbers(), num_workers=1) as batches:
        assert epoch(batches) == [[0, 2, 4, 6]]
        steps.FACTOR = 3
        assert epoch(batches) == [[0, 3, 6, 9]]
        config.SHIFT = 10
        assert epoch(batches) == [[10, 13, 16, 19]]
        steps.Base.sign = -1
        assert epoch(batches) == [[-10, -13, -16, -19]]
        config.STRIDE = 2
        assert epoch(batches) == [[-10, -16, -22, -28]]


def test_one_changed_item_in_a_long_list_is_seen():
    rows = [{"label": 0} for _ in range(2000)]
    with loader(rows, 2000, num_workers=1) as batches:
        assert sum(flat(epoch(batches, "label"))) == 0
        rows[1234]["label"] = 7
        assert sum(flat(epoch(batches, "label"))) == 7


def test_a_scripts_globals_and_a_transforms_attributes_reach_the_workers():
    code = """
        import numpy as np
        class Shrink:
            size = 8
            def __call__(self, image): return image.resize((self.size, self.size))
        shrink = Shrink()
        extra = 0
        ds = fb.from_sequence([{"image": np.zeros((3, 16, 16), np.uint8)}]).decode(image=shrink)
        ds = ds.map(lambda sample: sample["image"].shape[1] + extra)
        batches = fb.Loader(ds, 1, output="numpy", num_workers=1)
        print(*batches)
        Shrink.size = 4
        print(*batches)
        extra = 100
        print(*batches)
    """
    assert finish(start(code))[0].split() == ["[8]", "[4]", "[104]"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sequence_may_grow_and_shrink(workers):
    numbers = [0, 1, 2]
    ds = fb.concat([numbers, [100]])
    with loader(ds, 2, shuffle=True, num_workers=workers) as batches:
        assert sorted(flat(epoch(batches))) == [0, 1, 2, 100]
        numbers += [3, 4]
        assert len(batches) == 3
        assert sorted(flat(epoch(batches))) == [0, 1, 2, 3, 4, 100]
        del numbers[1:]
        assert sorted(flat(epoch(batches))) == [0, 100]


def test_an_unchanged_dataset_is_sent_once_and_no_batch_is_made_twice():
    class Sample(NamedTuple):
        calls_before: int

    calls = []  # The worker's copy grows, and would be empty again if it were sent again.
    ds = fb.from_sequence([Scale()] * 8).map(lambda _: calls.append(1) or Sample(len(calls) - 1))
    with loader(ds, num_workers=1) as batches:
        assert flat(flat(epoch(batches, 0) for _ in range(3))) == list(range(24))


def test_a_file_that_the_dataset_opens_on_first_use_stays_behind(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(4)))

    class Lazy:
        def __init__(self):
            self.file = None
            self.offset = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.file = self.file or (tmp_path / "bytes").open("r+b")
            self.file.seek(index)
            return self.file.read(1)[0] + self.offset

    lazy = Lazy()
    with loader(lazy, num_workers=1) as batches:
        assert epoch(batches) == [[0, 1, 2, 3]]
        assert lazy[1] == 1
        with lazy.file:
            assert epoch(batches) == [[0, 1, 2, 3]]
            lazy.offset = 10
            assert epoch(batches) == [[10, 11, 12, 13]]
            assert lazy[1] == 11
