"""What a build only remarks on stays out of the data's fingerprint: its warnings, and the counts of its account.

Otherwise a new or reworded warning would make every saved state refuse a store that is built again. The fingerprint
is the hash of the manifest that the build would have written without them. Only the warnings of the first release
still count, as they did there, so their wording is a stored format.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from snugbatch.core.problems import Problem
from snugbatch.inputs.block_records import READ
from snugbatch.inputs.jobs import ShardDraft

_ACCOUNT = ("unused_fields", "guesses", "lost", "unknown_tokens")
#: The ends of the tallies' topics that describe a field's values, and remark on nothing.
_FACTS = (".types", ".sized", ".sources")
_RELEASED_WARNINGS = (
    "is above the header, and is not read; move or remove it",
    "and the first is read; rename one",
    "the next source of a caption applies",
    "and its rows apply; remove them from one of the two",
    "until then it counts as 1",
    "the database may be half built",
    "start the file with the header path<TAB>label",
    "so CTC cannot align them; check that they belong together",
    "so it teaches nothing; check its labels, or remove it",
    "writes a true meta",
)
_UNKNOWN_IN_PAIRS = re.compile(r"[\d,]+ unknown (source|target) tokens? became <unk>")
_FIRST_PAIR = re.compile(r"the row .* is read as a pair; ")
_FIRST_PAIR_FIX = "if it is a header, give those names as --fields (fields=), and if not, --fields 1,2"


def unremarked_problems(problems: Iterable[Problem]) -> list[Problem]:
    """The errors, which say what a store lacks, and the first release's warnings in its words and order."""
    kept = []
    for problem in problems:
        message = problem.message
        if problem.severity == "error" or message.endswith(_RELEASED_WARNINGS) or _UNKNOWN_IN_PAIRS.match(message):
            kept.append(problem)
        elif start := _FIRST_PAIR.match(message):
            kept.append(replace(problem, message=start[0] + _FIRST_PAIR_FIX))
    return sorted(kept, key=lambda problem: bool(_UNKNOWN_IN_PAIRS.match(problem.message)))


def unremarked_info(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _ACCOUNT}


def unremarked_notes(shard: ShardDraft) -> dict[str, Any]:
    """A shard's info without the tallies that remark. The first release had one: the unknown tokens of pairs."""
    topics = {READ, *(topic for records in shard.blocks for topic in records.tallies if not topic.endswith(_FACTS))}
    if "source" in shard.columns:
        topics.discard("unknown")
    return {key: value for key, value in shard.info.items() if key not in topics}
