"""The shortest whole format, to copy from: files of fixed-size records."""

import numpy as np
import pyarrow as pa

import forebay as fb
from forebay.dataset.readers.tables import read_table
from forebay.formats.base import Cut, Format, Opener
from forebay.storage.files import Span
from tests.data import epoch, flat, loader

RECORD = np.dtype([("id", "<i8"), ("x", "<f4")])
BLOCK_BYTES = 2000 * RECORD.itemsize


class Records(Format):
    stored_name = "records"

    def __init__(self, listing, columns):
        self.listing = listing
        self.columns = [name for name in RECORD.names if columns is None or name in columns]

    @property
    def signature(self):  # `only` narrows the columns, and the cached blocks hold just those.
        return repr(self.columns)

    def cut(self, access):
        cuts = []
        for size in self.listing.sizes.tolist():
            sizes = [min(BLOCK_BYTES, size - at) for at in range(0, size or 1, BLOCK_BYTES)]
            cuts.append(Cut(sizes, [each // RECORD.itemsize for each in sizes]))
        return cuts

    def blocks(self, file, first, access):
        stored = self.file(file)
        start = first * BLOCK_BYTES
        span = Span(stored, start, min(start + BLOCK_BYTES, stored.size))
        records = np.frombuffer(access.read([span], keep=False)[0], RECORD)
        yield pa.table({name: records[name] for name in self.columns})


class RecordsOpener(Opener):
    name = "read_records"
    extensions = (".rec",)

    def open(self, listing, columns, access):
        return Records(listing, columns)


def test_a_new_format_is_shuffled_split_and_narrowed_with_no_code_of_its_own(store):
    (folder := store.root / "records").mkdir()
    for number, ids in enumerate(np.split(np.arange(30_000), [9_000, 9_000, 20_500])):
        np.rec.fromarrays([ids, ids / 2], RECORD).tofile(folder / f"{number}.rec")
    rows = read_table("s3://records", RecordsOpener(), None, {})
    assert isinstance(rows, fb.Dataset)
    assert rows[20_001] == {"id": 20_001, "x": 10_000.5}
    found = [
        flat(epoch(loader(part.select("id"), 500, shuffle=True, shuffle_bytes="200KB"), "id"))
        for part in rows.split(0.7, 0.3)
    ]
    assert sorted(flat(found)) == list(range(30_000))
    assert found[0] != sorted(found[0])
