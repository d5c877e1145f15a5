"""The `tokenizer` and `eos` options of a field of text, checked and resolved."""

import numbers
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from snugbatch.core.checks import whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.core.ragged import Ragged
from snugbatch.fields.framing import framed
from snugbatch.fields.tokenizing.encoders import BytesEncoder, Encoder
from snugbatch.fields.tokenizing.opening import Conventions, open_tokenizer

NEEDS_TOKENIZER = "this is text, which needs a tokenizer; give one with tokenizer= (--tokenizer), such as 'bytes'"


@dataclass(frozen=True)
class Tokenization:
    """`eos` is the id to add after each record."""

    encoder: Encoder | None
    conventions: Conventions
    eos: int | None = None

    @classmethod
    def resolve(cls, tokenizer: Any, eos: object, *, add_special_tokens: bool = True) -> Self:
        encoder, conventions = (None, Conventions()) if tokenizer is None else open_tokenizer(tokenizer)
        bare = cls(encoder, conventions if add_special_tokens else replace(conventions, prefix=(), suffix=()))
        return replace(bare, eos=bare._eos_id(eos))

    @property
    def digest(self) -> str | None:
        conventions = asdict(self.conventions)
        del conventions["tool_template"]  # Stores of the first release hash the others. `Dialogues` notes this one.
        return None if self.encoder is None else digest_json([self.encoder.digest, conventions])

    @property
    def is_compiled(self) -> bool:
        """Whether encoding runs without the interpreter's lock."""
        return self.encoder is None or self.encoder.is_compiled

    @property
    def suffix(self) -> tuple[int, ...]:
        """What ends each text."""
        own = self.conventions.suffix
        return own if self.eos is None or own[-1:] == (self.eos,) else (*own, self.eos)

    @property
    def eos_id(self) -> int | None:
        return _first_given(self.eos, self.conventions.eos_id, *self.conventions.suffix[-1:])  # BERT has only [SEP].

    @property
    def pad_id(self) -> int:
        return _first_given(self.conventions.pad_id, self.conventions.eos_id, self.eos) or 0

    def frame_texts(self, ids: Ragged, *, empty_too: bool = False) -> Ragged:
        return framed(ids, self.conventions.prefix, self.suffix, None if empty_too else ids.lengths > 0)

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
            raise TypeError(
                f"{option} must be {'True, ' * (option == 'eos')}a token's id or its text, not {quote(token)}"
            )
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


def _first_given(*choices: int | None) -> int | None:
    return next((choice for choice in choices if choice is not None), None)
