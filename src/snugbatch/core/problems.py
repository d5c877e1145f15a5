"""What can be wrong with data, and how it reaches the user."""

import reprlib
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, Literal

from snugbatch.core.credentials import without_credentials, without_secrets
from snugbatch.core.quoting import visible

SHOWN_PROBLEMS = 20


@dataclass(frozen=True)
class Problem:
    """One thing wrong with the data. The message gives the value, the rule it breaks and the fix."""

    file: str
    line: int | None
    message: str
    severity: Literal["error", "warning"] = "error"

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", without_credentials(self.file))
        object.__setattr__(self, "message", without_secrets(self.message))

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        label = "warning: " if self.severity == "warning" else ""
        return visible(f"{place}: {label}{self.message}")

    def shifted(self, lines: int) -> "Problem":
        """The same problem, found in a part of its file that has `lines` lines before it."""
        return self if self.line is None else replace(self, line=self.line + lines)


class Problems(list[Problem]):
    """Collects problems, so that one pass can name them all."""

    def error(self, file: str | Path, line: int | None, message: str) -> None:
        self.append(Problem(str(file), line, message))

    def warning(self, file: str | Path, line: int | None, message: str) -> None:
        self.append(Problem(str(file), line, message, "warning"))

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self if problem.severity == "error"]

    def settle(self) -> None:
        """Raise if there is an error; otherwise pass on the warnings."""
        if self.errors:
            raise DataError(problems=self)
        if self:
            warn(listing(self))


class DataError(ValueError):
    """The data is at fault, not the call. `problems` lists all that was found."""

    def __init__(self, summary: str = "", problems: Iterable[Problem] = ()) -> None:
        self.summary = summary
        self.problems = list(problems)
        super().__init__("\n".join(filter(None, [listing(self.problems), visible(without_secrets(summary))])))

    @classmethod
    def at(cls, file: str | Path, line: int | None, message: str) -> "DataError":
        return cls(problems=[Problem(str(file), line, message)])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.summary, self.problems), self.__dict__


class BadRecordError(ValueError):
    """The message says what is wrong and how to mend it. The caller knows the place."""

    #: How many of the record's own line ends come before the fault.
    lines_in = 0


class DataWarning(UserWarning):
    """Something about the data that the user should know, though work goes on."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the library the cause was found."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    depth = sum(1 for _ in takewhile(lambda module: module.startswith("snugbatch."), callers))
    warnings.warn(visible(without_secrets(message)), DataWarning, stacklevel=depth + 1)


def renamed(problems: Iterable[Problem], files: Mapping[str, str]) -> list[Problem]:
    """The problems under other names for their files. A store holds the inputs' names, and people are shown paths."""
    return [replace(problem, file=files.get(problem.file, problem.file)) for problem in problems]


def listing(problems: Sequence[Problem]) -> str:
    """The first problems, one a line, errors before warnings."""
    first = sorted(problems, key=lambda problem: problem.severity != "error")[:SHOWN_PROBLEMS]
    lines = [str(problem) for problem in first]
    if len(problems) > len(first):
        lines.append(f"... and {len(problems) - len(first):,} more")
    return "\n".join(lines)


class _Short(reprlib.Repr):
    def repr1(self, value: object, level: int) -> str:
        """Credentials go before a text is shortened, which could leave half of a URL."""
        if isinstance(value, str | PurePath) and ":/" in str(value):
            value = without_secrets(without_credentials(str(value)))
        return super().repr1(value, level)


_short = _Short()
_short.maxstring = _short.maxother = 80
_short.maxlist = _short.maxdict = 8
_short.maxlevel = 3


def quote(value: object) -> str:
    """A user's value for a message: short, on one line, with control characters escaped and no credentials."""
    return _short.repr(value)


def count(number: int, noun: str, plural: str | None = None) -> str:
    """`count(1, "file")` is "1 file", and `count(1200, "file")` is "1,200 files"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def encodable(text: str, name: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError(
            f"{name} has the lone surrogate U+{ord(text[error.start]):04X} at character {error.start}, which is half"
            " of a character; mend or remove it"
        ) from None
    return text
