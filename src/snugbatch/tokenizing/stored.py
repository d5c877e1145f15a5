"""The encoder that a store keeps, made again."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.problems import DataError
from snugbatch.tokenizing.alphabet import Alphabet
from snugbatch.tokenizing.encoders import BytesEncoder, Encoder, HuggingFaceEncoder, OwnEncoder, PythonEncoder
from snugbatch.tokenizing.tokenizers import Conventions, StoredTokenizer, open_tokenizer
from snugbatch.tokenizing.vocabulary import WordEncoder

_FROM_DEFINITION: dict[str, Callable[[str], Encoder]] = {
    BytesEncoder.runner: lambda _: BytesEncoder(),
    OwnEncoder.runner: lambda definition: OwnEncoder(Tokenizer.from_json(definition)),
    HuggingFaceEncoder.runner: HuggingFaceEncoder,
    PythonEncoder.runner: lambda definition: PythonEncoder(json.loads(definition)["vocab"]),
    WordEncoder.runner: WordEncoder.from_definition,
    Alphabet.runner: Alphabet,
}


def stored_encoder(stored: Mapping[str, str]) -> Encoder:
    """Undo `Encoder.stored`."""
    return _FROM_DEFINITION[stored["runner"]](stored["definition"])


def stored_tokenizer(stored: Mapping[str, Any] | None, info: Mapping[str, Any]) -> StoredTokenizer | None:
    """From a field's asset and info, if it can encode. Format 1 kept only some conventions, so the rest is a guess."""
    if not stored or isinstance(encoder := stored_encoder(stored), PythonEncoder):
        return None
    if own := stored.get("conventions"):
        conventions = Conventions(**own | {"prefix": tuple(own["prefix"]), "suffix": tuple(own["suffix"])})
    elif "runner" in info:
        conventions = Conventions(pad_id=info["pad_id"], prefix=tuple(info["prefix"]), suffix=tuple(info["closing"]))
    else:
        conventions = open_tokenizer(encoder.tokenizer)[1] if isinstance(encoder, OwnEncoder) else Conventions()
    return StoredTokenizer(encoder, conventions)


def present_digest(encoder: Encoder) -> str:
    """The digest that a build would give this encoder today, when ours may run what only Hugging Face's once could."""
    if isinstance(encoder, HuggingFaceEncoder):
        with suppress(DataError):
            return OwnEncoder(Tokenizer.from_json(encoder.definition)).digest
    return encoder.digest
