"""The way in for builds and for tokenizer training: any input, opened as sources that can be cut into parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.types import StrPath
from snugbatch.inputs.arrow_parts import DelimitedSource, TablesSource
from snugbatch.inputs.compression import ByteStream
from snugbatch.inputs.decoding import TextStream, checked_encoding
from snugbatch.inputs.files import InputFile, find_inputs
from snugbatch.inputs.formats import binary_format, format_of
from snugbatch.inputs.headers import find_header
from snugbatch.inputs.iterables import arrow_tables, items_of, mender_of, paths_or_records, undecoded
from snugbatch.inputs.record_parts import RecordSource
from snugbatch.inputs.sources import Cutting, Source
from snugbatch.inputs.spans import Unit
from snugbatch.inputs.text_parts import Syntax, TextSource
from snugbatch.inputs.webdataset import TarSource

Document: TypeAlias = Literal["line", "paragraph", "file"]
DOCUMENTS = ("line", "paragraph", "file")
PART_BYTES = 16 << 20

_RECORDS = InputFile(None, "<records>")
_USUAL_COLUMNS = ("text", "tokens", "input_ids", "labels", "prompt", "completion", "messages")


@dataclass(frozen=True)
class FoundSources:
    """The files of an input, of which none has been opened. Records from Python are one file without a path."""

    files: list[InputFile]
    _open: Callable[[InputFile], Source]

    def open(self) -> list[Source]:
        return list(map(self._open, self.files))


def find_sources(
    inputs: Any,
    *,
    document: Document = "line",
    group: int = 1,
    encoding: str | None = None,
    part_bytes: int = PART_BYTES,
    skip: StrPath | None = None,
    field: str | None = None,
    media: bool = False,
) -> FoundSources:
    """The files that `inputs` names, or the records that it holds, ready to be opened once there is work to do.

    `document` is what one record of a plain text file is. `skip` is a folder to leave out. `field` is the column that
    will be read, if it is not a usual one: a table's header is known by it. `media` says that pictures or sound are
    wanted: a folder's tars are preferred, and records from Python keep their images and paths.
    """
    one_of("document", document, DOCUMENTS)
    checked_encoding(encoding)
    cutting = Cutting(whole_number("part_bytes", part_bytes), whole_number("group", group))
    if (tables := arrow_tables(inputs)) is not None:
        return FoundSources([_RECORDS], partial(TablesSource, cutting=cutting, tables=tables))
    paths, records = paths_or_records(undecoded(inputs) if media else inputs)
    if records is not None:
        source = RecordSource(_RECORDS, cutting, records, media=media, mend=mender_of(inputs))
        return FoundSources([_RECORDS], lambda _: source)
    try:
        files = find_inputs(paths or [], skip=skip, media=media)
    except FileNotFoundError as error:
        if not isinstance(inputs, str) and error.filename in (paths or ()):
            error.strerror = f"{error.strerror} (if this is a text and not a path, give it as {{'text': ...}})"
        raise
    return FoundSources(files, partial(open_file, cutting=cutting, document=document, encoding=encoding, field=field))


def open_sources(inputs: Any, **options: Any) -> list[Source]:
    """A source for each file that `inputs` names, or one for an iterable of records. Options as for `find_sources`."""
    return find_sources(inputs, **options).open()


def open_records(records: Any, *, part_bytes: int = PART_BYTES, media: bool = False) -> Source:
    """For a caller who knows that these are no paths, however they are spelled."""
    cutting = Cutting(part_bytes, group=1)
    if (tables := arrow_tables(records)) is not None:
        return TablesSource(_RECORDS, cutting, tables)
    items = [records] if isinstance(records, str) else items_of(undecoded(records) if media else records)
    return RecordSource(_RECORDS, cutting, items, media=media, mend=mender_of(records))


def open_file(
    file: InputFile,
    cutting: Cutting,
    *,
    document: Document = "line",
    encoding: str | None = None,
    field: str | None = None,
) -> Source:
    path = file.path
    assert path is not None
    raw = ByteStream(path)
    if (binary := binary_format(raw)) == "tar":
        return TarSource(file, cutting, raw, encoding)
    if binary:
        from snugbatch.inputs.columnar_parts import ArrowFileSource, ParquetSource  # Parquet is slow to import.

        return (ParquetSource if binary == "parquet" else ArrowFileSource)(file, cutting, raw)
    stream = TextStream(path, encoding)
    text_format = format_of(path, stream.head(), whole_documents=document != "line")
    if text_format == "table":
        return DelimitedSource(file, cutting, stream, find_header(stream, _USUAL_COLUMNS if field is None else [field]))
    unit: Unit = document if text_format == "text" else "line" if text_format == "json lines" else "value"
    return TextSource(file, cutting, stream, Syntax(text_format, unit, stream.encoding))
