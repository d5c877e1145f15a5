"""How a field turns text into ids: its encoder, what is done to a text first, and the tokens around it."""

import numbers
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from snugbatch.core import utf8
from snugbatch.core.checks import whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.tokenizing import pieces
from snugbatch.tokenizing.alphabet import Alphabet, Normalization, normalized
from snugbatch.tokenizing.encoders import BytesEncoder, Encoder
from snugbatch.tokenizing.framing import framed
from snugbatch.tokenizing.marks import unmarked
from snugbatch.tokenizing.tokenizers import Conventions, open_tokenizer
from snugbatch.tokenizing.vocabulary import Vocabulary, WordEncoder, count_tokens

NEEDS_TOKENIZER = "this is text, which needs a tokenizer; give one with tokenizer= (--tokenizer), such as 'bytes'"


@dataclass(frozen=True)
class Tokenization:
    encoder: Encoder | None
    conventions: Conventions
    #: The id to add after each record.
    eos: int | None = None
    #: The id to add, where none was asked for, after each text that lacks it. Ids that come ready do not get it.
    default_eos: int | None = None
    #: What to learn from the data, in place of an encoder.
    learns: Literal["words", "characters"] | None = None
    #: Whether a special token in a text becomes that token.
    allow_special: bool = False
    normalize: Normalization = None
    #: What starts every text, such as T5's task.
    prefix: str = ""
    #: Whether texts come in subword-nmt's pieces.
    segmented: bool = False
    #: Whether the text is stored beside its ids, as BPE dropout needs.
    keeps_text: bool = False

    @classmethod
    def resolve(
        cls,
        tokenizer: Any,
        eos: object,
        *,
        add_special_tokens: bool = True,
        allow_special: bool = False,
        closes: bool = False,
    ) -> Self:
        """From the options `tokenizer` and `eos`, as users give them. With `closes`, an EOS is the default."""
        encoder, conventions = (None, Conventions()) if tokenizer is None else open_tokenizer(tokenizer)
        bare = cls(encoder, conventions if add_special_tokens else replace(conventions, prefix=(), suffix=()))
        default_eos = conventions.eos_id if closes and eos is None and not conventions.suffix else None
        return replace(bare, eos=bare._eos_id(eos), default_eos=default_eos, allow_special=bool(allow_special))

    def options(self) -> dict[str, Any]:
        """As JSON, all that decides the ids."""
        conventions, encoder = asdict(self.conventions), self.encoder and self.encoder.digest
        tool_template = conventions.pop("tool_template")
        del conventions["between"], conventions["second_type"]  # Only a pair of texts depends on these.
        plain = ("eos", "default_eos", "allow_special", "normalize", "prefix", "segmented", "keeps_text")
        return {
            "tokenizer": encoder and digest_json([encoder, conventions]),
            "tool_template": tool_template and digest_json(tool_template),
            "encoder": encoder,
            "framing": [self.conventions.prefix, self.suffix],
            **{name: getattr(self, name) for name in plain},
        }

    def prepare(self, texts: Ragged) -> Ragged:
        """Normalise texts in UTF-8, and put the prefix before each."""
        if self.normalize is None and not self.prefix:
            return texts
        return _changed(texts, lambda text: self.prefix + normalized(text, self.normalize))

    def count(self, texts: Ragged) -> Counter[str]:
        """Count what is to be learnt, in prepared texts."""
        return count_tokens(texts) if self.learns == "words" else Counter(str(texts.values.data, "utf-8"))

    def learnt(self, counts: Counter[str]) -> Self:
        is_words = self.learns == "words"
        encoder = WordEncoder(Vocabulary.from_counts(counts)) if is_words else Alphabet("".join(sorted(counts)))
        return replace(self, encoder=encoder, learns=None)

    def encode(self, texts: Ragged) -> tuple[Ragged, Ragged]:
        """Give the bare ids of prepared texts, and those texts without any marks of pieces."""
        assert self.encoder is not None
        encoder, has_codes = self.encoder, pieces.has_codes(self.encoder)
        if isinstance(encoder, WordEncoder) and (self.segmented or has_codes):  # Codes part words at spaces only.
            texts = _changed(texts, lambda text: " ".join(text.split()))
        whole = _changed(texts, pieces.rejoined) if self.segmented or has_codes else texts
        if isinstance(encoder, WordEncoder) and (self.segmented or not has_codes):  # The text's own pieces stand.
            return encoder.vocabulary.encode_batch(texts), whole
        if self.segmented:
            return pieces.segment(encoder, whole, may_have_tags=True), whole
        return encoder.encode(*utf8.as_spans(whole), allow_special=self.allow_special), whole

    @property
    def is_compiled(self) -> bool:
        """Whether encoding runs without the interpreter's lock."""
        return not (self.learns or self.segmented or self.prefix) and (self.encoder is None or self.encoder.is_compiled)

    @property
    def ending(self) -> int | None:
        """The id that is added after a text, beyond what the tokenizer adds."""
        return _first_given(self.eos, self.default_eos)

    @property
    def suffix(self) -> tuple[int, ...]:
        """What ends each text."""
        own = self.conventions.suffix
        return own if self.ending is None or own[-1:] == (self.ending,) else (*own, self.ending)

    @property
    def eos_id(self) -> int | None:
        return _first_given(self.eos, self.conventions.eos_id, *self.conventions.suffix[-1:])  # BERT has only [SEP].

    @property
    def pad_id(self) -> int:
        return _first_given(self.conventions.pad_id, self.conventions.eos_id, self.eos) or 0

    def frame_texts(self, ids: Ragged, is_open: Array | bool = True) -> Ragged:
        """A text that spells its BOS gets no other. One that spells its end, or is not open, gets no default EOS."""
        prefix = self.conventions.prefix
        if not (self.allow_special and len(ids.values)):
            return framed(ids, prefix, self.suffix)
        first, last = (unmarked(ids.values.take(ends, mode="clip")) for ends in (ids.offsets[:-1], ids.offsets[1:] - 1))
        needs_end = (is_open & (last != self.default_eos)) | (self.default_eos is None)
        return framed(
            framed(ids, prefix, (), ~np.isin(first, prefix[:1]) | (len(prefix) > 1)), (), self.suffix, needs_end
        )

    def frame_ids(self, ids: Ragged) -> Ragged:
        """Ids that come ready have the tokenizer's own special tokens already."""
        return ids if self.eos is None else framed(ids, (), [self.eos])

    def id_of(self, option: str, token: object) -> int:
        """An option that names a token by its id or its text."""
        if isinstance(token, str):
            if self.encoder is None or (token_id := self.encoder.token_id(token)) is None:
                lack = "there is no tokenizer" if self.encoder is None else "the tokenizer has no such token"
                raise ValueError(f"{option} is {quote(token)}, but {lack}; give the token's id instead")
            return token_id
        if not isinstance(token, numbers.Integral):
            forms = "True, a token's id or its text" if option == "eos" else "a token's id or its text"
            raise TypeError(f"{option} must be {forms}, not {quote(token)}")
        return whole_number(option, token, minimum=0, maximum=2**63 - 1)

    def _eos_id(self, eos: object) -> int | None:
        if eos is not True:
            return None if eos is None or eos is False else self.id_of("eos", eos)
        if isinstance(self.encoder, BytesEncoder):
            return self.encoder.EOS_ID
        if self.conventions.eos_id is None:
            lack = "there is no tokenizer" if self.encoder is None else "the tokenizer names none"
            raise ValueError(f"eos asks for the tokenizer's EOS, but {lack}; give the token's id or text instead")
        return self.conventions.eos_id


def _changed(texts: Ragged, change: Callable[[str], str]) -> Ragged:
    return utf8.from_strings(map(change, utf8.as_strings(texts)))


def _first_given(*choices: int | None) -> int | None:
    return next((choice for choice in choices if choice is not None), None)
