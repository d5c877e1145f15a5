"""Users' text, at a length that a page can show."""

import unicodedata

from snugbatch.core.quoting import visible

_JOINER = "\u200d"
# A cut moves no further than this for a letter's marks, of which a text may have any number.
_LONGEST_LETTER = 16


def clipped(text: object, most: int = 200) -> str:
    """With its middle left out if it is long, and with control characters written out."""
    text = str(text)
    return visible(text if len(text) <= most else ends_of(text, text, most))


def ends_of(head: str, tail: str, most: int) -> str:
    """The start of `head` and the end of `tail`. Neither cut parts a letter from its marks, or an emoji from itself."""
    return f"{head[: _cut_near(head, most * 2 // 3)]} … {tail[_cut_near(tail, max(len(tail) - most // 3, 0)) :]}"


def _cut_near(text: str, at: int) -> int:
    places = range(min(at, len(text)), max(at - _LONGEST_LETTER, -1), -1)
    return next((place for place in places if place in (0, len(text)) or not _continues(text, place)), at)


def _continues(text: str, at: int) -> bool:
    """Marks and skin tones belong to what comes before them, and a joiner to both sides."""
    is_skin_tone = "\U0001f3fb" <= text[at] <= "\U0001f3ff"
    return is_skin_tone or unicodedata.category(text[at])[0] == "M" or _JOINER in text[at - 1 : at + 1]
