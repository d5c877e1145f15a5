"""tiktoken's files: a token in base64 and its rank, which is its id, on each line.

tiktoken merges whichever two neighbours spell the token of lowest rank. How a token's bytes come together does not
depend on what surrounds them, so each token has one merge that makes it, and a list of merges gives the same ids.

The file holds neither the split nor the special tokens. `save` puts them into a JSON file beside it, under the names
that `tiktoken.Encoding` takes.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import compress, groupby
from typing import Any

import numpy as np

from snugbatch.bpe.encoder.encoder import merge_each, unreachable_tokens
from snugbatch.bpe.encoder.pair_table import insert, new_pair_table
from snugbatch.bpe.encoder.tables import tables_of
from snugbatch.bpe.encoder.words import new_workspace
from snugbatch.bpe.formats.checks import (
    FeatureError,
    MalformedError,
    by_id,
    checked_id,
    checked_pattern,
    listed,
    merge_array,
)
from snugbatch.bpe.model import AddedToken, Model, eos_among, pad_among
from snugbatch.bpe.spans import spans_of
from snugbatch.bpe.splitting.patterns import PUBLISHED_SPLITS, SPLITS
from snugbatch.bpe.splitting.words import word_ends
from snugbatch.core.problems import quote
from snugbatch.core.types import Array

SETTINGS_SUFFIX = ".json"


def read(text: str, pattern: str | None, special: Mapping[str, int]) -> Model:
    tokens = _tokens(text)
    alphabet = {token[0]: id_ for id_, token in tokens.items() if len(token) == 1}
    if missing := set(range(256)) - alphabet.keys():
        raise MalformedError(f"the byte 0x{min(missing):02X} has no token")
    added = [AddedToken(name, id_) for id_, name in by_id(dict(special), "special tokens").items()]
    for token in added:
        if token.id in tokens:
            raise MalformedError(f"{quote(tokens[token.id])} and {quote(token.text)} both have the id {token.id}")
    model = Model(
        pattern=pattern or _gpt2_if_it_fits(tokens),
        unit="byte",
        tokens=listed(tokens | {token.id: token.text.encode() for token in added}),
        alphabet=alphabet,
        merges=merge_array([]),
        added=added,
        eos_id=eos_among(added),
        pad_id=pad_among(added),
    )
    model = replace(model, merges=_merges_by_rank(model, tokens))
    return replace(model, whole_words=bool(unreachable_tokens(model, tables_of(model))))


def read_settings(document: Any) -> tuple[str, dict[str, int]]:
    pattern, special = (
        document.get(key) if isinstance(document, dict) else None for key in ("pat_str", "special_tokens")
    )
    if not isinstance(pattern, str) or not isinstance(special, dict):
        raise MalformedError("the settings of a .tiktoken file must have the string pat_str and the map special_tokens")
    for name in special:
        if not name or name.encode(errors="replace").decode() != name:
            raise MalformedError(f"the special token {quote(name)} is empty or has a lone surrogate")
    return checked_pattern(pattern), special


def write(model: Model) -> tuple[str, str]:
    """The ranks and the settings."""
    if model.unit != "byte" or len(model.alphabet) < 256:
        raise ValueError('tiktoken merges bytes and needs a token for each, so it takes a tokenizer with unit="byte"')
    for token in model.added:
        if not token.special or token.takes_space_before or token.takes_space_after:
            raise ValueError(f"tiktoken would match the added token {quote(token.text)} differently")
    special = {token.text: token.id for token in model.added}
    apart = {*special.values(), *model.odd_names}
    tokens = {id_: token for id_, token in enumerate(model.tokens) if token and id_ not in apart}
    if in_use := apart & {*model.alphabet.values(), *model.merges[:, 2].tolist()}:
        raise ValueError(f"ordinary text can give the special token {quote(model.tokens[min(in_use)])}")
    unreachable = unreachable_tokens(model, tables_of(model))
    if not model.whole_words:  # tiktoken would find them; here nothing does.
        tokens = {id_: token for id_, token in tokens.items() if token not in unreachable}
    if not np.array_equal(_merges_by_rank(model, tokens), _merges_in_use(model, tokens)):
        raise ValueError("tiktoken merges in the order of the ids, and this tokenizer's merges are in another")
    ranks = "".join(f"{base64.b64encode(token).decode()} {id_}\n" for id_, token in tokens.items())
    return ranks, json.dumps({"pat_str": model.pattern, "special_tokens": special}, indent=2) + "\n"


def _tokens(text: str) -> dict[int, bytes]:
    tokens: dict[int, bytes] = {}
    lines: dict[bytes, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            written, rank = line.split()
            token, id_ = base64.b64decode(written, validate=True), int(rank)
        except ValueError:
            raise MalformedError(f"a line must be a token in base64 and its rank, not {quote(line)}", number) from None
        if lines.setdefault(token, number) != number:
            raise MalformedError(f"the token {quote(token)} is on line {lines[token]} already", number)
        if tokens.setdefault(checked_id(id_, "this token", number), token) != token:
            raise MalformedError(f"{quote(tokens[id_])} and {quote(token)} both have the id {id_}", number)
    return tokens


def _gpt2_if_it_fits(tokens: dict[int, bytes]) -> str:
    """Tokens are made within words, so one that GPT-2's split would cut shows that the file needs another."""
    texts = [
        token for token in tokens.values() if token[:1] != b"'" and token.decode(errors="ignore").encode() == token
    ]
    cut = np.flatnonzero(word_ends(SPLITS["gpt2"], *spans_of(texts)).lengths > 1)
    if len(cut):
        raise FeatureError(
            f"a split that the file does not name (it is not GPT-2's, which would cut {quote(texts[cut[0]].decode())});"
            f" pass split= (--split) with one of {', '.join([*SPLITS, *PUBLISHED_SPLITS])}"
        )
    return SPLITS["gpt2"]


def _merges_by_rank(model: Model, tokens: dict[int, bytes]) -> Array:
    return _last_merges(model, tokens, lambda pair, id_: id_)


def _merges_in_use(model: Model, tokens: dict[int, bytes]) -> Array:
    """Without those that can never apply. A file that was converted from tiktoken lists every way to cut each token."""
    ranks = {(left, right): rank for rank, (left, right, _) in enumerate(model.merges.tolist())}
    return _last_merges(model, tokens, lambda pair, id_: ranks.get(pair))


def _last_merges(
    model: Model, tokens: dict[int, bytes], rank_of: Callable[[tuple[int, int], int], int | None]
) -> Array:
    """The merge that completes each token: the two pieces that the merges of all shorter tokens leave of it."""
    table, results = new_pair_table(len(tokens)), np.zeros(max(len(model.tokens), len(model.merges)), np.int32)
    tables = tables_of(model)._replace(ranks=table, results=results, first_result=0)
    workspace = new_workspace()
    merges: dict[int, tuple[int, int, int]] = {}
    for _, group in groupby(sorted(tokens, key=lambda id_: len(tokens[id_])), key=lambda id_: len(tokens[id_])):
        ids = list(group)
        rows = merge_each(tables, *spans_of([tokens[id_] for id_ in ids]), workspace)
        halves = rows.lengths == 2
        pairs = rows.take(np.flatnonzero(halves)).values.reshape(-1, 2).tolist()
        found = {
            rank: (left, right, id_)
            for (left, right), id_ in zip(pairs, compress(ids, halves), strict=True)
            if (rank := rank_of((left, right), id_)) is not None
        }
        lefts, rights, results[list(found)] = merge_array(list(found.values())).T
        insert(table, lefts, rights, list(found))
        merges |= found
    return merge_array([merges[rank] for rank in sorted(merges)])
