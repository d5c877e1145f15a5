from itertools import pairwise, product

import numpy as np
import pytest
import tokenizers
from hypothesis import given

from snugbatch.bpe.spans import spans_of, spans_of_texts
from snugbatch.bpe.splitting import charsets
from snugbatch.bpe.splitting.automaton import scanner_for
from snugbatch.bpe.splitting.patterns import DIGITS_THEN_GPT2, PUBLISHED_SPLITS, SEPARATED, SPLITS
from snugbatch.bpe.splitting.syntax import PatternError
from snugbatch.bpe.splitting.words import word_ends
from tests.bpe import twins
from tests.bpe.samples import corpus, texts

PATTERNS = SPLITS | PUBLISHED_SPLITS | {"digits": DIGITS_THEN_GPT2, "separated": SEPARATED}
# With this much after it, a text is scanned 64 bytes at a time.
ROOM_AHEAD = "é" * 32


def split_each(pattern, strings):
    data, starts, ends = spans_of_texts(strings)
    raw, rows = data.tobytes(), word_ends(pattern, data, starts, ends)
    return [
        [raw[a:b].decode() for a, b in pairwise([start, *row.tolist()])]
        for start, row in zip(starts, rows, strict=True)
    ]


def split(pattern, text):
    return split_each(pattern, [text])[0]


@given(texts)
def test_each_split_cuts_as_its_pattern_does(text):
    for pattern in PATTERNS.values():
        wanted = twins.split(pattern, text)
        assert split_each(pattern, [text, ROOM_AHEAD, text])[::2] == [wanted, wanted]


@pytest.mark.parametrize("name", PATTERNS)
def test_every_short_string_of_the_characters_that_matter(name):
    strings = ["".join(characters) for characters in product(" \n'lS1\u0301", repeat=4)]
    assert split_each(PATTERNS[name], strings) == [twins.split(PATTERNS[name], string) for string in strings]
    text = "".join(strings)  # Thousands of words, so the scanner pauses with cuts still open.
    assert split(PATTERNS[name], text) == twins.split(PATTERNS[name], text)


@pytest.mark.parametrize(
    "word", ["किताब", "పుస్తకం", "می\u200cروم", "ක්\u200dෂ", "ภาษาที่", "ខ្មែរ", "မြန်မာ", "e\u0302\u0301t"]
)
def test_marks_and_joiners_stay_with_their_letters(word):
    assert split(SPLITS["words"], f"{word} {word}.") == [word, f" {word}", "."]
    assert len(split(SPLITS["gpt2"], word)) > 1


def test_words_is_gpt2_on_text_without_marks():
    text = "".join(character for character in "\n  ".join(corpus()) if character.isascii())
    assert split(SPLITS["words"], text) == split(SPLITS["gpt2"], text)


def test_none_cuts_at_line_ends_only():
    assert split(SPLITS["none"], "a b\u2028c\r\n d") == ["a b\u2028c", "\r", "\n", " d"]


def test_character_classes_are_those_of_hugging_face():
    """Tried on both sides of every place where a category starts or ends."""
    groups = ["L", "Lu", "Ll", "M", "N", "P", "S"]
    edges = np.concatenate([*map(charsets.category, groups), charsets.whitespace()])
    text = "".join(chr(code) for code in np.union1d(edges, edges - 1).tolist() if not 0xD800 <= code < 0xE000)
    pattern = r"\p{Lu}+|\p{Ll}+|\p{L}+|\p{M}+|\p{N}+|\p{P}+|\p{S}+|\s+|[\s\S]"
    theirs = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated").pre_tokenize_str(text)
    assert split(pattern, text) == [word for word, _ in theirs]


@pytest.mark.parametrize("rest", [b"a", b"\x80" * 200])
def test_damaged_utf8_is_cut_within_its_span(rest):
    spans = spans_of([b"a\xf0", b"\xff\xff\xff\xff", b"\x80 \xe0\xb0", b"\xc3", rest])
    assert [row[-1] for row in word_ends(SPLITS["words"], *spans)] == spans[2].tolist()


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"\w+|[\s\S]", r"'\\w+|[\\s\\S]' at character 1"),
        (r"a+?|[\s\S]", "at character 3"),
        (r"a{1,3}+|[\s\S]", "at character 7"),
        (r"a$|[\s\S]", "at character 2"),
        (r"(?<=a)b|[\s\S]", "at character 1"),
        (r"(?i:ss)|[\s\S]", "at character 1"),
        (r"[a&&b]|[\s\S]", "at character 3"),
        (r"(a|[\s\S]", "at character 10"),
        (r"\p{Han}|[\s\S]", "at character 1"),
        (r"\p{Lx}|[\s\S]", "the category Lx"),
        (r"a*|[\s\S]", "a match of no characters"),
        (r"\p{L}+", "text that it does not match"),
        (r"a+b|[\s\S]", "how far it looks ahead"),
        (r"((a{99}){99}){99}|[\s\S]", "its size"),
        ("(" * 900 + "a" + ")" * 900, "its size"),
    ],
    ids=lambda value: value[:20],
)
def test_patterns_that_engines_may_read_differently_are_refused(pattern, reason):
    with pytest.raises(PatternError) as refusal:
        scanner_for(pattern)
    assert reason in str(refusal.value)
