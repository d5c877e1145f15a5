"""What Hugging Face's normalizers and pre-tokenizers do to a text before it is split."""

import re
import unicodedata
from functools import cache

import numpy as np

from snugbatch.bpe.model import SPACE_MARK, Rewrite
from snugbatch.bpe.spans import Spans, spans_of_texts
from snugbatch.bpe.splitting.scanning import character_at
from snugbatch.core.arrays import frozen
from snugbatch.core.jit import kernel, u64
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array

# That library's NFC has the tables of Unicode 9, so it takes the newer marks, here up to Unicode 18, for letters.
_NEWER = (
    "5C8-5C9 7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1AF0 1DF6-1DFA A82C 105C9 105D2 105DA 105E4 10D24-10D27"
    " 10D69-10D6D 10EAB-10EAC 10ECB-10ECF 10EF0-10EFB 10EFD-10EFF 10F46-10F50 10F82-10F85 11070 1133B 11382-11385 1138B"
    " 1138E 11390-11391 113B8 113BB 113C2 113C5 113C7-113C9 113CE-113D0 1145E 11839-1183A 11930 11935 11938 1193D-1193E"
    " 11943 119E0 11A34 11A47 11A99 11D42 11D44-11D45 11D97 11F41-11F42 1611E-16129 1612F 16D63 16D67-16D6A 16FF0-16FF1"
    " 1D127-1D128 1D250-1D252 1D25B-1D25C 1D25F 1D280-1D281 1E08F 1E130-1E136 1E2AE 1E2EC-1E2EF 1E4EC-1E4EF 1E5EE-1E5EF"
    " 1E6E3 1E6E6 1E6EE-1E6EF 1E6F5"
)
_OLDER_RUN = re.compile("[^" + re.sub(r"(\w+) ?", lambda code: chr(int(code[1], 16)), _NEWER) + "]+")
# NFC leaves alone all that lies outside of these, and the first starts with the byte 0xCC.
_FIRST_ACTIVE, _BEYOND_ACTIVE, _FIRST_ACTIVE_BYTE = 0x300, 0x2FA20, 0xCC
_HANGUL_ENDINGS = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]
_SUSPECT = 255


def rewritten_text(rewrite: Rewrite, text: str) -> str:
    """Without any prefix."""
    if rewrite.nfc:
        text = _OLDER_RUN.sub(lambda run: unicodedata.normalize("NFC", run[0]), text)
    return text.replace(SPACE_MARK, " ") if rewrite.spaces else text


def rewritten(rewrite: Rewrite, spans: Spans, are_first: Array) -> tuple[Spans, Array]:
    """The spans as the next stage gets them, and which were given a space in front. `are_first` start their text."""
    data, starts, ends = _with_characters_rewritten(rewrite, *spans) if rewrite.nfc or rewrite.spaces else spans
    prefixed = (ends > starts) & (are_first if rewrite.prefix == "first" else rewrite.prefix is not None)
    if rewrite.prefix != "always":
        prefixed[prefixed] = data[starts[prefixed]] != ord(" ")
    if not prefixed.any():
        return (data, starts, ends), prefixed
    offsets = frozen(offsets_of(ends - starts + prefixed))
    out = np.empty(offsets[-1], np.uint8)
    _copy_after_spaces(data, starts, ends, offsets, out)
    return (frozen(out), offsets[:-1], offsets[1:]), prefixed


def changed_by_nfc(data: Array, starts: Array, ends: Array) -> Array:
    changed: Array = _with_characters_rewritten(Rewrite(nfc=True), data, starts, ends)[1] != starts
    return changed


def _with_characters_rewritten(rewrite: Rewrite, data: Array, starts: Array, ends: Array) -> Spans:
    """Nearly all text stays as it is. The rest is rewritten in Python, and goes behind the data."""
    suspect = np.empty(len(starts), np.bool_)
    _find_suspects(_classes(rewrite.nfc, rewrite.spaces), data, starts, ends, suspect)
    changed = {}
    for span in np.flatnonzero(suspect).tolist():
        text = str(data[starts[span] : ends[span]].data, "utf-8")
        if (new := rewritten_text(rewrite, text)) != text:
            changed[span] = new
    if not changed:
        return data, starts, ends
    more, *more_bounds = spans_of_texts(list(changed.values()))
    new_bounds = np.array([starts, ends])
    new_bounds[:, list(changed)] = np.array(more_bounds) + len(data)
    return frozen(np.concatenate([data, more])), frozen(new_bounds[0]), frozen(new_bounds[1])


@cache
def _classes(nfc: bool, spaces: bool) -> Array:
    """Each character's combining class, or `_SUSPECT` if it may change, or change the one before it."""
    classes = np.zeros(_BEYOND_ACTIVE, np.uint8)
    if nfc:
        active = list(map(chr, range(_FIRST_ACTIVE, _BEYOND_ACTIVE)))
        classes[_FIRST_ACTIVE:] = np.frombuffer(bytes(map(unicodedata.combining, active)), np.uint8)
        classes[_HANGUL_ENDINGS] = _SUSPECT
        for character in filter(unicodedata.decomposition, map(chr, range(_BEYOND_ACTIVE))):
            if not unicodedata.is_normalized("NFC", character):
                classes[ord(character)] = _SUSPECT
            elif not (parts := unicodedata.decomposition(character)).startswith("<"):
                classes[int(parts.split()[-1], 16)] = _SUSPECT
    classes[ord(SPACE_MARK)] = _SUSPECT * spaces
    return classes


@kernel
def _find_suspects(classes: Array, data: Array, starts: Array, ends: Array, suspect: Array) -> None:
    """Unicode's quick check: no suspect character, and all marks in order."""
    for span in range(len(starts)):
        position, end, before, found = starts[span], ends[span], 0, False
        while position < end and not found:
            if data[u64(position)] < _FIRST_ACTIVE_BYTE:
                position, before = position + 1, 0
                continue
            code, position = character_at(data, position, end)
            own = classes[u64(code)] if code < len(classes) else 0
            found, before = own == _SUSPECT or 0 < own < before, own
        suspect[span] = found


@kernel
def _copy_after_spaces(data: Array, starts: Array, ends: Array, offsets: Array, out: Array) -> None:
    for span in range(len(starts)):
        length, first = ends[span] - starts[span], u64(starts[span])
        if offsets[span + 1] - offsets[span] > length:
            out[offsets[span]] = 32
        at = u64(offsets[span + 1] - length)
        for i in range(u64(length)):
            out[at + i] = data[first + i]
