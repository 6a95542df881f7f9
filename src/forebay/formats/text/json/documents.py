"""JSON files that must be parsed whole. Their records become lines, and are read as JSON Lines."""

import json
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from forebay._errors import FormatError
from forebay._memo import Memo
from forebay.fetch.access import Access
from forebay.fetch.threads import waiting
from forebay.formats.text.blocks import BLOCK
from forebay.formats.text.json.format import JsonlFormat, nested_too_deeply
from forebay.formats.text.json.options import JsonOptions
from forebay.formats.text.json.records import Record, Where, choose_list, records_of
from forebay.formats.text.lines import Lines, shown
from forebay.formats.text.sample import Excerpt
from forebay.order.addresses import evenly_spread
from forebay.storage.compression import Inflater, codec_of_magic
from forebay.storage.files import File
from forebay.storage.listing.listing import Listing

MAX_DOCUMENT = 256 << 20  # The limit on a file's text, which takes several times as much parsed.
# Types are settled from at most so many files, of about so many bytes together,
SAMPLED_FILES = 512
SAMPLED_BYTES = 8 << 20
LEAST_SAMPLED = 2  # but from at least so many.
_VALUE_START = re.compile(r"[^ \t\r\n\ufeff]")

_locks = Memo()


class JsonFormat(JsonlFormat):
    """JSON files, whose records are shared out evenly among the blocks that their sizes give."""

    stored_name = "JsonFormat"

    def __init__(
        self, options: JsonOptions, listing: Listing, columns: Sequence[str] | None, access: Access
    ) -> None:
        if listing.sizes.max() > MAX_DOCUMENT:
            raise _too_large(listing.file(int(listing.sizes.argmax())))
        self._stored_encoding = options.encoding
        files = _sampled_files(listing)
        texts = access.each(lambda file: self._outline(file, access), files)
        outlines = {file.url: json.loads(text) for file, text in zip(files, texts, strict=True)}
        if options.records is None:
            self._where = _settle_where(outlines, is_only_file=len(listing) == 1)
        else:
            self._where = options.records
        sample = []
        for file in files:
            lines = _as_lines(records_of(outlines[file.url], self._where, file.url))
            whole = len(lines) < SAMPLED_BYTES // 4  # Then it was not thinned.
            sample.append(Excerpt(file, b"", lines, [], whole, None, None))
        settled = replace(options, records=self._where)
        super().__init__(settled, "utf-8", listing, columns, sample)

    def _in_turn(self, key: str, size: int) -> bool:
        return True

    def _texts(self, file: File, first: int, access: Access) -> Iterator[Lines]:
        count = self._cut_of(file).blocks
        # Up to 64 files are open at once, so their text waits on disk.
        with SpooledTemporaryFile(BLOCK) as spool:
            with _turn(file):
                records = records_of(self._load(file, access), self._where, file.url)
                edges = [-(-len(records) * block // count) for block in range(count + 1)]
                sizes = [spool.write(_as_lines(records[a:b])) for a, b in pairwise(edges[first:])]
                del records
            spool.seek(0)
            for size in sizes:
                yield Lines(spool.read(size), self.usual)

    def _outline(self, file: File, access: Access) -> bytes:
        """The file's values as JSON. Those of a large one are thinned, once a machine."""

        def find() -> bytes:
            with _turn(file):
                values = self._load(file, access)
                text = json.dumps(values)
                step = len(text) // SAMPLED_BYTES + 1
                return (text if step == 1 else json.dumps(_thinned(values, step))).encode()

        if file.size <= BLOCK:
            return find()
        return access.remember(file, f"json-outline1-{self._stored_encoding}", find)

    def _load(self, file: File, access: Access) -> list[Any]:
        """The file's top-level values. Most files have one."""
        text = _read_text(file, self._stored_encoding, access)
        decoder = json.JSONDecoder()
        values = []
        at = 0
        try:
            while found := _VALUE_START.search(text, at):
                value, at = decoder.raw_decode(text, found.start())
                values.append(value)
        except RecursionError:
            raise nested_too_deeply(file.url) from None
        except json.JSONDecodeError as error:
            near = shown(text[max(error.pos - 30, 0) : error.pos + 30])
            raise FormatError(
                f"{file.url} is not JSON, or is cut short ({error}), near {near}. Mend the file."
            ) from None
        except ValueError:
            raise FormatError(f"{file.url} has a number with too many digits.") from None
        return values


def _sampled_files(listing: Listing) -> list[File]:
    """The files from which types are settled: evenly spread, and fixed by the listing alone."""
    filled = np.flatnonzero(listing.sizes)
    fitting = SAMPLED_BYTES * len(filled) // max(listing.total_size, 1)
    count = min(max(fitting, LEAST_SAMPLED), SAMPLED_FILES, len(filled))
    return list(map(listing.file, filled[evenly_spread(len(filled) - 1, count)].tolist()))


def _settle_where(outlines: dict[str, list[Any]], is_only_file: bool) -> Where:
    documents = {
        url: values[0]
        for url, values in outlines.items()
        if len(values) == 1 and type(values[0]) is dict
    }
    where = choose_list(documents, is_only_file)
    if documents and len(outlines) > 1:
        _refuse_notes(outlines, documents)
    return where


def _refuse_notes(outlines: dict[str, list[Any]], documents: dict[str, Record]) -> None:
    """A file such as `info.json` would be one more sample, with keys that no other has."""
    files_with = Counter[str]()
    for url, values in outlines.items():
        files_with.update(set().union(*records_of(values, False, url)))
    for url, document in documents.items():
        if document and all(files_with[key] == 1 for key in document):
            raise FormatError(
                f"{url} is one object that shares no key with the other files, so it may only "
                "describe them. Name the data with a pattern, such as folder/train*.json, or pass "
                "records=False to read it as one sample."
            )


def _thinned(value: Any, step: int) -> Any:
    """The value with only every `step`th item of its lists, and those with a new key or type."""
    if type(value) is dict:
        return {key: _thinned(item, step) for key, item in value.items()}
    if type(value) is not list:
        return value
    if len(value) == 1:
        return [_thinned(value[0], step)]
    kept = []
    seen: set[tuple[str, type]] = set()
    for number, item in enumerate(value):
        fields = {(key, type(each)) for key, each in item.items()} if type(item) is dict else set()
        if number % step == 0 or not fields <= seen:
            kept.append(item)
            seen |= fields
    return kept


def _read_text(file: File, encoding: str, access: Access) -> str:
    data = bytearray()
    inflater = None
    for number, chunk in enumerate(access.chunks(file, BLOCK)):
        if number == 0 and (codec := codec_of_magic(chunk)):
            inflater = Inflater(codec, file.url)
        for piece in inflater.feed(chunk) if inflater else [chunk.tobytes()]:
            data += piece
            if len(data) > MAX_DOCUMENT:
                raise _too_large(file)
    access.check(file)
    if inflater:
        inflater.finish()
    try:
        return data.decode(json.detect_encoding(data) if encoding == "utf-8" else encoding)
    except UnicodeError as error:
        raise FormatError(
            f"{file.url} is not {encoding.upper()} text ({error}). Pass its encoding=, such as "
            '"cp1252".'
        ) from None


def _as_lines(records: list[Record]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@contextmanager
def _turn(file: File) -> Iterator[None]:
    """Large files are parsed one at a time, which bounds the memory that they take."""
    if file.size <= BLOCK:
        yield
        return
    with waiting(), _locks.here("large", threading.Lock):
        yield


def _too_large(file: File) -> FormatError:
    return FormatError(
        f"{file.url} holds more than {MAX_DOCUMENT >> 20} MiB of text, which is the limit for "
        "read_json. read_jsonl has none: write one record a line, for example with: jq -c '.[]'"
    )
