"""The names of things to read: a place, a file in it, a span of that file's bytes."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import xxhash

from forebay.storage.redaction import redact, redact_path

ID_BYTES = 16
WEB = ("http", "https")
# A version is what the store states, then maybe this mark and a detail that tells more versions
# apart, such as a local file's inode. The detail names cache entries, and is never sent to a store.
DETAIL = " ~"
# The scheme of a compressed member of an archive. Like a remote file, it cannot be mapped.
_INFLATED = "inflated"
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
# The prefixes of the environment variables that decide which endpoint is reached, and as whom.
CLOUD_VARIABLES = (
    *("AWS_", "AZUR", "CLOUDSDK_", "GCE_", "GOOGLE_", "IDENTITY_", "NO_GCE_CHECK", "STORAGE_EMU"),
    *("FSSPEC_", "HF_", "HUGGING"),
    *("HOME", "PATH", "SSL_CERT", *_PROXIES, *map(str.lower, _PROXIES)),
)


class Place(NamedTuple):
    """A bucket, a web server or the local disk, with what it takes to connect."""

    scheme: str
    bucket: str = ""
    access: bytes = b""  # Pickled storage options and cloud variables. Never shown or stored.

    @property
    def local(self) -> bool:
        return self.scheme == "file"

    def url(self, key: str) -> str:
        """A name fit for messages: with no password and no signature."""
        if self.scheme == _INFLATED:
            scheme, _, bucket = self.bucket.partition(":")
            return Place(scheme, bucket).url(key)
        if self.local:
            return redact_path(key) or "/"
        return redact(f"{self.scheme}://{self.bucket}/{key}")

    def __repr__(self) -> str:
        return f"Place({self.url('')!r})"


# How a member is kept: in a plain or a compressed tar, or stored or deflated in a zip.
TAR, COMPRESSED_TAR, STORED, DEFLATED = range(4)
SMALL_MEMBER = 1 << 20  # A zip's member up to this size is always read whole, and checked.


class Member(NamedTuple):
    """Where in an archive a file is. Only the fetch layer needs to know."""

    archive: "File"
    kind: int
    start: int  # The offset of its data in the inflated tar, or of its header in the zip.
    # Only the members of a zip have the remaining fields.
    stop: int = 0  # An offset that the data cannot pass.
    packed: int = 0  # The data's size in the zip.
    crc: int = 0


MEMBER_NUMBERS = len(Member._fields) - 1


class File(NamedTuple):
    """One version of one file, wherever it is: on a disk, in a store or in an archive."""

    place: Place
    key: str
    size: int
    version: str
    id: str  # A hash of the endpoint, the key, the size and the version.
    member: Member | None = None

    @property
    def url(self) -> str:
        return self.place.url(self.key)

    @property
    def whole(self) -> "Span":
        return Span(self, 0, self.size)

    def __repr__(self) -> str:
        return f"File({self.url!r}, {self.size})"

    def holding(self, key: str, size: int, id: str, member: Member) -> "File":
        """The file that stands for a member of this archive."""
        place = self.place
        if member.kind == COMPRESSED_TAR or (member.kind == DEFLATED and size > SMALL_MEMBER):
            place = Place(_INFLATED, f"{place.scheme}:{place.bucket}")
        return File(place, key, size, self.version, id, member)


class Span(NamedTuple):
    """A range of a file's bytes."""

    file: File
    start: int
    stop: int
    note: object = None  # What the format's parser needs besides the bytes. It gets (note, bytes).
    # A larger span that holds it, whose cache entry has been verified and is read in its place.
    within: "Span | None" = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def entry(self) -> str:
        """The name of this span's cache entry."""
        return f"{self.file.id}-{self.start}-{self.stop}"


def total_size(spans: Iterable[Span]) -> int:
    return sum(span.size for span in spans)


class Page(NamedTuple):
    """Some listed files, packed: a million of them as objects would take several times the room."""

    keys: bytes  # Joined by NUL, as are the versions.
    versions: bytes
    sizes: bytes
    ids: bytes

    def __bool__(self) -> bool:
        return bool(self.sizes)

    @property
    def files(self) -> int:
        return len(self.ids) // ID_BYTES

    def entries(self) -> Iterator[tuple[str, int, str]]:
        """Each file's key, size and version."""
        keys = decode(self.keys).split("\0")
        versions = decode(self.versions).split("\0")
        return zip(keys, array("q", self.sizes), versions, strict=False)

    def only_file(self, place: Place) -> File:
        """The file of a page that has just one."""
        (size,) = array("q", self.sizes)
        return File(place, decode(self.keys), size, decode(self.versions), self.ids.hex())


def pack(entries: Iterable[tuple[str, int, str]], identity: Callable[[str], str]) -> Page:
    """Pack (key, size, version) entries. `identity` gives a key's name across all endpoints."""
    keys = []
    versions = []
    sizes = array("q")
    ids = []
    for key, size, version in entries:
        keys.append(key)
        versions.append(version)
        sizes.append(size)
        ids.append(xxhash.xxh3_128_digest(encode(f"{identity(key)}\0{size}\0{version}")))
    return Page(
        encode("\0".join(keys)), encode("\0".join(versions)), sizes.tobytes(), b"".join(ids)
    )


def stated_version(version: str) -> str:
    """A version without its detail. For a local file it is the time, which a copy may keep."""
    return version.partition(DETAIL)[0]


def encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def decode(name: bytes | bytearray) -> str:
    return name.decode(errors="surrogateescape")
