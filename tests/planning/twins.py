"""Slow, plain versions of the planner's kernels."""

import math
from fractions import Fraction
from itertools import groupby, pairwise, product

import numpy as np
from scipy.optimize import linprog

from snugbatch.core.randomness import draws, stream_key, uniforms


def copies(samples, *, repeats, seed, epoch, shuffle=True, **_):
    if repeats is None or not shuffle:
        return [1] * samples
    phases = map(Fraction, uniforms(stream_key(seed, 0, "plan/repeats"), range(samples)))
    return [
        math.floor(phase + Fraction(repeat) * (epoch + 1)) - math.floor(phase + Fraction(repeat) * epoch)
        for phase, repeat in zip(phases, repeats, strict=True)
    ]


def shuffle_runs(key, items, offsets):
    items = list(items)
    for start, stop in pairwise(offsets):
        for i in range(start + 1, stop):
            j = start + int(uniforms(key, i) * (i - start + 1))
            items[i], items[j] = items[j], items[i]
    return items


def concat(lengths, capacity, longest):
    """Rows of (sample, start, length), laid down token by token."""
    tokens = [(sample, token) for sample, length in enumerate(lengths) for token in range(length)]
    rows = []
    for first in range(0, len(tokens), capacity):
        rows.append([])
        for sample, part in groupby(tokens[first : first + capacity], key=lambda token: token[0]):
            part = [token for _, token in part]
            rows[-1] += [(sample, part[i], len(part[i : i + longest])) for i in range(0, len(part), longest)]
    return rows


def best_fit(lengths, capacity):
    rows = []
    for length in sorted(lengths, reverse=True):
        with_room = [row for row in rows if sum(row) + length <= capacity]
        if with_room:
            max(with_room, key=sum).append(length)
        else:
            rows.append([length])
    return rows


def fullest_row(lengths, capacity):
    """The most tokens that a row with the longest sample in it can hold."""
    *others, longest = sorted(lengths)
    totals = {longest}
    for length in others:
        totals |= {total + length for total in totals if total + length <= capacity}
    return max(totals)


def fewest_rows(lengths, capacity):
    """The optimum, by trying every row for every sample."""
    fillings = {()}
    for length in lengths:
        fillings = {
            tuple(sorted([*rows[:i], sum(rows[i : i + 1]) + length, *rows[i + 1 :]]))
            for rows in fillings
            for i in range(len(rows) + 1)
            if sum(rows[i : i + 1]) + length <= capacity
        }
    return min(map(len, fillings))


def programme_rows(lengths, counts, capacity):
    """The optimum of the linear programme over every pattern, by SciPy."""
    ranges = [range(capacity // length + 1) for length in lengths]
    patterns = np.array([pattern for pattern in product(*ranges) if np.dot(pattern, lengths) <= capacity])
    return linprog(np.ones(len(patterns)), A_ub=-patterns.T, b_ub=-np.array(counts)).fun


def cut_greedily(ordered, budgets, most):
    batches = [[]]
    for lengths in ordered:
        grown = np.array([*batches[-1], lengths])
        if len(grown) > most or (len(grown) * grown.max(axis=0) > budgets).any():
            batches.append([])
        batches[-1].append(lengths)
    return [len(batch) for batch in batches]


def blur(key, lengths, slack):
    present = [length for length in lengths if length]
    spreads = [2 if 0 < length <= sum(present) // (2 * len(present)) else int(length > 0) for length in lengths]
    width, blurred = 3 * slack * sum(present) / max(sum(spreads), 1), []
    for i, (length, spread) in enumerate(zip(lengths, spreads, strict=True)):
        first, second, third = ((int(draws(key, i)) >> shift) % 2**21 for shift in (43, 22, 1))
        blurred.append(min(length + int((min(first, second) * width * spread + third) / 2**21), max(lengths)))
    return blurred


def strip_starts(keys, weights, budgets, span):
    """Where strips of the first column start, among keys that are sorted by it."""
    starts = [0]
    for i in range(1, len(keys)):
        strip = keys[starts[-1] : i]
        if keys[i, 0] != strip[-1, 0]:
            width = (keys[i, 0] - strip[0, 0]) * weights[0]
            cubes = np.maximum(1, span * strip.std(axis=0) * weights / width)[1:].prod()
            if (strip / budgets).max(axis=1).sum() >= cubes:
                starts.append(i)
    return starts


def deal(costs, cards, hands):
    dealt = [[] for _ in range(hands)]
    for card in sorted(cards, key=lambda card: -costs[card]):
        with_room = [hand for hand in dealt if len(hand) < len(cards) // hands]
        min(with_room, key=lambda hand: costs[hand].sum()).append(card)
    return dealt


def rounds(key, counts, count):
    starts = (uniforms(key, np.arange(len(counts))) * count).astype(int)
    return [(start + copy * count) // n for start, n in zip(starts, counts, strict=True) for copy in range(n)]


def parted(batches, samples, lengths, groups):
    shapes, batches = [lengths[batch].max(axis=0) for batch in batches], batches.tolist()
    for number, batch in enumerate(batches):
        ahead = range(number + 1, min(number + 4, len(batches)))
        untried = ((later, place) for later in ahead for place in range(len(batches[later])))
        for i, twin in enumerate(batch):
            for later, place in untried if samples[twin] in samples[batch[i + 1 :]] else ():
                stranger = batches[later][place]
                fit = (lengths[stranger] <= shapes[number]).all() and (lengths[twin] <= shapes[later]).all()
                if fit and groups[stranger] == groups[twin] and samples[stranger] not in samples[batch]:
                    batch[i], batches[later][place] = stranger, twin
                    break
    return batches
