"""The errors that Forebay raises, and the check of an argument that must be a count."""

from typing import Any


class ForebayError(Exception):
    """The base of every Forebay error, so that `except fb.ForebayError` catches them all."""


class SourceError(ForebayError):
    """Files cannot be listed or fetched: a missing bucket, no permission, a changed file."""

    def __init__(self, *message: object, out_of_reach: bool = False) -> None:
        super().__init__(*message)
        self.out_of_reach = out_of_reach  # The files are not there, or this user may not read them.


class FormatError(ForebayError):
    """A file is not in the format that its reader expects."""


class SampleError(ForebayError):
    """One sample is bad, such as a broken image. `Loader(on_error="skip")` trains without it."""


class StateError(ForebayError):
    """A saved loader state does not fit this loader's data or options."""


class UsageError(ForebayError, ValueError):
    """An argument that cannot be right, such as an unknown column or a negative weight."""


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} is {value!r}. Give a whole number, at least {least}.")
    return int(value)
