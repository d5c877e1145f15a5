"""From two texts on one line of the input to a pair, in either dialect."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snugbatch.core import utf8
from snugbatch.core.checks import one_of
from snugbatch.core.problems import Problem, encodable, quote
from snugbatch.core.types import Array
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.files import InputFile

DIALECTS = ("plain", "sltunet")
SIDES = ("source", "target")

_INDEX = re.compile(r"[+-]?[0-9]{1,18}")
_LEADING_NUMBER = re.compile(r"\A\s*[0-9]+(?:\s+|\Z)")


@dataclass(frozen=True, eq=False)
class PairPart(ABC):
    """A stretch of the input, to be sent to a worker. `files` are the source's and the target's, which may be one."""

    files: tuple[InputFile, InputFile]
    size: int

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """A hash of the content, by input name."""

    @abstractmethod
    def read(self) -> BlockRecords:
        """Gives "source" and "target" as UTF-8, and "key": "" for a text-only pair, or None if there is none.

        What cannot be read is dropped.
        """


class PairInput(ABC):
    #: Whether its records have fields, of which some may go unread.
    has_fields = True

    def __init__(self, source: InputFile, target: InputFile) -> None:
        self.files = (source, target)
        #: Once all parts are made: what is so wrong that no pair can be trusted; and what was guessed, with warnings.
        self.fatal: Problem | None = None
        self.found = Findings()

    def has_instructions(self) -> bool:
        """Whether it starts with one of Alpaca's records."""
        return False

    @property
    def size(self) -> int | None:
        return sum(file.path.stat().st_size for file in set(self.files) if file.path is not None) or None

    @abstractmethod
    def parts(self) -> Iterator[PairPart]:
        """At least one part. Each call starts again."""


@dataclass(frozen=True)
class Dialect:
    name: str
    strip_number: bool
    source_prefix: str = ""

    @classmethod
    def checked(cls, name: str, *, strip_number: bool, source_prefix: str | None) -> "Dialect":
        if not isinstance(source_prefix, str | None):
            raise TypeError(f"source_prefix must be text, such as 'summarize: ', not {quote(source_prefix)}")
        if source_prefix and name == "sltunet":
            raise ValueError("source_prefix is for the plain dialect: SLTUNET's sources come in pieces, after a tag")
        return cls(
            one_of("dialect", name, DIALECTS), bool(strip_number), encodable(source_prefix or "", "source_prefix")
        )

    @property
    def is_sltunet(self) -> bool:
        return self.name == "sltunet"

    def parse(self, part: PairPart) -> tuple[BlockRecords, Array]:
        """A part's records, without the bad pairs; and the lines of good and bad ones.

        A pair's *position* is its place among the latter, so that a bad pair does not shift the features of the rest.
        """
        records = part.read()
        blank = np.array([utf8.are_blank(records.given[name]) for name in SIDES])
        records.drop(blank[0] & blank[1])
        counted = records.block.lines[records.present]
        if bad_lines := [problem.line for problem in records.problems.errors if problem.line]:
            counted = np.union1d(counted, bad_lines)
        _drop_one_sided(records, blank, part.files)
        if self.is_sltunet:
            _take_indices(records)
        for name in SIDES if self.strip_number else ():
            texts = utf8.as_strings(records.given[name])
            records.given[name] = utf8.from_strings(_LEADING_NUMBER.sub("", text) for text in texts)
        if self.source_prefix:
            sources = utf8.as_strings(records.given["source"])
            records.given["source"] = utf8.from_strings(self.source_prefix + text for text in sources)
        return records, counted


def _drop_one_sided(records: BlockRecords, blank: Array, files: tuple[InputFile, InputFile]) -> None:
    for number in np.flatnonzero(records.present & blank.any(axis=0)).tolist():
        side = int(blank[1, number])
        other = quote(utf8.text_at(records.given[SIDES[1 - side]], number))
        fix = "write the missing text, or remove the stray blank line"
        records.discard(number, f"the {SIDES[side]} is blank, but the {SIDES[1 - side]} is {other}; {fix}", files[side])


def _take_indices(records: BlockRecords) -> None:
    """The index that starts each source becomes its key."""
    sources, keys = utf8.as_strings(records.given["source"]), records.given["key"]
    for number in np.flatnonzero(records.present).tolist():
        index, sources[number] = [*sources[number].split(None, 1), ""][:2]
        if _INDEX.fullmatch(index):
            keys[number] = key_of_index(int(index))
        else:
            records.discard(
                number,
                f"the feature index {quote(index)} is not a whole number; in the sltunet dialect, start each"
                " source line with the index of its features, or with -1 if it has none",
            )
    records.given["source"] = utf8.from_strings(sources)


def key_of_index(index: int) -> str:
    return "" if index < 0 else str(index)


def index_of_key(key: str) -> int | str:
    """The key as SLTUNET has it, if it is a number: -1 for a text-only pair."""
    return int(key) if _INDEX.fullmatch(key) and key == str(int(key)) else key or -1
