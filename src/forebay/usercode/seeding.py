"""Seed every generator that a user's function can draw from, for each call of it."""

import importlib.abc
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from forebay._memo import Memo
from forebay.order.hashing import derive
from forebay.usercode.copies import own_copy
from forebay.usercode.generators import (
    GeneratorSearch,
    global_generators,
    seed,
    set_state,
    state_digest,
    state_of,
)

_LOW_WORDS = 64  # `_begin_low` sets this many words of the state. Each `random()` takes two.

_latest = 0  # The key with which the global generators were last seeded.


@dataclass
class Watch:
    """Notes whether the functions that are called under it draw from any generator."""

    # Whether to notice the system's entropy too, as in `default_rng()`. This slows Python down.
    entropy: bool = False
    # Whether Python's generators begin with draws near 0, which pass every `random() < p`.
    low_draws: bool = False
    drew: bool = False

    def call(self, function: Callable[[Any], Any], value: Any, generators: list[Any]) -> Any:
        if self.low_draws:
            for generator in generators:
                _begin_low(generator)
        before = list(map(state_digest, generators))
        had_torch = "torch" in sys.modules
        profiling = self.entropy and sys.getprofile() is None
        if profiling:
            sys.setprofile(self._note_entropy)
        try:
            result = function(value)
        finally:
            if profiling:
                sys.setprofile(None)
        imported_torch = not had_torch and "torch" in sys.modules  # Its generator went unwatched.
        self.drew |= imported_torch or before != list(map(state_digest, generators))
        return result

    def _note_entropy(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            self.drew |= called is os.urandom
        elif event == "call" and frame.f_code is random.Random.seed.__code__:
            self.drew |= frame.f_locals["a"] is None


watching: ContextVar[Watch | None] = ContextVar("watching", default=None)
_is_unseeded = ContextVar("is unseeded", default=False)
_one_call = Memo()


@contextmanager
def unseeded() -> Iterator[None]:
    """Meanwhile, leave the generators alone, so that a thread beside training can call functions.

    It is for functions that are known not to be random. Threads call them one at a time.
    """
    token = _is_unseeded.set(True)
    try:
        yield
    finally:
        _is_unseeded.reset(token)


class Seeded:
    """A user's function, whose draws in each call depend only on the key for that call."""

    stored_name = "Seeded"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self._search = GeneratorSearch(function)
        self._held: dict[int, tuple[Any, int]] = {}  # By `id`: a generator and its salt.
        self._restore = ExitStack()
        self._called = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeded, (self.function,)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Make calls inside this. It then restores the generators, which training draws from."""
        if _is_unseeded.get():
            yield
            return
        outer = (self._held, self._restore)
        try:
            with ExitStack() as self._restore:
                self._held = {}
                for generator in global_generators():
                    self._borrow(generator)
                if "torch" not in sys.modules:
                    self._restore.enter_context(_SeedOnImport())
                self._borrow_held()
                yield
        finally:
            self._held, self._restore = outer

    def __call__(self, value: Any, key: int) -> Any:
        if _is_unseeded.get():
            with _one_call.here("lock", threading.RLock):
                return self.function(value)
        if self._called:
            return self._call(value, key)
        spare = own_copy(value)
        result = self._call(value, key)
        self._called = True
        # A function that makes its generator on first use has just drawn from it unseeded.
        return self._call(spare, key) if self._borrow_held() else result

    def _borrow_held(self) -> bool:
        """Take in the function's own generators, and say whether any is new."""
        new = [(path, each) for path, each in self._search() if id(each) not in self._held]
        salts: dict[int, int] = {}
        for path, generator in new:
            # Generators with equal states get equal seeds, so an image and its mask crop alike.
            salt = salts.setdefault(state_digest(generator), int(path or "0", 16))
            self._held[id(generator)] = (generator, salt)
            self._borrow(generator)
        return bool(new)

    def _borrow(self, generator: Any) -> None:
        """Put this generator's state back at the end of the session."""
        self._restore.callback(set_state, generator, state_of(generator))

    def _call(self, value: Any, key: int) -> Any:
        _seed_globals(key)
        for generator, salt in self._held.values():
            seed(generator, derive("held", key, salt))
        watch = watching.get()
        if watch is None:
            return self.function(value)
        held = [generator for generator, _ in self._held.values()]
        return watch.call(self.function, value, [*global_generators(), *held])


def _begin_low(generator: Any) -> None:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        # The word 1 comes out as 0.001. The last number is the position of the next word.
        generator.setstate((version, (1,) * _LOW_WORDS + words[_LOW_WORDS:-1] + (0,), gauss))


def _seed_globals(key: int) -> None:
    global _latest
    _latest = key
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)  # torch.manual_seed also visits every device.


class _SeedOnImport(importlib.abc.MetaPathFinder):
    """Seeds torch as a user's function imports it. Its first draws would be unseeded otherwise."""

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        # This finder stays installed: the caller may only be checking that torch exists.
        others = (each for each in sys.meta_path if not isinstance(each, _SeedOnImport))
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_seed(module: Any) -> None:
                run(module)
                module.default_generator.manual_seed(_latest)

            spec.loader.exec_module = run_and_seed
        return spec
