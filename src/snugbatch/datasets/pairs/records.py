"""From two texts on one line of the input to a pair, in either dialect."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from snugbatch.core.problems import Problem, Problems, quote
from snugbatch.core.types import Array
from snugbatch.inputs.files import InputFile

DIALECTS = ("plain", "sltunet")
SIDES = ("source", "target")

_INDEX = re.compile(r"[+-]?[0-9]{1,18}")
_LEADING_NUMBER = re.compile(r"\A\s*[0-9]+(?:\s+|\Z)")


@dataclass(frozen=True, eq=False)
class Rows:
    """The pairs of a part, column by column: an object for each pair would take most of a build's time."""

    lines: Array
    source: Sequence[str]
    target: Sequence[str]
    #: Each pair's features: a key, "" for a text-only pair, or None where the input does not say.
    keys: Sequence[str | None]
    #: All lines of the part.
    line_count: int

    def where(self, keep: Sequence[bool]) -> "Rows":
        if all(keep):
            return self
        source, target = (list(compress(texts, keep)) for texts in (self.source, self.target))
        return Rows(self.lines[np.array(keep)], source, target, list(compress(self.keys, keep)), self.line_count)


@dataclass(frozen=True, eq=False)
class PairPart(ABC):
    """A stretch of the input, to be sent to a worker. `files` are the source's and the target's, which may be one."""

    files: tuple[InputFile, InputFile]
    size: int

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """A hash of the content, by input name."""

    @abstractmethod
    def read(self, problems: Problems) -> Rows:
        """The lines that can be read and are not blank on both sides. A blank side is empty."""


class PairInput(ABC):
    files: tuple[InputFile, InputFile]
    #: Once all parts are made: what is so wrong that no pair can be trusted.
    fatal: Problem | None = None
    #: A warning, if the input may be meant otherwise than it is read.
    doubt: Problem | None = None

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in set(self.files) if file.path is not None)

    @abstractmethod
    def parts(self) -> Iterator[PairPart]:
        """At least one part. Each call starts again."""


@dataclass(frozen=True)
class Dialect:
    name: str
    strip_number: bool

    @property
    def is_sltunet(self) -> bool:
        return self.name == "sltunet"

    def parse(self, part: PairPart, problems: Problems) -> tuple[Rows, Array]:
        """The sound pairs of a part, with a problem for each of the others; and the lines of both sorts.

        A pair's *position* is its place among the latter, so that a bad pair does not shift the features of the rest.
        """
        rows = part.read(problems)
        counted = np.union1d(rows.lines, np.array([each.line for each in problems.errors if each.line], np.int64))
        rows = _with_both_sides(rows, part.files, problems)
        if self.is_sltunet:
            rows = _with_indices(rows, part.files[0], problems)
        if self.strip_number:
            source, target = ([_LEADING_NUMBER.sub("", text) for text in side] for side in (rows.source, rows.target))
            rows = replace(rows, source=source, target=target)
        return rows, counted


def _with_both_sides(rows: Rows, files: tuple[InputFile, InputFile], problems: Problems) -> Rows:
    if all(rows.source) and all(rows.target):
        return rows
    whole = []
    for line, source, target in zip(rows.lines.tolist(), rows.source, rows.target, strict=True):
        whole.append(bool(source and target))
        if not whole[-1]:
            blank = int(bool(source))
            problems.error(
                files[blank].name,
                line,
                f"the {SIDES[blank]} is blank, but the {SIDES[1 - blank]} is {quote(source or target)};"
                " write the missing text, or remove the stray blank line",
            )
    return rows.where(whole)


def _with_indices(rows: Rows, file: InputFile, problems: Problems) -> Rows:
    """The index that starts each source becomes its key."""
    keys: list[str | None] = []
    sources = []
    for line, written in zip(rows.lines.tolist(), rows.source, strict=True):
        index, source = [*written.split(None, 1), ""][:2]
        sources.append(source)
        keys.append(key_of_index(int(index)) if _INDEX.fullmatch(index) else None)
        if keys[-1] is None:
            problems.error(
                file.name,
                line,
                f"the feature index {quote(index)} is not a whole number; in the sltunet dialect, start each"
                " source line with the index of its features, or with -1 if it has none",
            )
    return replace(rows, source=sources, keys=keys).where([key is not None for key in keys])


def key_of_index(index: int) -> str:
    return "" if index < 0 else str(index)


def index_of_key(key: str) -> int | str:
    """The key as SLTUNET has it, if it is a number: -1 for a text-only pair."""
    return int(key) if _INDEX.fullmatch(key) and key == str(int(key)) else key or -1
