"""The columns that a language model takes, from rows of tokens and a mark for each token."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay._errors import UsageError
from forebay.formats.base import Columns

COLUMNS = ("input_ids", "labels", "position_ids")
IGNORED = -100  # The label of a token with no loss.
# The bits of a mark. A document's first token has no loss either: nothing before it predicts it.
STARTS = 1
NO_LOSS = 2

Marks = NDArray[np.uint8]


def end_to_end(arrays: Sequence[Any], dtype: Any) -> NDArray[Any]:
    """Like `np.concatenate`, which gives up the GIL for each array and then has to wait for it."""
    if len(types := {array.dtype for array in arrays}) == 1:
        with suppress(TypeError):  # An array that is not contiguous.
            joined = np.frombuffer(bytearray().join(arrays), types.pop())
            return joined.astype(dtype, copy=False)
    return np.concatenate([np.zeros(0, dtype), *arrays], dtype=dtype, casting="unsafe")


def model_columns(tokens: NDArray[Any], marks: Marks) -> Columns:
    """Each row starts a document too. Labels are not shifted, since the models shift them."""
    input_ids = tokens.astype(np.int64, copy=False)
    labels = input_ids.copy()
    marked = marks != 0
    marked[:, 0] = True
    places = np.flatnonzero(marked)
    labels.ravel()[places] = IGNORED
    width = tokens.shape[1]
    starts = places[(marks.ravel()[places] & STARTS > 0) | (places % width == 0)]
    counting = np.arange(width, dtype=np.int64)
    sizes = np.diff(starts, append=tokens.size).tolist()
    positions = end_to_end([counting[:size] for size in sizes], np.int64)
    return dict(zip(COLUMNS, [input_ids, labels, positions.reshape(tokens.shape)], strict=True))


def padded_rows(
    tokens: NDArray[Any], marks: Marks, length: int, padding: int
) -> tuple[NDArray[Any], Marks]:
    """Cut into rows. What fills the last one is a document of its own, with no loss."""
    if missing := -len(tokens) % length:
        tokens = np.append(tokens, np.full(missing, padding, tokens.dtype))
        marks = np.append(marks, np.full(missing, NO_LOSS, np.uint8))
        marks[-missing] |= STARTS
    return tokens.reshape(-1, length), marks.reshape(-1, length)


def flattened(batch: dict[str, Any]) -> dict[str, Any]:
    """All rows as one, with the documents' edges as flash attention takes them."""
    if not isinstance(batch, dict) or "position_ids" not in batch:
        raise UsageError(
            "flash=True needs the column position_ids. Keep it in the steps after pack."
        )
    flat = {name: batch[name].reshape(1, -1) for name in COLUMNS if name in batch}
    positions = np.asarray(flat["position_ids"])[0]
    edges = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    longest = int(np.diff(edges).max())
    lengths = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy()}
    return batch | flat | lengths | {"max_length_q": longest, "max_length_k": longest}
