"""Keep JPEGs' entry points in the cache, so that the kernel finds them only once a machine."""

from collections.abc import Mapping
from functools import partial

import xxhash

from forebay.cache.cache import Cache, EntryKey
from forebay.decoders.jpeg import Jpeg
from forebay.decoders.picture import Picture
from forebay.samples.samples import Origins
from forebay.storage.files import ID_BYTES, encode

FORMAT = 1  # Raise it when the kernel lays entry points out or spaces them in another way.
LEAST_BYTES = 16 << 10  # A smaller file's are found about as quickly as they are looked up.


def use_entry_points(
    pictures: Mapping[int, Picture], origins: Origins, column: str, cache: Cache
) -> None:
    """Give these samples' JPEGs the entry points that the cache has, or a way to store them.

    Wrong ones could give wrong pixels, so an entry is named by a hash of the file's bytes, and the
    cache verifies it with that name.
    """
    jpegs = []
    keys = []
    for at, picture in pictures.items():
        if not isinstance(picture, Jpeg) or len(picture.data) < LEAST_BYTES:
            continue
        if picture.kernel_bands and (neighbours := origins.neighbours(at)):
            # With the name, a benchmark of repeated files is no faster than one of real files.
            seed = xxhash.xxh3_64_intdigest(encode(origins.name(at)))
            entry = xxhash.xxh3_128_hexdigest(picture.data, seed)
            pack = xxhash.xxh3_64_hexdigest(encode(f"{neighbours} {column}"))
            prefix = f"{neighbours[: 2 * ID_BYTES]}-points{FORMAT}"
            jpegs.append(picture)
            keys.append(EntryKey(f"{prefix}-{entry}", f"{prefix}-pack1-{pack}"))
    for jpeg, key, found in zip(jpegs, keys, cache.read_many(keys), strict=True):
        if found is None:
            jpeg.keep_entry_points = partial(cache.offer, key)
        else:
            jpeg.entry_points = bytes(found)
