import pickle
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.bpe import tokenizer as tokenizer_module
from snugbatch.bpe.encoder import cache
from snugbatch.bpe.encoder.encoder import merge_each
from snugbatch.bpe.encoder.pair_table import new_pair_table
from snugbatch.bpe.encoder.tables import tables_of
from snugbatch.bpe.encoding import encode_spans
from snugbatch.bpe.spans import span_of, spans_of, spans_of_texts
from snugbatch.bpe.splitting.patterns import SPLITS
from tests.bpe import twins
from tests.bpe.samples import (
    KINDS,
    assert_same_ids,
    corpus,
    document_of,
    merges_of,
    pieces,
    reference,
    texts,
    train,
    trained,
)


def copy_of(tokenizer):
    return pickle.loads(pickle.dumps(tokenizer))


def lists(rows):
    return [row.tolist() for row in rows]


@given(texts, st.sampled_from([0.0, 0.3, 1.0]), st.booleans())
def test_decoding_undoes_encoding(text, dropout, allow_special):
    for kind in KINDS:
        tokenizer = trained(*kind)
        assert tokenizer.decode(tokenizer.encode(text, dropout=dropout, allow_special=allow_special)) == text


@given(st.text("ab \n", max_size=60))
def test_encoding_agrees_with_its_twin(text):
    tokenizer = train(["abab aab abbb\nbaaa aaaa ab ba", " bb  b"], split="none", vocab_size=290)
    expected = [
        piece for word in twins.split(SPLITS["none"], text) for piece in twins.segment(word, merges_of(tokenizer))
    ]
    assert pieces(tokenizer, tokenizer.encode(text)) == expected


@pytest.mark.parametrize("length", [15, 16, 17, 240, 241, 1022, 1023, 1024, 1025, 2500])
def test_words_around_each_size_at_which_the_encoder_changes_its_way(length):
    draw = random.Random(length)
    words = ["".join(draw.choices("abc", k=length)) for _ in range(2)]
    tokenizer = train([word[:200] for word in words], vocab_size=280)
    for word in words * 2:
        assert pieces(tokenizer, tokenizer.encode(word)) == twins.segment(word, merges_of(tokenizer))


@pytest.mark.parametrize("alphabet", ["z", "汉字中文的一是不了人"])
def test_one_huge_word_trains_and_comes_back(alphabet):
    word = "".join(random.Random(0).choices(alphabet, k=1_000_000))
    tokenizer = train([word], vocab_size=300)
    for dropout in (0.0, 0.1):
        ids = tokenizer.encode(f"a {word} b", dropout=dropout)
        assert len(ids) < 900_000
        assert tokenizer.decode(ids) == f"a {word} b"


@pytest.mark.parametrize("limit", [("_SLOTS", 16), ("_TEXT_BYTES", 600), ("_IDS", 300)])
@pytest.mark.parametrize("unit", ["char", "byte"])
def test_a_full_cache_starts_afresh(monkeypatch, limit, unit):
    text = "\n".join(corpus(seed=5)).replace("e ", "e")
    expected = trained("words", unit).encode(text)
    monkeypatch.setattr(cache, *limit)
    assert np.array_equal(copy_of(trained("words", unit)).encode(text), expected)


def test_long_words_that_fall_apart_at_seams():
    """Between its known words, and within a run of letters that needs more scratch space, no merge can cross."""
    tokenizer = trained("spaces", "byte")
    for text in ["".join(corpus(9)).replace(" ", ""), f"the 汉字lower{'a' * 3000}中文 the"]:
        assert_same_ids(tokenizer, reference(document_of(tokenizer)), text)


def test_a_batch_has_the_ids_of_its_texts_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_BYTES_A_THREAD", 100)
    lines, tokenizer = ["", *corpus(seed=1), "", ""], trained()
    expected = [tokenizer.encode(line, allow_special=True).tolist() for line in lines]
    dropped = lists(tokenizer.encode_batch(lines, dropout=0.2, allow_special=True, jobs=1))
    for jobs in (1, 2, 7):
        assert lists(tokenizer.encode_batch(iter(lines), allow_special=True, jobs=jobs)) == expected
        assert lists(tokenizer.encode_batch(lines, dropout=0.2, allow_special=True, jobs=jobs)) == dropped
    assert len(tokenizer.encode_batch([])) == 0


def test_threads_share_one_tokenizer():
    documents = ["\n".join(corpus(seed=seed)) for seed in range(8)] * 3
    with ThreadPoolExecutor(6) as pool:
        assert lists(pool.map(copy_of(trained()).encode, documents)) == lists(map(trained().encode, documents))


def test_special_tokens_stay_text_unless_allowed():
    tokenizer = trained("none")  # Its corpus has "<eos>" as text, many times.
    assert (tokenizer.eos_id, tokenizer.pad_id, tokenizer.unk_id) == (0, 1, None)
    assert (tokenizer.token_id("<eos>"), tokenizer.token_id("no such token")) == (0, None)
    assert 0 not in tokenizer.encode("<eos>")
    assert tokenizer.encode("<eos>t<pad><eos>", allow_special=True).tolist() == [0, tokenizer.token_id("t"), 1, 0]


def test_dropout_draws_as_the_published_algorithm_does():
    tokenizer = train(["abababaaab", "aaaab", "ba"], vocab_size=266)
    merges, draw, tries = merges_of(tokenizer), random.Random(0), 6000
    rows = Counter(map(tuple, lists(tokenizer.encode_batch(["ababaaab"] * tries, dropout=0.3))))
    ours = Counter({tuple(pieces(tokenizer, row)): count for row, count in rows.items()})
    theirs = Counter(tuple(twins.segment("ababaaab", merges, 0.3, draw)) for _ in range(tries))
    chi_squared = sum((ours[way] - theirs[way]) ** 2 / total for way, total in (ours + theirs).items())
    assert len(ours) > 10
    assert chi_squared < 2 * len(ours + theirs)


def test_dropout_follows_its_seed_and_leaves_no_trace():
    tokenizer, text = copy_of(trained()), " ".join(corpus(20))
    first, again, other = (tokenizer.encode(text, dropout=0.3, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other
    assert tokenizer.encode(text).tolist() == trained().encode(text).tolist() != first
    assert tokenizer.encode(text, dropout=0.3, seed=1).tolist() == first
    assert pieces(tokenizer, tokenizer.encode("the lower", dropout=1)) == list("the lower")


def test_a_span_under_dropout_depends_on_its_text_and_key_alone():
    lines, keys = corpus(20), np.arange(20, dtype=np.uint64)
    options = {"dropout": 0.4, "allow_special": True}
    together = encode_spans(trained(), *spans_of_texts(lines), keys=keys, **options)
    backwards = encode_spans(trained(), *spans_of_texts(lines[::-1]), keys=keys[::-1], **options)
    assert lists(together) == lists(backwards)[::-1]


@pytest.mark.parametrize("bounds", [([0], [9]), ([-1], [2]), ([2], [1]), ([0, 1], [2])])
def test_spans_outside_the_data_are_refused(bounds):
    with pytest.raises(ValueError, match="spans within the 3 bytes"):
        encode_spans(trained(), np.frombuffer(b"abc", np.uint8), *map(np.array, bounds))


def test_a_long_text_comes_back_and_a_surrogate_in_it_is_placed():
    text = "aé汉👩 " * 20_000
    assert trained().decode(trained().encode(text)) == text
    with pytest.raises(sb.DataError, match=r"text has the lone surrogate U\+D800 at position 100000"):
        trained().encode(text + "\ud800")


def test_a_long_text_has_the_utf8_that_python_gives():
    narrow = "".join(map(chr, [*range(0xD800), *range(0xE000, 1 << 16)]))
    text = narrow + "a" * 70_000 + "\U00010000\U0010ffff" + narrow[::-1] * 2
    assert span_of(text)[0].tobytes() == text.encode()
    with pytest.raises(sb.DataError, match=rf"U\+D83D at position {len(narrow)}"):
        span_of(narrow + "\ud83d\ude00")


def test_decode_takes_any_sequence_of_ids():
    ids = trained().encode("the lower")
    for given_as in (ids.tolist(), tuple(ids), iter(ids), ids.astype(np.uint16)):
        assert trained().decode(given_as) == "the lower"
    assert trained().decode([]) == ""
    assert trained().decode(trained().encode("€")[:2]) == "\ufffd"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.encode("a\udc80"), sb.DataError, r"lone surrogate U\+DC80 at position 1"),
        (lambda t: t.encode_batch(["a", "\ud800"]), sb.DataError, r"texts\[1\] has the lone surrogate"),
        (lambda t: t.encode(b"a"), TypeError, "text must be a string, not b'a'"),
        (lambda t: t.encode_batch(["a", None]), TypeError, r"texts\[1\] must be a string, not None"),
        (lambda t: t.encode_batch("abc"), TypeError, "several strings, not the one 'abc'"),
        (lambda t: t.encode("a", dropout=1.5), ValueError, "dropout must be from 0 to 1"),
        (lambda t: t.decode([5, 450]), sb.DataError, "the id 450 at position 1 is unknown: ids run from 0 to 449"),
        (lambda t: t.decode([-100]), sb.DataError, "the id -100 at position 0"),
        (lambda t: t.decode([10**30]), sb.DataError, f"the id {10**30} at position 0"),
        (lambda t: t.decode([1.5]), TypeError, "one sequence of whole numbers"),
        (lambda t: t.decode([[1], [2]]), TypeError, "one sequence of whole numbers"),
        (lambda t: sb.Tokenizer("tokenizer.json"), TypeError, r"Tokenizer.load\(path\)"),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(trained("none"))


@pytest.mark.parametrize("first_id", [0, (1 << 20) - 128, 1 << 20])
def test_the_cache_gives_back_any_number_of_ids_of_any_size(first_id):
    tables = tables_of(trained()._model)
    alphabet = np.arange(first_id, first_id + 256, dtype=np.int32)
    tables = tables._replace(
        ranks=new_pair_table(0), spelling=tables.spelling._replace(by_character=False, alphabet=alphabet)
    )
    words = [text.encode()[:length] for text in ("abcdefghijk", "aéÿÿbcdef") for length in range(1, 12)] * 2
    rows = merge_each(tables, *spans_of(words))
    assert [row.tolist() for row in rows] == [[first_id + byte for byte in word] for word in words]


@pytest.mark.parametrize("lines", [[], [""], ["", "é", ""] * 50, ["a\0b", "\0", "c"]])
def test_a_batch_may_have_empty_texts_and_zero_bytes(lines):
    rows = trained().encode_batch(lines)
    assert [row.tolist() for row in rows] == [trained().encode(line).tolist() for line in lines]
