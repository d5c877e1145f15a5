"""What the workers do with a part of the text: survey it, and later make its shard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from snugbatch.building.jobs import Job, Made
from snugbatch.core.problems import Problems, count, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.datasets.pairs.feature_copying import Catalog
from snugbatch.datasets.pairs.records import SIDES, Dialect, PairPart, Rows
from snugbatch.datasets.pairs.sides import Side, has_tag
from snugbatch.datasets.pairs.vocabulary import count_tokens
from snugbatch.inputs.files import InputFile

#: The feature row of a text-only pair.
NO_FEATURES = -1


class Survey(NamedTuple):
    """What must be known of all the text before any shard can be made."""

    size: int
    token_counts: dict[str, Counter[str]]
    #: The features in use: each a key or, where the input names none, the pair's position within the part.
    keys: list[str | int]
    position_count: int


def survey_part(wanted: tuple[Dialect, Sequence[str], bool], part: PairPart) -> Survey:
    dialect, learnt_sides, has_features = wanted
    rows, counted = dialect.parse(part, Problems())
    counts = {name: count_tokens(getattr(rows, name)) for name in learnt_sides}
    keys = list(dict.fromkeys(_keys_or_positions(rows, counted))) if has_features else []
    return Survey(part.size, counts, keys, len(counted))


def _keys_or_positions(rows: Rows, counted: Array) -> list[str | int]:
    positions = counted.searchsorted(rows.lines).tolist()
    return [position if key is None else key for key, position in zip(rows.keys, positions, strict=True)]


@dataclass(frozen=True)
class TextJob(Job):
    part: PairPart
    dialect: Dialect
    #: Of the keys in this part alone, so that its shard outlasts a change to other features. None if there are none.
    catalog: Catalog | None = None
    #: How many pairs come before this part, if positions are keys.
    first_position: int = 0

    @property
    def files(self) -> Sequence[InputFile]:
        return self.part.files

    @property
    def size(self) -> int:
        return self.part.size

    def digests(self) -> Mapping[str, str]:
        return self.part.digests()

    def depends_on(self) -> Sequence[object]:
        return () if self.catalog is None else (self.first_position, vars(self.catalog))

    def make(self, shared: Mapping[str, Side], problems: Problems) -> Made:
        rows, counted = self.dialect.parse(self.part, problems)
        if self.catalog is not None:
            rows = self._with_features(rows, counted, self.catalog, problems)
        is_sltunet, untagged = self.dialect.is_sltunet, np.zeros(len(rows.lines), bool)
        tagged = np.array(list(map(has_tag, rows.source)), bool) if is_sltunet else untagged
        columns: dict[str, Any] = {"line": rows.lines.astype(np.uint32), "tagged": tagged}
        unknown = {}
        for name, texts, tags in zip(SIDES, (rows.source, rows.target), (tagged, untagged), strict=True):
            side = shared[name]
            ids, columns[f"{name}_text"] = side.encode(texts, tags, segmented=is_sltunet)
            columns[name] = Ragged(ids.values.astype(np.min_scalar_type(side.vocab_size - 1)), ids.offsets)
            if side.unk_id is not None and len(found := np.flatnonzero(ids.values == side.unk_id)):
                first = int(ids.offsets.searchsorted(found[0], "right")) - 1
                unknown[name] = {"count": len(found), "line": int(rows.lines[first]), "text": quote(texts[first])}
        if is_sltunet or self.catalog is not None:
            columns["feature_key"] = rows.keys
        if self.catalog is not None:
            stored = self.catalog.stored
            columns["feature_row"] = np.array([stored[key][0] if key else NO_FEATURES for key in rows.keys], np.int64)
            self._warn_of_few_frames(rows, columns["source"].lengths, self.catalog, problems)
        problems.sort(key=lambda problem: problem.line or 0)
        tokens = {name: len(columns[name].values) for name in SIDES}
        return Made(columns, {"tokens": tokens, "unknown": unknown}, rows.line_count)

    def _with_features(self, rows: Rows, counted: Array, catalog: Catalog, problems: Problems) -> Rows:
        """The pairs whose features are in the store or who need none, each with its key."""
        keys, found = [], []
        for line, given in zip(rows.lines.tolist(), _keys_or_positions(rows, counted), strict=True):
            keys.append(key := given if isinstance(given, str) else str(self.first_position + given))
            found.append(not key or key in catalog.stored)
            if not found[-1]:
                problems.error(self.files[0].name, line, catalog.fault(key, is_position=isinstance(given, int)))
        return replace(rows, keys=keys).where(found)

    def _warn_of_few_frames(self, rows: Rows, lengths: Array, catalog: Catalog, problems: Problems) -> None:
        for line, key, length in zip(rows.lines.tolist(), rows.keys, lengths.tolist(), strict=True):
            if key and length > (frames := catalog.stored[key][1]):
                problems.warning(
                    self.files[0].name,
                    line,
                    f"the source has {count(length, 'token')}, but the features {quote(key)} have only"
                    f" {count(frames, 'frame')}, so CTC cannot align them; check that they belong together",
                )
