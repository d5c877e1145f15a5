"""What reading some input has shown: its problems, and counts for the build's account."""

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, Self

from snugbatch.core.problems import Problem, Problems, count

#: Topics of tallies: the keys that were read and those that were not, and each guess as a plain statement.
READ, UNREAD, GUESSED = "read", "unread", "guessed"
#: Records or files that were passed over on purpose, by the reason.
LEFT_OUT = "left out"
#: Samples that do not come once an epoch; each field's unknown tokens; and text that a chat template dropped.
REPEATED, UNKNOWN, LOST = "repeated", "unknown", "lost"
#: Each name under this topic is a warning, given once for all that was counted. In it, "{n record}" stands for
#: "3 records", and "{first}" for the first example.
DOUBTED = "doubted"

_COUNTED_NOUN = re.compile(r"\{n ([^{}]+)\}")


@dataclass(frozen=True)
class Tally:
    """How often something was met, and where first."""

    count: int
    file: str
    line: int | None
    example: str


@dataclass
class Findings:
    """Those of several stretches of input add up to the same, however it was cut."""

    problems: Problems = field(default_factory=Problems)
    #: By topic, and then by name.
    tallies: dict[str, dict[str, Tally]] = field(default_factory=dict)
    largest: dict[str, int] = field(default_factory=dict)
    #: Why skipping the bad records would not help, if so.
    refusal: str | None = None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        found = cls(Problems(Problem(*fields) for fields in saved["problems"]), largest=dict(saved["largest"]))
        for topic, name, amount, file, line, example in saved["tallies"]:
            found.tally(topic, name, file, line, amount, example)
        return found

    def to_json(self) -> dict[str, Any]:
        tallies = [[topic, name, *astuple(own)] for topic, named in self.tallies.items() for name, own in named.items()]
        return {"problems": list(map(astuple, self.problems)), "tallies": tallies, "largest": self.largest}

    def tally(self, topic: str, name: str, file: str, line: int | None, amount: int = 1, example: str = "") -> None:
        named = self.tallies.setdefault(topic, {})
        first = named.get(name) or Tally(0, file, line, example)
        named[name] = Tally(first.count + int(amount), first.file, first.line, first.example)

    def counts(self, topic: str) -> dict[str, int]:
        return {name: tally.count for name, tally in self.tallies.get(topic, {}).items()}

    def note_largest(self, name: str, value: int) -> None:
        self.largest[name] = max(self.largest.get(name, 0), int(value))

    def absorb(self, other: "Findings", lines_before: int = 0) -> None:
        """Add the findings of a stretch that has so many lines before it."""
        self.problems += (problem.shifted(lines_before) for problem in other.problems)
        for topic, named in other.tallies.items():
            for name, own in named.items():
                self.tally(topic, name, own.file, own.line and own.line + lines_before, own.count, own.example)
        for name, value in other.largest.items():
            self.note_largest(name, value)
        self.refusal = self.refusal or other.refusal

    def warn(self, tally: Tally, message: str) -> None:
        """Warn once of all that was counted, at the first of them. The message is written as for `DOUBTED`."""
        message = _COUNTED_NOUN.sub(lambda noun: count(tally.count, noun[1]), message)
        self.problems.warning(tally.file, tally.line, message.replace("{first}", tally.example))
