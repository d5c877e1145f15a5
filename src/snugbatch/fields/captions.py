"""A photo's caption as a diffusion model is trained on it: now and then empty, or with its tags in another order."""

import numpy as np

from snugbatch.core.randomness import draws, permutation, stream_key, uniforms
from snugbatch.fields.strings import StringReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.tables import Table


class CaptionReader(StringReader):
    def __init__(self, table: Table, *, dropout: float, shuffle_tags: bool, keep_tags: int) -> None:
        super().__init__("captions", table, "caption")
        self._dropout, self._shuffle_tags, self._keep_tags = dropout, shuffle_tags, keep_tags
        if dropout or shuffle_tags:
            self.join_key, self.augments = None, True

    def read(self, batch: BatchPlan) -> list[str]:
        captions: list[str] = super().read(batch)
        if self._shuffle_tags:
            keys = draws(stream_key(batch.seed, batch.epoch, "shuffle tags"), batch.indices, batch.copies)
            captions = list(map(self._shuffled, captions, keys))
        if self._dropout:
            chances = uniforms(stream_key(batch.seed, batch.epoch, "caption dropout"), batch.indices, batch.copies)
            captions = ["" if chance < self._dropout else own for own, chance in zip(captions, chances, strict=True)]
        return captions

    def _shuffled(self, caption: str, key: np.uint64) -> str:
        tags = list(filter(None, map(str.strip, caption.split(","))))
        fixed, loose = tags[: self._keep_tags], tags[self._keep_tags :]
        return ", ".join([*fixed, *(loose[place] for place in permutation(key, len(loose)))])
