"""Steps that call a user's function."""

import errno
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from urllib.error import URLError

from forebay._clock import in_function
from forebay._errors import ForebayError, SampleError, UsageError
from forebay.formats.base import Column, Columns
from forebay.order.hashing import derive
from forebay.samples.collate import collate, is_tensor
from forebay.samples.samples import Context, Loose, Ragged, Samples
from forebay.steps.step import SKIP_ADVICE, Step
from forebay.usercode.copies import own_copy, with_own_items
from forebay.usercode.seeding import Seeded

_NOT_THE_SAMPLE = (ConnectionError, TimeoutError, URLError, PermissionError)
_FILE_FAULTS = (None, errno.ENOENT, errno.EISDIR, errno.EINVAL)


class Caller:
    """Calls a function with the generators seeded, and names the sample if it fails.

    Keep one for as long as the function is used: it remembers where generators are.
    """

    stored_name = "Caller"

    def __init__(self, function: Callable[..., Any], salt: int, purpose: str = "function") -> None:
        """Callers that get the same keys draw apart if their salts or their purposes differ."""
        self._seeded = Seeded(function)
        self._salt = derive(purpose, salt)

    def session(self) -> AbstractContextManager[None]:
        return self._seeded.session()

    def __call__(
        self, value: Any, key: int, name: str, take: Callable[[Any], Any] = own_copy
    ) -> Any:
        """`take` copies the result, which may be a value that the function keeps or reuses."""
        try:
            with in_function():
                return take(self._seeded(value, int(key) ^ self._salt))
        except Exception as error:
            raise blame(error, f"{name_of(self._seeded.function)} failed on {name}") from error


def blame(error: Exception, what: str, in_loader: bool = True) -> ForebayError:
    """An error that may be skipped only if it looks like the data's fault, not the program's."""
    if isinstance(error, ForebayError) and not isinstance(error, SampleError | OSError):
        return type(error)(f"{what}: {error}")
    if isinstance(error, OSError):
        library = type(error).__module__.partition(".")[0]
        network = isinstance(error, _NOT_THE_SAMPLE) or library in ("requests", "socket", "ssl")
        bad_data = not network and error.errno in _FILE_FAULTS
    else:
        bad_data = isinstance(error, SampleError | ValueError | EOFError)
    advice = f"\n{SKIP_ADVICE}" if bad_data and in_loader else ""
    blamed = SampleError(f"{what}: {type(error).__name__}: {error}{advice}")
    blamed.skippable = bad_data  # type: ignore[attr-defined]
    return blamed


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True, eq=False, repr=False)
class _Calling(Step):
    """A step with a user's function. `salt` sets its draws apart from other steps'."""

    function: Callable[[Any], Any]
    salt: int
    caller: Caller = field(init=False)
    stage = "function"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"give a function, not {self.function!r}.")
        object.__setattr__(self, "caller", Caller(self.function, self.salt))

    def functions(self) -> Sequence[object]:
        return (self.function,)

    def columns(self, before: list[str]) -> None:
        return None


class Map(_Calling):
    """Calls a function on each sample."""

    stored_name = "Map"

    def __repr__(self) -> str:
        return f"map({name_of(self.function)})"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        samples = with_own_items(samples.loaded(context))
        given = list(samples)
        keys = samples.keys.tolist()

        def call(at: int) -> tuple[set[Any], Any]:
            sample = dict(given[at]) if type(given[at]) is dict else given[at]
            name = samples.origins.name(at)
            result, copied = self.caller(sample, keys[at], name, lambda it: (it, own_copy(it)))
            if result is None:
                raise UsageError(f"{self!r} returned None for {name}. Return the sample.")
            return _passed_on(given[at], result), copied

        with self.caller.session():
            samples, pairs = samples.each(context, call)
        results = Loose(result for _, result in pairs)
        same = all(type(each) is dict and each.keys() == results[0].keys() for each in results)
        if not same or not results or not results[0] or isinstance(samples.values, Loose):
            return samples.holding(results)
        columns: Columns = {}
        for key in results[0]:
            # A column that was only passed on keeps its type, and stays a list if it was one.
            kept = key in samples.values and all(key in passed for passed, _ in pairs)
            kind = Ragged if isinstance(samples.values.get(key), Ragged) else Loose
            values = kind(map(operator.itemgetter(key), results))
            columns[key] = samples.values[key] if kept else values
        return samples.holding(columns)


def _passed_on(sample: Any, result: Any) -> set[Any]:
    """The names of the values that a function has returned as it was given them."""
    if type(sample) is not dict or type(result) is not dict:
        return set()
    return {name for name, value in sample.items() if name in result and result[name] is value}


class MapBatches(_Calling):
    """Calls a function on each batch."""

    stored_name = "MapBatches"

    def __repr__(self) -> str:
        return f"map_batches({name_of(self.function)})"

    def __call__(self, samples: Samples, context: Context) -> Samples:
        batch = collate(with_own_items(samples.loaded(context)))
        name = f"the batch that begins with {samples.origins.name(0)}"
        context.working_on(name)
        with self.caller.session():
            result = self.caller(batch, int(samples.keys[0]), name)
        if isinstance(result, Mapping):
            return samples.holding({k: self._column(k, v, samples) for k, v in result.items()})
        if isinstance(result, tuple):
            parts = [self._column(at, part, samples) for at, part in enumerate(result)]
            return samples.holding(Loose(zip(*parts, strict=True)))
        return samples.holding(Loose(self._column("its result", result, samples)))

    def _column(self, name: object, values: Any, samples: Samples) -> Column:
        if isinstance(values, Mapping):
            parts = [self._column(key, part, samples) for key, part in values.items()]
            return Loose(dict(zip(values, row, strict=True)) for row in zip(*parts, strict=True))
        if isinstance(values, tuple) and all(getattr(part, "ndim", 0) for part in values):
            parts = [self._column(name, part, samples) for part in values]
            return Loose(zip(*parts, strict=True))
        sized = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        if not sized or len(values) != len(samples):
            found = f"{len(values)} values" if sized else f"a {type(values).__name__}"
            raise UsageError(
                f"{self!r} gave {found} for {name!r} in a batch of {len(samples)}. It must give "
                "one for each sample; to drop samples, use filter."
            )
        if is_tensor(values):
            return Loose(values) if "bfloat" in str(values.dtype) else values.numpy(force=True)
        return list(values) if isinstance(values, tuple) else values
