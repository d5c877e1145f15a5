"""What the entries of a batch hold, read from their fields in amounts that a page can show."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from snugbatch.core.extras import MissingExtraError
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.fields.readers import Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.report.pictures import picture_url
from snugbatch.report.texts import ends_of
from snugbatch.tokenizing.marks import unmarked

#: (start, end) pairs, as shares of an entry's length.
Stretches = list[tuple[float, float]]
#: The same, each with its picture if it has one.
Insets = list[tuple[float, float, str | None]]
#: Text in runs, each with whether it is trained on.
Runs = list[tuple[str, bool]]

_STRETCHES_IN_A_ROW = 120
_QUOTED_RUNS, _QUOTED_TOKENS, _QUOTED_CHARACTERS = 4, 160, 160
_PHOTO_SIDE, _THUMBNAIL_BOX = 320, (400, 48)
_WAVE_POINTS = 250
_LINE_BOX, _INSET_BOX = (1024, 48), (96, 56)


@dataclass(frozen=True)
class Content:
    """Each field fills in what it has. Other people's datasets are drawn from their sizes alone."""

    text: Runs = field(default_factory=list)
    picture: str | None = None
    failure: str | None = None
    wave: str | None = None
    """The outline of a sound, as an SVG path in a box of 1,000 by 100."""


def read_content(data: object, entry: BatchPlan) -> Content:
    """`entry` is a batch plan of one entry."""
    previews, is_cut = _previews(data, entry), bool((entry.lengths < entry.sizes).any())
    if getattr(data, "kind", None) == "preferences":
        return Content(_answers(previews, entry.lengths.item()))
    if sound := next((preview.sound for preview in previews if preview.sound), None):
        transcript = [run for preview in previews if preview.ids is not None for run in _text(preview, is_cut)]
        asides = [(f"  {preview.text}", False) for preview in previews if preview.ids is None and preview.text]
        return Content(transcript + asides, wave=_outline(sound()))
    texts = list(filter(None, (_text(preview, is_cut) for preview in previews)))
    # What comes before the last plain text leads up to it, as a source does to its target.
    text = [run for runs in texts[:-1] for run in [*((piece, False) for piece, _ in runs), (" → ", False)]]
    text += texts[-1] if texts else []
    if (picture := next((preview.picture for preview in previews if preview.picture), None)) is None:
        return Content(text)
    box = (_PHOTO_SIDE, _PHOTO_SIDE) if len(entry.shape) > 1 else _LINE_BOX
    try:
        return Content(text, picture_url(picture(max(box)), box))
    except DataError as error:  # A plan needs no pixels, so a photo that has gone spoils only its own frame.
        return Content(text, failure=error.problems[0].message)


def read_thumbnail(data: object, entry: BatchPlan) -> str | None:
    picture = next((preview.picture for preview in _previews(data, entry, planned_only=True) if preview.picture), None)
    try:
        return None if picture is None else picture_url(picture(max(_THUMBNAIL_BOX)), _THUMBNAIL_BOX)
    except DataError:
        return None


def has_picture(data: object, entry: BatchPlan) -> bool:
    return any(preview.picture for preview in _previews(data, entry, planned_only=True))


def read_mask(data: object, entry: BatchPlan) -> Stretches:
    """What is not trained on, in data that is planned by one run of ids."""
    previews = _previews(data, entry, planned_only=True) if entry.lengths.size == 1 else []
    return _mask(previews[0].ids, entry) if previews and previews[0].ids is not None else []


def read_insets(data: object, entry: BatchPlan, pictures: int) -> Insets:
    """The images among an entry's ids. Only the first so many get their `pictures`."""
    previews = _previews(data, entry, planned_only=True) if entry.lengths.size == 1 else []
    insets: Insets = []
    for start, end, picture in previews[0].insets[:_STRETCHES_IN_A_ROW] if previews else ():
        url = None
        with suppress(DataError):  # A plan needs no pixels.
            url = picture_url(picture(max(_INSET_BOX)), _INSET_BOX) if len(insets) < pictures else None
        insets.append((start / entry.lengths.item(), end / entry.lengths.item(), url))
    return insets


def _previews(data: object, entry: BatchPlan, *, planned_only: bool = False) -> list[Preview]:
    if not isinstance(data, BaseDataset):
        return []
    names = data._planned(entry.strategy) if planned_only else data._readers
    return [data._readers[name].preview(data._entries(entry, name)) for name in names]


def _outline(samples: Array) -> str:
    """The highest and the lowest sample in each stretch, scaled to the clip's own peak."""
    starts = np.linspace(0, len(samples), _WAVE_POINTS, endpoint=False).astype(np.int64)
    scale, across = 48 / (np.abs(samples).max() or 1), np.linspace(0, 1000, _WAVE_POINTS).round().astype(int)
    top, bottom = (50 - scale * edge.reduceat(samples, starts) for edge in (np.maximum, np.minimum))
    points = [*zip(across, top - 1, strict=True), *zip(across[::-1], bottom[::-1] + 1, strict=True)]
    return "M" + " ".join(f"{x} {y:.0f}" for x, y in points) + "z"


def _mask(ids: Array, entry: BatchPlan) -> Stretches:
    trained, length = ids >= 0, entry.lengths.item()
    if not length:
        return []
    trained[0] = False  # Nothing comes before it to predict it from.
    covered = len(trained) / length
    # A mask that changes more often than the eye can follow is sampled at even steps.
    cells = max(_STRETCHES_IN_A_ROW * length // entry.shape[-1], 3)
    if np.count_nonzero(np.diff(trained)) >= cells:
        trained = trained[(2 * np.arange(cells) + 1) * len(trained) // (2 * cells)]
    scale = covered / len(trained)
    return [(start * scale, end * scale) for start, end in _runs(trained) if not trained[start]]


def _answers(previews: list[Preview], kept: int) -> Runs:
    """Both rows of a preference pair, as far as they are kept."""
    text: Runs = []
    rows = ((preview, preview.ids) for preview in previews if preview.ids is not None)
    for label, (preview, ids) in zip(("chosen: ", " | rejected: "), rows, strict=False):
        text += [(label, False), *_text(replace(preview, ids=ids[:kept]), len(ids) > kept)]
    return text


def _text(preview: Preview, is_cut: bool) -> Runs:
    if (values := preview.ids) is None or preview.spell is None:
        return [] if preview.text is None else [(preview.text, True)]
    for inset in reversed(preview.insets):  # One token will do for an image.
        values = np.delete(values, slice(inset.start + 1, inset.end))
    runs = _runs(values >= 0)
    shown = runs[:_QUOTED_RUNS]
    text = [(_quoted(preview.spell, unmarked(values[start:end])), bool(values[start] >= 0)) for start, end in shown]
    if is_cut:  # A cut between tokens may fall inside a character.
        text = [(words.strip("\ufffd"), trained) for words, trained in text]
    return text + [(" …", False)] * (len(runs) > _QUOTED_RUNS)


def _runs(flags: Array) -> list[tuple[int, int]]:
    return list(pairwise([0, *(np.flatnonzero(np.diff(flags)) + 1).tolist(), len(flags)])) if len(flags) else []


def _quoted(spell: Callable[[Array], str], ids: Array) -> str:
    """The start and the end of a run, since its ends are where a template or a mask goes wrong."""

    def spelled(some: Array) -> str:
        try:
            return spell(some)
        except MissingExtraError:  # The store's tokenizer cannot run here.
            return "".join(f"{token} " for token in some.tolist())

    if len(ids) <= _QUOTED_TOKENS and len(text := spelled(ids)) <= _QUOTED_CHARACTERS:
        return text
    # A cut between tokens may fall inside a character.
    head, tail = spelled(ids[:_QUOTED_TOKENS]).rstrip("\ufffd"), spelled(ids[-_QUOTED_TOKENS:]).lstrip("\ufffd")
    return ends_of(head, tail, _QUOTED_CHARACTERS)
