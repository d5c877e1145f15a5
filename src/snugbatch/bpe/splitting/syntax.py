"""Reading a split pattern.

Only the part of regular expressions on which all engines agree is accepted: characters, classes, general categories,
groups, alternatives, greedy repeats, and a negative look-ahead of one character.
"""

import re
from dataclasses import dataclass
from typing import TypeAlias

from snugbatch.bpe.splitting import charsets
from snugbatch.core.problems import quote
from snugbatch.core.types import Array

_LONGEST_PATTERN = 2000
_MOST_GROUPS = 50
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}
# The long s and the Kelvin sign match these letters when case is ignored.
_THIRD_CASES = {"s": "\u017f", "k": "\u212a"}


class PatternError(ValueError):
    """The pattern cannot be run exactly. The message is a phrase that names what is in the way."""


@dataclass(frozen=True)
class Character:
    charset: int


@dataclass(frozen=True)
class NotBefore:
    charset: int


@dataclass(frozen=True)
class Choice:
    """Sequences of nodes, of which the first that matches wins."""

    options: list[list["Node"]]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None


Node: TypeAlias = Character | NotBefore | Choice | Repeat


def parse(pattern: str) -> tuple[Node, list[Array]]:
    """The pattern as a tree, and the sets of characters that its nodes refer to by number."""
    if len(pattern) > _LONGEST_PATTERN or pattern.count("(") > _MOST_GROUPS:
        raise PatternError("its size")
    parser = _Parser(pattern)
    tree = parser.choice()
    parser.expect(r"\Z")
    if _matches_nothing(tree):
        raise PatternError("a match of no characters")
    return tree, parser.charsets


def _matches_nothing(node: Node) -> bool:
    if isinstance(node, Choice):
        return any(all(map(_matches_nothing, option)) for option in node.options)
    return node.least == 0 if isinstance(node, Repeat) else isinstance(node, NotBefore)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0
        self.charsets: list[Array] = []

    def take(self, syntax: str) -> re.Match[str] | None:
        found = re.compile(syntax).match(self._pattern, self._position)
        if found:
            self._position = found.end()
        return found

    def expect(self, syntax: str) -> re.Match[str]:
        if found := self.take(syntax):
            return found
        raise self._refusal()

    def choice(self) -> Choice:
        options: list[list[Node]] = [[]]
        while not self.take(r"(?=\)|\Z)"):
            if self.take(r"\|"):
                options.append([])
            else:
                options[-1].append(self._repeated(self._atom()))
        return Choice(options)

    def _repeated(self, body: Node) -> Node:
        if _matches_nothing(body):
            return body
        if found := self.take(r"[?*+]"):
            return Repeat(body, *_REPEATS[found[0]])
        if found := self.take(r"\{([0-9]{1,2})(?:,([0-9]{1,2}))?\}"):
            least, most = int(found[1]), int(found[2] or found[1])
            if most < max(least, 1):
                raise self._refusal()
            return Repeat(body, least, most)
        return body

    def _atom(self) -> Node:
        # Some engines let a ligature or a sharp s match these pairs of letters, and some do not.
        if found := self.take(r"\(\?i:(?![^)]*(?i:s[st]|f[fil]))([A-Za-z'|]+)\)"):
            return Choice([[self._any_case(letter) for letter in option] for option in found[1].lower().split("|")])
        node: Node
        if self.take(r"\(\?!"):
            node = NotBefore(self._number(self._charset()))
        elif self.take(r"\(\?:|\((?!\?)"):
            node = self.choice()
        else:
            return Character(self._number(self._charset()))
        self.expect(r"\)")
        return node

    def _any_case(self, letter: str) -> Character:
        return Character(self._number(charsets.of(letter + letter.upper() + _THIRD_CASES.get(letter, ""))))

    def _charset(self) -> Array:
        if opening := self.take(r"\[(\^?)"):
            members = [self._member()]
            while not self.take(r"\]"):
                members.append(self._member())
            return charsets.complement(charsets.union(members)) if opening[1] else charsets.union(members)
        named = self._named_set()
        return charsets.of(self._character(r"[^][(){}|?*+.^$\\]")) if named is None else named

    def _member(self) -> Array:
        named = self._named_set()
        if named is not None:
            self.expect(r"(?!-[^]])")
            return named
        plain = r"(?!&&|--|~~)[^][\\]"
        first = self._character(plain)
        last = self._character(plain) if self.take(r"-(?![]-])") else first
        if last < first:
            raise self._refusal()
        return charsets.between(ord(first), ord(last))

    def _named_set(self) -> Array | None:
        found = self.take(r"\\([sSdD])|\\([pP])\{([LMNPSZC][a-z]?)\}")
        if not found:
            return None
        letter = found[1] or found[2]
        charset = charsets.whitespace() if letter in "sS" else charsets.category(found[3] or "Nd")
        if not len(charset):
            raise PatternError(f"the category {found[3]}")
        return charsets.complement(charset) if letter.isupper() else charset

    def _character(self, plain: str) -> str:
        if found := self.take(r"\\u([0-9a-fA-F]{4})|\\x\{((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\}"):
            return chr(int(found[1] or found[2], 16))
        if found := self.take(r"\\([nrtfv]|[ -/:-@\[-`{-~])"):
            return _CONTROLS.get(found[1], found[1])
        return self.expect(plain)[0]

    def _number(self, charset: Array) -> int:
        self.charsets.append(charset)
        return len(self.charsets) - 1

    def _refusal(self) -> PatternError:
        rest = self._pattern[self._position : self._position + 12]
        return PatternError(f"{quote(rest)} at character {self._position + 1}")
