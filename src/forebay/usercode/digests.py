"""Hash a value with everything that it refers to, alike in every process."""

import copyreg
import functools
import io
import itertools
import os
import pickle
import sys
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forebay._kept import Kept
from forebay.samples.collate import is_tensor
from forebay.usercode.generators import is_generator
from forebay.usercode.reach import (
    ATOMS,
    attributes_of,
    counters_of,
    is_array,
    is_counter,
    is_dataset,
    is_library,
    is_plain,
    members_of,
    parts_of_dataset,
    read_by,
)

# Anything larger than these is hashed once. After that, a few of its values stand for the rest.
LARGE_ITEMS = 64
LARGE_BYTES = 64 << 10
# Up to these sizes, a large value is hashed in full again for each new loop or loader.
HUGE_ITEMS = 10_000
HUGE_BYTES = 16 << 20
_QUICK_BYTES = 1 << 20
_PROBED_ITEMS = 4
_PROBED_NUMBERS = 256
_CHUNK_ITEMS = 1024
_CHUNK_NUMBERS = 1 << 20
_MOST_OPAQUE = 64
_CONTAINERS = (list, tuple, dict, set, frozenset)
_COLLECTIONS = (Counter, defaultdict, OrderedDict, deque)
# These hold nothing that a result depends on. Variables of the environment count by their names.
_INERT = (type(threading.Lock()), type(threading.RLock()), threading.Thread, type(os.environ))

# Objects that cannot be inspected and their digests, by `id`.
_opaque = Kept(most_items=_MOST_OPAQUE)


class HashedValue(NamedTuple):
    """A large array, container or pickle that has been hashed."""

    value: Any
    probe: bytes  # A digest of its size and a few of its values.
    digest: bytes
    huge: bool
    outdated: bool = False  # Whether the function itself has changed it since.


class Bookkeeping:
    """An object of ours that no result depends on. Only its `stored_name` is hashed."""

    stored_name: str


def opaque_digest(value: Any) -> bytes:
    """A random digest for an object that cannot be inspected, valid only in this process."""
    digest, _ = _opaque.get(id(value)) or (os.urandom(16), value)
    _opaque.put(id(value), (digest, value))
    return digest


def digest_of(value: Any) -> bytes:
    """Equal values give equal digests, whichever objects they share."""
    return DigestWalk({}).digest(value)


class DigestWalk:
    """One pass over a value and everything that it refers to."""

    def __init__(self, known: dict[int, HashedValue], ran: bool = False) -> None:
        self._known = known
        self._ran = ran
        self._seen: dict[int, tuple[Any, bytes]] = {}
        self._counters: dict[type, set[str]] = {}
        self._depth = 0
        self.large: dict[int, HashedValue] = {}

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in ATOMS and not (kind in (str, bytes) and len(value) > LARGE_BYTES):
            return _plain_digest(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"cycle %d" % self._depth)
            self._depth += 1
            self._seen[id(value)] = (value, self._first_digest(value))
            self._depth -= 1
        return self._seen[id(value)][1]

    def _join(self, parts: Iterable[Any]) -> bytes:
        return xxhash.xxh3_128_digest(b"".join([self.digest(part) for part in parts]))

    def _first_digest(self, value: Any) -> bytes:
        entry = self._known.get(id(value))
        if entry is None and not _is_large(value):
            if type(value) in _CONTAINERS or is_array(value):
                return self._contents(value)
            parts = list(self._parts(value))
            if not _pickles_large(value, parts):
                return self._join(parts)
        # The probe and the digest each get a new walk, so that the probe cannot alter the digest.
        probe = self._apart()._join(_some_of(value))
        if entry is None or (entry.probe != probe and not self._ran):
            digest = self._apart()._contents(value)
            entry = HashedValue(value, probe, digest, _is_large(value, huge=True))
        elif entry.probe != probe:
            entry = entry._replace(probe=probe, outdated=True)
        self.large[id(value)] = entry
        return entry.digest

    def _apart(self) -> "DigestWalk":
        walk = DigestWalk({})
        walk._seen = dict(self._seen) if len(self._seen) < HUGE_ITEMS else self._seen
        walk._depth = self._depth
        return walk

    def _contents(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (set, frozenset):
            return xxhash.xxh3_128_digest(b"set" + b"".join(sorted(map(self.digest, list(value)))))
        if kind in ATOMS:
            return _plain_digest(value)
        if kind not in _CONTAINERS:
            return self._array(value) if is_array(value) else self._join(self._parts(value))
        running = xxhash.xxh3_128(kind.__name__.encode())
        for items in (list(value), list(value.values())) if kind is dict else (value,):
            for start in range(0, len(items), _CHUNK_ITEMS):
                chunk = items[start : start + _CHUNK_ITEMS]
                running.update(_plain_digest(chunk) if is_plain(chunk) else self._join(chunk))
        return running.digest()

    def _array(self, array: Any) -> bytes:
        running = xxhash.xxh3_128(f"{array.dtype!r} {tuple(array.shape)}".encode())
        if is_tensor(array):
            flat = array.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
            array = flat.view(sys.modules["torch"].uint8).numpy(force=True)
        elif array.dtype.hasobject:
            return self._join((array.shape, array.tolist()))
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _CHUNK_NUMBERS):
            running.update(flat[start : start + _CHUNK_NUMBERS].view(np.uint8))
        return running.digest()

    def _parts(self, value: Any) -> Iterable[Any]:
        """What an object that is no container or array is made of."""
        kind = type(value)
        if kind is FunctionType:
            code = _installed(value) if is_library(value) else value.__code__
            return code, *itertools.chain.from_iterable(read_by(value))
        if issubclass(kind, type | ModuleType):
            if is_library(value):
                return _installed(value)
            return value.__name__, *itertools.chain.from_iterable(members_of(value))
        if kind is CodeType:
            return (_code_digest(value),)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is BuiltinMethodType:
            return value.__qualname__, value.__self__
        if issubclass(kind, Bookkeeping):
            return (kind.stored_name,)
        if is_generator(value) or issubclass(kind, _INERT):
            return (kind.__name__,)  # A generator is seeded for each call, whatever its state.
        if kind in (MappingProxyType, OrderedDict, type({}.keys()), type({}.values())):
            return kind.__name__, list(value.items() if hasattr(value, "items") else value)
        if issubclass(kind, threading.local):
            return kind, attributes_of(value)
        if issubclass(kind, weakref.ref):
            return (value(),)
        if issubclass(kind, io.IOBase) and not issubclass(kind, io.BytesIO | io.StringIO):
            with suppress(ValueError):  # It is closed.
                if not value.readable() or value in (sys.stdout, sys.stderr):
                    return ("a log",)
        if is_tensor(value) and value.is_sparse:
            return value.shape, value.coalesce().indices(), value.coalesce().values()
        if is_dataset(value):
            return parts_of_dataset(value)
        return self._pickled_parts(value)

    def _pickled_parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        try:
            reduce: Any = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(reduced, str):  # It is a global, such as a ufunc or a cached function.
                return kind, reduced, attributes_of(value).get("__wrapped__")
            padded: list[Any] = [*reduced, None, None, None]
            make, arguments, state, items, pairs = padded[:5]
            contents = (list(items or ()), dict(pairs or ()))
        except RecursionError:
            raise
        except Exception:
            return (opaque_digest(value),)
        if kind not in self._counters:
            self._counters[kind] = counters_of(kind)
        if type(state) is dict and all(type(name) is str for name in state):
            counters = self._counters[kind]
            named = [pair for pair in sorted(state.items()) if not is_counter(*pair, counters)]
            return kind, make, *arguments, *contents, *itertools.chain.from_iterable(named)
        return kind, make, *arguments, *contents, state


def _is_large(value: Any, huge: bool = False) -> bool:
    if type(value) in (*_CONTAINERS, *_COLLECTIONS):
        return len(value) > (HUGE_ITEMS if huge else LARGE_ITEMS)
    if type(value) in (str, bytes, bytearray):
        return len(value) > (HUGE_BYTES if huge else LARGE_BYTES)
    return is_array(value) and value.nbytes > (HUGE_BYTES if huge else LARGE_BYTES)


def _pickles_large(value: Any, parts: list[Any]) -> bool:
    """Whether pickling it makes a large string, as for a tokenizer or a picture."""
    if isinstance(value, FunctionType | type | ModuleType) or not is_library(type(value)):
        return False
    stored = set(map(id, attributes_of(value).values()))
    inner = [item for part in parts if type(part) in (list, tuple) for item in part[:LARGE_ITEMS]]
    made = [part for part in (*parts, *inner) if type(part) in (str, bytes)]
    return any(id(part) not in stored and _is_large(part) for part in made)


def _is_quick(value: Any) -> bool:
    """Whether a large value is still hashed in full within a fraction of a millisecond."""
    if type(value) is np.ndarray:
        return value.nbytes <= _QUICK_BYTES and not value.dtype.hasobject
    if type(value) not in _CONTAINERS or len(value) > _CHUNK_ITEMS:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return (ATOMS - {bytes}).issuperset(map(type, items))


def _some_of(value: Any) -> list[Any]:
    """The size of a large value and a few of its items. Nothing, if it has to be pickled."""
    if _is_quick(value):
        return [DigestWalk({})._contents(value)]
    if isinstance(value, dict):
        ends = (value.items(), reversed(value.items()))
        return [len(value), *(list(itertools.islice(end, _PROBED_ITEMS // 2)) for end in ends)]
    if type(value) in (set, frozenset, deque):
        return [len(value), *itertools.islice(value, _PROBED_ITEMS)]
    if type(value) in (list, tuple, str, bytes, bytearray):
        return [len(value), *value[:: len(value) // _PROBED_ITEMS + 1], value[-1:]]
    if not is_array(value):
        return []
    if is_tensor(value):
        some = value.detach().reshape(-1)[:: value.numel() // _PROBED_NUMBERS + 1]
    else:
        some = value.flat[:: value.size // _PROBED_NUMBERS + 1]
    return [tuple(value.shape), some]


def _plain_digest(value: Any) -> bytes:
    if type(value) is str:
        return xxhash.xxh3_128_digest(value.encode(errors="surrogatepass"), 1)
    if type(value) in ATOMS:
        return xxhash.xxh3_128_digest(pickle.dumps(value, 4))
    running = xxhash.xxh3_128()
    pickler = pickle.Pickler(SimpleNamespace(write=running.update), 4)
    pickler.fast = True  # So that it does not matter which items are one object.
    pickler.dump(value)
    return running.digest()


@functools.lru_cache(4096)
def _code_digest(code: CodeType) -> bytes:
    """The digest leaves out the file and lines, so that moving a function changes nothing."""
    arguments = (code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars)
    return digest_of(
        (code.co_code, code.co_exceptiontable, code.co_names, code.co_consts, arguments)
    )


def _installed(thing: Any) -> tuple[object, ...]:
    """A library's function, class or module: its name, and the version and file that it is from.

    Our own classes that steps hold have a literal `stored_name`, so that they can be renamed.
    """
    if isinstance(thing, ModuleType):
        return thing.__name__, _version(thing.__name__)
    name = thing.__code__.co_qualname if isinstance(thing, FunctionType) else thing.__qualname__
    module = str(thing.__module__)
    if module.startswith("forebay."):
        name = vars(thing).get("stored_name", name)
    return name, _version(module)


@functools.cache
def _version(module: str) -> bytes:
    top = module.partition(".")[0]
    if top == "forebay":  # The cache's format number stands for it.
        return b""
    version = attributes_of(sys.modules.get(top)).get("__version__")
    running = xxhash.xxh3_128(f"{module} {version}".encode())
    path = attributes_of(sys.modules.get(module)).get("__file__") or ""
    if path.endswith(".py"):
        with suppress(OSError), open(path, "rb") as file:
            running.update(file.read())
    return running.digest()
