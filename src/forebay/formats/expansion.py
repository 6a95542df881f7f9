"""The limit on expansion, for compressed data that states its size before it is decompressed."""

from forebay._errors import FormatError
from forebay.storage.compression import FREE_EXPANSION, MAX_EXPANSION


def check_expansion(name: str, stored: int, expanded: int) -> None:
    """Raise if a file of `stored` bytes is about to be decompressed to too many."""
    if expanded > FREE_EXPANSION + MAX_EXPANSION * stored:
        raise FormatError(
            f"{name} expands to more than {MAX_EXPANSION} times its size, which is the limit for "
            "compressed files. If you trust it, save it without compression."
        )
