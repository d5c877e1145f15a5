"""A dialogue whose template drops the reasoning of earlier turns becomes several samples."""

import json
from datetime import datetime

import pytest

import snugbatch as sb
from snugbatch.chat import ChatTemplate, reasoning
from snugbatch.chat.contents import Conversation
from snugbatch.chat.forms import REASONING_KEYS
from snugbatch.core.problems import BadRecordError
from tests.dialogues.templates import (
    NAMES,
    TOKENS,
    TOOLS,
    WEATHER,
    assistant,
    reference,
    result,
    source,
    trained,
    transformers_renders,
    user,
    warnings_of,
)


def thinking(thought, text=None, **more):
    return assistant(text, **dict.fromkeys(REASONING_KEYS, thought), **more)


CHAT = [
    user("Q1"),
    thinking("Thought1", "Said1"),
    user("Q2"),
    assistant("Said2"),
    user("Q3"),
    thinking("Thought3", "Said3"),
]
AGENT = [
    *[user("Q1"), thinking("Thought1", tool_calls=[WEATHER]), result("findweather", "Snow")],
    *[thinking("Thought2", "Said2"), user("Q3"), thinking("Thought3", "Said3")],
]


def said_in(message):
    return message.get("content") or "Oslo"


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_trained_once_and_reasons_in_its_context(name):
    template = ChatTemplate(source(name), TOKENS, [], date=datetime.now())
    for messages, tools in ((CHAT, None), (AGENT, TOOLS), (AGENT[:4], TOOLS)):
        try:
            whole = template.render(conversation := Conversation(messages, tools))
        except BadRecordError:
            continue
        samples = reasoning.with_all_reasoning(template, conversation)
        if all(trace.kind != "reasoning" for trace in whole.lost):
            assert samples == [whole]
            continue
        assert not any(one.text.startswith(other.text) for one in samples for other in samples if one is not other)
        spans = [(sample.text[:start], sample.text[start:end]) for sample in samples for start, end in sample.spans]
        lost = [trace.text for sample in samples for trace in sample.lost]
        given, _, _ = reference(name, messages, tools, [said_in(own) for own in messages if own["role"] == "assistant"])
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                assert not any(message["content"] in text for _, text in spans)
                continue
            [(context, text)] = [span for span in spans if said_in(message) in span[1]]
            usual = next(
                whole.text[start:end] for start, end in whole.spans if said_in(message) in whole.text[start:end]
            )
            thought = message.get("thinking")
            if not thought or thought not in transformers_renders(name, given[: turn + 1], tools)[0]:
                assert text == usual
                assert not thought or lost.count(thought) == 1
                continue
            assert thought in text
            assert thought not in lost
            ending = usual[usual.index(said_in(message)) :]
            assert text.endswith(ending.replace("<|end|>", "<|return|>"))  # gpt-oss has another stop for the last turn.
            prompt, _ = transformers_renders(name, given[:turn], tools, add_generation_prompt=True)
            assert prompt.startswith(context), turn
            assert prompt[len(context) :].strip() in ("", "</think>", "<channel|>")  # Thinking is off by default.


def test_all_turns_of_a_real_file_keep_their_reasoning(build, outside_data):
    data = build(file := outside_data / "dialogues/reason_tool_use_demo_50.jsonl", "qwen3")
    by_line, turns = {}, 0
    for index in range(len(data)):
        by_line.setdefault(data.place(index)[1], []).extend(trained(data, index))
    for line, record in enumerate(map(json.loads, file.read_text("utf-8").splitlines()), 1):
        answers = [turn["content"] for turn in record["messages"] if turn["role"] == "assistant"]
        for parts, text in zip(answers, by_line[line], strict=True):
            [thought] = [part["value"] for part in parts if part["type"] == "reasoning"]
            assert thought.strip() in text
            turns += 1
    assert (turns, warnings_of(data)) == (112, [])


def test_samples_share_their_record_and_have_their_own_starts(build):
    long = [user("A long question. " * 9), *CHAT[1:]]
    records = [{"text": "first", "n": 0}, {"messages": long, "n": 1}, {"messages": [], "n": 2}, {"text": "z", "n": 3}]
    data = build(records, "qwen3", keep=["n"], skip_bad=True)
    assert [(sample["n"], data.place(index)[1]) for index, sample in enumerate(data)] == [
        (0, 1),
        (1, 2),
        (1, 2),
        (3, 4),
    ]
    assert data.select([1]).overlap(data.select([2])).tolist() == [0]
    [batch] = sb.Loader(data, sb.Packed(512, share=True), workers=0)  # It checks that what is shared is equal.
    assert len(data[1]["tokens"]) + len(data[2]["tokens"]) - 150 > (batch["input_ids"] != data.pad_id).sum()
    assert len(build([{"messages": CHAT}] * 4, "qwen3", group=2)) == 2


def test_reasoning_in_the_text_and_turns_without_weight(build):
    turns = [user("Q1"), assistant("<think>Hm</think>Very."), user("Q2"), assistant("No.", weight=0)]
    data = build([{"messages": turns}], "qwen3")
    assert (len(data), trained(data), warnings_of(data)) == (1, ["<think>\nHm\n</think>\n\nVery.<|im_end|>"], [])


def test_the_limit_holds_for_all_samples_together(build, monkeypatch):
    monkeypatch.setattr(reasoning, "MAX_RECORD_BYTES", 300)
    assert len(build([{"messages": CHAT[:2]}], "qwen3", jobs=1)) == 1
    with pytest.raises(sb.DataError, match="becomes samples of over"):
        build([{"messages": CHAT}], "qwen3", jobs=1)
