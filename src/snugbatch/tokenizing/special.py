"""Finding the special tokens that a user's text spells."""

import re
from collections.abc import Mapping
from itertools import groupby

import numpy as np

from snugbatch.core.types import Array


class SpecialTokens:
    """`added` are a tokenizer's added tokens, each with whether it is special."""

    def __init__(self, added: Mapping[str, bool]) -> None:
        tokens = sorted(token for token, is_special in added.items() if is_special and token.strip())
        # A pattern is searched fastest if all that it matches starts with one character.
        patterns = ["|".join(map(re.escape, alike)) for _, alike in groupby(tokens, lambda token: token[0])]
        self._in_text = [re.compile(pattern) for pattern in patterns]
        self._in_bytes = [re.compile(pattern.encode()) for pattern in patterns]

    def first_in(self, text: str) -> str | None:
        for pattern in self._in_text:
            if found := pattern.search(text):
                return found[0]
        return None

    def spans_with_one(self, data: Array, starts: Array, ends: Array) -> tuple[Array, str]:
        """Which of these ascending spans of UTF-8 spell a special token, and the first such token."""
        found = sorted(match.span() for pattern in self._in_bytes for match in pattern.finditer(data.data))
        places = np.array(found, np.int64).reshape(-1, 2)
        spans = starts.searchsorted(places[:, 0], "right") - 1
        inside = np.flatnonzero((spans >= 0) & (places[:, 1] <= np.append(ends, 0)[spans]))
        return np.unique(spans[inside]), str(data[slice(*places[inside[0]])].data, "utf-8") if len(inside) else ""
