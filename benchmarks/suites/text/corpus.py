"""1 GB of JSONL with web-like words and lengths, gpt2's tokenizer, and the peers' converted tokens.

Words follow Zipf's law over gpt2's vocabulary. One in twelve is a rare compound, from a million,
which a tokenizer's own cache of words does not hold. Documents have a median of about 600 tokens.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers, workloads
from benchmarks.model import PROJECT

FILES = 122
WORDS_A_FILE = 1_550_000
COMPOUNDS = 1_000_000
LENGTH = 2048
EOS = 50256


def gpt2(out: Path, scale: float) -> None:
    """The one download of the benchmarks, made before any run."""
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), out)


def tokenizer_file(workload: Path) -> Path:
    return workloads.ensure(workload.parent, gpt2, 1) / "tokenizer.json"


def web_text(out: Path, scale: float) -> None:
    import pyarrow as pa

    rng = np.random.default_rng(0)
    vocabulary = json.loads(tokenizer_file(out).read_bytes())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)[256:]
    common = [" " + t[1:] for t in tokens if t[0] == "Ġ" and t[1:].isascii() and t[1:].isalnum()]
    common[2:2] = [",", ".", ".\\n\\n", "'s", " —", " café"]
    endings = [t for t in tokens if t.isascii() and t.isalnum()]
    halves = zip(rng.choice(common, COMPOUNDS), rng.choice(endings, COMPOUNDS), strict=True)
    words = pa.array([*common, *map("".join, halves)])
    zipf = 1 / (np.arange(len(common)) + 3)
    for number in workloads.scaled(FILES, scale):
        drawn = rng.choice(len(common), WORDS_A_FILE, p=zipf / zipf.sum())
        rare = rng.random(WORDS_A_FILE) < 1 / 12
        drawn[rare] = len(common) + rng.integers(COMPOUNDS, size=rare.sum())
        _, offsets, text = words.take(drawn).buffers()
        ends = np.cumsum(rng.lognormal(np.log(520), 1, WORDS_A_FILE // 100).astype(int) + 1)
        edges = np.frombuffer(offsets, np.int32)[[0, *ends[ends < WORDS_A_FILE]]].tolist()
        lines = (b'{"text": "%b"}\n' % text[a:b].to_pybytes() for a, b in pairwise(edges))
        (out / f"{number:03}.jsonl").write_bytes(b"".join(lines))


def texts_by_file(folder: Path) -> Iterator[list[str]]:
    for file in workloads.files(folder):
        yield [json.loads(line)["text"] for line in file.read_bytes().splitlines()]


class Bare:
    """The quickest call of whichever tokenizers is installed."""

    def __init__(self, workload: Path) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(str(tokenizer_file(workload)))
        self.is_compiled = hasattr(self.tokenizer, "compile")
        if self.is_compiled:
            self.tokenizer = self.tokenizer.compile()

    def __call__(self, texts: list[str]) -> list[Any]:
        if self.is_compiled:
            return [np.from_dlpack(e.ids_dlpack) for e in self.tokenizer.encode_batch(texts)]
        return [np.array(e.ids, np.uint32) for e in self.tokenizer.encode_batch_fast(texts)]

    def rows(self, texts: list[str]) -> np.ndarray:
        """Joined and cut to length. What does not fill a row is dropped, as recipes do."""
        end = np.array([EOS], np.uint32)
        tokens = np.concatenate([part for ids in self(texts) for part in (ids, end)])
        return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)


def _convert(peer: str, source: Path, out: Path) -> None:
    from benchmarks.runner import OFFLINE

    code = f"import sys, {__name__} as corpus; corpus.write_converted(*sys.argv[1:])"
    command = [peers.python(peer), "-c", code, peer, source, out]
    subprocess.run(command, env=os.environ | OFFLINE, cwd=PROJECT, check=True, stdout=sys.stderr)


def token_files(out: Path, scale: float) -> None:
    _convert("tokenizers", workloads.ensure(out.parent, web_text, scale), out)


def tokens_mds(out: Path, scale: float) -> None:
    _convert("mosaicml", workloads.ensure(out.parent, token_files, scale), out)


def tokens_litdata(out: Path, scale: float) -> None:
    _convert("litdata", workloads.ensure(out.parent, token_files, scale), out)


def write_converted(peer: str, *folders: str) -> None:
    """It runs in the peer's environment."""
    source, out = map(Path, folders)
    files = (np.fromfile(file, np.uint16) for file in workloads.files(source))
    if peer == "tokenizers":
        bare = Bare(source)
        for number, texts in enumerate(texts_by_file(source)):
            bare.rows(texts).astype(np.uint16).tofile(out / f"{number:03}.bin")
    elif peer == "mosaicml":
        from streaming import MDSWriter

        with MDSWriter(out=str(out), columns={"tokens": f"ndarray:uint16:{LENGTH}"}) as writer:
            for row in (row for tokens in files for row in tokens.reshape(-1, LENGTH)):
                writer.write({"tokens": row})
    else:
        import torch
        from litdata.streaming.item_loader import TokensLoader
        from litdata.streaming.writer import BinaryWriter

        writer = BinaryWriter(str(out), chunk_bytes="64MB", item_loader=TokensLoader())
        for number, tokens in enumerate(files):
            writer[number] = torch.from_numpy(tokens)
        writer.done()
        writer.merge()
