"""From a file's stored bytes to its text, read from the start."""

import codecs
from collections.abc import Iterable, Iterator

from forebay._errors import FormatError
from forebay.formats.text import lines
from forebay.formats.text.lines import Lines, TextDialect, after_last_break, shown, too_long
from forebay.storage.compression import Inflater, codec_of_magic
from forebay.storage.files import File

HEAD_BYTES = 16 << 10  # A header is looked for in this much text,
HEAD_LINES = 4  # or in more where lines are long.
MAX_BLOCK = 512 << 20  # Only a compression bomb comes near this limit on a block's text.
# In these, a byte that looks like a line break, a quote or a delimiter always is one.
_CUTTABLE = ("utf-8", "ascii", "iso8859-", "cp125", "cp437", "cp850", "mac-roman", "koi8-")
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "Parquet, for read_parquet",
    b"ARROW1\0": "Arrow, for read_arrow",
}


def cuttable(encoding: str) -> bool:
    """Whether rows can be found in the bytes as they are. Other text is made UTF-8 first."""
    return encoding.startswith(_CUTTABLE)


class TextUnpacker:
    """Turns a file's stored bytes into text in which rows can be found.

    The first bytes tell whether it is compressed. Its name does not: stores pack and unpack files.
    """

    def __init__(self, file: File, encoding: str) -> None:
        self._file = file
        self._encoding = encoding
        self._decoder = None if cuttable(encoding) else codecs.getincrementaldecoder(encoding)()
        self.inflater: Inflater | None = None
        self.taken = 0

    def feed(self, stored: bytes) -> bytes:
        """The text that the file's next bytes complete."""
        if not self.taken and (codec := codec_of_magic(stored)):
            self.inflater = Inflater(codec, self._file.url)
        self.taken += len(stored)
        last = self.taken == self._file.size
        text = self._inflate(self.inflater, stored, last) if self.inflater else stored
        if self._decoder is None:
            return text
        try:
            return self._decoder.decode(text, last).encode()
        except UnicodeError as error:
            raise _undecodable(self._file.url, self._encoding, error) from None

    def _inflate(self, inflater: Inflater, stored: bytes, last: bool) -> bytes:
        pieces = []
        size = 0
        unbroken = 0
        for piece in inflater.feed(stored):
            pieces.append(piece)
            size += len(piece)
            unbroken = 0 if after_last_break(piece) else unbroken + len(piece)
            if unbroken > lines.MAX_ROW:
                raise too_long(self._file.url)
            if size > MAX_BLOCK:
                raise FormatError(
                    f"{len(stored):,} bytes of {self._file.url} expand to more than "
                    f"{MAX_BLOCK >> 20} MiB, which is the limit. Decompress the file first."
                )
        if last:
            inflater.finish()
        return b"".join(pieces)


def to_utf8(data: bytes, encoding: str, url: str) -> bytes:
    """Check, and convert, whole lines of a `TextUnpacker`'s text."""
    if data.isascii() or not cuttable(encoding):
        return data
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise _undecodable(url, encoding, error) from None
    return data if encoding == "utf-8" else text.encode()


def find_head(texts: Iterable[bytes], url: str, above: int = 0) -> bytes:
    """A file's first lines, past `above` of them: the same ones however its text arrives."""
    text = bytearray()
    size = HEAD_BYTES
    for piece in texts:
        text += piece
        _refuse_other_formats(bytes(text[:8]), url)
        while len(text) > size:
            head = bytes(text[:size])
            if max(head.count(b"\n"), head.count(b"\r")) >= above + HEAD_LINES:
                return head[: after_last_break(head)]
            if size - after_last_break(head) > lines.MAX_ROW:
                raise too_long(url)
            size += min(3 * size, lines.MAX_ROW // 4)
    return bytes(text)


def whole_rows(
    texts: Iterable[bytes], count: int, dialect: TextDialect, url: str
) -> Iterator[bytes]:
    """For each of a file's `count` texts, the rows that it completes."""
    pending = bytearray()
    skip = len(dialect.top)
    quoted = 0  # How much of what is pending is known to end inside quotes.
    for number, piece in enumerate(texts, 1):
        text = piece[skip:]
        skip = max(skip - len(piece), 0)
        end = after_last_break(text)
        end += len(pending) if end else 0
        pending += text
        if number == count:
            end = len(pending)
        elif end and dialect.quote:
            reopen = dialect.quote.encode() + b"\n" if quoted else b""
            complete = Lines(reopen + pending[quoted:end], dialect).complete
            complete += quoted - len(reopen) if complete else 0
            quoted = end - complete
            end = complete
        if len(pending) - end > lines.MAX_ROW:
            raise too_long(url)
        yield bytes(pending[:end])
        del pending[:end]


def _refuse_other_formats(start: bytes, url: str) -> None:
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise FormatError(f"{url} is not a text file: it is {what}.")
    # Without a byte-order mark, such text would pass for UTF-8 with NULs in it.
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start[:2]:
        raise FormatError(
            f'{url} is not UTF-8 text. If it is Windows\' Unicode text, pass encoding="utf-16".'
        )


def _undecodable(url: str, encoding: str, error: UnicodeError) -> FormatError:
    where = f" ({error})"
    if isinstance(error, UnicodeDecodeError):
        near = shown(error.object[max(error.start - 20, 0) : error.end + 20])
        where = f": it has the byte 0x{error.object[error.start]:02x} in {near}"
    return FormatError(
        f"{url} is not {encoding.upper()} text{where}. Text is read as UTF-8 unless encoding= "
        'says otherwise. Excel on Windows often saves encoding="cp1252".'
    )
