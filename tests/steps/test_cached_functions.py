"""`cache(name)` after users' functions: it sees each change, and refuses what is random."""

import argparse
import functools
import os
import random
import subprocess
import sys
import threading
import uuid

import albumentations
import numpy as np
import pytest
import torch

import forebay as fb

FACTOR = 1


def cached(function, count=4):
    return fb.from_sequence(range(count)).map(function).cache("v1")


def loaded(dataset, workers=0):
    with fb.Loader(dataset, 4, num_workers=workers, output="numpy") as loader:
        return [value for batch in loader for value in batch.tolist()]


def entries(cache_dir):
    """How many entries there are, in packs or alone. Each ends in a trailer with this mark."""
    return sum(path.read_bytes().count(b"forebay1") for path in cache_dir.glob("*/*/entries/*/*"))


class Scale:
    def __init__(self, factor):
        self.factor = factor
        self.lock = threading.Lock()

    def __call__(self, number):
        return number * self.factor


def by_class(value):
    class Base:
        factor = value

        @property
        def scale(self):
            return self.factor

    class Derived(Base):
        def __call__(self, number):
            return number * self.scale

    return Derived()


def by_source(factor):
    scope = {}
    exec(f"def helper(n): return n * (0, {factor})[n >= 0]\ndef f(n): return helper(n)", scope)
    return scope["f"]


def by_model(factor):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, factor)
    return torch.no_grad()(lambda n: model(torch.tensor([float(n)])).item())


def reading(make, read):
    def function_for(factor):
        value = make(factor)
        return lambda n: n * read(value)

    return function_for


def middle_of(values, factor):
    values[len(values) // 2 + 1] = factor
    return values


def prefilled(factor):
    memo = {"factor": factor}
    return lambda n: memo.setdefault(n, n * memo["factor"])


WAYS = {
    "attribute": Scale,
    "method": lambda factor: Scale(factor).__call__,
    "class": by_class,
    "helper": by_source,
    "model": by_model,
    "memo": prefilled,
    "partial": lambda factor: functools.partial(lambda n, by: n * by, by=factor),
    "keyword default": lambda factor: lambda n, *, by=factor: n * by,
    "lru_cache": lambda factor: functools.cache(lambda n: n * factor),
    "builtin method": lambda factor: {n: n * factor for n in range(4)}.get,
    "array": reading(lambda factor: middle_of(np.zeros(100_000), factor), np.sum),
    "tensor": reading(
        lambda factor: middle_of(torch.zeros(100_000, dtype=torch.bfloat16), factor),
        lambda tensor: tensor.sum().item(),
    ),
    "list": reading(lambda factor: middle_of([0] * 20_000, factor), sum),
    "set": reading(lambda factor: {0, factor}, max),
    "dataset": reading(lambda factor: fb.from_sequence([factor]), lambda dataset: dataset[0]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_function_is_known_by_the_values_that_it_reads(way, cache_dir):
    for factor in (2, 3, 2):
        assert list(cached(WAYS[way](factor))) == [n * factor for n in range(4)]
    assert entries(cache_dir) == 8


def test_a_change_after_cache_was_called_is_seen(monkeypatch):
    scale = Scale(1)
    table = np.ones(200_000)
    dataset = cached(lambda n: scale(n) * FACTOR * table[77] * int(os.environ.get("TIMES", 1)))
    with fb.Loader(dataset, 4, num_workers=0, output="numpy") as loader:

        def seen():
            return {list(dataset)[1], dataset[1], *(batch[1] for batch in loader)}

        assert seen() == {1}
        scale.factor = 2
        assert seen() == {2}
        monkeypatch.setitem(globals(), "FACTOR", 3)
        assert seen() == {6}
        monkeypatch.setenv("TIMES", "5")
        assert seen() == {30}
        table[77] = 7
        assert seen() == {210}


def test_a_users_module_is_read_wherever_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "scale_settings.py").write_text("FACTOR = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def scale(number):
        from scale_settings import FACTOR

        return number * FACTOR

    assert cached(scale)[1] == 2
    sys.modules["scale_settings"].FACTOR = 3
    assert cached(scale)[1] == 3
    del sys.modules["scale_settings"]


def test_settings_that_a_function_does_not_read_do_not_count(cache_dir):
    for rank in range(2):
        options = argparse.Namespace(factor=2, rank=rank)
        assert cached(lambda n: n * options.factor)[1] == 2  # noqa: B023
    assert entries(cache_dir) == 1


class Bookkeeper:
    def __init__(self):
        self.calls = 0
        self.log = []
        self.memo = {}
        self.table = None

    def __call__(self, number):
        self.calls += 1
        self.log.append(number)
        if self.table is None:
            self.table = np.arange(2000)
        if number not in self.memo:
            self.memo[number] = int(self.table[number])
        return self.memo[number]


@pytest.mark.parametrize("count", [4, 1100])
def test_a_function_is_the_same_after_it_has_run_and_in_workers(cache_dir, count):
    function = Bookkeeper()
    dataset = cached(function, count)
    assert loaded(dataset) == list(dataset) == list(range(count))
    assert function.calls == count
    function(0)
    for again in (dataset, cached(function, count), cached(Bookkeeper(), count)):
        assert loaded(again) == list(range(count))
    assert loaded(dataset, workers=1) == list(range(count))
    assert function.calls == count + 1
    assert entries(cache_dir) == count
    function.memo[0] = -1
    assert cached(function, count)[0] == -1


JOB = """
import abc, dataclasses, enum, logging, re, sys
import numpy as np, forebay as fb

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Scale(abc.ABC):
    words: set
    mode: Mode = Mode.FAST
    extra: list = dataclasses.field(default_factory=list)

    def __call__(self, number):
        global calls
        calls += 1
        log.debug("called")
        return number * len(self.words) + TABLE[0, 1] + ("a" in {"a", "b", "c"}) + WORD.groups

calls, log, WORD = int(sys.argv[1]), logging.getLogger("job"), re.compile("a")
TABLE = np.zeros((300, 300)).T
dataset = fb.from_sequence(range(4)).map(Scale({"x", "y", "z"})).cache("v1")
batches = list(fb.Loader(dataset, 4, output="numpy", num_workers=int(sys.argv[1])))
assert batches[0].tolist() == [1, 4, 7, 10]
"""


def test_a_scripts_function_is_the_same_in_other_processes_and_their_workers(cache_dir):
    for workers in "01":
        environment = os.environ | {"PYTHONHASHSEED": workers}
        subprocess.run([sys.executable, "-c", JOB, workers], env=environment, check=True)
    assert entries(cache_dir) == 4


def test_a_huge_captured_value_is_read_once():
    class Item:
        def __reduce__(self):
            os.write(writer, b".")
            return int, ()

    reader, writer = os.pipe()
    values = middle_of([0] * 20_000, Item())
    dataset = cached(lambda n: values[n], 16)
    assert list(dataset) == loaded(dataset) == [dataset[n] for n in range(16)] == [0] * 16
    os.close(writer)
    with open(reader, "rb") as looks:
        assert looks.read() == b"."


def augmenting(*transforms):
    compose = albumentations.Compose(list(transforms))
    return lambda n: compose(image=np.arange(48, dtype=np.uint8).reshape(4, 4, 3) + n)["image"]


RANDOM = {
    "python": lambda n: random.random(),
    "numpy": lambda n: np.random.rand() < 0.2,
    "torch": lambda n: torch.rand(2),
    "own": functools.partial(lambda generator, n: generator.random(), np.random.default_rng(0)),
    "one sample": lambda n: random.random() if n == 3 else 0.0,
    "new numpy generator": lambda n: np.random.default_rng().random(),
    "new python generator": lambda n: random.Random().random(),
    "uuid": lambda n: uuid.uuid4().hex,
    "rare flip": augmenting(albumentations.HorizontalFlip(p=0.002)),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_function_is_an_error_every_time(kind):
    for run in (list, loaded):
        with pytest.raises(fb.ForebayError, match=r"is random.*after cache\(\)"):
            run(cached(RANDOM[kind]))


def test_a_random_function_is_not_skipped_as_a_bad_sample():
    dataset = fb.from_sequence(range(4)).map_batches(lambda batch: np.random.rand(len(batch)))
    loader = fb.Loader(dataset.cache("v1"), 2, num_workers=1, output="numpy", on_error="skip")
    with loader, pytest.raises(fb.ForebayError, match="is random"):
        list(loader)


def seeds_itself(number):
    random.seed(number)
    return random.random()


FIXED = {
    "seeds itself": seeds_itself,
    "seeded generator": lambda n: np.random.default_rng(n).random(),
    "unused draw": lambda n: (random.random(), n)[1],
    "albumentations": augmenting(albumentations.Resize(2, 2), albumentations.Normalize()),
}


@pytest.mark.parametrize("kind", FIXED)
def test_draws_that_change_nothing_are_no_error(kind, cache_dir):
    results = [list(cached(FIXED[kind])) for _ in range(2)]
    assert entries(cache_dir) == 4
    assert np.array_equal(results, [list(map(FIXED[kind], range(4)))] * 2)
