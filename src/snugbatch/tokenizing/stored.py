"""The encoder that a store keeps, made again."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.problems import DataError
from snugbatch.tokenizing.alphabet import Alphabet
from snugbatch.tokenizing.encoders import BytesEncoder, Encoder, HuggingFaceEncoder, OwnEncoder, PythonEncoder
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


def present_digest(encoder: Encoder) -> str:
    """The digest that a build would give this encoder today, when ours may run what only Hugging Face's once could."""
    if isinstance(encoder, HuggingFaceEncoder):
        with suppress(DataError):
            return OwnEncoder(Tokenizer.from_json(encoder.definition)).digest
    return encoder.digest
