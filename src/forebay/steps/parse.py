"""The step that parses the values which a format stores as bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forebay.samples.samples import Context, Loose, Samples, items
from forebay.steps.functions import blame
from forebay.steps.step import Step
from forebay.storage.files import Span


@dataclass(frozen=True, eq=False)
class Parse(Step):
    """Turns stored values into samples' values, where a format needs that done one by one."""

    parser: Callable[[str], Callable[[Any], Any] | None]
    signature: str
    stored_name = "Parse"

    def __repr__(self) -> str:
        return f"parse({self.signature})"

    def spans_to_fetch(self, samples: Samples, context: Context) -> list[Span]:
        return samples.spans(self._parsed(samples))

    def untouched(self, samples: Samples) -> Samples:
        return samples.without(self._parsed(samples))

    def _parsed(self, samples: Samples) -> list[str]:
        return list(filter(self.parser, samples.columns("parse")))

    def __call__(self, samples: Samples, context: Context) -> Samples:
        for name in samples.columns("parse"):
            if (parse := self.parser(name)) and len(samples):
                samples = self._parse(samples, context, name, parse)
        return samples

    def _parse(
        self, samples: Samples, context: Context, name: str, parse: Callable[[Any], Any]
    ) -> Samples:
        alone = samples.holding({name: samples.columns("parse")[name]}).loaded(context)
        stored = items(alone.columns("parse")[name])

        def one(at: int) -> Any:
            try:
                return None if stored[at] is None else parse(stored[at])
            except Exception as error:
                raise blame(error, f"cannot read {name!r} of {samples.origins.name(at)}") from error

        kept, values = samples.each(context, one)
        structured = any(isinstance(value, dict | list) for value in values)  # Such as JSON.
        return kept.holding(kept.columns("parse") | {name: values if structured else Loose(values)})
