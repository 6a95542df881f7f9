"""`open` and `local_path`, for those who keep their own loading code."""

import builtins
import io
import os
from collections.abc import Mapping
from typing import IO, Any
from urllib.parse import unquote

from forebay._errors import UsageError
from forebay.cache.copies import copy_of
from forebay.share.folders import local_folder
from forebay.share.lookup import NotOneFile, file_lookup
from forebay.share.reading import CachingReader
from forebay.storage.archives.contents import bare, suffix
from forebay.storage.files import WEB
from forebay.storage.listing.sources import absolute
from forebay.storage.places import Places
from forebay.storage.ranges import SeekableFile


def open(
    url: str | os.PathLike[str],
    mode: str = "rb",
    *,
    encoding: str = "utf-8",
    errors: str | None = None,
    newline: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> IO[Any]:
    """A seekable file, of bytes or with `mode="r"` of text, read through the machine's cache.

    `url` is a path or URL of one file, which may be inside an archive.

        with fb.open("s3://pets/train.zip/cat/1.jpg") as file:
            image = PIL.Image.open(file).convert("RGB")
    """
    if mode not in ("rb", "r", "rt"):
        raise UsageError(f'fb.open only reads: mode is "rb" or "r", not {mode!r}.')
    lookup = file_lookup()
    file = lookup.find(absolute([url])[0], storage_options or {})
    stream: IO[bytes]
    if file.place.local and file.member is None:
        stream = builtins.open(file.key, "rb")  # noqa: SIM115
    else:
        raw = SeekableFile(CachingReader(lookup.session, file, lookup.keeper(file)))
        vars(raw).update(name=file.url, mode="rb")  # Libraries look for these, as `open` sets them.
        stream = io.BufferedReader(raw)
    return stream if mode == "rb" else io.TextIOWrapper(stream, encoding, errors, newline)


def local_path(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> str:
    """The path of a read-only copy in the machine's cache, or of the file itself if it is local.

    The path ends in the file's own name. Use it soon, and ask again rather than store it.
    A folder gives a real folder, which lasts while this process does. So does an archive whose name
    is followed by a slash.

        video = cv2.VideoCapture(fb.local_path("gs://clips/0001.mp4"))
    """
    lookup = file_lookup()
    source = absolute([url])[0]
    place, key = Places({}, b"").locate(source)
    try:
        if os.fspath(url).endswith("/") and suffix(place, key):
            raise NotOneFile
        file = lookup.find(source, storage_options or {})
    except NotOneFile:
        if place.local and os.path.isdir(key):
            return key
        return local_folder(lookup, source, storage_options or {})
    if file.place.local and file.member is None:
        return file.key
    name = file.key if file.member else bare(file.place, file.key)
    name = (unquote(name) if file.place.scheme in WEB else name).rpartition("/")[2]
    session = lookup.session
    keep = lookup.keeper(file)
    return copy_of(session.cache, file, name, lambda: CachingReader(session, file).pieces(), keep)
