"""One way to encode texts with `tokenizers` 0.x and 1.x, transformers and tiktoken."""

import json
import os
import pickle
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forebay._extras import require
from forebay._machine import usable_cpus
from forebay._memo import Memo

Ids = NDArray[Any]

CALL_CHARACTERS = 256 << 10  # tokenizers 0.x takes over 100 bytes of memory for each.
# How tokenizers that do not say so spell the end of a text.
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_PROBE = "The 3 quick foxes' naïve café, 東京 and\n\tdef f(x): return x**2  # OK? 🙂"


class Encoder:
    """A tokenizer as it was when it was given, with no truncation and no padding."""

    eos: int | None = None
    pretrained: Any = None  # What transformers takes to load it, or its own object.

    def __init__(self, name: str) -> None:
        self.name = name  # For messages.
        self._memo = Memo()

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Each text's ids, with the special tokens that the tokenizer adds. It frees the GIL."""
        raise NotImplementedError

    def token_id(self, token: str) -> int | None:
        raise NotImplementedError

    def vocabulary(self) -> list[Any]:
        """The model's tokens, in the order of their ids."""
        raise NotImplementedError

    @property
    def contents(self) -> bytes:
        raise NotImplementedError

    @property
    def digest(self) -> str:
        """For the names of cached tokens."""
        return self._memo.get("digest", lambda: xxhash.xxh3_128_hexdigest(self.contents))

    @property
    def behaviour(self) -> str:
        """For saved states. Unlike `digest`, it is the same under every release of the library."""

        def find() -> str:
            facts = (self.encode([_PROBE])[0].tolist(), self.vocabulary())
            return xxhash.xxh3_64_hexdigest(ascii(facts).encode())

        return self._memo.get("behaviour", find)

    def usual_end(self) -> int | None:
        found = {self.token_id(token) for token in USUAL_ENDS} - {None}
        return found.pop() if len(found) == 1 else None


class JsonEncoder(Encoder):
    """What a tokenizer.json describes."""

    def __init__(self, name: str, text: str, splits_special: bool = False) -> None:
        super().__init__(name)
        self._text = text
        self._splits_special = splits_special  # Whether `<|endoftext|>` in a text stays text.

    @property
    def contents(self) -> bytes:
        return self._text.encode() + b"split" * self._splits_special

    def vocabulary(self) -> list[Any]:
        vocab = json.loads(self._text)["model"]["vocab"]
        return _by_id(vocab) if isinstance(vocab, dict) else [token for token, _ in vocab]

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)  # type: ignore[no-any-return]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        tokenizer = self._tokenizer
        if not hasattr(tokenizer, "encode_batch_fast"):
            options = {"padding": None, "truncation": None}
            found = tokenizer.encode_batch(
                texts, encode_special_tokens=self._splits_special, **options
            )
            return [np.from_dlpack(each.ids_dlpack) for each in found]
        calls = np.cumsum([len(text) for text in texts]) // CALL_CHARACTERS
        edges = [0, *(np.flatnonzero(np.diff(calls)) + 1).tolist(), len(texts)]
        return [
            np.array(each.ids, np.uint32)
            for start, stop in pairwise(edges)
            for each in tokenizer.encode_batch_fast(texts[start:stop])
        ]

    @property
    def _tokenizer(self) -> Any:
        return self._memo.get("tokenizer", self._load)

    def _load(self) -> Any:
        library = require("tokenizers", "text", "tokenize")
        tokenizer = library.Tokenizer.from_str(self._text)
        cpus = usable_cpus()
        if hasattr(tokenizer, "compile"):
            if library.get_max_threads() > cpus:
                library.set_max_threads(cpus)
            return tokenizer.compile()
        if cpus < (os.cpu_count() or 1):  # It would start a thread for each CPU of the machine.
            os.environ.setdefault("RAYON_NUM_THREADS", str(cpus))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = self._splits_special
        return tokenizer


class TiktokenEncoder(Encoder):
    """A tiktoken `Encoding`. What looks like a special token in a text stays text."""

    def __init__(self, encoding: Any) -> None:
        super().__init__(encoding.name)
        self._encoding = encoding

    @property
    def contents(self) -> bytes:
        encoding = self._encoding
        ranks = sorted(encoding._mergeable_ranks.items())
        return repr((encoding._pat_str, ranks)).encode()

    def vocabulary(self) -> list[Any]:
        return _by_id(self._encoding._mergeable_ranks)

    def token_id(self, token: str) -> int | None:
        return self._encoding._special_tokens.get(token)  # type: ignore[no-any-return]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.array(self._encoding.encode_ordinary(text), np.uint32) for text in texts]


class PythonEncoder(Encoder):
    """A tokenizer of transformers that has no tokenizer.json."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(type(tokenizer).__name__)
        self._pickled = pickle.dumps(tokenizer)
        self._tokenizer = pickle.loads(self._pickled)

    @property
    def contents(self) -> bytes:
        return self._pickled

    def vocabulary(self) -> list[Any]:
        return _by_id(self._tokenizer.get_vocab())

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.get_vocab().get(token)  # type: ignore[no-any-return]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        found = self._tokenizer(list(texts), verbose=False)["input_ids"]
        return [np.array(ids, np.uint32) for ids in found]


def _by_id(ids: dict[Any, int]) -> list[Any]:
    return sorted(ids, key=ids.__getitem__)
