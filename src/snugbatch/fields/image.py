"""Photos and other pictures. A file is left where it is, and bytes are copied into the store."""

import base64
import io
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from snugbatch.core.problems import count, quote
from snugbatch.core.ragged import Values
from snugbatch.fields.base import Field, StoredField
from snugbatch.fields.findings import Findings
from snugbatch.fields.image_reader import HEADER_BYTES, PhotoReader, checksum
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.images import check_image, read_size

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

_READ_UNSEEN = 1 << 20
_FACTS = ("width", "height", "file_bytes", "checksum")


class Picture(NamedTuple):
    """What a store keeps of an image: its path, or else its file."""

    path: str
    file: bytes
    width: int
    height: int
    file_bytes: int
    checksum: int


class _ImageField(Field):
    """Each is decoded at build time, to find the bad ones, unless `_quick` says to read its header only."""

    _links_files = True
    _quick = False

    @property
    def _prefix(self) -> str:
        return f"{self._name}."

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        def row(value: Any) -> Picture:
            source = value if isinstance(value, InputFile) else image_source(value)
            return taken_picture(records.linked_file(source) if isinstance(source, str) else source, quick=self._quick)

        rows = records.each(self._key, row, Picture("", b"", 0, 0, 0, 0))
        facts = np.array([row[2:] for row in rows], np.int64).reshape(-1, len(_FACTS)).T
        columns: dict[str, Values] = {
            "path": [row.path for row in rows],
            **dict(zip(_FACTS, facts, strict=True)),
            "file": [row.file for row in rows],
        }
        return {self._prefix + name: values for name, values in columns.items()}

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        if not any(columns[f"{self._prefix}file"]):
            del columns[f"{self._prefix}file"]


@final
class Image(_ImageField):
    """A path, bytes, a Pillow image, a data URL or Hugging Face's struct. Its sizes are its upright width and height.

    A batch has float32 `[B, 3, H, W]`, from -1 to 1: cropped and resized under `AspectBuckets`, and otherwise at its
    own size, padded with 0 on the right and at the bottom.
    """

    @classmethod
    def _open(cls, stored: StoredField) -> PhotoReader:
        return PhotoReader(stored.name, stored.store, stored.table, stored.root, prefix=f"{stored.name}.")


class PhotoField(_ImageField):
    """The main field of `Images`."""

    _prefix = ""

    def __init__(self, *, quick: bool) -> None:
        super().__init__("image")
        self._quick = quick

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        """A kept image gets the photo's crop, which fits only if the two have one ratio."""
        own: dict[str, Any] = super()._take(records)
        for name in (key.removesuffix(".checksum") for key in records.encoded if key.endswith(".checksum")):
            width, height = (np.asarray(records.encoded[f"{name}.{side}"]) for side in ("width", "height"))
            is_alike = np.isclose(width * own["height"], height * own["width"], rtol=0.05)
            if len(odd := np.flatnonzero(records.sound & ~is_alike)):
                sizes = f"{width[odd[0]]} x {height[odd[0]]} beside {own['width'][odd[0]]} x {own['height'][odd[0]]}"
                records.tally("other ratio", name, odd[0], len(odd), f"{sizes} for {quote(own['path'][odd[0]])}")
        return own

    def _finish(self, found: Findings) -> None:
        for name, odd in found.tallies("other ratio").items():
            which = (
                f"{quote(name)} has another ratio than its photo in {count(odd.count, 'sample')}, such as {odd.text}"
            )
            found.warn(odd, f"{which}; it is stretched to the photo, so check that it is not turned or cropped")


def taken_picture(source: InputFile | bytes, *, quick: bool) -> Picture:
    """Checked by decoding it. With `quick`, only the header of a file is read."""
    if isinstance(source, bytes):
        return Picture("", source, *check_image(source), len(source), 0)
    try:
        with open(str(source.location), "rb") as file:  # noqa: PTH123 - making a `Path` would take as long as a header
            file_bytes = os.fstat(file.fileno()).st_size
            if quick or file_bytes > _READ_UNSEEN:  # A huge file that is no image is never read whole.
                size = read_size(file)
                file.seek(0)
            content = file.read(HEADER_BYTES if quick else -1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); mend it, or remove it") from None
    if not quick:
        size = check_image(content)
    return Picture(source.name, b"", *size, file_bytes, checksum(content, quick=quick))


def image_source(value: Any) -> bytes | str:
    """An image file's bytes, or its path as the record gives it."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        return _as_png(value)
    if isinstance(value, str) and value.startswith("data:"):
        try:
            return base64.b64decode(value.partition("base64,")[2], validate=True)
        except ValueError:
            raise ValueError(f"{quote(value)} is not a data URL in base64; encode the file anew") from None
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        raise ValueError(f"{quote(value)} is a URL, and a build fetches nothing; download it, and give its path")
    if not isinstance(value, bytes | str) or not value:
        raise ValueError(f"{quote(value)} is not an image; give a path, an image file's bytes or a Pillow image")
    return value


def _as_png(levels: Any) -> bytes:
    from PIL.Image import fromarray

    if levels.ndim == 3 and levels.shape[2] not in (3, 4):
        raise ValueError(
            f"an array of the shape {levels.shape} is no image; give [height, width] or [height, width, 3]"
        )
    fromarray(levels).save(saved := io.BytesIO(), "PNG", compress_level=1)
    return saved.getvalue()
