"""What every input offers: a source is cut into chunks, and a worker reads a chunk into a block of records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from snugbatch.core.files import file_size
from snugbatch.core.findings import Findings
from snugbatch.core.remote_files import RemoteInputs
from snugbatch.core.types import Document, StrPath
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.edits import Edits
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.splits import SplitChoice

SHARD_BYTES = 16 << 20


@dataclass(frozen=True)
class Reading:
    """How to read some input."""

    encoding: str | None = None
    #: A chunk holds about so much input and, except for a source's last, a multiple of `group` records.
    shard_bytes: int = SHARD_BYTES
    group: int = 1
    #: What one record of a plain text file is.
    document: Document = "line"
    #: Where the user says that the records' paths start.
    root: StrPath | None = None
    #: A folder that is no input, wherever it lies: the store that is being built.
    skip: StrPath | None = None
    #: Chooses among a folder's files. Without it, all are read.
    splits: SplitChoice | None = field(default=None, compare=False, repr=False)
    remote: RemoteInputs | None = field(default=None, compare=False, repr=False)
    #: Whether pictures or sound are wanted. A folder's tars then come first, and Pillow images are kept.
    media: bool = False
    #: The keys that will be looked for, by which a table's header is told from a title above it.
    keys: Sequence[str] = ()
    #: Whether a text file that is not JSON is a table, whatever its name.
    as_table: bool = False
    #: Given a table's first row: names for the columns if that row is a record, or `None` if it is their header.
    #: A `ValueError` refuses the table. Without this function, every table has a header.
    name_columns: Callable[[Sequence[str]], Sequence[str] | None] | None = None
    #: What parts a table's cells, where that need not be guessed.
    delimiter: str | None = None
    #: Whether quotes round a table's cell are taken off. `None` does so, and warns where they look like text.
    quotes: bool | None = None
    #: What the user changes in each record. The build applies it, so a source needs it only to look ahead.
    edits: Edits = field(default_factory=Edits, compare=False)


@dataclass(frozen=True, eq=False)
class Chunk(ABC):
    """The input of one shard: a stretch of whole records, ready to be pickled to a worker."""

    #: The first file, if it has several.
    file: InputFile
    #: Its share of the source's `size`.
    size: int
    #: The file's lines before it. With `None`, the `line_count`s of the blocks before it are added up.
    lines_before: int | None = field(default=None, kw_only=True)

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.file]

    @abstractmethod
    def digest(self) -> str:
        """Hash all that `read` depends on, apart from the files' names and the chunk's place in them."""

    @abstractmethod
    def read(self) -> Block:
        """Read the records. What cannot be read is among the block's problems."""


class Source(ABC):
    """One file, one iterable, or anything else that lists records in an order. Making one reads next to nothing."""

    #: Whether `chunks` can only be made by streaming the input, so that they carry their content.
    sequential = True
    #: Whether a worker may be sent the source itself, to make the chunks there. It then has no `found`.
    portable = False
    #: Whether `chunks` may be called again, which a generator does not allow.
    repeatable = True

    def __init__(self, file: InputFile, reading: Reading) -> None:
        self.file, self.reading = file, reading
        #: What belongs to no chunk, such as a guess at a folder's layout. Each call of `chunks` makes it anew.
        self.found = Findings()

    @property
    def size(self) -> int | None:
        """In bytes, for progress and to tell whether workers pay; `None` if that is not known."""
        return None if self.file.location is None else file_size(self.file.location)

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """At least one, even for empty input. Where they are cut depends on the input and on `reading` alone."""


@dataclass(frozen=True)
class Inputs:
    """All the input of a build, found but not yet opened, since there may be nothing to do."""

    #: Every file that decides the records, but not those that records name. If none has changed, neither have they.
    #: Records from Python are one file without a location.
    files: Sequence[InputFile]
    open: Callable[[], Sequence[Source]]
    #: The folder where all the records' paths start. With `None`, each one's start at its own file's folder.
    root: StrPath | None = None
