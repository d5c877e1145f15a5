"""Captions from a file beside the image, or from its name."""

from contextlib import suppress

from snugbatch.core.problems import DataError, Problem
from snugbatch.core.types import StrPath
from snugbatch.dialects.photos.files import FolderFile
from snugbatch.inputs.files import portable_name
from snugbatch.inputs.text import read_text

CAPTION_SUFFIXES = (".txt", ".caption")  # The first that can be read applies.
_MOST_BYTES = 1 << 20


def read_note(path: StrPath, encoding: str | None, *, limit: int | None = _MOST_BYTES) -> str | Problem:
    """A small text file without its outer whitespace, or why it cannot be read.

    A folder's files were often saved by several programs, so `encoding` is only for those that are not Unicode.
    """
    try:
        with open(path, "rb", buffering=0) as file, suppress(UnicodeDecodeError):  # noqa: PTH123
            content = file.read(4096)
            if len(content) < 4096 and (text := content.decode().strip()).isprintable():
                return text  # Nearly every caption, for a tenth of the time that the full reader takes.
        try:
            return read_text(path, limit=limit).strip()
        except DataError:
            return read_text(path, encoding=encoding, limit=limit).strip()
    except DataError as error:
        return error.problems[0]
    except OSError as error:
        return Problem(str(path), None, f"cannot be read ({error.strerror}); mend it, or remove it")


def caption_in_name(image: FolderFile) -> str:
    """`cats/a red fox_001.png` gives "a red fox"."""
    return portable_name(image.base_name.rpartition(".")[0] or image.base_name).partition("_")[0].strip()
