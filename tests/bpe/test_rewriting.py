"""Normalizers, Metaspace and prefix spaces give the very ids of Hugging Face's library."""

import json
import lzma
import unicodedata
import warnings
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.bpe.encoder.rewriting import rewritten
from snugbatch.bpe.model import Rewrite
from snugbatch.bpe.spans import spans_of_texts
from snugbatch.tokenizing.encoders import HuggingFaceEncoder
from snugbatch.tokenizing.tokenizers import open_tokenizer
from tests.bpe.rewriting import byte_level, sentencepiece

CORPUS = ["the cat sat, the  cats sat on it", "café ệ > </b> a b a b 猫猫 한글"] * 9
MAKERS = {
    "qwen": byte_level,
    "prefix": lambda *given: byte_level(*given, nfc=False, prefix=True),
    "llama": sentencepiece,
    "gemma": lambda *given: sentencepiece(*given, stages="gemma", across_spaces=True),
    "mistral": lambda *given: sentencepiece(*given, stages=("first", False)),
    "split": lambda *given: sentencepiece(*given, stages=("always", True), across_spaces=True),
    "never": lambda *given: sentencepiece(*given, stages=("never", False), across_spaces=True),
}
PIECES = [*" ▁\n>abeé\u0301\u0323\u0302\u212b\u0958\u093c\u1112\u1161\u11ab猫😀\u0c3c", "  ", "the cat", "</b>"]
texts = st.lists(
    st.sampled_from([*PIECES, "<s>", "</s>", "<t>", "<u>"]) | st.characters(codec="utf-8"), max_size=12
).map("".join)


@cache
def pair(name):
    theirs = MAKERS[name](CORPUS, 320)
    return sb.Tokenizer.from_json(theirs.to_str()), theirs


def their_ids(tokenizer, batch, allow_special=True):
    tokenizer.encode_special_tokens = not allow_special
    return [encoding.ids for encoding in tokenizer.encode_batch(batch, add_special_tokens=False)]


@pytest.mark.parametrize("name", MAKERS)
@given(st.lists(texts, max_size=6), st.booleans())
def test_generated_text(name, batch, allow_special):
    ours, theirs = pair(name)
    rows = ours.encode_batch(batch, allow_special=allow_special)
    assert [row.tolist() for row in rows] == their_ids(theirs, batch, allow_special)
    assert [ours.decode(row) for row in rows] == theirs.decode_batch([row.tolist() for row in rows], False)


@pytest.mark.parametrize("name", MAKERS)
@given(st.lists(texts, min_size=1, max_size=6))
def test_tokens_are_located_as_that_library_locates_them(name, batch):
    encoder = _encoder(name)
    (ids, places), (expected_ids, expected) = (
        encoder.encode_located(batch),
        HuggingFaceEncoder(pair(name)[1].to_str()).encode_located(batch),
    )
    assert ids.values.tolist() == expected_ids.values.tolist() and places.tolist() == expected.tolist()


@cache
def _encoder(name):
    return open_tokenizer(pair(name)[1])[0]


def test_nfc_of_every_character_beside_marks_is_that_librarys():
    active = [
        c for c in map(chr, range(0x30000)) if unicodedata.combining(c) or unicodedata.decomposition(c)[:1].isalnum()
    ]
    batch = [form for c in active for form in (c, f"a\u0345{c}", f"e{c}\u0334\u0301", unicodedata.normalize("NFD", c))]
    (data, starts, ends), _ = rewritten(Rewrite(nfc=True), spans_of_texts(batch), np.ones(len(batch), bool))
    ours = [data[start:end].tobytes().decode() for start, end in zip(starts, ends, strict=True)]
    assert ours == list(map(tokenizers.normalizers.NFC().normalize_str, batch))


@pytest.mark.parametrize("name", ["qwen", "llama", "gemma"])
def test_real_text(name, outside_data):
    """The benchmark compares the whole of each file."""
    lines = []
    for path in sorted((outside_data / "text").glob("*.xz")):
        with lzma.open(path, "rt", encoding="utf-8") as file:
            lines += file.readlines(30_000)
    theirs = MAKERS[name](lines, 3000)
    assert [row.tolist() for row in sb.Tokenizer.from_json(theirs.to_str()).encode_batch(lines)] == their_ids(
        theirs, lines
    )


@pytest.mark.parametrize("name", MAKERS)
def test_saving_keeps_the_stages_and_other_formats_refuse(name, tmp_path):
    ours, theirs = pair(name)
    ours.save(tmp_path / "tokenizer.json")
    assert their_ids(tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), CORPUS) == their_ids(
        theirs, CORPUS
    )
    assert sb.Tokenizer.load(tmp_path).to_json() == ours.to_json()
    with pytest.raises(ValueError, match="cannot hold a normalizer"):
        ours.save(tmp_path / "ranks", "tiktoken")
    with pytest.raises(ValueError, match="cannot be a base"):
        sb.Tokenizer.train(texts=CORPUS, vocab_size=999, base=ours)


def test_a_store_is_the_same_whoever_runs_its_tokenizer_and_a_fallback_is_named(tmp_path, monkeypatch):
    theirs, records = pair("qwen")[1], [{"text": text} for text in CORPUS]
    with warnings.catch_warnings(action="error"):
        fast = sb.Tokens.build(records, tmp_path / "fast", tokenizer=theirs)
    assert isinstance(fast.tokenizer, sb.Tokenizer)
    monkeypatch.setattr("snugbatch.bpe.formats.huggingface_stages._NFC", None)
    with pytest.warns(
        sb.DataWarning, match="does not implement the normalizer 'NFC', so Hugging Face's runs"
    ) as caught:
        slow = sb.Tokens.build(records, tmp_path / "slow", tokenizer=theirs)
    assert len(caught) == 1 and isinstance(slow.tokenizer, tokenizers.Tokenizer)
    assert [sample["tokens"].tolist() for sample in slow] == [sample["tokens"].tolist() for sample in fast]
    monkeypatch.undo()
    assert len(sb.Mix([fast, sb.Tokens(slow.path)])) == 2 * len(CORPUS)


def test_an_older_files_metaspace():
    document = json.loads(pair("split")[1].to_str())
    document["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    assert (
        sb.Tokenizer.from_json(json.dumps(document)).encode(CORPUS[0]).tolist()
        == their_ids(pair("split")[1], CORPUS)[0]
    )
