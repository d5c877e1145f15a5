"""The keys of a photo's record, whatever listed it."""

import posixpath
import re
from collections.abc import Mapping

from snugbatch.core.problems import BadRecordError, quote
from snugbatch.dialects.pictures import IMAGE, images_of, path_of, texts_of
from snugbatch.inputs.blocks import REPEATS, Block, Values, as_objects

#: Where a folder's listing says how often a photo comes in an epoch.
TIMES = "__times"
#: Where a row of metadata names its photo.
FILE_KEYS = ("file_name", "image_file_name")

_CAPTION_KEYS = ("text", "caption", "txt", "prompt", "captions", "description")
_PLACEHOLDER = re.compile(r"\{(stem|name)\}")


def name_photos(
    block: Block, *, field: str | None, patterns: Mapping[str, str], repeated: bool = False
) -> dict[str, Values]:
    """Give the photos, their captions, empty if missing, and a path for each field that has one of the `patterns`."""
    images, captions = images_of(block), texts_of(block, caption_keys(field))
    if block.has(IMAGE):
        block.column(*FILE_KEYS)  # A folder's listing has followed these, so they count as read.
    bare = [row for row, caption in enumerate(captions) if caption is None and block.present[row]]
    block.doubt(bare, "no caption in {n record}, so it is empty; name the captions with --field (field=)")

    values: dict[str, Values] = {"pixel_values": images, "captions": [caption or "" for caption in captions]}
    for name, pattern in patterns.items():
        pathless = BadRecordError(f"the image has no path, so nothing lies beside it as {quote(pattern)}; name a field")
        values[name] = [path_beside(path, pattern) if path else pathless for path in map(path_of, images)]
    if repeated:
        values[REPEATS] = [times or 1.0 for times in as_objects(block.column(TIMES))]
    return values


def caption_keys(field: str | None) -> tuple[str, ...]:
    return _CAPTION_KEYS if field is None else (field,)


def photo_weight(file_bytes: int) -> float:
    """Photos stay outside the store, so this stands for their work: a shard has some 500, or fewer large ones."""
    return max(32 << 10, file_bytes / 16)


def is_pattern(key: str) -> bool:
    return bool(_PLACEHOLDER.search(key))


def path_beside(photo: str, pattern: str) -> str:
    """`cats/a.jpg` and `../masks/{stem}.png` give `masks/a.png`. `{name}` is the photo's name with its extension."""
    folder, name = posixpath.split(photo.replace("\\", "/"))
    parts = {"stem": name.rpartition(".")[0] or name, "name": name}
    return posixpath.normpath(posixpath.join(folder, _PLACEHOLDER.sub(lambda found: parts[found[1]], pattern)))
