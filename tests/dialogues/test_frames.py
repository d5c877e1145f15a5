"""A dialogue that is only its texts within a known frame is rendered once, to the same effect as with markers."""

import pytest

from snugbatch.chat import ChatTemplate
from snugbatch.chat.contents import Conversation
from snugbatch.chat.traces import framed_traces
from snugbatch.core.problems import BadRecordError
from tests.dialogues.templates import NAMES, TOKENS, assistant, source, user

_TURNS = "{% for turn in messages %}<{{ turn.role }}>BODY</s>{% endfor %}"
LOOKS_AT_THE_TEXT = {
    "adds": "{{ turn.content }}{% if turn.content.endswith('?') %} Think!{% endif %}",
    "drops": "{% if not turn.content.startswith('No') %}{{ turn.content }}{% endif %}",
    "replaces": "{{ turn.content.replace('cold', 'warm') }}",
    "cuts": "{{ turn.content.split('.')[-1] }}",
}
SYSTEM = {"role": "system", "content": "Speak softly."}
TEXTS = ["Is it cold?", "No", " Padded\n", "One. Two", "Probe0x", "<think>Hm</think>Yes", "assistant", "Très\n\nfroid"]
CHATS = [
    *([user(asked), assistant(said)] for asked, said in zip(TEXTS, TEXTS[::-1], strict=True)),
    [SYSTEM, user("Hi"), assistant("Hello")],
    [SYSTEM, user("Same"), assistant("Same"), user("Same"), assistant("Same")],
    [user("Hi"), assistant("Hello"), assistant("Again"), user("Bye")],
    [user("Hi"), assistant(""), user("Well?"), assistant("Hello")],
]


def outcomes(template):
    for messages in CHATS:
        try:
            rendering = template.render(Conversation(messages))
            yield rendering.text, rendering.spans, rendering.turns, rendering.stops, rendering.lost
        except BadRecordError as error:
            yield str(error)


@pytest.mark.parametrize("name", [*NAMES, *LOOKS_AT_THE_TEXT])
def test_frames_change_no_text_no_loss_and_no_refusal(name, monkeypatch):
    text = source(name) if name in NAMES else _TURNS.replace("BODY", LOOKS_AT_THE_TEXT[name])
    template = ChatTemplate(text, TOKENS, [])
    with_frames = list(outcomes(template))
    monkeypatch.setattr("snugbatch.chat.template.framed_traces", lambda *_: None)
    assert with_frames == list(outcomes(template))


def test_a_frame_places_the_texts_only_in_the_very_rendering_that_it_predicts():
    chat, frames = Conversation([user("Hi"), assistant("Hi ")]), {("user", "assistant"): ["Q:", " A:", "."]}
    found, lost = framed_traces(chat, "Q:Hi A:Hi.", frames.get)
    assert [(trace.kind, trace.start, trace.end) for trace in found] == [("user", 2, 4), ("answer", 7, 9)]
    assert not lost
    assert framed_traces(chat, "Q:Hi A:Hi .", frames.get) is None
