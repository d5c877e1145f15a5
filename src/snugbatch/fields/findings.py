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
    line: int
    text: str


@dataclass
class Findings:
    shards: list[ShardNotes] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    #: For the store to keep: small JSON in its manifest, and JSON of any size beside it.
    info: dict[str, Any] = field(default_factory=dict)
    assets: dict[str, Any] = field(default_factory=dict)

    def tallies(self, topic: str) -> dict[str, Tally]:
        """By name, the totals of what the workers counted under `topic` with `BlockRecords.tally`."""
        totals: dict[str, Tally] = {}
        for shard in self.shards:
            for name, own in shard.info.get(topic, {}).items():
                first = Tally(0, own.get("file", shard.file), shard.line_offset + own["line"], own["text"])
                total = totals.get(name, first)
                totals[name] = replace(total, count=total.count + own["count"])
        return totals
