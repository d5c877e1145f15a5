"""Slow, plain versions of the tokenizer's kernels."""

from collections import Counter
from itertools import pairwise

import regex


def split(pattern, text):
    return regex.findall(regex.sub(r"\\x\{(\w+)\}", lambda code: chr(int(code[1], 16)), pattern), text)


def merged(symbols, pair, places=None):
    """With the pair joined at all its places, or at the given ones, from the left."""
    out, i = [], 0
    while i < len(symbols):
        joins = tuple(symbols[i : i + 2]) == pair and (places is None or i in places)
        out.append(symbols[i] + symbols[i + 1] if joins else symbols[i])
        i += 1 + joins
    return out


def segment(word, merges, dropout=0.0, random=None):
    """Round by round, as in the paper on BPE dropout."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    symbols = list(word)
    while True:
        left = {
            place: pair
            for place, pair in enumerate(pairwise(symbols))
            if pair in ranks and not (dropout and random.random() < dropout)
        }
        if not left:
            return symbols
        symbols = merged(symbols, min(left.values(), key=ranks.get), left)


def learn(words, most_merges, min_frequency=1, longest=None):
    """Counts all pairs anew for every merge. Ties go to the lowest ids."""
    counts = Counter(map(tuple, words))
    ids = {character: id_ for id_, character in enumerate(sorted({*"".join(words)}))}
    merges = []
    while len(merges) < most_merges:
        pairs = Counter()
        for word, count in counts.items():
            for pair in pairwise(word):
                pairs[pair] += count
        allowed = [pair for pair in pairs if pairs[pair] >= min_frequency and len("".join(pair)) <= (longest or 1e9)]
        if not allowed:
            break
        best = min(allowed, key=lambda pair: (-pairs[pair], ids[pair[0]], ids[pair[1]]))
        merges.append(best)
        ids["".join(best)] = len(ids)
        counts = {tuple(merged(word, best)): count for word, count in counts.items()}
    return merges
