"""A dialogue as few samples as train all its reasoning, under a template that drops that of earlier turns.

Each turn with reasoning is rendered as the last one, after the prompt that it would get at inference. Going backwards,
a turn joins the first sample that starts with that very text, or else begins a new one.
"""

from collections.abc import Iterator
from dataclasses import replace

from snugbatch.chat.contents import Conversation
from snugbatch.chat.template import ChatTemplate, Rendering
from snugbatch.chat.traces import REASONING, WRITTEN
from snugbatch.core.limits import MAX_RECORD_BYTES, mebibytes
from snugbatch.core.problems import BadRecordError


def with_all_reasoning(template: ChatTemplate, conversation: Conversation) -> list[Rendering]:
    """In the order of their last turns. Each trained turn has its spans in exactly one."""
    whole = template.render(conversation)
    if not whole.spans or all(trace.kind != REASONING for trace in whole.lost):
        return [whole]
    samples: list[Rendering] = []
    room = MAX_RECORD_BYTES
    for turn in sorted(set(whole.turns), reverse=True):
        usual = None
        for way in _ways(template, conversation, whole, turn):
            usual, start = usual or way, way.text[: way.spans[-1][1]]
            if sample := next((sample for sample in samples if sample.text.startswith(start)), None):
                sample.spans, sample.lost = way.spans + sample.spans, way.lost + sample.lost
                break
        else:
            assert usual is not None
            samples.append(usual)
            if (room := room - len(usual.text.encode())) < 0:
                raise BadRecordError(
                    f"to keep each turn's reasoning, this dialogue becomes samples of over"
                    f" {mebibytes(MAX_RECORD_BYTES)} in all; shorten it, or give a template that keeps all reasoning"
                )
    samples[0].lost += [trace for trace in whole.lost if trace.turn not in whole.turns and trace.kind != REASONING]
    samples[0].empty_answers = whole.empty_answers
    return samples[::-1]


def _ways(template: ChatTemplate, conversation: Conversation, whole: Rendering, turn: int) -> Iterator[Rendering]:
    """The renderings in which a turn may be trained, the usual one first. Each has only that turn's spans."""
    if not _has_reasoning(whole, turn):
        yield _only(whole, turn)
    last = _as_last(template, conversation, whole, turn)
    if _has_reasoning(whole, turn) and not (last and _keeps_reasoning(last, turn)):
        yield _only(whole, turn)
    elif last:
        yield last


def _as_last(template: ChatTemplate, conversation: Conversation, whole: Rendering, turn: int) -> Rendering | None:
    """The turn as the model would write it after those before it; `None` if the template refuses that."""
    messages = conversation.messages
    try:
        own = _only(template.render(replace(conversation, messages=messages[: turn + 1])), turn)
        start = own.spans[0][0]
        context = template.context(replace(conversation, messages=messages[:turn]), own.text[:start])
    except BadRecordError:
        return None
    if not own.stops and turn + 1 < len(messages):  # GLM stops at the next turn's header.
        ending = whole.text[_last_word(whole, turn) : _only(whole, turn).spans[-1][1]]
        own.text, own.stops = own.text[: _last_word(own, turn)] + ending, True
        own.spans[-1] = (own.spans[-1][0], len(own.text))
    gain = len(context) - start
    return replace(own, text=context + own.text[start:], spans=[(first + gain, end + gain) for first, end in own.spans])


def _only(rendering: Rendering, turn: int) -> Rendering:
    spans = [span for span, own in zip(rendering.spans, rendering.turns, strict=True) if own == turn]
    lost = [trace for trace in rendering.lost if trace.turn == turn]
    return replace(rendering, spans=spans, lost=lost, empty_answers=0)


def _has_reasoning(rendering: Rendering, turn: int) -> bool:
    return any(trace.turn == turn and trace.kind == REASONING for trace in rendering.found + rendering.lost)


def _keeps_reasoning(rendering: Rendering, turn: int) -> bool:
    return any(trace.turn == turn and trace.kind == REASONING for trace in rendering.found)


def _last_word(rendering: Rendering, turn: int) -> int:
    """Where the last of the turn's own texts ends."""
    return max(trace.end for trace in rendering.found if trace.turn == turn and trace.kind in WRITTEN)
