"""The splits that have names. Each pattern means the same to tokenizers, tiktoken and the `regex` package."""

_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
# All of a run of whitespace but its last character, which may go with the next word.
_WHITESPACE = r"\s+(?!\S)|\s+"
# Marks, the soft hyphen, the Mongolian vowel separator, the two zero-width joiners and the word joiner.
_ATTACHED = r"\p{M}\u00ad\u180e\u200c\u200d\u2060"

_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_WHITESPACE}"

# The splits to train with. On text without marks and joiners, "words" cuts where GPT-2 does.
SPLITS = {
    "words": (
        rf"(?:{_CONTRACTION})(?![{_ATTACHED}])| ?[\p{{L}}{_ATTACHED}]+| ?\p{{N}}[\p{{N}}{_ATTACHED}]*"
        rf"| ?[^\s\p{{L}}\p{{N}}]+|{_WHITESPACE}"
    ),
    "spaces": rf" ?\S+|{_WHITESPACE}",
    "gpt2": _GPT2,
    "none": r"[^\r\n]+|[\r\n]",
}

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BEFORE_WHITESPACE = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"

# A .tiktoken file does not hold its split, so those of the published ones have names too.
PUBLISHED_SPLITS = {
    "cl100k": rf"{_BEFORE_WHITESPACE}|\s+(?![\s\S])|\s*[\r\n]+|{_WHITESPACE}",
    "llama3": rf"{_BEFORE_WHITESPACE}|\s*[\r\n]+|{_WHITESPACE}",
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTION})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTION})?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_WHITESPACE}"
    ),
}

# SentencePiece's words.
AT_SPACES = r" [^ ]*|[^ ]+"

UNSPLIT = r"[\s\S]+"

# subword-nmt's words, each with the separators that follow it.
SEPARATED = r"[^ \r\n]+[ \r\n]*|[ \r\n]+"

# Two steps of tokenizers as one pattern: every digit alone, then GPT-2's split of what lies between. The first step
# knows thirteen digits that are newer than the Unicode of the second.
_DIGIT = r"\p{N}\x{11de0}-\x{11de9}\x{16ff4}-\x{16ff6}"
DIGITS_THEN_GPT2 = rf"[{_DIGIT}]|{_CONTRACTION}| ?\p{{L}}+| ?[^\s\p{{L}}{_DIGIT}]+|\s+(?![^\s{_DIGIT}])|\s+"
