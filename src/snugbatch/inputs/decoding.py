"""Text in any encoding and with any line ends, as a stream of UTF-8 in which LF ends a line."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from snugbatch.core import limits
from snugbatch.core.problems import quote
from snugbatch.inputs.compression import ByteStream, UnreadableError

TAR_START = re.compile(rb"(?s).{257}ustar(\x00|  \x00)")
#: Turns what cannot be decoded into a lone surrogate. That is not valid UTF-8 either, so its line is reported later.
MARK_ERRORS = "snugbatch.mark"
codecs.register_error(MARK_ERRORS, lambda error: ("\udcff", getattr(error, "end", 0)))

_CONTROLS = bytes([*range(0x09), *range(0x0E, 0x1B), *range(0x1C, 0x20)])
_OTHER_FORMATS = {
    re.compile(rb"PK\x03\x04"): "a zip archive or an Office document; unpack it, or save it as text or CSV",
    TAR_START: "a tar archive; unpack it and give the folder",
    re.compile(rb"\x1f\x8b\x08"): "compressed twice; decompress it once",
    re.compile(rb"\x93NUMPY"): "a NumPy array; load it in Python and pass its rows as records",
    re.compile(rb"version https://git-lfs\S+\r?\noid "): "a Git LFS pointer, not the data; run `git lfs pull`",
}


class TextStream:
    """A text file, plain or compressed. `encoding` is a codec's standard name."""

    def __init__(self, raw: ByteStream, encoding: str | None) -> None:
        self.raw = raw
        self.encoding = codec_of(raw.start, encoding)
        self.mark_bytes = len(codecs.BOM_UTF8) if raw.start.startswith(codecs.BOM_UTF8) else 0
        self._refusal = why_not_text(raw.start, encoding)
        self._cr_ends_lines = not (self.encoding == "utf-8" and b"\n" in raw.start) and self._has_only_cr()
        #: Whether the stream is just the file's own bytes after the mark, so that any stretch can be read alone.
        self.is_verbatim = self.encoding == "utf-8" and not (raw.compression or self._cr_ends_lines or self._refusal)

    def pieces(self) -> Iterator[bytes]:
        """Pieces that end anywhere, and are not yet checked to be valid. May raise `UnreadableError`."""
        for piece in self._as_utf8():
            yield piece.replace(b"\r", b"\n") if self._cr_ends_lines else piece

    def whole(self, limit: int) -> bytes:
        if self.is_verbatim and self.raw.held is not None and len(self.raw.held) <= limit:
            return self.raw.held[self.mark_bytes :]
        content = bytearray()
        for piece in self.pieces():
            content += piece
            if len(content) > limit:
                fault = f"the file is larger than the limit of {limits.mebibytes(limit)}"
                raise UnreadableError(f"{fault}; check that it is the right one")
        return bytes(content)

    def _as_utf8(self) -> Iterator[bytes]:
        if self._refusal:
            raise UnreadableError(self._refusal)
        pieces = self.raw.pieces()
        if self.encoding == "utf-8":
            yield next(pieces, b"")[self.mark_bytes :]
            yield from pieces
        else:
            for text in codecs.iterdecode(pieces, self.encoding, MARK_ERRORS):
                yield text.encode(errors="surrogatepass")

    def _has_only_cr(self) -> bool:
        """Looks no further than the longest record: an LF beyond that could not end the first line anyway."""
        seen, has_cr = 0, False
        with suppress(UnreadableError):
            for piece in self._as_utf8():
                if b"\n" in piece:
                    return False
                has_cr = has_cr or b"\r" in piece
                if (seen := seen + len(piece)) > limits.MAX_RECORD_BYTES:
                    break
        return has_cr


def codec_of(start: bytes, given: str | None) -> str:
    """A byte order mark outranks the given encoding, which defaults to UTF-8."""
    detected = json.detect_encoding(start)
    if detected in ("utf-8-sig", "utf-16", "utf-32"):
        return detected.removesuffix("-sig")
    if given in ("utf-16", "utf-32"):
        # Only in the right byte order are there spaces and line ends.
        texts = {codec: start[:4096].decode(codec, "ignore") for codec in (f"{given}-le", f"{given}-be")}
        return max(texts, key=lambda codec: texts[codec].count(" ") + texts[codec].count("\n"))
    return given or "utf-8"


def why_not_text(start: bytes, given: str | None) -> str | None:
    for signature, description in _OTHER_FORMATS.items():
        if signature.match(start):
            return f"this is {description}"
    codec, sample = codec_of(start, given), start[:1024]
    if codec != "utf-8" or given:
        text = codecs.getincrementaldecoder(codec)("replace").decode(sample)
        sample = text.encode(errors="replace") if "\ufffd" in text else b""
    if len(sample) - len(sample.translate(None, _CONTROLS)) <= max(len(sample) // 20, 1):
        return None
    return (
        f"this is binary data, not text: it starts with {quote(start[:12])}; leave the file out, or if it is text,"
        " name its encoding, as in --encoding utf-16 (encoding='utf-16')"
    )


def undecodable(error: UnicodeDecodeError, encoding: str) -> str:
    """The message for text that was to be in `encoding`, and is not."""
    text = error.object
    before, after = text[max(error.start - 30, 0) : error.start], text[error.start : error.end + 20]
    nearby = quote((before.rpartition(b"\n")[2] + after.partition(b"\n")[0]).decode(errors="replace").strip())
    if encoding != "utf-8":
        return f"{nearby} is not valid {encoding}; mend the text, or name its true encoding with --encoding (encoding=)"
    return (
        f"byte 0x{text[error.start]:02X} in {nearby} is not valid UTF-8; save the file as UTF-8,"
        " or name its encoding, as in --encoding cp1252 (encoding='cp1252')"
    )
