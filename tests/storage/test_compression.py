"""Compressed data comes out whole however it is fed, and bad data is refused by name."""

import bz2
import gzip
import lzma
import random

import pyarrow as pa
import pytest

import forebay as fb
from forebay.storage import compression
from forebay.storage.compression import Inflater, codec_of_magic, codec_of_name, inflate

PACK = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}
TEXT = b"".join(b"%d,%d\n" % (n, n * n) for n in range(40_000))
each_codec = pytest.mark.parametrize("codec", PACK)


@each_codec
def test_members_come_out_whole_however_they_are_fed(codec, monkeypatch):
    monkeypatch.setattr(compression, "PIECE", 5000)
    packed = PACK[codec](TEXT) + PACK[codec](b"") + PACK[codec](TEXT[::-1]) + bytes(8)
    assert codec_of_magic(packed) == codec
    rng, inflater, out, at = random.Random(0), Inflater(codec, "f"), b"", 0
    while at < len(packed):
        step = rng.choice([1, 7, 3000, 90_000])
        out += b"".join(inflater.feed(packed[at : at + step]))
        at += step
        assert out == b"".join(Inflater(codec, "f").feed(packed[:at]))
    inflater.finish()
    assert out == TEXT + TEXT[::-1]


@each_codec
def test_short_and_damaged_data_are_refused_by_name(codec):
    packed = PACK[codec](TEXT)
    with pytest.raises(fb.FormatError, match="shard is cut short"):
        inflate(packed[:-3], codec, "shard")
    with pytest.raises(fb.FormatError, match="shard is damaged"):
        inflate(packed + b"this is no member", codec, "shard")


@each_codec
def test_a_bomb_is_refused_or_held_to_the_stated_ratio(codec, monkeypatch):
    monkeypatch.setattr(compression, "FREE_EXPANSION", 1 << 20)
    with pytest.raises(fb.FormatError, match="bomb expands to more than 500 times"):
        inflate(PACK[codec](bytes(16 << 20)), codec, "bomb")


def test_names_tell_codecs_in_any_letter_case():
    names = ["a.CSV.GZ", "a.tar.zst", "gz", "a.gz/b.csv"]
    assert [codec_of_name(name) for name in names] == ["gzip", "zstd", None, None]
