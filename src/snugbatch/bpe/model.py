"""What a tokenizer is, whatever file it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from snugbatch.core.types import Array

Unit: TypeAlias = Literal["char", "byte"]

#: What SentencePiece writes for a space.
SPACE_MARK = "\u2581"

# By convention, in order of preference.
_EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<|end|>", "<|im_end|>")
_PAD_NAMES = ("<pad>", "<|pad|>", "[pad]", "<|padding|>")


@dataclass(frozen=True)
class AddedToken:
    """A token that is looked for in the text before the split: always, or if `special` only on request."""

    text: str
    id: int
    special: bool = True
    takes_space_before: bool = False
    takes_space_after: bool = False
    second_pass: bool = False  # Looked for only between the matches of the others.


@dataclass(frozen=True)
class Rewrite:
    """What one stage does to each stretch of text between added tokens."""

    nfc: bool = False
    spaces: bool = False  # A space and `SPACE_MARK` become the same.
    # A space is put in front: always, where it is missing, or where it is missing from the text's first stretch.
    prefix: Literal["always", "missing", "first"] | None = None


@dataclass(frozen=True)
class Rewriting:
    """The normalizer comes before the second pass for added tokens, and the pre-tokenizer after it."""

    normalizer: Rewrite
    pre_tokenizer: Rewrite
    strips_prefix: bool  # in decoding
    saved: Mapping[str, Any]  # The stages as their tokenizer.json has them.

    @property
    def marks_spaces(self) -> bool:
        return self.normalizer.spaces or self.pre_tokenizer.spaces


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """Merges work on symbols. A symbol below `len(tokens)` is a token id, and those above are the `hidden` ones."""

    pattern: str
    unit: Unit
    tokens: Sequence[bytes | None]  # The text of each id; None for an unused one.
    alphabet: Mapping[int, int]  # The symbol of each code point or byte.
    merges: Array  # Rows of (left, right, result), best first, each pair once.

    # What the alphabet lacks becomes the ids of its bytes, or else the unknown id. With neither it is left out.
    byte_ids: Sequence[int] = ()
    unknown_id: int | None = None
    # The texts of symbols that take part in merges but have no id. If one is left over, it is treated likewise.
    hidden: Sequence[bytes] = ()

    added: Sequence[AddedToken] = ()
    eos_id: int | None = None
    pad_id: int | None = None

    # A word that is a token is that token, even if the merges do not lead to it.
    whole_words: bool = False
    # subword-nmt's mark for the end of a word, a space in the tokens' texts: on the last character or after it.
    word_end: Literal["attached", "separate"] | None = None
    # The names in a tokenizer.json that do not follow from the token's text; None if its vocabulary lacks the token.
    odd_names: Mapping[int, str | None] = field(default_factory=dict)
    rewriting: Rewriting | None = None

    @property
    def marks_spaces(self) -> bool:
        """Then the tokens' texts have a space where their names have `SPACE_MARK`."""
        return self.rewriting is not None and self.rewriting.marks_spaces

    @property
    def symbols(self) -> list[bytes]:
        return [*(token or b"" for token in self.tokens), *self.hidden]


def eos_among(added: Sequence[AddedToken]) -> int | None:
    return _first_named(added, _EOS_NAMES)


def pad_among(added: Sequence[AddedToken]) -> int | None:
    return _first_named(added, _PAD_NAMES)


def _first_named(added: Sequence[AddedToken], names: Sequence[str]) -> int | None:
    ids = {token.text.lower(): token.id for token in added}
    return next((ids[name] for name in names if name in ids), None)
