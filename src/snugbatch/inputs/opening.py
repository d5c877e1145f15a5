"""The way in for builds and for tokenizer training: any input, opened as sources that can be cut into chunks."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, get_args

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.files import file_size
from snugbatch.core.findings import Findings
from snugbatch.core.types import Document
from snugbatch.inputs.arrow_rows import TablesSource
from snugbatch.inputs.bundles import SMALL_BYTES, BundleSource
from snugbatch.inputs.compression import ByteStream, plain_suffix
from snugbatch.inputs.files import InputFile, find_files
from snugbatch.inputs.formats import TABLE_SUFFIXES, binary_format
from snugbatch.inputs.iterables import arrow_tables, mender_of, paths_or_records, undecoded
from snugbatch.inputs.python_records import RecordSource
from snugbatch.inputs.sources import Chunk, Inputs, Reading, Source
from snugbatch.inputs.text import checked_encoding
from snugbatch.inputs.text_files import TextSource, open_text
from snugbatch.inputs.webdataset import TarSource

DOCUMENTS = get_args(Document)

_RECORDS = InputFile(None, "<records>")
# With more small files than this, several share a shard. Otherwise each file has its own, which a change then spares.
_MANY_FILES = 1000


def find_inputs(given: Any, reading: Reading) -> Inputs:
    """The files that `given` names, or the records that it holds, ready to be opened once there is work to do."""
    one_of("document", reading.document, DOCUMENTS)
    checked_encoding(reading.encoding)
    whole_number("shard_bytes", reading.shard_bytes)
    whole_number("group", reading.group)
    paths, records = paths_or_records(undecoded(given) if reading.media else given)
    if paths is None:
        return Inputs([_RECORDS], lambda: [_open_records(records, given, reading)], reading.root)
    passed_over = Findings()
    try:
        files = find_files(
            paths,
            skip=reading.skip,
            media=reading.media,
            splits=reading.splits,
            remote=reading.remote,
            found=passed_over,
        )
    except FileNotFoundError as error:
        if not isinstance(given, str) and error.filename in paths:
            error.strerror = f"{error.strerror} (if this is a text and not a path, give it as {{'text': ...}})"
        raise
    return Inputs(files, partial(_open_files, files, reading, passed_over), reading.root)


def open_records(records: Any, reading: Reading) -> Source:
    """For a caller who knows that these are no paths, however they are spelled."""
    if isinstance(records, str):
        records = [records]
    return _open_records(undecoded(records) if reading.media else records, records, reading)


def open_file(file: InputFile, reading: Reading) -> Source:
    """The source for a file's format."""
    assert file.location is not None
    raw = ByteStream(file.location)
    if (binary := binary_format(raw)) == "tar":
        return TarSource(file, reading, raw)
    if binary:
        from snugbatch.inputs.columnar import ArrowFileSource, ParquetSource  # Parquet is slow to import.

        return (ParquetSource if binary == "parquet" else ArrowFileSource)(file, reading, raw)
    stream, syntax = open_text(raw, reading)
    if syntax.format == "table":
        from snugbatch.inputs.delimited import TableSource

        return TableSource(file, reading)
    return TextSource(file, reading, stream, syntax)


def _open_records(records: Any, origin: Any, reading: Reading) -> Source:
    if (tables := arrow_tables(records)) is not None:
        return TablesSource(_RECORDS, reading, tables)
    return RecordSource(_RECORDS, reading, records, mender_of(origin))


def _open_files(files: Sequence[InputFile], reading: Reading, passed_over: Findings) -> list[Source]:
    sizes = {file: file_size(file.location or "") for file in files} if len(files) > _MANY_FILES else {}
    small = {file for file, size in sizes.items() if size < SMALL_BYTES}
    sources: list[Source] = []
    if len(small) > _MANY_FILES:
        # Tables are kept apart, since their cells have no types.
        for (is_small, _), run in groupby(files, lambda f: (f in small, plain_suffix(f.name) in TABLE_SUFFIXES)):
            if is_small:
                sources.append(BundleSource({file: sizes[file] for file in run}, reading, open_file))
            else:
                sources += (open_file(file, reading) for file in run)
    else:
        sources += (open_file(file, reading) for file in files)
    if passed_over.tallies:
        sources[0] = _FirstSource(sources[0], passed_over)
    return sources


class _FirstSource(Source):
    """Another source, whose findings start with what the folders have passed over."""

    def __init__(self, source: Source, passed_over: Findings) -> None:
        super().__init__(source.file, source.reading)
        self._source, self._passed_over = source, passed_over
        self.sequential, self.portable = source.sequential, source.portable
        self.found.absorb(passed_over)

    @property
    def size(self) -> int | None:
        return self._source.size

    def chunks(self) -> Iterator[Chunk]:
        self.found = copy.deepcopy(self._passed_over)
        source = copy.copy(self._source)
        source.reading = self.reading
        yield from source.chunks()
        self.found.absorb(source.found)
