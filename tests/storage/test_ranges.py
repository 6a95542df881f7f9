"""Every way of reading by range gives the bytes that slicing would."""

import io
import random

from forebay.storage.ranges import DirectReader, SeekableFile, StreamReader, join_chunks

DATA = random.Random(0).randbytes(100)


def test_a_file_object_reads_as_one_in_memory_does():
    draw = random.Random(1).randrange
    reader = DirectReader.of_bytes(DATA)
    reader.hold([(10, 30), (80, 100)])
    ours = SeekableFile(reader)
    theirs = io.BytesIO(DATA)
    for _ in range(500):
        position = draw(110)
        size = draw(-1, 40)
        assert ours.seek(position) == theirs.seek(position)
        assert ours.read(size) == theirs.read(size)
        assert ours.tell() == theirs.tell()


def test_only_what_comes_before_a_held_range_is_fetched():
    asked = []

    def fetch(ranges):
        asked.extend(ranges)
        return [DATA[start:stop] for start, stop in ranges]

    reader = DirectReader(len(DATA), fetch)
    reader.hold([(80, 100)])
    assert reader.read(85, 90) == DATA[85:90]
    assert reader.read(70, 90) == DATA[70:90]
    assert asked == [(80, 100), (70, 80)]


def test_a_stream_is_read_forwards_with_gaps_and_past_its_end():
    draw = random.Random(2).randrange
    for size in (1, 7, 100):
        for _ in range(50):
            stream = StreamReader(DATA[at : at + size] for at in range(0, len(DATA), size))
            start = 0
            while start < 120:
                stop = start + draw(30)
                assert stream.read(start, stop) == DATA[start:stop]
                start += draw(30)


def test_chunks_are_joined_and_a_range_past_them_is_short():
    def chunk(number):
        return memoryview(DATA)[8 * number : 8 * number + 8]

    for start in range(0, 110, 3):
        for stop in range(start, 120, 5):
            assert join_chunks(chunk, 8, start, stop) == DATA[start:stop]
