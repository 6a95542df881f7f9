"""From what the user gives `tokenize` to an `Encoder`, with the token that ends a text."""

import copy
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from forebay._errors import ForebayError, FormatError, SourceError, UsageError
from forebay._extras import require
from forebay.encoders.texts import Encoder, JsonEncoder, PythonEncoder, TiktokenEncoder

_GIVE = (
    "Give tokenizer= a name on the Hub, a tokenizer.json or its folder, or a tokenizer of "
    "tokenizers, transformers or tiktoken."
)


def encoder_of(tokenizer: Any) -> Encoder:
    libraries = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    encoder: Encoder
    if isinstance(tokenizer, str | os.PathLike):
        return _named(os.fspath(tokenizer))
    if "transformers" in libraries and hasattr(tokenizer, "eos_token_id"):
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            encoder = PythonEncoder(tokenizer)
        else:
            name = tokenizer.name_or_path or type(tokenizer).__name__
            encoder = JsonEncoder(name, _as_json(backend), tokenizer.split_special_tokens)
        encoder.eos = tokenizer.eos_token_id
        encoder.pretrained = copy.deepcopy(tokenizer)
        return encoder
    if "tiktoken" in libraries:
        encoder = TiktokenEncoder(tokenizer)
    elif "tokenizers" in libraries and {"to_str", "token_to_id"} & set(dir(tokenizer)):
        splits_special = getattr(tokenizer, "encode_special_tokens", False)
        encoder = JsonEncoder("Tokenizer", _as_json(tokenizer), splits_special)
    else:
        raise UsageError(f"tokenizer is {tokenizer!r:.60}. {_GIVE}")
    encoder.eos = encoder.usual_end()
    return encoder


def _as_json(tokenizer: Any) -> str:
    """Without its truncation and padding, which transformers changes at each call."""
    text = tokenizer.to_str() if hasattr(tokenizer, "to_str") else tokenizer.__reduce__()[1][0]
    return json.dumps(json.loads(text) | {"truncation": None, "padding": None})


def _named(name: str) -> Encoder:
    path = Path(name).expanduser()
    folder = path.parent if path.is_file() else path
    is_local = path.exists() or name.endswith(".json") or name.startswith((".", "/", "~"))

    def find(file: str) -> Path:
        return folder / file if is_local else _from_hub(name, file)

    def setting(file: str, key: str) -> Any:
        try:
            found = find(file)
        except SourceError as error:
            if error.out_of_reach:  # After any other failure, another token might end the texts.
                return None
            raise
        with suppress(OSError, ValueError):
            return json.loads(found.read_bytes()).get(key)
        return None

    file = path if path.is_file() or name.endswith(".json") else find("tokenizer.json")
    try:
        encoder = JsonEncoder(name, file.read_text("utf-8-sig"))
        encoder.eos = encoder.usual_end()
    except OSError as error:
        raise SourceError(f"cannot read the tokenizer {file}: {error.strerror}. {_GIVE}") from None
    except Exception as error:  # tokenizers raises no narrower class.
        if isinstance(error, ForebayError):
            raise
        raise FormatError(f"{file} is no tokenizer.json: {error}. {_GIVE}") from None
    encoder.pretrained = str(folder.resolve()) if is_local else name
    token = setting("tokenizer_config.json", "eos_token")
    if isinstance(token := token.get("content") if isinstance(token, dict) else token, str):
        encoder.eos = encoder.token_id(token)
    elif isinstance(number := setting("config.json", "eos_token_id"), int):
        encoder.eos = number
    return encoder


def _from_hub(name: str, file: str) -> Path:
    hub = require("huggingface_hub", "text", "A tokenizer's name")
    try:
        return Path(hub.hf_hub_download(name, file))
    except Exception as error:
        cause = type(error).__name__
        raise SourceError(
            f"cannot get {file} of the tokenizer {name!r} from the Hub ({cause}), and there is no "
            f"such file here. Check the name, and sign in if the model is gated. {_GIVE}",
            out_of_reach=_is_absent(hub, name, file, error),
        ) from None


def _is_absent(hub: Any, name: str, file: str, error: Exception) -> bool:
    """Whether the Hub says, or once said, that it lacks the file. Offline, the cache decides."""
    if isinstance(error, hub.errors.LocalEntryNotFoundError):
        return hub.constants.HF_HUB_OFFLINE or hub.try_to_load_from_cache(name, file) is not None
    return isinstance(error, hub.errors.EntryNotFoundError)
