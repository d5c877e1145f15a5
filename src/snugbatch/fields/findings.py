"""What a build has learnt once its shards are made, for the fields to complete."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snugbatch.core.problems import Problems


class ShardNotes(NamedTuple):
    info: Mapping[str, Any]
    #: The name of the shard's first input, and how many of its lines come before the shard's.
    file: str
    line_offset: int


@dataclass(frozen=True)
class Tally:
    """How often something was met, and where first."""

    count: int
    file: str
    line: int | None
    text: str


@dataclass
class Findings:
    shards: list[ShardNotes] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    #: For the store to keep: small JSON in its manifest, and JSON of any size beside it.
    info: dict[str, Any] = field(default_factory=dict)
    assets: dict[str, Any] = field(default_factory=dict)

    _own: dict[str, dict[str, Tally]] = field(default_factory=dict)

    def tally(self, topic: str, name: str, file: str, line: int | None, amount: int = 1, text: str = "") -> None:
        """As `BlockRecords.tally`, for what the driver meets itself."""
        first = self._own.setdefault(topic, {}).get(name, Tally(0, file, line, text))
        self._own[topic][name] = replace(first, count=first.count + amount)

    def absorb(self, other: "Findings") -> None:
        """Add what the driver found before there was a build."""
        self.problems += other.problems
        self.info |= other.info
        self.assets |= other.assets
        for topic, tallies in other._own.items():
            for name, own in tallies.items():
                self.tally(topic, name, own.file, own.line, own.count, own.text)

    def warn(self, tally: Tally, message: str) -> None:
        """One warning for all that was counted, at the first of them."""
        self.problems.warning(tally.file, tally.line, message)

    def tallies(self, topic: str) -> dict[str, Tally]:
        """By name, the totals of what was counted under `topic`."""
        totals = dict(self._own.get(topic, {}))
        for shard in self.shards:
            for name, own in shard.info.get(topic, {}).items():
                first = Tally(0, own.get("file", shard.file), shard.line_offset + own["line"] or None, own["text"])
                total = totals.get(name, first)
                totals[name] = replace(total, count=total.count + own["count"])
        return totals
