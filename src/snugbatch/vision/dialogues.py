"""Conversations with images as ids: each image is checked, and its token gives way to as many as its size asks for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from snugbatch.chat.contents import IMAGE, Conversation
from snugbatch.chat.dialogues import Dialogues
from snugbatch.chat.template import Rendering, Span
from snugbatch.core.problems import BadRecordError, count, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.images import read_image
from snugbatch.inputs.pictures import Picture, take_picture
from snugbatch.tokenizing.framing import framed
from snugbatch.tokenizing.tokenization import Tokenization
from snugbatch.tokenizing.tokenizers import templates_in
from snugbatch.vision.family import KnownFamily, Shown
from snugbatch.vision.other import OtherFamily
from snugbatch.vision.processors import family_of, open_processor


@dataclass(slots=True)
class Illustrated(Rendering):
    """A rendering with images. Its text has the image token once for each of `runs`."""

    pictures: list[Picture]
    #: For each image, the lengths of its runs of tokens.
    runs: list[list[int]]
    #: What a processor of no known family is given.
    shown: Shown | None


class ImageDialogues(Dialogues):
    """`resolve` takes the processor's tokenizer. `quick` says to read only the images' headers."""

    def __init__(self, given: Any, resolve: Callable[[Any], Tokenization], *, quick: bool, **options: Any) -> None:
        processor = open_processor(given)
        tokenization = resolve(processor.tokenizer)
        if templates := templates_in({"chat_template": processor.chat_template}):
            own: dict[str, Any] = {
                "chat_template": templates.get("default"),
                "tool_template": templates.get("tool_use"),
            }
            tokenization = replace(tokenization, conventions=replace(tokenization.conventions, **own))
        super().__init__(tokenization, **options)
        self.family, self.quick = family_of(processor), quick
        self.token_id = tokenization.id_of("the processor's image token", self.family.token)

    def render(self, conversation: Conversation, block: Block, row: int) -> list[Illustrated]:
        images = self._images(conversation.images, block, row)
        # Where a template takes no parts, the marks pass through it within the text.
        plain = conversation if self.has_template and self._takes_parts else replace(conversation, images=())
        samples = []
        for rendering in super().render(plain, block, row):
            later = sum(turn.get("content", "").count(IMAGE) for turn in conversation.messages[rendering.length :])
            shown = len(conversation.images) - later
            samples.append(self._illustrated(rendering, *(own[:shown] for own in images)))
        return samples

    def _illustrated(
        self, rendering: Rendering, pictures: list[Any], expansions: list[Any], decoded: list[Any]
    ) -> Illustrated:
        """The rendering with the text that each of its images expands to. The arguments are as `_images` gives them."""
        marks = list(self._marks.finditer(rendering.text))
        if len(marks) != len(pictures):
            raise BadRecordError(
                f"the dialogue has {count(len(pictures), 'image')}, but the chat template writes"
                f" {count(len(marks), 'token')} for one; move them into the user's turns, or give another template"
            )
        token, mark = self.family.token, self.family.mark
        texts = [
            found[0].replace(IMAGE, mark).replace(token, text)
            for found, (text, _) in zip(marks, expansions, strict=True)
        ]
        rendering.text, rendering.spans = _exchanged(rendering, [found.span() for found in marks], texts)
        call = {"text": rendering.text, "add_special_tokens": self._is_framed(rendering) and any(self._frame)}
        return Illustrated(
            **{field.name: getattr(rendering, field.name) for field in fields(Rendering)},
            pictures=pictures,
            runs=[[run] * text.count(token) for text, run in expansions],
            shown=Shown(decoded, call) if decoded else None,
        )

    def encode(self, renderings: Sequence[Rendering]) -> Ragged:
        """A processor puts its tokenizer's BOS before a text that lacks it, as LLaVA's does."""
        return framed(super().encode(renderings), *self._frame, np.array([*map(self._is_framed, renderings)]))

    def expanded(self, ids: Array, rendering: Illustrated) -> tuple[Array, list[Span]]:
        """A row of `encode` with all the tokens of its images, and where each image's start and end."""
        if not rendering.pictures:
            return ids, []
        places = np.flatnonzero(ids == ~self.token_id)
        if len(places) != sum(map(len, rendering.runs)):
            raise BadRecordError(f"the tokenizer does not keep {quote(self.family.token)} whole; add it as a token")
        if isinstance(self.family, OtherFamily) and rendering.shown:
            own = len(ids) - self._gets_eos(rendering)
            made, stretches = self.family.expanded(ids[:own], places, rendering.shown)
            return np.append(made, ids[own:]), stretches
        repeats = np.ones(len(ids), np.int64)
        repeats[places] = np.concatenate(rendering.runs)
        ends, lasts = np.cumsum(repeats), np.cumsum([*map(len, rendering.runs)]) - 1
        starts = (ends - repeats)[places[np.append(0, lasts[:-1] + 1)]]
        return ids.repeat(repeats), list(zip(starts.tolist(), ends[places[lasts]].tolist(), strict=True))

    def _images(
        self, sources: Sequence[Any], block: Block, row: int
    ) -> tuple[list[Picture], list[tuple[str, int]], list[Any]]:
        """Each image's facts and expansion, and its pixels where the processor must see them. All faults are named."""
        pictures, expansions, decoded, faults = [], [], [], []
        for place, value in enumerate(sources):
            try:
                picture, content = take_picture(value, block, row, quick=self.quick)
                pictures.append(picture)
                if isinstance(self.family, KnownFamily):
                    expansions.append(self.family.expansion((picture.width, picture.height)))
                else:
                    expansions.append((self.family.token, 1))
                    decoded.append(read_image(content, profile=False))
            except ValueError as error:
                faults.append(f"image {place}: {error}")
        if faults:
            raise BadRecordError("; also, ".join(faults))
        return pictures, expansions, decoded

    def _is_framed(self, rendering: Rendering) -> bool:
        bos = self.tokenization.conventions.named_tokens.get("bos_token")
        return not (bos and rendering.text.startswith(bos))

    @property
    def _frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.tokenization.conventions.prefix, self.tokenization.conventions.suffix

    @cached_property
    def _takes_parts(self) -> bool:
        turns = [{"role": "user", "content": f"{IMAGE}Question"}, {"role": "assistant", "content": "Answer"}]
        try:
            return self.family.token in self._template.render(Conversation(turns, images=[None])).text
        except BadRecordError:
            return False

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, (IMAGE, self.family.mark, self.family.token))))


def _exchanged(rendering: Rendering, places: Sequence[Span], texts: Sequence[str]) -> tuple[str, list[Span]]:
    """The text with those in the given places, and its spans, which now leave them out."""
    text, spans = rendering.text, rendering.spans
    for (start, end), new in zip(places[::-1], texts[::-1], strict=True):
        text, gain = text[:start] + new + text[end:], len(new) - (end - start)
        before = [(first, min(last, start)) for first, last in spans if first < start]
        spans = before + [(max(first, end) + gain, last + gain) for first, last in spans if last >= end]
    return text, spans
