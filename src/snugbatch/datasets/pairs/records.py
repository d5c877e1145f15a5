"""From two texts on one line of the input to a pair, in either dialect."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from snugbatch.core.problems import Problem, Problems, quote
from snugbatch.reading.inputs import InputFile

DIALECTS = ("plain", "sltunet")
SIDES = ("source", "target")

_INDEX = re.compile(r"[+-]?[0-9]{1,18}")
_LEADING_NUMBER = re.compile(r"\A\s*[0-9]+(?:\s+|\Z)")


class Pair(NamedTuple):
    """`key` names its features: empty for a text-only pair, and None where the input does not say."""

    line: int
    source: str
    target: str
    key: str | None = None


@dataclass(frozen=True, eq=False)
class PairPart(ABC):
    """A stretch of the input, to be sent to a worker. `files` are the source's and the target's, which may be one."""

    files: tuple[InputFile, InputFile]
    size: int

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """A hash of the content, by input name."""

    @abstractmethod
    def read(self, problems: Problems) -> tuple[list[Pair], int]:
        """The lines that can be read and are not blank on both sides, and the count of all lines."""


class PairInput(ABC):
    files: tuple[InputFile, InputFile]
    #: Once all parts are made: what is so wrong that no pair can be trusted.
    fatal: Problem | None = None

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in set(self.files) if file.path is not None)

    @abstractmethod
    def parts(self) -> Iterator[PairPart]:
        """At least one part. Each call starts again."""


class Parsed(NamedTuple):
    pairs: list[Pair]
    line_count: int
    #: The place of each pair among all that are not blank, so that a bad pair does not shift the features of the rest.
    positions: list[int]
    position_count: int


@dataclass(frozen=True)
class Dialect:
    name: str
    strip_number: bool

    @property
    def is_sltunet(self) -> bool:
        return self.name == "sltunet"

    def parse(self, part: PairPart, problems: Problems) -> Parsed:
        """The sound pairs of a part, with a problem for each of the others."""
        written, line_count = part.read(problems)
        unread = sorted({problem.line for problem in problems.errors if problem.line})
        pairs, positions = [], []
        for number, pair in enumerate(written):
            if (sound := self._sound(pair, part.files, problems)) is not None:
                pairs.append(sound)
                positions.append(number + bisect_left(unread, pair.line))
        return Parsed(pairs, line_count, positions, len(written) + len(unread))

    def _sound(self, pair: Pair, files: tuple[InputFile, InputFile], problems: Problems) -> Pair | None:
        line, source, target, key = pair
        if not (source and target):
            blank = int(bool(source))
            problems.error(
                files[blank].name,
                line,
                f"the {SIDES[blank]} is blank, but the {SIDES[1 - blank]} is {quote(source or target)};"
                " write the missing text, or remove the stray blank line",
            )
            return None
        if not (self.is_sltunet or self.strip_number):
            return pair
        if self.is_sltunet:
            index, source = [*source.split(None, 1), ""][:2]
            if not _INDEX.fullmatch(index):
                problems.error(
                    files[0].name,
                    line,
                    f"the feature index {quote(index)} is not a whole number; in the sltunet dialect, start each"
                    " source line with the index of its features, or with -1 if it has none",
                )
                return None
            key = key_of_index(int(index))
        if self.strip_number:
            source, target = _LEADING_NUMBER.sub("", source), _LEADING_NUMBER.sub("", target)
        return Pair(line, source, target, key)


def key_of_index(index: int) -> str:
    return "" if index < 0 else str(index)


def index_of_key(key: str) -> int | str:
    """The key as SLTUNET has it, if it is a number: -1 for a text-only pair."""
    return int(key) if _INDEX.fullmatch(key) and key == str(int(key)) else key or -1
