"""From the paths that a user wrote to the files that they mean."""

import errno
import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from urllib.parse import quote_from_bytes, unquote_to_bytes

from snugbatch.core.credentials import is_url, without_credentials
from snugbatch.core.findings import LEFT_OUT, Findings
from snugbatch.core.problems import DataError, quote
from snugbatch.core.remote_files import RemoteFile, RemoteInputs
from snugbatch.core.types import StrPath
from snugbatch.inputs.folders import MAY_BE_DATA, is_hidden, sort_folder, sort_paths
from snugbatch.inputs.splits import ALL, SplitChoice

_NUMBER_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_NO_DATA = "this folder has no JSON Lines, text, CSV, TSV, Parquet or tar file; check the path, or name the files"


@dataclass(unsafe_hash=True, init=False)
class InputFile:
    """Problems and stores call it `name`. `location` is an absolute path, a `RemoteFile`, or None for Python's."""

    location: str | None
    name: str

    def __init__(self, path: StrPath | None, name: str) -> None:
        self.location = None if path is None else os.fspath(path)
        self.name = name
        if isinstance(path, Path):
            self.__dict__["path"] = path

    @cached_property
    def path(self) -> Path | None:
        """Only a local file has one."""
        return None if self.location is None or isinstance(self.location, RemoteFile) else Path(self.location)


def find_files(
    paths: StrPath | Iterable[StrPath],
    *,
    skip: StrPath | None = None,
    media: bool = False,
    splits: SplitChoice | None = None,
    remote: RemoteInputs | None = None,
    found: Findings | None = None,
) -> list[InputFile]:
    """The files named, in the order given, with each folder's or pattern's files in sorted order, and none twice.

    A name is relative to the folder given, or is the file's base name. Where two would be the same, they take as many
    of their parent folders as tell them apart. `skip`, `media` and `splits` are as for `sort_folder`. What the folders
    pass over is noted in `found`; without that, the warnings are given at once.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    given = [(path, written) for written in _in_order(paths) for path in matching_paths(written)]
    files: dict[str, tuple[str, str]] = {}
    passed_over: dict[str, tuple[str, str]] = {}
    for path, written in given:
        if is_url(path):
            at_url, reasons = _files_at(path, remote or RemoteInputs(), media, splits)
            _add_remote(at_url, path, files)
            passed_over |= {f"{path}/{relative}": (relative, reason) for relative, reason in reasons.items()}
            continue
        root = os.path.abspath(path)  # Unlike `realpath`, this leaves a link its own name.
        if os.path.isfile(root):
            files.setdefault(root, (root, os.path.basename(root)))
            continue
        top = os.path.join(root, "")
        is_matched = not os.path.isdir(os.path.expanduser(written))
        data, reasons = _files_in(root, path, skip, media, SplitChoice(ALL) if is_matched else splits)
        for relative in data:
            files.setdefault(top + relative, (root, relative))
        passed_over |= {top + relative: (relative, reason) for relative, reason in reasons.items()}
    notes = Findings() if found is None else found
    _note_passed_over([each for location, each in passed_over.items() if location not in files], notes)
    if found is None:
        notes.problems.settle()
    return list(map(InputFile, files, _unique_names(files)))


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


def portable_name(path: str | PurePath) -> str:
    """The same string on every system: forward slashes, NFC, and escapes for bytes that are not UTF-8."""
    name = path if isinstance(path, str) else path.as_posix()
    return name if name.isascii() else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _in_order(inputs: Iterable[StrPath]) -> list[StrPath]:
    paths = list(inputs)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"inputs must be all paths or all records, but {quote(path)} is among paths")
    return sorted(paths, key=os.fspath) if isinstance(inputs, Set) else paths


def matching_paths(written: StrPath) -> list[str]:
    """The path itself if it exists; else what it matches as a pattern; else each path of a range like `{00..12}`."""
    text = str(os.path.expanduser(written))
    if os.path.exists(text) or (is_url(text) and not _NUMBER_RANGE.search(text)):
        return [text]
    if text and os.path.exists(respelled := locate("", text)):
        return [os.fspath(respelled)]
    if re.search(r"[*?[]", text) and (matches := glob.glob(text, recursive=True)):
        return sorted(matches, key=lambda match: match.split(os.sep))
    if (found := _NUMBER_RANGE.search(text)) and int(found[1]) <= int(found[2]):
        numbers = (f"{number:0{len(found[1])}}" for number in range(int(found[1]), int(found[2]) + 1))
        return [path for each in numbers for path in matching_paths(_NUMBER_RANGE.sub(each, text, count=1))]
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), without_credentials(os.fspath(written)))


def _files_in(
    folder: str, written: str, skip: StrPath | None, media: bool, splits: SplitChoice | None
) -> tuple[list[str], dict[str, str]]:
    if not os.path.isdir(folder):
        fault = "this is a pipe or a device, which cannot be read twice; save it to a file"
    elif (sorted_out := sort_folder(folder, skip=skip, media=media, splits=splits))[0]:
        return sorted_out
    else:
        fault = _NO_DATA
    raise DataError.at(Path(written), None, fault)


def _files_at(
    url: str, remote: RemoteInputs, media: bool, splits: SplitChoice | None
) -> tuple[dict[RemoteFile, str], dict[str, str]]:
    """A URL's data with their names, and what it passes over with the reasons. A folder is judged by names alone."""
    listed, is_folder = remote.files_at(url)
    if not is_folder:
        return {file: file.rpartition("/")[2] for file in listed.values()}, {}
    folder, visible = without_credentials(url), [path for path in listed if not any(map(is_hidden, path.split("/")))]
    data, reasons = sort_paths(folder, visible, media=media, splits=splits)
    if not data:
        raise DataError.at(folder, None, _NO_DATA)
    return {listed[path]: path for path in data}, reasons


def _add_remote(named: dict[RemoteFile, str], url: str, files: dict[str, tuple[str, str]]) -> None:
    known = {file: file.path for file in files if isinstance(file, RemoteFile)}
    for file, name in named.items():
        if known.get(file, file.path) != file.path:
            raise DataError.at(file, None, "two inputs differ only in their queries; download them")
        files.setdefault(file, (file if name == file.rpartition("/")[2] else without_credentials(url), name))


def _note_passed_over(files: list[tuple[str, str]], found: Findings) -> None:
    """`files` are pairs of a relative path and a reason."""
    for relative, reason in files:
        found.tally(LEFT_OUT, reason, portable_name(relative), None)
    for reason, tally in found.tallies.get(LEFT_OUT, {}).items():
        if noun := MAY_BE_DATA.get(reason):
            found.warn(tally, f"passed over {{n {noun}}}, such as this one; to read them, name them as inputs")


def _unique_names(found: dict[str, tuple[str, str]]) -> list[str]:
    """`found` gives each file the input that it came from, and its path from there."""
    names = [portable_name(relative) for _, relative in found.values()]
    if len(set(names)) == len(names):
        return names
    parents: Counter[str] = Counter()
    while True:
        uses = Counter(names)
        owners = {(name, root) for name, (root, _) in zip(names, found.values(), strict=True) if uses[name] > 1}
        owner_counts = Counter(name for name, _ in owners)
        clashing = {root for name, root in owners if owner_counts[name] > 1 and parents[root] <= root.count(os.sep)}
        if not clashing:
            break
        parents.update(clashing)
        depths = (relative.count("/") + 1 + parents[root] for root, relative in found.values())
        names = ["/".join(file.split(os.sep)[1:][-depth:]) for file, depth in zip(found, depths, strict=True)]
        names = list(map(portable_name, names))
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


def stored_name(root: Path, relative: str) -> str:
    """The file's portable name or, where that would lead to no file or to another, its bytes percent-encoded."""
    if relative.isascii():
        return relative
    name = portable_name(Path(relative))
    return name if locate(root, name) == root / relative else quote_from_bytes(os.fsencode(relative))


def stored_path(root: Path, name: str) -> Path:
    """Undoes `stored_name`."""
    path = locate(root, name)
    if "%" in name and not path.exists() and (decoded := root / os.fsdecode(unquote_to_bytes(name))).exists():
        return decoded
    return path
