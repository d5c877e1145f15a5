"""Which of a folder's files belong to the split that was asked for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from snugbatch.core.findings import Findings
from snugbatch.core.problems import DataError, Problem, quote
from snugbatch.inputs.records import list_keys

TRAIN, ALL = "train", "all"

_LINKED, _MARKED = ".linked splits", ".marked splits"
_SPLITS = dict.fromkeys(["train", "training"], TRAIN) | dict.fromkeys(["test", "testing"], "test")
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], "validation")
_SPLITS |= {word + ending: split for word, split in _SPLITS.items() for ending in ("set", "data")}
_WORD = re.compile(r"[^-_.\d]+|\d+")
# A picture's name may be its caption, as in `crash_test_dummy.jpg`, so it counts only if it says nothing else.
_BARE_NAME = re.compile(r"[a-z]+[-_\d]*\.[.\w]+", re.IGNORECASE)


@dataclass
class SplitChoice:
    """The option `split`, with what it has done to one build's folders."""

    split: str = TRAIN
    has_met_folder: bool = False
    has_chosen: bool = False
    #: By folder, the files and folders in it that were left out for being named for another split.
    left_out: dict[str, list[str]] = field(default_factory=dict)
    #: By folder, those that were taken by default although they may hold data of another split.
    doubted: dict[str, list[str]] = field(default_factory=dict)

    def among(self, folder: str, paths: Sequence[str], *, pictures: bool = False) -> list[str]:
        """Choose among a folder's relative paths. For "train", those that are named for no split are chosen too."""
        self.has_met_folder = True
        named = {path: own for path in paths if (own := _named_part(path, self.split, pictures))}
        splits = {split for _, split in named.values()}
        unnamed = [path for path in paths if path not in named]
        if unnamed and splits - {TRAIN}:
            parts = dict.fromkeys(part for part, _ in named.values())
            self.doubted[folder] = unnamed if TRAIN in splits else list(parts)
        if self.split == ALL or (self.split == TRAIN and TRAIN not in splits):
            return list(paths)
        if self.split not in splits:
            fault = f"nothing here is named for the split {quote(self.split)}"
            raise DataError.at(folder, None, f"{fault}; pass one of {list_keys([*sorted(splits), ALL])}")
        self.has_chosen = True
        others = {path: part for path, (part, split) in named.items() if split != self.split}
        if others:
            self.left_out[folder] = list(dict.fromkeys(others.values()))
        return [path for path in paths if path not in others and (path in named or self.split == TRAIN)]

    def refuse_if_unused(self) -> None:
        if self.split not in (TRAIN, ALL) and not self.has_met_folder:
            raise ValueError(
                f"split={quote(self.split)} chooses among a folder's files, but these inputs are read whole; give the"
                " folder, or only that split's files and no split"
            )

    def merged_by_records(self, found: Findings) -> str | None:
        """The refusal for records that say themselves that they are of several splits, or whose files' folders do."""
        linked, marked = (found.tallies.get(topic, {}) for topic in (_LINKED, _MARKED))
        if TRAIN in marked and len(marked) > 1:
            fault, fix = f"'split' is {list_keys(own.example for own in marked.values())}", "keep one with convert="
        elif TRAIN in linked and len(linked) > 1 and self.has_met_folder and not self.has_chosen:
            fault = f"they name {list_keys(own.example for own in linked.values())}"
            fix = "give each split's folder its own list"
        else:
            return None
        message = f"the records are of several splits: {fault}; {fix}, or pass split='all' (--split all) to take all"
        return None if self.split == ALL else message

    def warnings(self) -> Iterator[Problem]:
        """Only the default needs to say what it has left out, and what it has taken in doubt."""
        for folder in self.left_out | self.doubted if self.split == TRAIN else ():
            parts, doubted = self.left_out.get(folder), self.doubted.get(folder, [])
            if parts:
                fact = f"left out {list_keys(parts)} as held-out data"
                fact += f", but took {list_keys(doubted)}, which must not repeat it" if doubted else ""
                fix = "split= (--split) takes another split, or 'all'"
            else:
                fact = f"took {list_keys(doubted)} too, since nothing here is named for training"
                fix = "if that is held-out data, give the other files alone, and if not, pass split='all' (--split all)"
            yield Problem((parts or doubted)[0], None, f"{fact}; {fix}", "warning")


def tally_linked_splits(names: Iterable[str], found: Findings) -> None:
    """Note the splits whose folders hold these files, which records name."""
    for name in names:
        if "/" in name and (split := _split_named(name.partition("/")[0], TRAIN)):
            found.tally(_LINKED, split, name, None, example=name)


def tally_marked_splits(marks: Iterable[object], found: Findings) -> None:
    """Note the splits that records name under their key "split"."""
    for mark in dict.fromkeys(map(str, marks)):
        if split := _split_named(mark, TRAIN):
            found.tally(_MARKED, split, mark, None, example=mark)


def _named_part(path: str, asked: str, pictures: bool) -> tuple[str, str] | None:
    """The outermost folder or file of a path that is named for a split, and that split."""
    names = path.split("/")
    if pictures and not _BARE_NAME.fullmatch(names[-1]):
        names.pop()
    for depth, name in enumerate(names, 1):
        if split := _split_named(name, asked):
            return "/".join(names[:depth]), split
    return None


@lru_cache(maxsize=1024)
def _split_named(name: str, asked: str) -> str | None:
    """A name such as `train_test_split` is that of no split."""
    words = _WORD.findall(name.lower())
    if len(usual := {_SPLITS[word] for word in words if word in _SPLITS}) > 1:
        return None
    is_asked = asked != ALL and f"/{'/'.join(_WORD.findall(asked.lower()))}/" in f"/{'/'.join(words)}/"
    return asked if is_asked else next(iter(usual), None)
