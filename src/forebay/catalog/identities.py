"""The names by which `split` knows files, chosen to stay the same as sources are added."""

from collections import Counter

import numpy as np
import xxhash

from forebay.order.hashing import Indices, Keys
from forebay.storage.files import encode
from forebay.storage.listing.listing import Listing

# Files of one name in different sources fall on one side. That is harmless among large sources,
# but a thousand folders that each hold one `scan.png` would not be split at all.
SMALL_SOURCE = 32  # Samples.
MOST_NAMESAKES = 8  # Past so many small sources with one name, a file's folder counts too.


def file_identities(listing: Listing, samples: Indices) -> Keys:
    """A hash of each file's name under its own source. `samples` is how many each file holds."""
    names = listing.names.encoded()
    if not any(listing.bases):
        return np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(listing))
    skips = [len(encode(base)) for base in listing.bases]
    small = (np.bincount(listing.origins, samples) < SMALL_SOURCE).tolist()
    namesakes = Counter[bytes]()
    by_id: dict[bytes, int] = {}  # A file that is named twice falls on one side.
    found = np.empty(len(listing), np.uint64)
    for at, (name, origin) in enumerate(zip(names, listing.origins.tolist(), strict=True)):
        own = bytes(name[skips[origin] :])
        if not small[origin]:
            found[at] = xxhash.xxh3_64_intdigest(own)
            continue
        id = listing.ids[at].tobytes()
        if id not in by_id:
            namesakes[own] += 1
            by_id[id] = xxhash.xxh3_64_intdigest(own if namesakes[own] <= MOST_NAMESAKES else name)
        found[at] = by_id[id]
    return found
