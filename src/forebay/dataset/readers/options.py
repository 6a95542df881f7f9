"""The options that readers share, each declared once with its type and its meaning.

A reader takes them as `**options: Unpack[TableOptions]`, which type checkers understand, and is
decorated with `@reader`, which shows them to `help()` and refuses any others.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ParamSpec, TypedDict, TypeVar, get_args

P = ParamSpec("P")
R = TypeVar("R")


class _NullOptions(TypedDict, total=False):
    """What becomes of missing values."""

    fill_null: Annotated[Any, "What stands for a missing value: one for all columns, or a dict."]


class _LabelOptions(TypedDict, total=False):
    """Labels from the names of folders."""

    labels: Annotated[str | None, '`"folder"` adds a `label` from each file\'s top folder.']
    classes: Annotated[Sequence[str] | None, "The class folders' names, in label order."]


class StoreOptions(TypedDict, total=False):
    """How the files are reached."""

    storage_options: Annotated[Mapping[str, Any] | None, "The store's settings and credentials."]


class SourceOptions(StoreOptions, total=False):
    """How the files are found and reached."""

    index: Annotated[str | os.PathLike[str] | None, "A file that `forebay index` wrote."]


class FileOptions(_LabelOptions, SourceOptions):
    """The common options of a reader whose samples have no missing values."""


class TableOptions(_NullOptions, FileOptions):
    """The common options of a reader of rows."""


def reader(function: Callable[P, R]) -> Callable[P, R]:
    """Spell out a reader's `**options` in its signature and docstring. Each is None by default."""
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    lines = [inspect.getdoc(function) or "", "", "Options that other readers have too:"]
    for name, declared in get_args(options.annotation)[0].__annotations__.items():
        annotation, meaning = get_args(declared)
        parameters.append(
            inspect.Parameter(name, options.KEYWORD_ONLY, default=None, annotation=annotation)
        )
        lines.append(f"    {name}: {meaning}")
    signature = signature.replace(parameters=parameters)

    @functools.wraps(function)
    def checked(*arguments: P.args, **given: P.kwargs) -> R:
        if unknown := given.keys() - signature.parameters:
            raise TypeError(
                f"{function.__name__} has no option {min(unknown)!r}. It has "
                f"{', '.join(list(signature.parameters)[1:])}."
            )
        return function(*arguments, **given)

    vars(checked)["__signature__"] = signature
    checked.__doc__ = "\n".join(lines)
    return checked
