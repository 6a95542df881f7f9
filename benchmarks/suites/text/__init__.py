"""Packed rows of tokens from raw text on the store, with both releases of tokenizers."""

from __future__ import annotations

from benchmarks import workloads
from benchmarks.model import Row, Scenario, Suite, Target
from benchmarks.suites.text import contenders as run
from benchmarks.suites.text.corpus import token_files, tokens_litdata, tokens_mds, web_text

SLOW_SHARE = 0.05  # tokenizers 0.x would take minutes a row on the whole corpus.
NEW = "tokenizers"
web_text_tenfold = workloads.tenfold(web_text)

HEADINGS = {
    "tokens": "Tokens, millions",
    "cold": "First epoch, M tokens/s",
    "warm": "Later epochs, M tokens/s",
    "again": "Tokenised again, %",
    "split": "Split, %",
    "whole": "Whole, %",
    "alike": "ByLength, %",
}
SCENARIOS = {
    "old": Scenario("tokenizers 0.x, on a twentieth", ["tokens", "first_batch", "cold"]),
    "new": Scenario("tokenizers 1.x", ["tokens", "first_batch", "cold", "warm"]),
    "converted": Scenario("Tokens that were made before", ["tokens", "cold", "warm"]),
    "start": Scenario("The first 2,000 batches", ["first_batch", "private"]),
    "resume": Scenario("Resuming at 90%, on one rank of four", ["first_batch", "again"]),
    "padding": Scenario("Padding, on a fifth", ["split", "whole", "alike"]),
}
STREAMING = {"workers": 0, "at_once": 1000}
ROWS = [
    Row("old/bare", run.bare, web_text, {"at_once": 250}, scale=SLOW_SHARE),
    Row("old/forebay", run.forebay, web_text, scale=SLOW_SHARE),
    Row("old/huggingface", run.huggingface, web_text, STREAMING, scale=SLOW_SHARE),
    Row("new/bare", run.bare, web_text, {"at_once": 1000}, NEW),
    Row("new/forebay", run.forebay, web_text, {"epochs": 3}, NEW),
    Row("new/huggingface", run.huggingface, web_text, STREAMING, NEW),
    Row("converted/forebay", run.read_tokens, token_files),
    Row("converted/litdata", run.litdata, tokens_litdata, {"workers": 0}, "litdata"),
    Row(
        "converted/ids-only",
        run.litdata,
        tokens_litdata,
        {"workers": 0, "labelled": False},
        "litdata",
    ),
    Row("converted/mosaicml", run.mosaicml, tokens_mds, {"workers": 0}, "mosaicml"),
    Row("start/once", run.forebay, web_text, {"steps": 2000}, NEW),
    Row("start/tenfold", run.forebay, web_text_tenfold, {"steps": 2000}, NEW),
    Row("resume/forebay", run.resume, web_text, {}, NEW),
    *(Row(f"padding/{n}", run.padding, web_text, {"length": n}, NEW, 0.2) for n in (2048, 8192)),
]
TARGETS = [
    *(
        Target(f"Cold, {key}, over {peer}", f"{key}/forebay:cold", f"{key}/{peer}:cold", at_least)
        for key, peer, at_least in [
            ("old", "bare", 0.8),
            ("new", "bare", 0.5),
            ("old", "huggingface", 0.9),
            ("new", "huggingface", 1.2),
        ]
    ),
    *(
        Target(f"Later epochs over {peer}", "new/forebay:warm", f"converted/{peer}:warm", 2)
        for peer in ("litdata", "mosaicml")
    ),
    Target("The first batch, s", "start/once:first_batch", at_most=3),
    Target("The same with ten times the corpus", "start/tenfold:first_batch", at_most=3),
    Target("Private memory, tenfold", "start/tenfold:private", "start/once:private", at_most=1.1),
    *(
        Target(f"Padding at {n}: {HEADINGS[figure]}", f"padding/{n}:{figure}", at_most=most)
        for n in (2048, 8192)
        for figure, most in [("split", 0.5), ("whole", 2), ("alike", 5)]
    ),
]

SUITE = Suite(SCENARIOS, ROWS, TARGETS, HEADINGS)
