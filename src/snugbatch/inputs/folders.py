"""Listing a folder, and telling its data from what merely lies beside it.

A folder may hold a million files, so paths are strings here: making a `Path` takes longer than asking the disk.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from snugbatch.core.problems import DataError, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import ByteStream, plain_suffix
from snugbatch.inputs.formats import DATA_SUFFIXES, JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, TAR_SUFFIXES
from snugbatch.inputs.jsontext import parse_json
from snugbatch.inputs.records import list_keys
from snugbatch.inputs.splits import SplitChoice
from snugbatch.inputs.text import read_text

# The sorts of file in a folder. For one that is passed over, its sort is the reason.
_DATA, _HIDDEN, _STRAY = "data", "hidden files and folders", "notes, leftovers and other tools' files"
_TEXT, _TAR, _ARROW = "text files with other extensions", "tar archives", "Arrow files that no state.json lists"
_BESIDE_SHARDS, _INDEX, _OTHER = "files beside InternLM's shards", "indexes of tar archives", "files of other formats"
#: The reasons that deserve a warning, each with what to call one such file.
MAY_BE_DATA = {_TEXT: "text file", _TAR: "tar archive", _ARROW: "Arrow file"}

_HIDDEN_NAMES = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin"})
_STRAY_NAME = re.compile(
    r"""(readme([._-][\w-]+)? | licen[cs]e([._-](mit|apache))? | (?-i:COPYING|NOTICE|CHANGELOG))(\.(md|rst|txt))?
      | citation\.cff | (md5|sha\d+)sums(\.txt)? | _success
      | (dataset_infos?|dataset_dict|state|manifest|tokenizer|tokenizer_config|special_tokens_map|merges_vocab)\.json
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LEFTOVER_NAME = re.compile(r".*\.(meta|idx|md5|sha\d+|crc|lock|log|bak|tmp|part|crdownload|incomplete)|.*~", re.I)
_SHARD_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.arrow")
_STORE_FILE_NAME = re.compile(r"sources\.json|problems(\.unpublished)?\.jsonl|[a-z_]+-[0-9a-f]{32}\.json")
# JSON Lines, or the one line of a NeMo manifest.
_RECORDS = re.compile(rb'\}\s*\n\{"|"audio_filepath"')
_TAR_OR_ITS_INDEX = re.compile(r"(\.tar(\.\w+)?|\.tgz|\.parquet|(_stats)?\.json)$", re.IGNORECASE)


def relative_paths(folder: StrPath, *, skip: StrPath | None = None, hidden: list[str] | None = None) -> list[str]:
    """Every file below `folder`, sorted, with forward slashes. What is hidden is left out, and added to `hidden`.

    Links are followed, but no folder twice. A broken link is listed too, so that whoever opens it can report it.
    """
    real_top = os.path.realpath(folder)
    seen = {real_top} if skip is None else {real_top, os.path.realpath(os.path.expanduser(skip))}
    found: list[str] = []
    stack = [("", real_top, _entries(folder))]
    while stack:
        prefix, real_parent, entries = stack[-1]
        for entry in entries:
            if is_hidden(entry.name):
                if hidden is not None:
                    hidden.append(prefix + entry.name)
            elif entry.is_file(follow_symlinks=False) or (entry.is_symlink() and not os.path.isdir(entry)):
                found.append(prefix + entry.name)
            elif entry.is_dir():
                real = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_parent, entry.name)
                if real not in seen and not (entry.is_symlink() and _leads_back(Path(real), Path(real_top))):
                    seen.add(real)
                    stack.append((f"{prefix}{entry.name}/", real, _entries(entry)))
                    break
        else:
            stack.pop()
    return found


def sort_folder(
    folder: str, *, skip: StrPath | None = None, media: bool = False, splits: SplitChoice | None = None
) -> tuple[list[str], dict[str, str]]:
    """As `sort_paths`, for all that is in a local folder. `skip` is a folder to leave out."""
    hidden: list[str] = []
    paths = relative_paths(folder, skip=skip, hidden=hidden)
    if splits is None:
        _refuse_saved_splits(folder, paths)
    data, reasons = sort_paths(folder, paths, media=media, splits=splits)
    return data, reasons | dict.fromkeys(hidden, _HIDDEN)


def sort_paths(
    folder: str, paths: list[str], *, media: bool, splits: SplitChoice | None
) -> tuple[list[str], dict[str, str]]:
    """The relative paths of a folder's data, and those of its other files, each with the reason.

    The data are the files with a data extension; failing those, all text files; or else the tars. With `media`, tars
    come before text files, and before the indexes that img2dataset writes beside them. `splits` then chooses among the
    data, and keeps its own account.
    """
    sorts = _sorts(top := os.path.join(folder, ""), paths)
    data, texts, tars = ([path for path, own in sorts.items() if own == sort] for sort in (_DATA, _TEXT, _TAR))
    stem = partial(_TAR_OR_ITS_INDEX.sub, "")
    if any(_is_internlm_shard(top + path) for path in data if ".bin" in path.lower()):
        chosen = [path for path in data if plain_suffix(path) in JSON_LINES_SUFFIXES | PARQUET_SUFFIXES]
        sorts |= dict.fromkeys(data + texts, _BESIDE_SHARDS)
    elif media and tars and set(map(stem, tars)).issuperset(map(stem, data)):
        chosen = tars
        sorts |= dict.fromkeys(data, _INDEX)
    else:
        chosen = data or texts or tars
    for path in chosen:
        del sorts[path]
    return splits.among(folder, chosen) if splits and chosen else chosen, sorts


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _HIDDEN_NAMES


def _entries(folder: StrPath) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        by_name = {entry.name: entry for entry in entries}
    names = sorted(by_name)
    if not "".join(names).isascii():
        names.sort(key=partial(unicodedata.normalize, "NFC"))
    return map(by_name.__getitem__, names)


def _leads_back(target: Path, top: Path) -> bool:
    """Whether a link leads above the tree, or to a folder that is listed under its own name."""
    if target.is_relative_to(top):
        return not any(map(is_hidden, target.relative_to(top).parts))
    return top.is_relative_to(target)


def _sorts(top: str, paths: list[str]) -> dict[str, str]:
    arrows = (path.rpartition("/") for path in paths if path.endswith(".arrow"))
    stores = {parent for parent, _, name in arrows if _SHARD_NAME.fullmatch(name)}
    saved = _saved_shards(top, paths)
    sorts = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        if parent in stores and (_STORE_FILE_NAME.fullmatch(name) or _SHARD_NAME.fullmatch(name)):
            sorts[path] = _STRAY
        else:
            sorts[path] = _DATA if path in saved else _sort_of(top + path, name)
    return sorts


def _sort_of(path: str, name: str) -> str:
    suffix = plain_suffix(name)
    if _STRAY_NAME.fullmatch(name):
        return _DATA if name.lower() == "manifest.json" and _RECORDS.search(_start_of(path)) else _STRAY
    if suffix == ".bin":  # Also the extension of model weights.
        return _DATA if _is_internlm_shard(path) or _is_text(path) else _OTHER
    if suffix in DATA_SUFFIXES:
        return _DATA
    if suffix == ".arrow":  # `map` leaves its caches beside a saved dataset.
        return _STRAY if os.path.exists(os.path.join(os.path.dirname(path), "state.json")) else _ARROW
    if _LEFTOVER_NAME.fullmatch(name):
        return _STRAY
    return _TEXT if _is_text(path) else _TAR if suffix in TAR_SUFFIXES else _OTHER


def _saved_shards(top: str, paths: list[str]) -> set[str]:
    """The Arrow files that Hugging Face's `save_to_disk` lists: not its caches, nor an earlier save's shards."""
    shards: set[str] = set()
    for path in (path for path in paths if path.endswith("state.json")):
        parent, slash, name = path.rpartition("/")
        for entry in _listed(top + path, "_data_files") if name == "state.json" else ():
            if isinstance(entry, dict) and (shard := str(entry.get("filename"))).startswith("data-"):
                if not os.path.lexists(top + parent + slash + shard):
                    raise DataError.at(top + path, None, f"the shard {quote(shard)} is missing; save the dataset again")
                shards.add(parent + slash + shard)
    return shards


def _refuse_saved_splits(top: str, paths: list[str]) -> None:
    for path in (Path(top, path) for path in paths if path.endswith("dataset_dict.json")):
        if len(splits := _listed(str(path), "splits")) > 1:
            fault = f"this folder holds the splits {list_keys(splits)}, which must not be merged"
            fix = f"give the folder of one, such as {path.with_name(str(splits[0]))}"
            raise DataError.at(path.parent, None, f"{fault}; {fix}")


def _listed(path: str, key: str) -> list[Any]:
    """The list under `key` in a JSON file. Other tools write files of these names too."""
    with suppress(ValueError, OSError):
        if isinstance(notes := parse_json(read_text(path)), dict) and isinstance(listed := notes.get(key), list):
            return listed
    return []


def _is_internlm_shard(path: str) -> bool:
    is_named = os.path.basename(path).lower() == "train.bin"
    return plain_suffix(path) == ".bin" and (is_named or os.path.exists(f"{path}.meta"))


def _start_of(path: str) -> bytes:
    """A broken link counts as binary."""
    return ByteStream(path).start if os.path.isfile(path) else b"\0"


def _is_text(path: str) -> bool:
    start = _start_of(path)
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return is_utf16 or (b"\0" not in start and not start.startswith((b"%PDF", b"\x89PNG", b"\xff\xd8\xff")))
