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

from snugbatch.core.problems import DataError, count, quote, warn
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import ByteStream, head_of, plain_suffix
from snugbatch.inputs.jsontext import parse_json
from snugbatch.inputs.names import list_fields
from snugbatch.inputs.text import read_text

RECORD_SUFFIXES = frozenset({".jsonl", ".ndjson", ".jsonlines", ".parquet", ".pq", ".bin"})
DATA_SUFFIXES = RECORD_SUFFIXES | {".json", ".txt", ".text", ".csv", ".tsv", ".tab"}
TAR_SUFFIXES = frozenset({".tar", ".tgz"})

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
_TAR_OR_ITS_INDEX = re.compile(r"(\.tar(\.\w+)?|\.tgz|\.parquet|(_stats)?\.json)$", re.IGNORECASE)


def walk(folder: StrPath, *, skip: StrPath | None = None) -> Iterator[Path]:
    """Every file below `folder` that is not hidden, sorted by path. Links are followed, but no folder twice.

    A broken link is listed too, so that whoever opens it can report it.
    """
    return map(Path(folder).joinpath, relative_paths(folder, skip=skip))


def relative_paths(folder: StrPath, *, skip: StrPath | None = None) -> list[str]:
    """What `walk` lists, as strings that start below `folder` and have forward slashes."""
    real_top = os.path.realpath(folder)
    seen = {real_top} if skip is None else {real_top, os.path.realpath(os.path.expanduser(skip))}
    found: list[str] = []
    stack = [("", real_top, _entries(folder))]
    while stack:
        prefix, real_parent, entries = stack[-1]
        for entry in entries:
            if entry.is_file(follow_symlinks=False) or (entry.is_symlink() and not os.path.isdir(entry)):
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


def data_files(folder: str, *, skip: StrPath | None = None, media: bool = False) -> list[str]:
    """The relative paths of the files with a data extension; failing those, of all text files; or else of the tars.

    With `media`, tars come before text files, and before the indexes that img2dataset writes beside them.
    """
    top = os.path.join(folder, "")
    data, others = _by_extension(top, relative_paths(folder, skip=skip))
    if any(_is_internlm_shard(top + path) for path in data if ".bin" in path.lower()):
        return [path for path in data if plain_suffix(path) in RECORD_SUFFIXES]
    texts = [path for path in others if _is_text(top + path)]
    tars = [path for path in others if plain_suffix(path) in TAR_SUFFIXES]
    stem = partial(_TAR_OR_ITS_INDEX.sub, "")
    only_indexes = media and tars and set(map(stem, tars)).issuperset(map(stem, data))
    chosen = tars if only_indexes else data or texts or tars
    for paths, noun, detail in [
        (texts, "text file", " without a data extension"),
        (tars, "tar archive", ""),
        (_loose_arrow_files(top, others), "Arrow file", ""),
    ]:
        if paths and paths is not chosen:
            warn(
                f"{folder}: passed over {count(len(paths), noun)}{detail}, such as {paths[0]};"
                " to read them, name them as inputs"
            )
    return chosen


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _HIDDEN_NAMES


def _entries(folder: StrPath) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = {entry.name: entry for entry in entries if not is_hidden(entry.name)}
    names = sorted(visible)
    if not "".join(names).isascii():
        names.sort(key=partial(unicodedata.normalize, "NFC"))
    return map(visible.__getitem__, names)


def _leads_back(target: Path, top: Path) -> bool:
    """Whether a link leads above the tree, or to a folder that is listed under its own name."""
    if target.is_relative_to(top):
        return not any(map(is_hidden, target.relative_to(top).parts))
    return top.is_relative_to(target)


def _by_extension(top: str, paths: list[str]) -> tuple[list[str], list[str]]:
    """The data files, and those whose extension says nothing. Known strays are in neither list."""
    shards = (path.rpartition("/") for path in paths if path.endswith(".arrow"))
    stores = {parent for parent, _, name in shards if _SHARD_NAME.fullmatch(name)}
    saved = _saved_shards(top, paths)
    data, others = [], []
    for path in paths:
        parent, _, name = path.rpartition("/")
        if _STRAY_NAME.fullmatch(name) or (parent in stores and _STORE_FILE_NAME.fullmatch(name)):
            continue
        suffix = plain_suffix(name)
        if suffix == ".bin":  # Also the extension of model weights.
            if _is_internlm_shard(top + path) or _is_text(top + path):
                data.append(path)
        elif suffix in DATA_SUFFIXES or path in saved:
            data.append(path)
        elif not _LEFTOVER_NAME.fullmatch(name):
            others.append(path)
    return data, others


def _loose_arrow_files(top: str, paths: list[str]) -> list[str]:
    """Those that are neither a store's shards nor what `save_to_disk` and `map` leave beside a saved dataset."""
    arrows = (os.path.split(path) for path in paths if path.endswith(".arrow"))
    return [
        os.path.join(parent, name)
        for parent, name in arrows
        if not _SHARD_NAME.fullmatch(name) and not os.path.exists(os.path.join(top, parent, "state.json"))
    ]


def _saved_shards(top: str, paths: list[str]) -> set[str]:
    """The Arrow files that Hugging Face's `save_to_disk` lists: not its caches, nor an earlier save's shards."""
    shards: set[str] = set()
    for path in (path for path in paths if path.endswith(("state.json", "dataset_dict.json"))):
        parent, slash, name = path.rpartition("/")
        if name == "dataset_dict.json" and len(splits := _listed(top + path, "splits")) > 1:
            example = Path(top, parent, str(splits[0]))
            fault = f"this folder holds the splits {list_fields(splits)}, which must not be merged"
            raise DataError.at(Path(top, parent), None, f"{fault}; give the folder of one, such as {example}")
        for entry in _listed(top + path, "_data_files") if name == "state.json" else ():
            if isinstance(entry, dict) and (shard := str(entry.get("filename"))).startswith("data-"):
                if not os.path.lexists(top + parent + slash + shard):
                    raise DataError.at(top + path, None, f"the shard {quote(shard)} is missing; save the dataset again")
                shards.add(parent + slash + shard)
    return shards


def _listed(path: str, key: str) -> list[Any]:
    """The list under `key` in a JSON file. Other tools write files of these names too."""
    with suppress(ValueError, OSError):
        if isinstance(notes := parse_json(read_text(path)), dict) and isinstance(listed := notes.get(key), list):
            return listed
    return []


def _is_internlm_shard(path: str) -> bool:
    is_named = os.path.basename(path).lower() == "train.bin"
    return plain_suffix(path) == ".bin" and (is_named or os.path.exists(f"{path}.meta"))


def _is_text(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    start = head_of(ByteStream(Path(path)).chunks(), 4096)
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return is_utf16 or (b"\0" not in start and not start.startswith((b"%PDF", b"\x89PNG", b"\xff\xd8\xff")))
