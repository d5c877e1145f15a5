"""A dialogue's images: in parts of its turns, or in a list beside them, with a mark for each in the text."""

import re
from dataclasses import replace
from typing import Any

from snugbatch.chat.contents import IMAGE, Content, Conversation
from snugbatch.core.problems import BadRecordError, count, quote
from snugbatch.dialects.dialogues.parts import IMAGE_PARTS
from snugbatch.inputs.records import Record, from_json

_MARK = "<image>"
_MARKS = re.compile(f"{_MARK}|{IMAGE}")


def with_images(content: Content, record: Record) -> Content:
    """With `IMAGE` for each mark, and the images in that order."""
    name = record.first("images", "image") or "images"
    listed = from_json(record.take(name)) or []
    listed = list(listed) if isinstance(listed, list | tuple) else [listed]
    if not isinstance(content, Conversation):
        if listed:
            raise BadRecordError(
                f"the record has {quote(name)}, but is no dialogue; give it 'messages', with a {_MARK}"
            )
        return content

    messages, wanted = [], []
    for message in map(dict, content.messages):
        parts = iter(message.pop(IMAGE_PARTS, ()))
        if "content" in message:
            wanted += [next(parts, None) if mark == IMAGE else None for mark in _MARKS.findall(message["content"])]
            message["content"] = message["content"].replace(_MARK, IMAGE)
        messages.append(message)
    return replace(content, messages=messages, images=_matched(wanted, listed, name))


def _matched(wanted: list[Any], listed: list[Any], name: str) -> list[Any]:
    """Each that is wanted is an image itself, or a number in the list, or `None` for the next in it."""
    marks = [place for place, source in enumerate(wanted) if source is None or type(source) is int]
    numbers = [order if wanted[place] is None else wanted[place] for order, place in enumerate(marks)]
    if set(numbers) != set(range(len(listed))):
        have = f"{count(len(marks), 'mark')} for an image, but {quote(name)} has {count(len(listed), 'image')}"
        if len(marks) == len(listed):
            have = f"parts with the 'index' {quote(numbers)}, but {quote(name)} has {count(len(listed), 'image')}"
        raise BadRecordError(f"the dialogue has {have}; give each image one {_MARK}, or one part of the type 'image'")
    chosen = dict(zip(marks, numbers, strict=True))
    return [listed[chosen[place]] if place in chosen else source for place, source in enumerate(wanted)]
