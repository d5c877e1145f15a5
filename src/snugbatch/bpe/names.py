"""How tokenizer.json names tokens.

With characters as the unit, a name is the token's text, and `<0x41>` is a byte of the fallback. With bytes, each byte
is written as a visible character, as GPT-2 does: a space is `Ġ`.
"""

import codecs
import re
from collections.abc import Collection, Iterable
from itertools import repeat
from operator import itemgetter

from snugbatch.bpe.model import Unit

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# The order of the characters that stand for them, which is also the order of their ids in a byte vocabulary.
BYTE_ORDER = _VISIBLE + [byte for byte in range(256) if byte not in _VISIBLE]
_CHARACTERS = "".join(
    chr(byte if byte in _VISIBLE else 256 + BYTE_ORDER.index(byte) - len(_VISIBLE)) for byte in range(256)
)
_BYTES = {ord(character): byte for byte, character in enumerate(_CHARACTERS)}
# Hugging Face's decoder takes all of these for a byte.
BYTE_NAME = re.compile(r"<0x([0-9a-fA-F+][0-9a-fA-F])>")


def byte_name(byte: int) -> str:
    return f"<0x{byte:02X}>"


def name_of(text: bytes, unit: Unit) -> str:
    return text.decode() if unit == "char" else codecs.charmap_decode(text, "strict", _CHARACTERS)[0]


def names_of(texts: Iterable[bytes], unit: Unit) -> list[str]:
    if unit == "char":
        return list(map(bytes.decode, texts))
    return list(map(itemgetter(0), map(codecs.charmap_decode, texts, repeat("strict"), repeat(_CHARACTERS))))


def texts_named(names: Collection[str], unit: Unit) -> list[bytes | None]:
    """As `bytes_named` for each, or its UTF-8 if characters are the unit."""
    if unit == "char":
        return list(map(str.encode, names))
    texts = list(map(itemgetter(0), map(codecs.charmap_encode, names, repeat("ignore"), repeat(_BYTES))))
    if len(b"".join(texts)) == len("".join(names)):
        return texts
    return [text if len(text) == len(name) else None for text, name in zip(texts, names, strict=True)]


def bytes_named(name: str) -> bytes | None:
    """The bytes that a name stands for when bytes are the unit, if each of its characters stands for one."""
    try:
        return codecs.charmap_encode(name, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return None
