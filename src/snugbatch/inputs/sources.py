"""What every kind of input offers: a source is cut into parts, and a part is read into a block."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from snugbatch.core.problems import Problems
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.files import InputFile


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """A stretch of whole records, to be sent to a worker. A source's parts' `size`s add up to its own."""

    file: InputFile
    size: int

    @property
    def offset(self) -> int | None:
        """Where the part starts in its file, if that is plain UTF-8 text."""
        return None

    @abstractmethod
    def digest(self) -> str:
        """A hash of all that `read` depends on, apart from the file's name and the part's place in it."""

    @abstractmethod
    def read(self, problems: Problems) -> Block:
        """The records that can be read. The problems' lines, like the block's, count from the start of the part."""


@dataclass(frozen=True)
class Cutting:
    """Parts hold about `part_bytes` of input and, except for a source's last, a multiple of `group` records."""

    part_bytes: int
    group: int


class Source(ABC):
    """One file, or one iterable of records."""

    def __init__(self, file: InputFile, cutting: Cutting) -> None:
        self.file = file
        self.cutting = cutting

    @property
    def size(self) -> int | None:
        """Bytes on disk; None for records from Python."""
        return None if self.file.location is None else os.stat(self.file.location).st_size

    @property
    def sequential(self) -> bool:
        """Whether parts can only be made by streaming the input, and so carry their bytes with them."""
        return True

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """At least one part, even for empty input. What stops the reading is a problem of the last."""
