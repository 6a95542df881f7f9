import gzip
import struct
from itertools import pairwise

import numpy as np
import pytest

import forebay as fb
from tests.data import flat, loader
from tests.language.texts import columns, documents, pieces

EOS = 50256


def texts(source, *arguments, **options):
    return [row["text"] for row in fb.read_text(source, *arguments, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("squeezed", [False, True])
def test_lines_paragraphs_and_files_cross_the_edges_of_blocks(tmp_path, ending, squeezed):
    rng = np.random.default_rng(0)
    lines = documents(4000, 20)
    edges = [0, *sorted(set(rng.integers(1, 2000, 600).tolist())), 3500, 4000]
    paragraphs = ["\n".join(lines[a:b]) for a, b in pairwise(edges)]
    whole = "".join(each + rng.choice(["\n\n", "\n \n", "\n\n\n\n"]) for each in paragraphs)
    data = ("\ufeff" + whole.replace("\n", ending)).encode()
    (tmp_path / ("a.txt" + ".gz" * squeezed)).write_bytes(gzip.compress(data) if squeezed else data)
    (tmp_path / "b.txt").write_text('last, "line"')
    assert texts(tmp_path) == [*lines, 'last, "line"']
    assert texts(tmp_path, "paragraph") == [*paragraphs, 'last, "line"']
    assert texts(tmp_path, by="file") == [whole, 'last, "line"']
    assert len(fb.read_text(tmp_path, "paragraph")) == len(paragraphs) + 1
    shuffled = loader(fb.read_text(tmp_path), 512, shuffle=True)
    assert sorted(text for batch in shuffled for text in batch["text"]) == sorted(texts(tmp_path))


def test_text_in_another_encoding_needs_its_name(tmp_path):
    (file := tmp_path / "a.txt").write_bytes("café\nnaïve\n".encode("cp1252"))
    with pytest.raises(fb.FormatError, match=r"a\.txt.*encoding="):
        texts(file)
    assert texts(file, encoding="cp1252") == ["café", "naïve"]
    file.write_bytes("café\n\nnaïve\n".encode("utf-16"))
    assert texts(file, "paragraph", encoding="utf-16") == ["café", "naïve"]
    with pytest.raises(fb.UsageError, match="by is"):
        texts(file, "word")


def token_lists(count=3000):
    rng = np.random.default_rng(0)
    return [np.append(rng.integers(1, EOS, n), EOS) for n in rng.integers(1, 500, count)]


def write_megatron(stem, lists, dtype="<u2"):
    tokens = np.concatenate(lists).astype(dtype)
    sizes = np.array(list(map(len, lists)))
    kind = {"<u2": 8, "<i4": 4}[dtype]
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, kind, len(lists), len(lists) + 1)
    arrays = [
        sizes.astype("<i4"),
        (sizes.cumsum() - sizes) * tokens.itemsize,
        np.arange(len(lists) + 1),
    ]
    stem.with_suffix(".idx").write_bytes(head + b"".join(each.tobytes() for each in arrays))
    stem.with_suffix(".bin").write_bytes(tokens.tobytes())


def write_llm_c(file, tokens, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = [*{"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype], len(tokens)]
    file.write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


@pytest.mark.slow
def test_every_kind_of_token_file_gives_the_rows_that_pack_would(store):
    lists = token_lists()
    tokens = np.concatenate(lists)
    (root := store.root / "tokens").mkdir()
    write_megatron(root / "short", lists)
    write_megatron(root / "wide", lists, "<i4")
    write_llm_c(root / "gpt.bin", tokens)
    write_llm_c(root / "llama.bin", tokens, "<u4")
    tokens.astype("<u2").tofile(root / "nano.bin")
    tokens.astype("<u4").tofile(root / "bare.bin")
    np.save(root / "array.npy", tokens)
    rows = fb.from_sequence([{"input_ids": each} for each in lists[:400]]).pack(300, eos=EOS)
    expected = columns(next(iter(loader(rows, 100))))
    marked = {"eos": EOS}
    for name, options in {
        "short.bin": {},
        "wide.*": {},
        "gpt.bin": marked,
        "llama.bin": marked,
        "nano.bin": marked,
        "bare.bin": marked | {"dtype": "uint32"},
        "array.npy": marked,
    }.items():
        for source in root / name, f"gs://tokens/{name}":
            ds = fb.read_tokens(source, 300, **options)
            (batch,) = loader(ds, 10_000)
            assert all(map(np.array_equal, (each[:100] for each in columns(batch)), expected))
            assert np.array_equal(batch["input_ids"].ravel()[: len(tokens)], tokens)
            assert (batch["labels"].ravel()[len(tokens) :] == -100).all()
            starts = np.flatnonzero(batch["position_ids"].ravel()[: len(tokens)] == 0)
            ends = np.flatnonzero(tokens[:-1] == EOS)
            assert np.array_equal(starts, np.union1d(ends + 1, np.arange(0, len(tokens), 300)))
            assert len(ds) == -(-len(tokens) // 300)
    shuffled = list(loader(fb.read_tokens(root / "short.bin", 300), 64, shuffle=True))
    in_turn = list(loader(fb.read_tokens(root / "short.bin", 300), 64))
    assert sorted(flat(map(pieces, shuffled))) == sorted(flat(map(pieces, in_turn)))


def test_a_token_file_of_another_type_or_with_a_cut_end_is_refused(tmp_path):
    lists = token_lists(50)
    tokens = np.concatenate(lists)
    write_megatron(tmp_path / "good", lists)
    write_megatron(tmp_path / "cut", lists)
    write_llm_c(tmp_path / "short.bin", tokens)
    np.save(tmp_path / "part.npy", tokens)
    for name in "cut.bin", "short.bin", "part.npy":
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-8])
    (tmp_path / "odd.bin").write_bytes(tokens.astype("<u2").tobytes()[:-1])
    tokens.astype("<u4").tofile(tmp_path / "wide.bin")
    tokens.astype("<i8").tofile(tmp_path / "long.bin")
    tokens[:1000].astype("<u2").tofile(tmp_path / "narrow.bin")
    np.save(tmp_path / "floats.npy", tokens.astype(float))
    for name, dtype, cause in [
        ("cut.bin", None, "cut short"),
        ("short.bin", None, "cut short"),
        ("part.npy", None, "short|ends"),
        ("odd.bin", None, "cut short"),
        ("wide.bin", None, "dtype="),
        ("long.bin", None, "dtype="),
        ("long.bin", "uint32", "dtype="),
        ("narrow.bin", "uint32", "dtype="),
        ("good.bin", "uint32", "dtype="),
        ("good.idx", None, r"\.bin"),
        ("floats.npy", None, "integers"),
    ]:
        with pytest.raises(fb.FormatError, match=cause) as raised:
            list(fb.read_tokens(tmp_path / name, 64, dtype))
        assert name[:-4] in str(raised.value)


def test_each_of_many_named_files_has_its_index(tmp_path):
    for number in range(70):
        write_megatron(tmp_path / f"{number:02}", [np.arange(1, 4), np.arange(1, 6)])
    rows = fb.read_tokens(f"{tmp_path}/*.bin", 8)
    assert [row["position_ids"].tolist() for row in rows] == [[0, 1, 2, 0, 1, 2, 3, 4]] * 70


def test_a_signed_index_is_not_read_as_tokens(store):
    (store.root / "b").mkdir()
    write_megatron(store.root / "b" / "a", [np.arange(1, 4), np.arange(1, 6)])
    (row,) = fb.read_tokens([f"{store.url}/b/a.{ending}?sig=1" for ending in ("bin", "idx")], 8)
    assert row["position_ids"].tolist() == [0, 1, 2, 0, 1, 2, 3, 4]
