"""From the paths that a user wrote to the files that they mean."""

import errno
import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath

from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.folders import data_files, walk

__all__ = ["InputFile", "find_inputs", "locate", "portable_name", "walk"]


@dataclass(frozen=True)
class InputFile:
    """`path` is absolute, or None for records from Python. `name` is what problems and stores call the file."""

    path: Path | None
    name: str


def find_inputs(inputs: StrPath | Iterable[StrPath], *, skip: StrPath | None = None) -> list[InputFile]:
    """The files named, in the order given, with each folder's or pattern's files in sorted order, and none twice.

    A name is relative to the folder given, or is the file's base name. Where two would be the same, they take as many
    of their parent folders as tell them apart. `skip` is a folder to leave out: the store that is being built.
    """
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    given = [path for written in _in_order(inputs) for path in _matches(written)]
    found: dict[Path, tuple[Path, int]] = {}
    for path in given:
        root = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name
        for file in _files_at(root, path, skip):
            found.setdefault(file, (root, len(file.relative_to(root).parts) or 1))
    return [InputFile(file, name) for file, name in zip(found, _unique_names(found), strict=True)]


def locate(root: StrPath, written: str) -> Path:
    """The file that `written` means below `root`, be it with backslashes, in the other Unicode form or in another case.

    If there is none, the path as it was written, for the caller to report.
    """
    if os.path.lexists(exact := Path(root, written)):
        return exact
    relative = PurePath(written.replace("\\", "/"))
    path = Path(root)
    for part in relative.parts:
        if not os.path.lexists(path / part):
            spellings = _spellings(path, part)
            if len(spellings) != 1:
                return Path(root, relative)
            part = spellings[0]
        path /= part
    return path


def portable_name(path: PurePath) -> str:
    """The same string on every system: forward slashes, NFC, and escapes for bytes that are not UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(path.as_posix()).decode(errors="backslashreplace"))


def _in_order(inputs: Iterable[StrPath]) -> list[StrPath]:
    paths = list(inputs)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"inputs must be all paths or all records, but {quote(path)} is among paths")
    return sorted(paths, key=os.fspath) if isinstance(inputs, Set) else paths


def _matches(written: StrPath) -> list[Path]:
    text = os.path.expanduser(written)  # noqa: PTH111 - leaves an unknown user's name as it is
    if text and os.path.exists(path := locate("", text)):  # noqa: PTH110 - survives a name that is too long
        return [path]
    if re.search(r"[*?[]", text) and (matches := glob.glob(text, recursive=True)):  # noqa: PTH207
        return sorted(map(Path, matches))
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(written))


def _files_at(root: Path, written: Path, skip: StrPath | None) -> list[Path]:
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise DataError.at(written, None, "this is a pipe or a device, which cannot be read twice; save it to a file")
    if files := data_files(root, skip=skip):
        return files
    raise DataError.at(
        written,
        None,
        "this folder has no JSON Lines, text, CSV, TSV or Parquet file; check the path, or name the files",
    )


def _unique_names(found: dict[Path, tuple[Path, int]]) -> list[str]:
    """`found` gives each file the input that it came from, and how many of its path's last parts name it."""
    parents: Counter[Path] = Counter()
    while True:
        names = [portable_name(PurePath(*file.parts[1:][-n - parents[root] :])) for file, (root, n) in found.items()]
        uses = Counter(names)
        owners = {(name, root) for name, (root, _) in zip(names, found.values(), strict=True) if uses[name] > 1}
        owner_counts = Counter(name for name, _ in owners)
        clashing = {root for name, root in owners if owner_counts[name] > 1 and parents[root] < len(root.parts)}
        if not clashing:
            break
        parents.update(clashing)
    # Only names that differ in nothing but their Unicode form are still the same.
    uses.clear()
    for i, name in enumerate(names):
        uses[name] += 1
        names[i] = name if uses[name] == 1 else f"{name} ({uses[name]})"
    return names


def _spellings(folder: Path, name: str) -> list[str]:
    """The entries of `folder` that are `name` in another Unicode form or, failing that, in another case."""
    try:
        entries = _entries_by_folded_name(folder.absolute(), folder.stat().st_mtime_ns).get(_folded(name), [])
    except (OSError, ValueError):
        return []
    composed = unicodedata.normalize("NFC", name)
    return [entry for entry in entries if unicodedata.normalize("NFC", entry) == composed] or entries


@lru_cache(maxsize=256)
def _entries_by_folded_name(folder: Path, _modified: int) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for entry in folder.iterdir():
        entries.setdefault(_folded(entry.name), []).append(entry.name)
    return entries


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
