"""Undo gzip, bz2, xz and zstd a piece at a time, with a bound on how far data may expand."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from zlib_ng import zlib_ng as zlib

from forebay._errors import FormatError

if TYPE_CHECKING:  # The fetcher starts sooner without NumPy.
    from forebay._mapping import Buffer

Codec: TypeAlias = Literal["gzip", "bz2", "xz", "zstd"]

SUFFIXES: dict[str, Codec] = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
}
ENCODINGS: dict[str, Codec] = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}
ENCODED_STARTS = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")  # Of data in those encodings.
MAGIC_BYTES = 10  # How much of a file's start `codec_of_magic` needs.
_MAGIC = re.compile(  # Each group is a codec's name.
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # A frame, or pzstd's skippable one.
)

PIECE = 1 << 20  # The most that is inflated at once, so that a caller can stop early.
# Real data seldom shrinks more than 50 times. Small files of one repeated value do, so the ratio
# counts only past an allowance.
MAX_EXPANSION = 500
FREE_EXPANSION = 256 << 20
_ZSTD_WINDOW_LOG = 31  # Public text corpora are often written with `zstd --long=31`.


def codec_of_name(name: str) -> Codec | None:
    """The codec that a file's name ends in, in any letter case."""
    return SUFFIXES.get("." + name.rpartition(".")[2].lower()) if "." in name else None


def codec_of_magic(head: bytes | Buffer) -> Codec | None:
    """The codec whose signature a file starts with."""
    found = _MAGIC.match(bytes(head[:MAGIC_BYTES]))
    return found and found.lastgroup  # type: ignore[return-value]


def is_named_as_packed(key: str) -> bool:
    """Whether a file's name says that it is compressed, so that it is expected as it is stored."""
    return key.partition("?")[0].lower().endswith((*SUFFIXES, ".tgz", ".tzst"))


def codec_of_encoding(key: str, content_encoding: str | None) -> Codec | None:
    """The codec that a Content-Encoding asks to undo. Some stores give every .gz file one."""
    names = [name.strip() for name in (content_encoding or "").lower().split(",")]
    codecs = [ENCODINGS[name] for name in names if name in ENCODINGS]  # S3 may add aws-chunked.
    return codecs[0] if len(codecs) == 1 and not is_named_as_packed(key) else None


def with_compressed(extensions: Iterable[str]) -> tuple[str, ...]:
    """Each extension, alone and followed by each codec's: `.csv`, `.csv.gz` and so on."""
    return tuple(extension + suffix for extension in extensions for suffix in ("", *SUFFIXES))


class Inflater:
    """Inflates one compressed file, of one member or many. `name` is for messages.

    What comes out of the first n bytes does not depend on how they were split between calls.
    """

    def __init__(self, codec: Codec, name: str) -> None:
        self._codec = codec
        self._name = name
        self._member: Any = None  # None between members.
        self._allowance = FREE_EXPANSION

    def feed(self, data: bytes | Buffer) -> Iterator[bytes]:
        """Yield all that these next bytes complete. Use it up before feeding more."""
        self._allowance += MAX_EXPANSION * len(data)
        rest: bytes | memoryview = memoryview(data)  # type: ignore[arg-type]
        while True:
            if self._member is None:
                if rest[:1] == b"\0":  # Tapes and xz pad members with zeros.
                    rest = bytes(rest).lstrip(b"\0")
                if not rest:
                    return
                self._member, self._fault = _decompressor(self._codec)
            try:
                piece = self._member.decompress(rest, PIECE)
            except self._fault as error:
                raise FormatError(
                    f"{self._name} is damaged, or is not {self._codec} data ({error}). "
                    "Replace the file."
                ) from None
            if self._member.eof:
                rest = self._member.unused_data
                self._member = None
            else:  # Only zlib hands back the input that it has not used yet.
                rest = getattr(self._member, "unconsumed_tail", b"")
                if not piece and not rest:
                    return
            if piece:
                self._allowance -= len(piece)
                if self._allowance < 0:
                    raise FormatError(
                        f"{self._name} expands to more than {MAX_EXPANSION} times its size, which "
                        "is the limit for compressed files. If you trust it, decompress it first."
                    )
                yield piece

    def finish(self) -> None:
        """Say that the file has ended, which is an error in the middle of a member."""
        if self._member is not None:
            raise FormatError(
                f"{self._name} is cut short: its {self._codec} data ends early. Replace the file."
            )


def inflate(data: bytes | Buffer, codec: Codec, name: str) -> bytes:
    """A whole compressed file at once."""
    inflater = Inflater(codec, name)
    whole = b"".join(inflater.feed(data))
    inflater.finish()
    return whole


def _decompressor(codec: Codec) -> tuple[Any, type[Exception]]:
    """A decompressor for one member, and what it raises. Some Pythons lack bz2 and lzma."""
    if codec == "gzip":
        return zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error
    if codec == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor(), lzma.LZMAError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    return zstd.ZstdDecompressor(options=options), zstd.ZstdError
