"""The text from which the names of parsed blocks in the cache are made.

Every word of it is a literal, so renaming a class or a field keeps the blocks that are cached.
Changing a word, or adding a field, renames them all. So a new option is added as a note, only
where it is given: see `CsvFormat`.
"""

from typing import TYPE_CHECKING, TypeAlias

import xxhash

if TYPE_CHECKING:
    from forebay.formats.text.cells import ColumnKind
    from forebay.formats.text.lines import TextDialect

Types: TypeAlias = tuple[tuple[str, "ColumnKind"], ...]  # The kinds that `types=` gives, by column.


class Described:
    """Some values, which `digest` writes as `label(name=value, ...)`."""

    def __init__(self, label: str, /, **values: object) -> None:
        self._text = f"{label}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def __repr__(self) -> str:
        return self._text


def digest(*facts: object) -> str:
    """A short name for plain Python values, Arrow types and `Described` ones."""
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def describe_kind(kind: "ColumnKind") -> Described:
    return Described(
        "Kind",
        type=kind.type,
        declared=kind.declared,
        decimal=kind.decimal,
        spelling=kind.spelling,
        json=kind.json,
    )


def describe_types(types: Types) -> tuple[tuple[str, Described], ...]:
    return tuple((name, describe_kind(kind)) for name, kind in types)


def describe_dialect(dialect: "TextDialect") -> Described:
    """Its separator and its escape are left out, since the reader's options hold them."""
    return Described(
        "Layout",
        top=dialect.top,
        names=dialect.names,
        delimiter=dialect.delimiter,
        quote=dialect.quote,
        padded=dialect.padded,
        repeat=dialect.repeat,
    )
