"""How the commands print: aligned text for people, JSON for programs."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Report = Mapping[str, Any]


def emit(report: Report, as_json: bool, lines: Callable[[Report], Iterable[str]]) -> None:
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, lines(report))))


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[object]], indent: int = 0) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(" " * indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def literal(value: Any) -> str:
    """A value as Python, with text in double quotes."""
    plain = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if plain else repr(value)
