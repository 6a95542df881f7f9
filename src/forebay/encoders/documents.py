"""Encode whole samples: a text, a chat, or a prompt with its completion."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay._errors import SourceError, UsageError
from forebay._extras import require
from forebay._memo import Memo
from forebay.encoders.texts import Encoder, Ids

Messages = list[dict[str, Any]]

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_HOW_TO_MARK = (
    "Pass chat_template= with {% generation %} and {% endgeneration %} around what the assistant "
    "says"
)


class Encoded(NamedTuple):
    """A document's tokens, and which of them have a loss if not all have."""

    ids: Ids
    has_loss: NDArray[np.bool_] | None = None


@dataclass
class BadDocument(Exception):
    """The document of this number cannot be encoded. `problem` follows its name in a sentence."""

    number: int
    problem: str


@dataclass(frozen=True, eq=False)
class DocumentEncoder:
    """Takes each document as its values in one column, or in two."""

    encoder: Encoder
    chat_template: str | None
    memo: Memo = field(default_factory=Memo)

    @property
    def template(self) -> str | None:
        """The chat template. Asking may import transformers."""
        if self.chat_template is not None or self.encoder.pretrained is None:
            return self.chat_template
        return self._chats.chat_template and str(self._chats.get_chat_template())

    def signature(self, is_plain: bool) -> str:
        """All that decides the ids besides the documents."""
        if is_plain or self.template is None:
            return self.encoder.digest
        return repr((self.encoder.digest, self.template, self._chats.special_tokens_map))

    def texts(self, documents: Sequence[tuple[Any, ...]]) -> list[Encoded]:
        return list(map(Encoded, self.encoder.encode(_strings(documents, 0))))

    def turns(self, documents: Sequence[tuple[Any, ...]]) -> list[Encoded]:
        """Chats, or pairs. Without a chat template, a pair's two texts are simply joined."""
        if self.template is None and len(documents[0]) == 2 and isinstance(documents[0][0], str):
            prompts = _strings(documents, 0)
            wholes = map(str.__add__, prompts, _strings(documents, 1))
            each = zip(self.encoder.encode(prompts), self.encoder.encode(list(wholes)), strict=True)
            found = [Encoded(ids, np.arange(len(ids)) >= _shared(head, ids)) for head, ids in each]
        else:
            with self.memo.get("lock", threading.Lock):  # transformers changes it at each call.
                found = [self._chat(number, each) for number, each in enumerate(documents)]
        return found

    @property
    def _chats(self) -> Any:
        def load() -> Any:
            if not isinstance(given := self.encoder.pretrained, str | None):
                return given
            if given is None:
                raise UsageError(
                    "a chat template needs a tokenizer of transformers. Give tokenizer= one, or "
                    "its name on the Hub."
                )
            transformers = require("transformers", "chats", "A chat, or a prompt and completion,")
            try:
                return transformers.AutoTokenizer.from_pretrained(given)
            except (OSError, ValueError) as error:
                raise SourceError(
                    f"transformers cannot load {given!r} for its chat template: {error} Give "
                    "tokenizer= a tokenizer of transformers."
                ) from None

        return self.memo.get("chats", load)

    def _chat(self, number: int, values: tuple[Any, ...]) -> Encoded:
        template = self.template
        if template is None:
            raise UsageError(
                f"the tokenizer {self.encoder.name!r} has no chat template. {_HOW_TO_MARK}."
            )
        marks_turns = bool(_MARKS_TURNS.search(template))
        if len(values) == 1 and not marks_turns:
            raise UsageError(
                f"the chat template of {self.encoder.name!r} does not mark the assistant's turns, "
                f'so the loss cannot be kept to them. {_HOW_TO_MARK}, or column=("prompt", '
                '"completion") for a loss on the last turn.'
            )
        *prompt, last = (
            _messages(number, value, role)
            for value, role in zip(values, ["user", "assistant"][-len(values) :], strict=True)
        )
        before = prompt[0] if prompt else []
        if not any(message["role"] == "assistant" for message in last):
            raise BadDocument(number, "has no assistant turn to learn from. Filter such chats out")
        whole = self._apply(number, before + last, return_assistant_tokens_mask=marks_turns)
        ids = np.array(whole["input_ids"], np.uint32)
        has_loss = np.array(whole["assistant_masks"] if marks_turns else np.ones(len(ids)), bool)
        if before:
            head = np.array(
                self._apply(number, before, add_generation_prompt=not marks_turns)["input_ids"]
            )
            # The last token of the prompt may merge with the first of the completion.
            if (shared := _shared(head, ids)) < len(head) - 1 and not marks_turns:
                raise BadDocument(
                    number,
                    "has a prompt that the chat template writes otherwise once the completion "
                    f"follows, so the turns cannot be marked. {_HOW_TO_MARK}",
                )
            has_loss[:shared] = False
        return Encoded(ids, has_loss)

    def _apply(self, number: int, messages: Messages, **options: bool) -> Any:
        chats = self._chats
        try:
            return chats.apply_chat_template(
                messages, chat_template=self.template, return_dict=True, **options
            )
        except Exception as error:  # A template may raise anything.
            problem = f"does not fit the chat template: {error}. Mend it, or filter it out"
            raise BadDocument(number, problem) from None


def _strings(documents: Sequence[tuple[Any, ...]], column: int) -> list[str]:
    texts = [values[column] for values in documents]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            problem = f"has {text!r:.40} where text is expected. Name another column=, or make text"
            raise BadDocument(number, f"{problem} of it in a map")
    return texts


def _messages(number: int, value: Any, role: str) -> Messages:
    """A table gives every message all the keys that any has, with None where it lacked one."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    messages = np.ravel(value)
    if not all(isinstance(each, Mapping) and each.get("role") for each in messages):
        problem = f"has {value!r:.60}, not a list of messages with a 'role' and a 'content'"
        raise BadDocument(number, f"{problem}. Rename their keys in a map")
    return [{key: item for key, item in each.items() if item is not None} for each in messages]


def _shared(one: Ids, other: Ids) -> int:
    """How many tokens both begin with."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] == other[:length], False).argmin())
