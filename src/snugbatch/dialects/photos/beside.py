"""Files that belong to a photo and are none themselves, such as its mask, found by a pattern on the photo's name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from snugbatch.dialects.photos.files import IMAGE_SUFFIXES, FolderFile, whole_stem

_PLACEHOLDER = re.compile(r"\{(stem|name)\}")
_COMPANION = re.compile(r"(.+)[-_. ](masklabel|condlabel|mask)", re.IGNORECASE | re.DOTALL)


def is_pattern(key: str) -> bool:
    return bool(_PLACEHOLDER.search(key))


def path_beside(photo: str, pattern: str) -> str:
    """`cats/a.jpg` and `../masks/{stem}.png` give `masks/a.png`. `{name}` is the photo's name with its extension."""
    folder, name = os.path.split(photo)
    parts = {"stem": name.rpartition(".")[0] or name, "name": name}
    return os.path.normpath(os.path.join(folder, _PLACEHOLDER.sub(lambda found: parts[found[1]], pattern)))  # noqa: PTH118


def masks_among(
    doubtful: Sequence[FolderFile], images: Sequence[FolderFile], has_caption: Callable[[FolderFile], bool]
) -> dict[str, list[FolderFile]]:
    """By the pattern that would keep them. A `face_mask.jpg` is a photo if it has a caption, or no `face` beside it."""
    named = (image for image in doubtful if image.stem[-5:].lower().endswith(("mask", "label")))
    candidates = [(image, found) for image in named if (found := _COMPANION.fullmatch(image.stem))]
    stems = {stem for image in images for stem in (image.stem, whole_stem(image))} if candidates else set()
    masks = defaultdict(list)
    for image, found in candidates:
        if found[2].lower() != "mask" or (found[1] in stems and not has_caption(image)):
            start = "{name}" if found[1].lower().endswith(IMAGE_SUFFIXES) else "{stem}"
            masks[f"{start}{image.stem.removeprefix(found[1])}.{image.location.rpartition('.')[2]}"].append(image)
    return masks
