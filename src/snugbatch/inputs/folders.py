"""Listing a folder, and telling its data from what merely lies beside it."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from snugbatch.core.problems import count, warn
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import ByteStream, head_of, plain_suffix

RECORD_SUFFIXES = frozenset({".jsonl", ".ndjson", ".jsonlines", ".parquet", ".pq", ".bin"})
DATA_SUFFIXES = RECORD_SUFFIXES | {".json", ".txt", ".text", ".csv", ".tsv", ".tab"}

_HIDDEN_NAMES = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin"})
_STRAY_NAME = re.compile(
    r"""(readme([._-][\w-]+)? | licen[cs]e([._-](mit|apache))? | (?-i:COPYING|NOTICE|CHANGELOG))(\.(md|rst|txt))?
      | citation\.cff | (md5|sha\d+)sums(\.txt)? | _success
      | (dataset_infos?|dataset_dict|state|manifest|tokenizer|tokenizer_config|special_tokens_map|merges_vocab)\.json
      | .*\.(meta|idx|md5|sha\d+|crc|lock|log|bak|tmp|part|crdownload|incomplete) | .*~""",
    re.IGNORECASE | re.VERBOSE,
)
_SHARD_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.arrow")
_STORE_FILE_NAME = re.compile(r"sources\.json|problems(\.unpublished)?\.jsonl|[a-z_]+-[0-9a-f]{32}\.json")


def walk(folder: StrPath, *, skip: StrPath | None = None) -> Iterator[Path]:
    """Every file below `folder` that is not hidden, sorted by path. Links are followed, but no folder twice.

    A broken link is listed too, so that whoever opens it can report it.
    """
    top = Path(folder)
    real_top = top.resolve()
    seen = {real_top} if skip is None else {real_top, Path(skip).resolve()}
    stack = [(top, _entries(top))]
    while stack:
        parent, entries = stack[-1]
        if (entry := next(entries, None)) is None:
            stack.pop()
            continue
        path = parent / entry.name
        if entry.is_file(follow_symlinks=False) or (entry.is_symlink() and not path.is_dir()):
            yield path
        elif path.is_dir():
            real = path.resolve()
            if real not in seen and not (entry.is_symlink() and _leads_back(real, real_top)):
                seen.add(real)
                stack.append((path, _entries(path)))


def data_files(folder: Path, *, skip: StrPath | None = None) -> list[Path]:
    """The files with a data extension or, if there are none, all text files. Known strays are never among them."""
    files = list(walk(folder, skip=skip))
    stores = {path.parent for path in files if _SHARD_NAME.fullmatch(path.name)}
    files = [
        path
        for path in files
        if not _STRAY_NAME.fullmatch(path.name)
        and not (path.parent in stores and _STORE_FILE_NAME.fullmatch(path.name))
    ]
    data = [path for path in files if _is_data(path)]
    if any(_is_internlm_shard(path) for path in data):
        return [path for path in data if plain_suffix(path) in RECORD_SUFFIXES]
    others = [path for path in files if plain_suffix(path) not in DATA_SUFFIXES and _is_text(path)]
    if data and others:
        warn(
            f"{folder}: passed over {count(len(others), 'text file')} without a data extension, such as"
            f" {others[0].relative_to(folder)}; to read them, name them as inputs"
        )
    return data or others


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not _is_hidden(entry.name)]
    return iter(sorted(visible, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name)))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _HIDDEN_NAMES


def _leads_back(target: Path, top: Path) -> bool:
    """Whether a link leads above the tree, or to a folder that is listed under its own name."""
    if target.is_relative_to(top):
        return not any(map(_is_hidden, target.relative_to(top).parts))
    return top.is_relative_to(target)


def _is_data(path: Path) -> bool:
    suffix = plain_suffix(path)
    if suffix == ".arrow":  # Only what Hugging Face's `save_to_disk` wrote: not its caches, nor a store's shards.
        return path.name.startswith("data-") and (path.parent / "state.json").exists()
    if suffix == ".bin":  # Also the extension of model weights.
        return _is_internlm_shard(path) or _is_text(path)
    return suffix in DATA_SUFFIXES


def _is_internlm_shard(path: Path) -> bool:
    return plain_suffix(path) == ".bin" and (path.name.lower() == "train.bin" or Path(f"{path}.meta").exists())


def _is_text(path: Path) -> bool:
    if not path.is_file():
        return False
    start = head_of(ByteStream(path).chunks(), 4096)
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return is_utf16 or (b"\0" not in start and not start.startswith((b"%PDF", b"\x89PNG", b"\xff\xd8\xff")))
