"""The options of a token build, checked and resolved."""

import numbers
import os
import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.checks import whole_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.fields.chat import ChatTemplate
from snugbatch.fields.tokenizing.encoders import BytesEncoder, Encoder
from snugbatch.fields.tokenizing.opening import Conventions, open_tokenizer
from snugbatch.inputs.text import read_text


@dataclass(frozen=True)
class Rules:
    """How records become samples."""

    encoder: Encoder | None
    conventions: Conventions
    field: str | None
    group: int
    eos: int | None
    dtype: str | None
    allow_special: bool

    @cached_property
    def chat(self) -> ChatTemplate | None:
        if self.encoder is None or (source := self.conventions.chat_template) is None:
            return None
        return ChatTemplate(source, self.conventions.named_tokens, list(self.encoder.added_tokens))

    def special_token_in(self, text: str) -> str | None:
        found = self._special_tokens.search(text)
        return found and found[0]

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self.encoder.added_tokens if self.encoder else {}
        return re.compile("|".join(re.escape(token) for token, special in added.items() if special) or "(?!)")

    @property
    def largest_id(self) -> int:
        return int(np.iinfo(self.dtype or "int64").max)

    def options(self) -> dict[str, Any]:
        """For the manifest: whatever changes a shard."""
        tokenizer = self.encoder and digest_json([self.encoder.digest, asdict(self.conventions)])
        plain = {name: getattr(self, name) for name in ("field", "group", "eos", "dtype", "allow_special")}
        return {"tokenizer": tokenizer, **plain}


def resolve_rules(
    *,
    tokenizer: Any,
    field: str | None,
    group: int,
    eos: int | str | bool | None,
    dtype: Any,
    allow_special: bool,
    add_special_tokens: bool,
    chat_template: str | os.PathLike[str] | bool | None,
) -> Rules:
    if field is not None and not isinstance(field, str):
        raise TypeError(f"field must be the name of a field, not {quote(field)}")
    if field is not None and field.lower() == "input_ids":  # In any case, it comes with its labels.
        field = field.lower()
    group, dtype = whole_number("group", group), _integer_type(dtype)
    encoder, conventions = (None, Conventions()) if tokenizer is None else open_tokenizer(tokenizer)
    if not add_special_tokens:
        conventions = replace(conventions, prefix=(), suffix=())
    if chat_template is not None:
        conventions = replace(conventions, chat_template=_template_source(chat_template))
    rules = Rules(encoder, conventions, field, group, _eos_id(eos, encoder, conventions), dtype, bool(allow_special))
    if rules.eos is not None and rules.eos > rules.largest_id:
        raise ValueError(f"the eos id {rules.eos} does not fit dtype {dtype}; leave dtype out to have it chosen")
    return rules


def _integer_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        if np.dtype(dtype).kind in "iu":
            return str(np.dtype(dtype).name)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {quote(dtype)}")


def _eos_id(eos: object, encoder: Encoder | None, conventions: Conventions) -> int | None:
    if eos is None or eos is False:
        return None
    if eos is True:
        if isinstance(encoder, BytesEncoder):
            return encoder.EOS_ID
        if conventions.eos_id is None:
            lack = "there is no tokenizer" if encoder is None else "the tokenizer names none"
            raise ValueError(f"eos asks for the tokenizer's EOS, but {lack}; give the token's id or text instead")
        return conventions.eos_id
    if isinstance(eos, str):
        if encoder is None or (token_id := encoder.token_id(eos)) is None:
            lack = "there is no tokenizer" if encoder is None else "the tokenizer has no such token"
            raise ValueError(f"eos is {quote(eos)}, but {lack}; give the token's id instead")
        return token_id
    if not isinstance(eos, numbers.Integral):
        raise TypeError(f"eos must be True, a token's id or its text, not {quote(eos)}")
    return whole_number("eos", eos, minimum=0, maximum=2**63 - 1)


def _template_source(given: str | os.PathLike[str] | bool) -> str | None:
    if given is False:
        return None
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if isinstance(given, str | os.PathLike):
        return read_text(Path(given))
    raise TypeError(f"chat_template must be Jinja text, the path of a file with it, or False, not {quote(given)}")
