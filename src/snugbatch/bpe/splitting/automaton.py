"""A split pattern as a table that cuts text in one pass, without going back.

A regex engine finds a match, perhaps after looking further ahead, and starts again at its end. Here a match that
could end puts down a cut and the next match starts at once, beside it. If the older one turns out to go on, its cut
and all later ones are taken back. A state is the list of matches under way, and a character moves the pointer into
the list of cuts, so the kernel needs no branch at the end of a word.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from snugbatch.bpe.splitting import charsets
from snugbatch.bpe.splitting.syntax import Character, Choice, Node, NotBefore, PatternError, Repeat, parse
from snugbatch.core.arrays import frozen
from snugbatch.core.types import Array

# No more cuts than this can be taken back.
MOST_OPEN_CUTS = 16
_MOST_NODES = 1000
_MOST_CLASSES = 64
_MOST_STATES = 500
_MATCHED = 0


class Scanner(NamedTuple):
    """A state is the start of its row in `successors` and `moves`, and a class is a column.

    Each step must wait for the state before it, so ASCII is taken two characters a step, by the rows' later columns.
    """

    classes: Array
    end_class: int  # Stands for the end of the text.
    ascii_pairs: Array  # The column of two bytes, read as one little-endian number.
    successors: Array
    moves: Array  # What to add to the pointer before writing a character's position through it: two for each cell.


# Nodes that wait for the next character, in order of preference.
_Threads: TypeAlias = tuple[int, ...]


class _State(NamedTuple):
    attempts: tuple[tuple[_Threads, int], ...]  # Oldest first, each with the number of cuts that it may take back.
    just_cut: bool


@lru_cache(maxsize=16)
def scanner_for(pattern: str) -> Scanner:
    tree, sets = parse(pattern)
    classes, members = charsets.partition(sets)
    if len(members) > _MOST_CLASSES:
        raise PatternError("its size")
    graph = _Graph(tree)
    columns = [*members.tolist(), [False] * len(sets)]
    states = [_State((((graph.entry,), 0),), just_cut=False)]
    numbers = {states[0]: 0}
    successors, moves = [], []
    for state in states:
        for column in columns:
            attempts, taken_back = _step(graph, state, column)
            moves.append(state.just_cut - (taken_back or 0))
            if column is columns[-1]:
                if taken_back is None and state is not states[0]:
                    raise PatternError("text that it does not match")
                successors.append(0)
                continue
            if not attempts[-1][0]:
                raise PatternError("text that it does not match")
            successor = _State(tuple(attempt for attempt in attempts if attempt[0]), taken_back is not None)
            if successor not in numbers:
                if len(states) == _MOST_STATES or successor.attempts[0][1] > MOST_OPEN_CUTS:
                    raise PatternError("how far it looks ahead")
                numbers[successor] = len(states)
                states.append(successor)
            successors.append(numbers[successor])
    return _scanner(classes, *np.array([successors, moves]).reshape(2, len(states), len(columns)))


def _scanner(classes: Array, successors: Array, moves: Array) -> Scanner:
    columns = successors.shape[1]
    in_ascii, numbers = np.unique(classes[:128], return_inverse=True)
    first, second = np.divmod(np.arange(len(in_ascii) ** 2), len(in_ascii))
    first, second = in_ascii[first], in_ascii[second]
    between = successors[:, first]
    all_successors = np.hstack([successors, successors[between, second]])
    all_moves = [np.hstack([moves, moves[:, first]]), np.hstack([np.zeros_like(moves), moves[between, second]])]
    pairs = np.zeros((128, 256), np.uint16)
    pairs[:, :128] = columns + numbers[None, :] * len(in_ascii) + numbers[:, None]
    return Scanner(
        classes=frozen(classes, np.uint8),
        end_class=columns - 1,
        ascii_pairs=frozen(pairs.ravel(), np.uint16),
        successors=frozen(all_successors.ravel() * all_successors.shape[1], np.uint32),
        moves=frozen(np.stack(all_moves, axis=2).ravel(), np.int8),
    )


def _step(graph: "_Graph", state: _State, column: list[bool]) -> tuple[list[tuple[_Threads, int]], int | None]:
    """The attempts after a character and, if a match may end before it, how many cuts the new cut replaces."""
    attempts: list[tuple[_Threads, int]] = []
    for threads, own_cuts in state.attempts:
        survivors, matched = graph.advance(threads, column)
        if matched:
            older = [(others, cuts - own_cuts + 1) for others, cuts in attempts]
            return [*older, (survivors, 1), (graph.advance((graph.entry,), column)[0], 0)], own_cuts
        attempts.append((survivors, own_cuts))
    return attempts, None


class _Graph:
    """The pattern as nodes that test a character or offer a choice (Thompson's construction)."""

    def __init__(self, tree: Node) -> None:
        self._nodes: list[tuple[Character | NotBefore | None, list[int]]] = [(None, [])]
        self.entry = self._add(tree, _MATCHED)

    def advance(self, threads: _Threads, column: list[bool]) -> tuple[_Threads, bool]:
        """The threads that take a character, and whether a match ends before it. A match drops all worse threads."""
        survivors: dict[int, None] = {}
        seen: set[int] = set()
        stack = list(reversed(threads))
        while stack and stack[-1] != _MATCHED:
            number = stack.pop()
            test, following = self._nodes[number]
            if isinstance(test, Character):
                if column[test.charset]:
                    survivors[following[0]] = None
            elif number not in seen and (test is None or not column[test.charset]):
                seen.add(number)
                stack.extend(reversed(following))
        return tuple(survivors), bool(stack)

    def _add(self, node: Node, then: int) -> int:
        if isinstance(node, Repeat):
            return self._add_repeat(node, then)
        if not isinstance(node, Choice):
            return self._node(node, [then])
        entries = []
        for option in node.options:
            entry = then
            for part in reversed(option):
                entry = self._add(part, entry)
            entries.append(entry)
        return self._node(None, entries)

    def _add_repeat(self, repeat: Repeat, then: int) -> int:
        entry = then
        if repeat.most is None:
            again_or_on = [then]
            entry = self._node(None, again_or_on)
            again_or_on.insert(0, self._add(repeat.body, entry))
        else:
            for _ in range(repeat.most - repeat.least):
                entry = self._node(None, [self._add(repeat.body, entry), then])
        for _ in range(repeat.least):
            entry = self._add(repeat.body, entry)
        return entry

    def _node(self, test: Character | NotBefore | None, following: list[int]) -> int:
        if len(self._nodes) == _MOST_NODES:
            raise PatternError("its size")
        self._nodes.append((test, following))
        return len(self._nodes) - 1
