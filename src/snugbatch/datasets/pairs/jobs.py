"""What the workers do with a part of the text: survey it, and later make its shard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snugbatch.building.jobs import Job, Made
from snugbatch.core.problems import Problems, count, quote
from snugbatch.core.ragged import Ragged
from snugbatch.datasets.pairs.feature_copying import Catalog
from snugbatch.datasets.pairs.records import SIDES, Dialect, Pair, PairPart
from snugbatch.datasets.pairs.sides import Side, has_tag
from snugbatch.reading.inputs import InputFile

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
    pairs, _, positions, position_count = dialect.parse(part, Problems())
    counts: dict[str, Counter[str]] = {name: Counter() for name in learnt_sides}
    for name, counter in counts.items():
        for first in range(0, len(pairs), 1024):
            counter.update(" ".join(getattr(pair, name) for pair in pairs[first : first + 1024]).split())
    keys = (position if pair.key is None else pair.key for pair, position in zip(pairs, positions, strict=True))
    return Survey(part.size, counts, list(dict.fromkeys(keys)) if has_features else [], position_count)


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
        pairs, line_count, positions, _ = self.dialect.parse(self.part, problems)
        if self.catalog is not None:
            pairs = self._with_features(pairs, positions, self.catalog, problems)
        is_sltunet = self.dialect.is_sltunet
        tagged = np.array([is_sltunet and has_tag(pair.source) for pair in pairs], bool)
        columns: dict[str, Any] = {"line": np.array([pair.line for pair in pairs], np.uint32), "tagged": tagged}
        unknown = {}
        for name, tags in zip(SIDES, (tagged, np.zeros_like(tagged)), strict=True):
            side, texts = shared[name], [getattr(pair, name) for pair in pairs]
            ids, columns[f"{name}_text"] = side.encode(texts, tags, segmented=is_sltunet)
            columns[name] = Ragged(ids.values.astype(np.min_scalar_type(side.vocab_size - 1)), ids.offsets)
            if side.unk_id is not None and len(found := np.flatnonzero(ids.values == side.unk_id)):
                first = int(ids.offsets.searchsorted(found[0], "right")) - 1
                unknown[name] = {"count": len(found), "line": pairs[first].line, "text": quote(texts[first])}
        if is_sltunet or self.catalog is not None:
            columns["feature_key"] = [pair.key for pair in pairs]
        if self.catalog is not None:
            stored = self.catalog.stored
            columns["feature_row"] = np.array([stored[p.key][0] if p.key else NO_FEATURES for p in pairs], np.int64)
            self._warn_of_few_frames(pairs, columns["source"].lengths.tolist(), self.catalog, problems)
        problems.sort(key=lambda problem: problem.line or 0)
        tokens = {name: len(columns[name].values) for name in SIDES}
        return Made(columns, {"tokens": tokens, "unknown": unknown}, line_count)

    def _with_features(
        self, pairs: Sequence[Pair], positions: Sequence[int], catalog: Catalog, problems: Problems
    ) -> list[Pair]:
        """The pairs whose features are in the store or who need none, each with its key."""
        kept = []
        for pair, position in zip(pairs, positions, strict=True):
            key = str(self.first_position + position) if pair.key is None else pair.key
            if key and key not in catalog.stored:
                problems.error(self.files[0].name, pair.line, catalog.fault(key, is_position=pair.key is None))
            else:
                kept.append(pair._replace(key=key))
        return kept

    def _warn_of_few_frames(
        self, pairs: Sequence[Pair], lengths: Sequence[int], catalog: Catalog, problems: Problems
    ) -> None:
        for pair, length in zip(pairs, lengths, strict=True):
            if pair.key and length > (frames := catalog.stored[pair.key][1]):
                problems.warning(
                    self.files[0].name,
                    pair.line,
                    f"the source has {count(length, 'token')}, but the features {quote(pair.key)} have only"
                    f" {count(frames, 'frame')}, so CTC cannot align them; check that they belong together",
                )
