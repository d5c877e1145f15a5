"""Text in any encoding and with any line ends, as a stream of UTF-8 in which LF ends a line."""

import codecs
import re
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from snugbatch.core import limits
from snugbatch.core.problems import quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import ByteStream, UnreadableError, head_of

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_ODD = re.compile("[\x00-\x08\x0b-\x1f\ufeff\ufffd]|^version ")
_START_BYTES = 4096
TAR_START = re.compile(rb"(?s).{257}ustar(\x00|  \x00)")
_OTHER_FORMATS = {
    re.compile(rb"PK\x03\x04"): "a zip archive or an Office document; unpack it, or save it as text or CSV",
    TAR_START: "a tar archive; unpack it and give the folder",
    re.compile(rb"\x1f\x8b\x08"): "compressed twice; decompress it once",
    re.compile(rb"\x93NUMPY"): "a NumPy array; load it in Python and pass its rows as records",
    re.compile(rb"version https://git-lfs\S+\r?\noid "): "a Git LFS pointer, not the data; run `git lfs pull`",
}

# What cannot be decoded becomes a lone surrogate. That is not valid UTF-8 either, so its line is reported later.
codecs.register_error("snugbatch.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def checked_encoding(encoding: str | None) -> str | None:
    """The codec's standard name."""
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f"encoding must be a name such as 'cp1252', not {quote(encoding)}")
    try:
        b"text".decode(encoding, "snugbatch.mark")
    except (LookupError, ValueError):
        raise ValueError(
            f"encoding {quote(encoding)} is not known; give a name such as 'utf-8', 'cp1252' or 'shift_jis'"
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


class TextStream:
    """A text file, plain or compressed. A byte order mark outranks `encoding`, which otherwise defaults to UTF-8."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        given = checked_encoding(encoding)
        self.raw = ByteStream(path)
        start = head_of(self.raw.chunks(), _START_BYTES)
        self.mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
        self.encoding = _MARKS.get(self.mark) or _unmarked_encoding(start, given)
        self._refusal = _why_not_text(start, self.encoding)
        self._cr_ends_lines = self._has_only_cr()

    @property
    def is_verbatim(self) -> bool:
        """Whether the stream is just the file's own bytes after the mark, so that any stretch can be read alone."""
        return self.encoding == "utf-8" and not (self.raw.compression or self._cr_ends_lines or self._refusal)

    def head(self) -> str:
        """The start of the text, to tell its format by."""
        return head_of(self.chunks()).decode(errors="replace")

    def chunks(self) -> Generator[bytes]:
        """Chunks that end anywhere, and are not yet checked to be valid. May raise `UnreadableError`."""
        for chunk in self._as_utf8():
            yield chunk.replace(b"\r", b"\n") if self._cr_ends_lines else chunk

    def _as_utf8(self) -> Generator[bytes]:
        if self._refusal:
            raise UnreadableError(self._refusal)
        decoder = codecs.getincrementaldecoder(self.encoding)("snugbatch.mark")
        skip = len(self.mark)
        for chunk in self.raw.chunks():
            body, skip = chunk[skip:], max(skip - len(chunk), 0)
            yield body if self.encoding == "utf-8" else decoder.decode(body).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")

    def _has_only_cr(self) -> bool:
        """Looks no further than the longest record: an LF beyond that could not end the first line anyway."""
        seen, has_cr = 0, False
        with suppress(UnreadableError), closing(self._as_utf8()) as chunks:
            for chunk in chunks:
                if b"\n" in chunk:
                    return False
                has_cr = has_cr or b"\r" in chunk
                seen += len(chunk)
                if seen > limits.MAX_RECORD_BYTES:
                    break
        return has_cr


def decode_text(content: bytes, encoding: str | None = None) -> str:
    """Text that is already in memory, with LF for its line ends. Raises `ValueError` with what to mend."""
    mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
    name = _MARKS.get(mark) or _unmarked_encoding(content[:_START_BYTES], checked_encoding(encoding))
    try:
        return content[len(mark) :].decode(name).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(undecodable(error.object, error, name)) from None


def small_and_plain(path: StrPath) -> str | None:
    """The text of a small file with nothing odd about it. Captions come by the thousand, and most are such files."""
    with open(path, "rb") as file:
        content = file.read(_START_BYTES)
    text = content.decode(errors="replace")
    return text if len(content) < _START_BYTES and not _ODD.search(text) else None


def undecodable(text: bytes, error: UnicodeDecodeError, encoding: str) -> str:
    """The message for text from a `TextStream` in `encoding` that turned out not to be valid."""
    before, after = text[max(error.start - 30, 0) : error.start], text[error.start : error.end + 20]
    nearby = quote((before.rpartition(b"\n")[2] + after.partition(b"\n")[0]).decode(errors="replace").strip())
    if encoding != "utf-8":
        return f"{nearby} is not valid {encoding}; mend the text, or name its true encoding with --encoding (encoding=)"
    return (
        f"byte 0x{text[error.start]:02X} in {nearby} is not valid UTF-8; save the file as UTF-8,"
        " or name its encoding, as in --encoding cp1252 (encoding='cp1252')"
    )


def _unmarked_encoding(start: bytes, given: str | None) -> str:
    if given == "utf-32":
        return "utf-32-be" if start.startswith(b"\0\0") else "utf-32-le"
    if given == "utf-16":
        return _unmarked_utf16(start) or "utf-16-le"
    return given or _unmarked_utf16(start) or "utf-8"


def _unmarked_utf16(start: bytes) -> str | None:
    """In UTF-16 each ASCII character, so each space and line end, brings a zero byte, which other text hardly has."""
    if b"\0" not in start:
        return None
    found = []
    for encoding in ("utf-16-le", "utf-16-be"):
        text = codecs.getincrementaldecoder(encoding)("replace").decode(start)
        ascii_count = len(text.encode("ascii", "ignore"))
        plausible = 2 * ascii_count > len(text) or text.count("\n") + text.count(" ") >= 3
        if plausible and "\ufffd" not in text and not _CONTROLS.search(text):
            found.append((ascii_count, encoding))
    return max(found)[1] if found else None


def _why_not_text(start: bytes, encoding: str) -> str | None:
    for signature, description in _OTHER_FORMATS.items():
        if signature.match(start):
            return f"this is {description}"
    text = codecs.getincrementaldecoder(encoding)("replace").decode(start[:1024])
    if "\ufffd" in text and len(_CONTROLS.findall(text)) > max(16, len(text) // 20):
        return (
            f"this is binary data, not text: it starts with {quote(start[:12])};"
            " leave the file out, or if it is text, name its encoding with --encoding (encoding=)"
        )
    return None
