"""The errors that Forebay raises."""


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
