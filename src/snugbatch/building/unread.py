"""Each key of a record is read, known to be harmless, or refused. This judges those that nothing has read."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from snugbatch.core.findings import Findings
from snugbatch.core.problems import count
from snugbatch.core.types import Array
from snugbatch.fields.audio import Audio
from snugbatch.fields.base import Field
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.records import Scope, Spread, folded, from_json, is_empty, list_keys, snake_case
from snugbatch.inputs.splits import tally_marked_splits

#: Topics of tallies: the keys that were refused, each with why; and the records that have any.
_REFUSED, _REFUSED_RECORDS = ".refused", ".refused records"

# These match a key's name in snake case.
_DESCRIBES = re.compile(
    r"(.*_)?(id|uid|uuid|idx|index|hash|source|dataset|score|rating|url|license|category|tag|model)s?(?<!_ids)"
    r"|(score|rating|num|n)_.*|meta|metadata|date|created_at|split|language"
)
_HARMLESS_WITHIN = re.compile(
    r"(.*_)?(id|uuid)|index|timestamp|created(_at)?|model|usage|(finish|stop)_reason|cache_control|signature|status"
    r"|parallel_tool_calls|detail|width|height|format|mime_type"
)
_FILE = re.compile(r"(file_?)?(name|path)|file")
_MEDIUM = re.compile(r"(.*_)?(image|img|audio|video)s?(_(url|path|file|filepath)s?|_?\d)?")
_TIME = re.compile(
    r"(.*_)?(start|end|begin|stop|offset|onset|duration|from|to|time|sec|second|ms|segment|span|channel)s?(_.*)?"
    r"|t_?(0|1|min|max)|(start|end|begin|stop)time"
)
_CHOICE = re.compile(r"[a-e]|(op|option|choice|ending)_?[a-e\d]|options|choices")
_WEIGHT = re.compile(r"(sample_|loss_)?weight")
_TWIN_ENDING = re.compile(r"(_?\d|_a|_b|_pair)$")

_IMAGE_OR_SOUND, _A_WEIGHT, _SECOND_TEXT = "an image or a sound", "a weight", "a second text"
_KNOWN = "a part of the sample in some convention"
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?|avif|wav|flac|mp3|ogg|opus|m4a|sph)$", re.IGNORECASE)
_STRUCT_KEYS = {"bytes", "path", "array", "sampling_rate"}
_ID_KEYS, _TOKENIZERS_OWN = ("tokens", "input_ids"), ("special_tokens_mask", "word_ids")
_LONGEST_HASH = 64
_VALUES_SAMPLED = 16


def refuse_unread(block: Block, fields: Collection[Field], *, only_count: bool) -> None:
    """Reject each record that has an unread key which could hold a part of its sample, and count those keys."""
    refused: dict[int, dict[str, str]] = defaultdict(dict)
    for row, key, reason in _unread_at_top(block, fields):
        refused[row][key] = reason
    for path, rows in block.unread_within.items():
        if not _HARMLESS_WITHIN.fullmatch(snake_case(path.rpartition(".")[2])):
            for row in filter(block.sound.item, rows):
                refused[row][path] = "unknown"
    for row, reasons in sorted(refused.items()):
        if not only_count:
            block.reject(row, f"nothing reads {list_keys(reasons)}; rename it, or pass {_ignoring(reasons)}")
        block.tally(_REFUSED_RECORDS, "", row)
        for key, reason in reasons.items():
            block.tally(_REFUSED, key, row, example=reason)


def settle_refused(found: Findings, samples: int, *, skip_bad: bool) -> None:
    """Name all refused keys in one message: a warning if their records may be skipped, and else the refusal."""
    if not (refused := found.tallies.get(_REFUSED)):
        return
    keys = ", ".join(f"{key!r} in {count(own.count, 'record')} ({own.example})" for key, own in refused.items())
    message = f"nothing reads {keys}; {_advice({key: own.example for key, own in refused.items()})}"
    records = found.tallies[_REFUSED_RECORDS][""]
    if not skip_bad:
        found.refusal = found.refusal or message
    elif records.count > samples:
        found.refusal = found.refusal or f"skip_bad would leave out most records, since {message}"
    else:
        found.problems.warning(records.file, records.line, f"left out {count(records.count, 'record')}: {message}")


def _unread_at_top(block: Block, fields: Collection[Field]) -> Iterator[tuple[int, str, str]]:
    """Each row with a key to refuse, and what that key seems to hold. Also enters the structs of images and sound."""
    accounts = list(block.accounts())
    read_keys = [key for key, read, _ in accounts if len(read)]
    has_media, has_sound = any(own.takes_paths for own in fields), any(isinstance(own, Audio) for own in fields)
    stored_whole = {folded(str(own.key)) for own in fields if not own.takes_paths}
    for key, read, unread in accounts:
        name = snake_case(key)
        if has_media and folded(key) not in stored_whole:
            _enter_structs(block, key, read)
        if name == "split":
            tally_marked_splits(block.peek(key, unread), block.found)
        describes = not has_sound if name == "timestamp" else _DESCRIBES.fullmatch(name) and not _MEDIUM.fullmatch(name)
        if describes or not len(unread) or (has_media and _FILE.fullmatch(name)):
            continue
        reason = _reason_for(block, key, unread, read_keys, has_sound=has_sound)
        if reason is None and not block.scopes:  # The rest of its values need not be looked at.
            continue
        for row, value in zip(unread.tolist(), block.peek(key, unread), strict=True):
            own = reason if _fits(reason, value) else None
            if own is None and row in block.scopes:
                own = _reason_in(block.scopes[row](), name, value)
            if own is not None and not is_empty(value):
                yield row, key, own


def _reason_for(block: Block, key: str, rows: Array, read_keys: Sequence[str], *, has_sound: bool) -> str | None:
    """Judge a key in any kind of record, by its name and its first values."""
    name, first_rows = snake_case(key), rows[:_VALUES_SAMPLED]
    if not name.endswith("url") and any(map(_is_medium, block.peek(key, first_rows))):
        return _IMAGE_OR_SOUND
    is_span = name.startswith("timestamp") and any(isinstance(own, list) for own in block.peek(key, first_rows))
    if has_sound and (is_span or _TIME.fullmatch(name)):
        return "a time or a channel"
    if _WEIGHT.fullmatch(name):
        return _A_WEIGHT
    if name in block.known:
        return _KNOWN
    stem = _TWIN_ENDING.sub("", name)
    for other in (other for other in read_keys if other != key):
        if stem and stem == _TWIN_ENDING.sub("", snake_case(other)):
            return _SECOND_TEXT
        if folded(other) in _ID_KEYS and name not in _TOKENIZERS_OWN and _is_per_token(block, key, other, first_rows):
            return "a number for each token"
    return None


def _fits(reason: str | None, value: Any) -> bool:
    """Whether what was found of a key holds for this value of it."""
    if reason == _SECOND_TEXT:
        return isinstance(value, str)
    return not (reason == _A_WEIGHT and str(value) in ("1", "1.0"))


def _reason_in(scope: Scope, name: str, value: Any) -> str | None:
    """Judge a key by what the dialect knows of its record."""
    if scope.is_dialogue and _MEDIUM.fullmatch(name):
        return _IMAGE_OR_SOUND
    value = from_json(value)
    if name in scope.known:
        reason: str | None = _KNOWN
    elif math.isfinite(scope.least_text) and _CHOICE.fullmatch(name):
        reason = "a question's choice"
    elif isinstance(value, str):
        is_long = len(value.encode(errors="replace")) >= scope.least_text
        reason = "text" if is_long and (scope.least_text <= 1 or " " in value or not value.isascii()) else None
    else:
        is_structure = isinstance(value, Mapping | list | tuple) and not isinstance(value, Spread)
        reason = "a list or an object" if is_structure and scope.has_structure else None
    return None if reason is None or _repeats(value, scope.content) else reason


def _repeats(value: Any, content: Any) -> bool:
    """Whether a value says only what the sample does."""
    if isinstance(value, str):
        return _says(content, value.strip())
    if isinstance(value, Mapping):
        value = [own for key, own in value.items() if key not in ("role", "from", "type")]
    return all(_repeats(own, content) for own in value) if isinstance(value, list | tuple) else value is None


def _says(content: Any, text: str) -> bool:
    if isinstance(content, dict):
        if text in str(content.get("content", "")):
            return True
        content = [own for key, own in content.items() if key not in ("role", "content")]
    return any(_says(own, text) for own in content) if isinstance(content, list) else text in str(content)


def _is_per_token(block: Block, key: str, ids_key: str, rows: Array) -> bool:
    """Whether the key has lists as long as the ids beside them, which tell some tokens from others."""
    rows = np.intersect1d(rows, block.keys[ids_key], assume_unique=True)
    for values, ids in zip(*(map(from_json, block.peek(own, rows)) for own in (key, ids_key)), strict=True):
        is_beside = isinstance(values, list) and isinstance(ids, list) and len(values) == len(ids)
        if is_beside and all(isinstance(value, Real) for value in values) and len(set(values)) > 1:
            return True
    return False


def _is_medium(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_medium(value[0])
    if isinstance(value, Mapping):
        return {"array", "sampling_rate"} <= value.keys() or _is_medium(value.get("bytes") or value.get("path"))
    if isinstance(value, str):
        return value.startswith(("data:image", "data:audio")) or bool(_MEDIA_FILE.search(value[-6:]))
    return len(value) > _LONGEST_HASH if isinstance(value, bytes) else hasattr(value, "getpixel")


def _enter_structs(block: Block, key: str, rows: Array) -> None:
    """Fields take the struct of an image or a sound whole, and read only Hugging Face's keys of it."""
    if block.plain_column(key) is None:
        for row, value in zip(rows.tolist(), block.peek(key, rows), strict=False):
            for struct in value if isinstance(value, list) else [value]:
                if isinstance(struct, Mapping) and struct.keys() & _STRUCT_KEYS and not isinstance(struct, Spread):
                    for name in (name for name in struct if name not in _STRUCT_KEYS and not is_empty(struct[name])):
                        block.unread_within[f"{key}.{name}"].add(row)


def _advice(reasons: Mapping[str, str]) -> str:
    first = next(iter(reasons))
    fixes = [f"rename={{{first!r}: ...}} (--rename)", "convert= (--convert)"]
    if "." not in first:
        fixes.append(f"keep=[{first!r}] (--keep)")
    if _IMAGE_OR_SOUND in reasons.values():
        fixes.append("a processor= (--processor) for a dialogue's images")
    return f"to do without, pass {_ignoring(reasons)}; to have it read, use {' or '.join(fixes)}"


def _ignoring(keys: Collection[str]) -> str:
    return f"ignore={list(keys)!r} (--ignore {shlex.quote(','.join(keys))})"
