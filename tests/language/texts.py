"""A small real tokenizer, documents that tell their own numbers, and ways to look at rows."""

import json
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
WORDS = [f"{a}{b}{c}" for a in ("ba", "ke", "lo", "mu", "é") for b in "dnrst" for c in "aeio"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def documents(count, words=60, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(words), 0.8, count).astype(int) + 1
    return [f"{seed}-{n} {' '.join(rng.choice(WORDS, size))}" for n, size in enumerate(lengths)]


@cache
def _trained(size):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    special = [END, "<|user|>", "<|assistant|>", "<|end|>"]
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    made.train_from_iterator(documents(200), trainers.BpeTrainer(vocab_size=size, **options))
    return made.to_str()


def tokenizer(size=400):
    """`END` is token 0."""
    return Tokenizer.from_str(_trained(size))


def pretrained(template=TEMPLATE):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(), eos_token=END, pad_token=END, chat_template=template
    )


def ids_of(texts, size=400):
    return [each.ids for each in tokenizer(size).encode_batch(list(texts))]


def write_rows(folder, rows, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    step = -(-len(rows) // files)
    for number in range(files):
        lines = (json.dumps(row) + "\n" for row in rows[number * step :][:step])
        (folder / f"{number:03}.jsonl").write_text("".join(lines))
    return folder


def write_texts(folder, texts, files=1):
    return write_rows(folder, [{"id": n, "text": text} for n, text in enumerate(texts)], files)


def pieces(batch):
    """The runs of tokens between the places where positions restart, without the padding."""
    found = []
    for ids, labels, positions in zip(*map(np.atleast_2d, columns(batch)), strict=True):
        edges = np.flatnonzero(positions == 0)
        assert edges[0] == 0 and (labels[edges] == -100).all()
        for own, own_labels, places in zip(
            *(np.split(each, edges[1:]) for each in (ids, labels, positions)), strict=True
        ):
            assert places.tolist() == list(range(len(own)))
            if own.any() or (own_labels != -100).any():
                found.append((own.tolist(), own_labels.tolist()))
    return found


def columns(batch):
    return [np.asarray(batch[name]) for name in ("input_ids", "labels", "position_ids")]


def rows_of(batches):
    return [sorted(row.tobytes() for row in batch["input_ids"]) for batch in batches]


def tokenized_pages(cache_dir):
    return set(cache_dir.rglob("*-tokens1-*"))
