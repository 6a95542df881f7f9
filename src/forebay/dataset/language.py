"""Build the sources of `tokenize` and `pack`, and check their arguments."""

from typing import Any

from forebay._errors import UsageError, whole_number
from forebay.blocks.joined import JoinedSource
from forebay.blocks.pipeline import Pipeline
from forebay.blocks.selections.selection import Selection
from forebay.blocks.selections.values import Values
from forebay.blocks.source import Source
from forebay.blocks.text.documents import HasText
from forebay.blocks.text.packed import Packed
from forebay.blocks.text.pages import refuse_random
from forebay.blocks.text.tokenized import Tokenized
from forebay.dataset.history import histories
from forebay.encoders.documents import DocumentEncoder
from forebay.encoders.loading import encoder_of
from forebay.formats.tokens.packing import Packing

OVERFLOWS = ("error", "split", "truncate", "drop")


def tokenized(pipeline: Pipeline, tokenizer: Any, column: Any, chat_template: str | None) -> Source:
    columns = tuple(column) if isinstance(column, list | tuple) else (column,)
    if len(columns) not in (1, 2) or not all(isinstance(name, str) for name in columns):
        raise UsageError(
            f'column is {column!r:.60}. Give one name, or two such as ("prompt", "completion").'
        )
    return _tokenized(pipeline, columns, DocumentEncoder(encoder_of(tokenizer), chat_template))


def _tokenized(pipeline: Pipeline, columns: tuple[str, ...], encoder: DocumentEncoder) -> Source:
    source, steps = pipeline
    if source.weighted:
        if not isinstance(source, JoinedSource):
            raise UsageError("tokenize cannot follow a selection from a mix. Put it before that.")
        parts = (Pipeline(part, (*own, *steps)) for part, own in source.pipelines)
        return JoinedSource(
            [Pipeline(_tokenized(p, columns, encoder), ()) for p in parts], source.weights
        )
    kept = Selection(source, HasText(source, columns, steps))
    return Tokenized(kept, Pipeline(kept, steps), encoder)


def packed(
    pipeline: Pipeline,
    length: int,
    eos: int | str | None,
    split_documents: bool,
    overflow: str,
    flash: bool,
    column: str,
) -> Source:
    length = whole_number(length, "length", 2)
    if overflow not in OVERFLOWS:
        raise UsageError(f"overflow is {overflow!r}. Give {' or '.join(map(repr, OVERFLOWS))}.")
    if split_documents and overflow in ("truncate", "drop"):
        raise UsageError(f"overflow={overflow!r} needs split_documents=False. Pass that too.")
    if pipeline.source.weighted:
        raise UsageError(
            "pack cannot draw documents by a mix's weights. Pack each dataset, and mix those: the "
            "weights are then shares of the tokens."
        )
    pasts = histories(pipeline)
    refuse_random([step for each in pasts for step in each.steps], "pack")
    sources = [each.source for each in pasts if isinstance(each.source, Tokenized)]
    refuse_random([step for each in sources for step in each.rule.steps], "pack")
    end = _end_token(eos, sources)
    packing = Packing(length, end, bool(split_documents), overflow, bool(flash))
    return Packed(Values(*pipeline, "pack"), column, packing, tuple(sources))


def _end_token(eos: int | str | None, sources: list[Tokenized]) -> int:
    if not isinstance(eos, str | None):
        return whole_number(eos, "eos", 0)
    encoders = [source.encoder.encoder for source in sources]
    found = {each.eos if eos is None else each.token_id(eos) for each in encoders}
    if len(found) != 1 or (token := found.pop()) is None:
        cause = "nothing tells which token ends a text" if eos is None else f"{eos!r} is no token"
        raise UsageError(f"pack cannot join documents: {cause}. Pass eos= with its id.")
    return token
