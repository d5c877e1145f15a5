"""Texts and small tokenizers that the tests share."""

import json
import random
import warnings
from functools import cache

import tokenizers
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.bpe.splitting.patterns import SPLITS

WORDS = [
    *["the", "then", "there", "they're", "it's", "don't", "low", "lower", "newest", "widest", "2024", "3.14", "(see)"],
    *["...", "<eos>", "<0x41>", "పుస్తకం", "తెలుగు", "భాష", "किताब", "किताबें", "می\u200cروم", "tiếng", "Việt"],
    *["汉字", "中文", "ภาษาไทย", "👩\u200d👩\u200d👧", "aaa", "aaaa"],
]
KINDS = [(split, unit) for split in SPLITS for unit in ("char", "byte")]

# Python's tables may be older than the peers', so a code point that it calls unassigned may be anything.
_characters = st.characters(exclude_categories=["Cs", "Cn"], exclude_characters="\u0295\U0001171e")
_awkward = [
    *WORDS,
    *" \t\r\n\x00\x1c\x85\xa0\u2028\u3000'ſ/\u0301\u200d\ufe0f",
    "  ",
    "'ll",
    "'L",
    "'re",
    "'s",
    "12345",
    "Ab",
]
texts = st.lists(st.sampled_from(_awkward) | st.sampled_from(" '\n") | _characters, max_size=30).map("".join)


def corpus(lines=300, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 12))) for _ in range(lines)]


def train(texts, **options):
    """Small corpora run out of pairs, which is not what these tests are about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no pair")
        return sb.Tokenizer.train(texts=texts, **{"vocab_size": 450, "jobs": 1, **options})


@cache
def trained(split="words", unit="char"):
    return train(corpus(), split=split, unit=unit, special=["<eos>", "<pad>"])


def document_of(tokenizer):
    return json.loads(tokenizer.to_json())


def merges_of(tokenizer):
    return [tuple(merge) for merge in document_of(tokenizer)["model"]["merges"]]


def pieces(tokenizer, ids):
    return [tokenizer.decode([id_]) for id_ in ids]


def reference(document):
    return tokenizers.Tokenizer.from_str(json.dumps(document))


def assert_same_ids(ours, theirs, text):
    for allow_special in (True, False):
        theirs.encode_special_tokens = not allow_special
        expected = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(text, allow_special=allow_special).tolist() == expected


def load_text(folder, name, content, **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sb.Tokenizer.load(path, **options)
